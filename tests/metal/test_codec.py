"""The codec, in plain MLX."""

import mlx.core as mx
import numpy as np
import pytest

from metal import reference
from metal.codec import WIDTHS, KVCodec, lloyd_max, rotation


def unit_vectors(count, size):
    """Random unit vectors with one large coordinate, as keys have. The rotation must handle that."""
    x = np.random.default_rng(0).standard_normal((count, size)) * np.r_[3, np.ones(size - 1)]
    return (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize(("bits", "published"), [(1, 0.3634), (2, 0.1175), (3, 0.0345), (4, 0.0095)])
def test_the_distortion_is_the_paper_s(bits, published):
    x, levels = unit_vectors(2000, 256) @ rotation(256), lloyd_max(256, bits)
    nearest = levels[np.abs(x[..., None] - levels).argmin(axis=-1)]
    distortion = ((x - nearest) ** 2).sum(axis=1).mean()
    assert distortion == pytest.approx(published, rel=0.02)
    assert distortion > 4.0**-bits


@pytest.mark.parametrize("size", [48, 64, 80, 128, 256])
@pytest.mark.parametrize(("bits", "max_error"), [(2, 0.125), (3, 0.036), (4, 0.01), (8, 0.0002)])
def test_packing_keeps_that_distortion_and_each_length_in_just_those_bits(size, bits, max_error):
    x, codec = 7 * mx.array(unit_vectors(256, size) @ rotation(size))[None], KVCodec(size, bits, bits)
    packed = reference.pack(codec, x + 100, x)
    keys, values = reference.unpack(codec, packed)
    for error in (keys - 100 - x, values - x):
        assert (error**2).sum(axis=-1).mean().item() / 49 < max_error
    np.testing.assert_allclose(np.linalg.norm(values, axis=-1), 7, 1e-3)
    assert sum(array.nbytes for array in packed) == 4 * codec.block_bytes
    assert packed.values.nbytes * 8 == x.size * bits


@pytest.mark.parametrize("bits", WIDTHS)
def test_zeros_stay_zeros(bits):
    codec, zeros = KVCodec(64, bits, bits), mx.zeros((1, 64, 64))
    assert not np.any(reference.unpack(codec, reference.pack(codec, zeros, zeros)))


def test_a_width_with_no_kernel_is_refused():
    with pytest.raises(ValueError, match="no codec"):
        KVCodec(64, 5, 4)
