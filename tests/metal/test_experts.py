"""Mixtures of experts in the C kernels, against plain MLX."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from metal.cpu.transformer import ExpertSlots, Transformer
from metal.cpu.weights import Matrix, Mlp
from tests.metal import reference
from tests.metal.reference import noise, random_layer, random_matrix, worst_error

LAYERS, COUNT, ACTIVE, WIDTH, HIDDEN = 2, 5, 3, 64, 96


def random_experts(rng, bits=4, uses_gelu=False):
    def expert():
        gate, up = (random_matrix(rng, HIDDEN, WIDTH, bits) for _ in range(2))
        return Mlp(gate, up, replace(random_matrix(rng, WIDTH, HIDDEN, bits), gain=0.5), uses_gelu)

    return [[expert() for _ in range(COUNT)] for _ in range(LAYERS)]


def stacked(mlps):
    def stack(matrices):
        parts = (
            np.concatenate([getattr(m, part) for m in matrices]) for part in ("codes", "scales", "offsets")
        )
        return Matrix(*parts, matrices[0].bits, gain=matrices[0].gain)

    return [stack([getattr(mlp, name) for mlp in mlps]) for name in ("gate", "up", "down")]


def routed_layers(rng):
    layers = [random_layer(rng, WIDTH, 64, 32, 32, gated=True) for _ in range(LAYERS)]
    return [
        replace(each, mlp=random_matrix(rng, COUNT, WIDTH), query=replace(each.query, gain=0.3))
        for each in layers
    ]


class ReversedProvider:
    """Keeps its slots in reverse, and hands experts over one at a time, the last first."""

    def __init__(self, fails_at=None):
        self.fails_at, self.requests = fails_at, []

    def request(self, layer, picks, predictions):
        self.requests.append((picks, predictions))
        self.waiting = [(e, LAYERS * COUNT - 1 - layer * COUNT - e) for e in np.unique(picks).tolist()]

    def collect(self):
        if len(self.requests) == self.fails_at:
            raise OSError("the disk has gone")
        return [self.waiting.pop()] if self.waiting else []


@pytest.mark.parametrize("chunks", [[1, 1, 2], [7, 1, 40], [400]], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_mixture_matches_mlx(kernels, rng, chunks, bits):
    mlps, layers, x = random_experts(rng, bits), routed_layers(rng), noise(rng, sum(chunks), WIDTH)
    experts = ExpertSlots(kernels, stacked([*mlps[0], *mlps[1]]), (LAYERS, COUNT, ACTIVE))
    decoder = Transformer(kernels, layers, 16, 1000, experts)
    cache = decoder.new_cache()
    got = np.concatenate([decoder.decode(chunk, cache) for chunk in np.split(x, np.cumsum(chunks)[:-1])])
    expected = np.array(reference.transform(layers, x, 16, 1000, True, mlps, ACTIVE))
    errors = [worst_error(*pair) for pair in zip(got, expected, strict=True)]
    assert np.quantile(errors, 0.98) < 4e-3  # Where two experts all but tie, a row may get the other.


def test_the_order_of_loading_changes_no_result_and_a_failure_leaves_the_cache_intact(native_kernels, rng):
    mlps, layers, x = random_experts(rng), routed_layers(rng), noise(rng, 30, WIDTH)
    flat, provider = [*mlps[0], *mlps[1]], ReversedProvider(fails_at=2)
    resident, streamed = (
        Transformer(
            native_kernels, layers, 16, 1000, ExpertSlots(native_kernels, slots, (LAYERS, COUNT, ACTIVE), by)
        )
        for slots, by in ((stacked(flat), None), (stacked(flat[::-1]), provider))
    )
    cache = streamed.new_cache()
    with pytest.raises(OSError, match="the disk has gone"):
        streamed.decode(x, cache)
    assert np.array_equal(streamed.decode(x, cache), resident.decode(x, resident.new_cache()))
    (_, predictions), (picks, last) = provider.requests[2:]
    assert last is None
    assert (predictions[:, 0] == picks[:, 0]).mean() > 0.5


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 9])
def test_scales_are_read_as_a_checkpoint_stores_them(kernels, rng, dtype, rows):
    codes, *numbers = mx.quantize(mx.array(noise(rng, 21, 192)).astype(dtype), 64, 4)
    stored = (np.array(each.view(mx.uint16) if dtype == mx.bfloat16 else each) for each in numbers)
    matrix, x = Matrix(np.array(codes), *stored, 4), noise(rng, rows, 192)
    weights = mx.dequantize(codes, *(each.astype(mx.float32) for each in numbers), 64, 4)
    assert worst_error(kernels.linear(matrix, x), mx.array(x) @ weights.T) < 1e-3
    assert worst_error(matrix.rows([3, 20]), weights[mx.array([3, 20])]) < 1e-5


def test_experts_run_with_picks_from_an_external_router(native_kernels, rng):
    mlps, x = random_experts(rng, uses_gelu=True), noise(rng, 6, WIDTH)
    experts = ExpertSlots(
        native_kernels, stacked([*mlps[0], *mlps[1]]), (LAYERS, COUNT, ACTIVE), uses_gelu=True
    )
    picks = rng.integers(0, COUNT, (6, ACTIVE), np.int32)
    every = np.stack([reference.mlp(each, x) for each in mlps[1]], axis=1)
    assert worst_error(experts.run(1, x, picks), np.take_along_axis(every, picks[..., None], axis=1)) < 1e-3
    with pytest.raises(ValueError, match="no such expert"):
        experts.run(1, x, picks + COUNT)
