"""The C kernels on a packed cache, against plain MLX."""

import mlx.core as mx
import numpy as np
import pytest

from metal import reference as turboquant
from metal.codec import KVCodec
from metal.cpu.transformer import Transformer
from tests.metal.reference import noise, random_layer, worst_error

FORMS = [(64, 4, 4), (48, 3, 2), (32, 2, 3), (128, 8, 8), (256, 4, 3)]


def as_packed(codec, blocks):
    """The same bytes, as the reference holds them."""
    sizes = np.cumsum([2 * codec.size, 128, 128, 4 * 64 * codec.key_words])
    *halves, keys, values = (np.ascontiguousarray(part[:, None]) for part in np.split(blocks, sizes, axis=1))
    words = (w.view(np.uint32).reshape(len(blocks), 1, -1, n) for w, n in ((keys, 64), (values, codec.size)))
    return turboquant.PackedBlocks(
        *(mx.array(each.view(np.float16)) for each in halves), *map(mx.array, words)
    )


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_page_is_packed_and_unpacked_as_mlx_does_it(kernels, rng, form):
    codec = KVCodec(*form)
    page = (noise(rng, 3, 2, 64, codec.size) + 5 * noise(rng, codec.size)).astype(np.float16)
    blocks, back = np.zeros((3, codec.block_bytes), np.uint8), np.zeros_like(page)
    kernels.pack(codec, page, blocks, 64)
    kernels.unpack(codec, back, blocks, 64)
    ours, theirs = (
        as_packed(codec, blocks),
        turboquant.pack(codec, mx.array(page[:, 0]), mx.array(page[:, 1])),
    )
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine != expected).mean().item() < 0.05  # A number on a bound may fall either way.
    assert worst_error(back.astype(np.float32), np.stack(turboquant.unpack(codec, ours), axis=1)) < 4e-3


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(("group", "past"), [(2, 200), (6, 530)])
def test_attention_on_packed_pages_is_attention_on_what_they_unpack_to(kernels, rng, form, group, past):
    size, *bits = form
    decoder = Transformer(kernels, [random_layer(rng, 64, group * size, size, 64, gated=True)], size, 1000)
    cache = decoder.new_cache((tuple(bits),))
    decoder.decode(noise(rng, past, 64), cache)
    unpacked = cache.fork(past)
    unpacked._pages[: cache._num_packed] = [
        cache._unpacked_copy(page, 64) for page in range(cache._num_packed)
    ]
    unpacked._num_packed = 0
    assert cache._num_packed == (past - 32) // 64
    for rows in (1, 3, 20):
        x = noise(rng, rows, 64)
        assert worst_error(decoder.decode(x, cache.fork(past)), decoder.decode(x, unpacked.fork(past))) < 2e-3


def test_fewer_bits_are_smaller_and_less_accurate_and_forks_continue_from_anywhere(kernels, rng):
    decoder = Transformer(
        kernels, [random_layer(rng, 64, 128, 64, 64, gated=True) for _ in range(2)], 64, 1000
    )
    x, errors, sizes = noise(rng, 200, 64), [], []
    expected = decoder.decode(x, decoder.new_cache())
    for bits in (8, 4, 2):
        cache = decoder.new_cache(((bits, bits),) * 2)
        decoder.decode(x[:150], cache)
        snapshot = cache.snapshot()
        sizes.append(snapshot.nbytes)
        resumed = {at: decoder.decode(x[at:], snapshot.fork(at)) for at in (2, 40, 64, 150)}
        errors.append(max(worst_error(rows, expected[at:]) for at, rows in resumed.items()))
    assert errors[0] < 0.03 and errors[0] < errors[1] < errors[2]
    assert sizes[0] > 1.7 * sizes[1] > 2.7 * sizes[2]
    with pytest.raises(ValueError, match="must be forked"):
        decoder.decode(x, snapshot)


def test_each_layer_has_its_own_widths_and_can_be_requantized(kernels, rng):
    layers = [random_layer(rng, 64, 128, 128, 64, gated=True) for _ in range(3)]
    decoder, x = Transformer(kernels, layers, 64, 1000), noise(rng, 201, 64)
    mixed, caches = ((8, 8), (2, 3), (8, 4)), []
    for widths in (((8, 8),) * 3, mixed):
        caches.append(decoder.new_cache(widths))
        decoder.decode(x[:200], caches[-1])
    fine, direct = caches
    requantized = fine.requantized(mixed)
    assert requantized.nbytes == direct.nbytes < fine.nbytes
    exact, made, rounded = (decoder.decode(x[200:], each) for each in (fine, direct, requantized))
    assert worst_error(rounded, made) < worst_error(made, exact) / 3
