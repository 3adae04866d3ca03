import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from metal.cpu.transformer import Transformer
from tests.metal import reference
from tests.metal.reference import noise, random_layer, random_matrix, worst_error

TOLERANCE = 4e-3  # Keys and values are kept in fp16.


@pytest.mark.parametrize("rows", [1, 3, 5, 64, 131])
@pytest.mark.parametrize(("heads", "head_size"), [(2, 16), (2, 48), (3, 64), (1, 256)])
def test_encoder_matches_mlx(kernels, rng, rows, heads, head_size):
    layers = [random_layer(rng, 96, heads * head_size, heads * head_size, 160, gated=False) for _ in range(2)]
    x = noise(rng, rows, 96)
    got = Transformer(kernels, layers, head_size).encode(x)
    assert worst_error(got, reference.transform(layers, x, head_size)) < TOLERANCE


@pytest.mark.parametrize(
    "chunks", [[77], [1] * 9, [70, 1, 2, 4, 5, 33], [255, 1, 1, 30], [520, 1, 3]], ids=str
)
@pytest.mark.parametrize(("heads", "key_heads", "head_size", "bits"), [(6, 2, 16, 8), (5, 1, 32, 4)])
def test_decoder_matches_mlx_however_the_rows_arrive(kernels, rng, chunks, heads, key_heads, head_size, bits):
    layers = [
        random_layer(rng, 96, heads * head_size, key_heads * head_size, 160, True, bits) for _ in range(3)
    ]
    x = noise(rng, sum(chunks), 96)
    decoder = Transformer(kernels, layers, head_size, rope_base=1000)
    cache = decoder.new_cache()
    got = np.concatenate([decoder.decode(chunk, cache) for chunk in np.split(x, np.cumsum(chunks)[:-1])])
    assert cache.length == len(x)
    assert worst_error(got, reference.transform(layers, x, head_size, 1000, causal=True)) < TOLERANCE


@pytest.mark.parametrize("shared", [0, 30, 64, 100])
def test_forks_in_one_batch_each_see_their_own_past(kernels, rng, shared):
    layers = [random_layer(rng, 96, 96, 32, 160, gated=True) for _ in range(2)]
    decoder, trunk = Transformer(kernels, layers, 16, rope_base=1000), noise(rng, 110, 96)
    cache = decoder.new_cache()
    decoder.decode(trunk, cache)
    pasts, suffixes = [shared, shared, shared, 110], [noise(rng, rows, 96) for rows in (1, 40, 3, 7)]
    got = decoder.decode_batch(suffixes, [*(cache.fork(shared) for _ in range(3)), cache])
    for past, tail, rows in zip(pasts, suffixes, got, strict=True):
        expected = reference.transform(layers, np.concatenate([trunk[:past], tail]), 16, 1000, causal=True)
        assert worst_error(rows, expected[past:]) < TOLERANCE


def test_scores_past_the_range_of_exp_do_not_overflow(kernels, rng):
    layer = random_layer(rng, 64, 64, 64, 64, gated=True)
    loud = replace(layer.query, scales=layer.query.scales * 64, offsets=layer.query.offsets * 64)
    layers, x = [replace(layer, query=loud)], noise(rng, 150, 64)
    decoder = Transformer(kernels, layers, 32)
    cache = decoder.new_cache()
    got = np.concatenate([decoder.decode(x[:148], cache), decoder.decode(x[148:], cache)])
    assert worst_error(got, reference.transform(layers, x, 32, causal=True)) < 0.05


def test_callers_on_many_threads_get_the_same_bits(native_kernels, rng):
    encoder = Transformer(native_kernels, [random_layer(rng, 96, 96, 96, 160, gated=False)], 32)
    inputs = [noise(rng, rows, 96) for rows in (1, 70, 3, 20)]
    expected = [encoder.encode(x) for x in inputs]
    with ThreadPoolExecutor(4) as callers:
        for index, got in enumerate(callers.map(encoder.encode, inputs * 100)):
            np.testing.assert_array_equal(got, expected[index % 4])


def test_idle_workers_fall_asleep(native_kernels, rng):
    def running_threads():
        stats = [path.read_text() for path in Path("/proc/self/task").glob("*/stat")]
        return sum("(kernels) R" in stat for stat in stats), sum("(kernels)" in stat for stat in stats)

    native_kernels.linear(random_matrix(rng, 512, 64), noise(rng, 40, 64))
    deadline = time.monotonic() + 30
    while running_threads()[0]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert running_threads()[1] >= native_kernels.threads - 1


def test_shapes_that_c_would_misread_are_refused(kernels, rng):
    layer, wider = (random_layer(rng, 64, 96, 96, hidden, gated=True) for hidden in (64, 96))
    with pytest.raises(ValueError, match="do not fit"):
        replace(layer.mlp, down=wider.mlp.down)
    with pytest.raises(ValueError, match="one shape"):
        Transformer(kernels, [layer, wider], 32)
    with pytest.raises(ValueError, match="heads of 24"):
        Transformer(kernels, [layer], 24)
    shallow, deep = (Transformer(kernels, [layer] * depth, 32) for depth in (1, 2))
    with pytest.raises(ValueError, match="made by this stack"):
        deep.decode(noise(rng, 1, 64), shallow.new_cache())
    with pytest.raises(ValueError, match="a cache of its own"):
        deep.decode_batch([noise(rng, 1, 64)] * 2, [deep.new_cache()] * 2)
