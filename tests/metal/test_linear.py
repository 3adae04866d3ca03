from dataclasses import replace

import numpy as np
import pytest

from metal.cpu.weights import BITS, GROUPS, Matrix
from tests.metal import reference
from tests.metal.reference import noise, random_matrix, random_norm, worst_error


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("group", GROUPS)
def test_matches_mlx_on_odd_shapes(kernels, rng, bits, group):
    for outputs, groups in [(7, 1), (64, 3), (65, 17), (203, 5)]:
        matrix = random_matrix(rng, outputs, groups * group, bits, group, bias=outputs % 2)
        for rows in (1, 2, 3, 4, 5, 6, 37):
            x = noise(rng, rows, matrix.inputs)
            assert worst_error(kernels.linear(matrix, x), reference.linear(matrix, x)) < 5e-4


@pytest.mark.parametrize("bias", [False, True], ids=["rms", "layer"])
def test_normalizes_first(kernels, rng, bias):
    matrix, norm, x = random_matrix(rng, 33, 96), random_norm(rng, 96, bias), noise(rng, 19, 96) * 30 + 9
    expected = reference.linear(matrix, reference.normalize(norm, x))
    assert worst_error(kernels.linear(matrix, x, norm), expected) < 5e-4


@pytest.mark.parametrize("rows", [1, 9])
def test_an_outlier_leaves_the_other_channels_their_precision(kernels, rng, rows):
    matrix, x = random_matrix(rng, 40, 256), noise(rng, rows, 256)
    matrix.scales[:, 0] = matrix.offsets[:, 0] = 0  # So that only the others reach the output.
    x[:, 0] = 200
    assert worst_error(kernels.linear(matrix, x), reference.linear(matrix, x)) < 0.01


@pytest.mark.parametrize("rows", [1, 9])
def test_the_largest_codes_do_not_overflow(kernels, rows):
    ones = np.ones((5, 2), np.float16)
    matrix = Matrix(np.full((5, 64), 2**32 - 1, np.uint32), ones, ones * 0, 8)
    np.testing.assert_allclose(kernels.linear(matrix, np.full((rows, 256), -1, np.float32)), -255 * 256, 1e-6)


def test_subnormal_scales_count(kernels, rng):
    matrix, x = random_matrix(rng, 20, 64), noise(rng, 2, 64)
    matrix = replace(matrix, scales=matrix.scales / 1000, offsets=matrix.offsets / 1000)
    assert worst_error(kernels.linear(matrix, x), reference.linear(matrix, x)) < 5e-4


def test_zero_and_broken_rows_stay_what_they_are(kernels, rng):
    x = noise(rng, 4, 64)
    x[0], x[1, 3], x[2, 60] = 0, np.nan, np.inf
    y = kernels.linear(random_matrix(rng, 20, 64), x)
    assert not y[0].any()
    assert np.isnan(y[1:3]).all()
    assert np.isfinite(y[3]).all()


@pytest.mark.parametrize("bits", BITS)
def test_rows_are_mlx_s_embeddings(rng, bits):
    table = random_matrix(rng, 11, 96, bits)
    np.testing.assert_allclose(
        table.rows([10, 0, 10]), np.array(reference.dequantize(table))[[10, 0, 10]], 0, 1e-6
    )


def test_arrays_that_c_would_misread_are_refused(kernels, rng):
    matrix, x = random_matrix(rng, 8, 64), noise(rng, 4, 64)
    for wrong in (x[:, :32].copy(), x.astype(np.float64), x[::2], x[:0]):
        with pytest.raises(ValueError, match="Expected a contiguous"):
            kernels.linear(matrix, wrong)
    with pytest.raises(ValueError, match="Expected a contiguous"):
        replace(matrix, offsets=matrix.offsets[:4])
    with pytest.raises(ValueError, match="No kernel for 2-bit"):
        replace(matrix, bits=2)
