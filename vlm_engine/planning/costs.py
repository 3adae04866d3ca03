"""Estimates the memory and the time that one way of running a model takes."""

from dataclasses import astuple, dataclass
from enum import Enum

from vlm_engine.families import FAMILIES
from vlm_engine.options import CPU_WEIGHT_BITS, KvBits
from vlm_engine.planning.host import Host
from vlm_engine.planning.shape import Shape, quantized_bytes

MB = 10**6
FRAME_TOKENS = 32
_WORDS_TOKENS = 32

MLX_BUFFER_BYTES = 256 * MB
"""Freed buffers that MLX may keep for reuse."""
_LIBRARIES_BYTES = 150 * MB
_BYTES_A_WORD = 1000
"""What a tokenizer takes for each token of its vocabulary."""
EMBEDDINGS_BYTES = 650 * MB
"""SigLIP2's picture tower, and its text tower for the moment of a search."""


class RunPath(Enum):
    GPU = "MLX on the GPU"
    KERNELS = "the CPU kernels"
    MIXED = "MLX on the CPU, with its matrices in the kernels"
    SLOW = "the slow path, plain MLX on the CPU"


@dataclass(frozen=True)
class _Speed:
    flops: float
    bytes_a_second: float


# For one thread. AVX-512 is from a Zen 5 and AVX2 from a Zen 1, rounded down. The others are guesses.
_THREAD_FLOPS = {"avx512": 200e9, "avx2": 30e9, "neon": 20e9, "portable": 8e9}
_CPU_BYTES_A_SECOND = 15e9
_SLOWEST_MAC = _Speed(1.5e12, 50e9)
"""A base M1, at about two thirds of its published peaks."""
_BLAS_THREAD_FLOPS = 20e9
_MLX_QUANTIZED_FLOPS = 1e9
_MIXED_FLOPS = 20e9
"""All but the matrices run in MLX, on one thread and with no SIMD, and that takes most of the time."""
_DISK_BYTES_A_SECOND = {True: 2e9, False: 0.9e9}
"""By whether the host is a Mac."""
_STREAMED_CHUNK_TOKENS = 2048


@dataclass(frozen=True)
class Setup:
    shape: Shape
    path: RunPath
    bits: int | None
    """None for weights that stay in floats."""
    picture_side: int
    context_tokens: int
    kv: KvBits | None = None
    expert_cache: int | None = None
    """In bytes, if the experts are streamed."""

    def context_bytes(self, tokens: int, bits: KvBits | None) -> int:
        return self.shape.context_bytes(tokens, 2 if self.path in (RunPath.GPU, RunPath.KERNELS) else 4, bits)


@dataclass(frozen=True)
class Footprint:
    """In bytes, with every cache full."""

    runtime: int
    weights: int
    working: int
    kv: int
    prefix_cache: int
    embeddings: int
    expert_cache: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    @property
    def in_mlx(self) -> int:
        return self.total - self.runtime - self.embeddings

    @property
    def added(self) -> int:
        """What it takes in a process that runs another model already."""
        return self.total - _LIBRARIES_BYTES - self.embeddings


def path_of(shape: Shape, host: Host, *, drafts: bool) -> RunPath:
    if host.gpu_bytes:
        return RunPath.GPU
    widths = (
        shape.width,
        shape.mlp_width,
        *((shape.tower.width, shape.tower.mlp_width) if shape.tower else ()),
    )
    if not host.kernels or drafts or shape.stored_bits not in (None, 4, 8):
        return RunPath.SLOW
    if shape.architecture in ("smolvlm", "idefics3", "granitemoe"):
        return RunPath.SLOW if any(width % 32 for width in widths) else RunPath.KERNELS
    return (
        RunPath.MIXED
        if shape.architecture in FAMILIES and (shape.experts or shape.stored_bits)
        else RunPath.SLOW
    )


def footprint(setup: Setup, draft_bytes: int = 0) -> Footprint:
    # The prefix cache gets as much when it is compressed. It then holds a whole context, and pictures too.
    two_frames = 2 * setup.context_bytes(_frame_tokens(setup), None)
    return Footprint(
        runtime=_LIBRARIES_BYTES + _BYTES_A_WORD * setup.shape.vocabulary,
        weights=weight_bytes(setup) + draft_bytes - (expert_bytes(setup) if setup.expert_cache else 0),
        working=_working_bytes(setup),
        kv=setup.context_bytes(setup.context_tokens, setup.kv),
        prefix_cache=max(two_frames, setup.context_bytes(setup.context_tokens // 2, None)),
        embeddings=EMBEDDINGS_BYTES,
        expert_cache=setup.expert_cache or 0,
    )


def weight_bytes(setup: Setup) -> int:
    shape, tower = setup.shape, setup.shape.tower.parameters if setup.shape.tower else 0
    bits = setup.bits or CPU_WEIGHT_BITS
    if setup.path is RunPath.KERNELS:  # Unless it streams they are mapped, and a table is hardly touched.
        return quantized_bytes(
            shape.parameters - (0 if setup.expert_cache else shape.lookup_parameters), bits
        )
    if setup.path is RunPath.MIXED:
        tower_bits = CPU_WEIGHT_BITS if shape.stored_bits else bits
        return quantized_bytes(shape.text_parameters, bits) + quantized_bytes(tower, tower_bits)
    if setup.path is RunPath.SLOW:  # Floats are widened to fp32.
        return shape.file_bytes + 2 * tower if shape.stored_bits else 4 * shape.parameters
    if shape.stored_bits or setup.bits is None:
        return shape.file_bytes
    return quantized_bytes(shape.text_parameters, setup.bits) + 2 * tower


def expert_bytes(setup: Setup) -> int:
    """The part of `weight_bytes` that can be streamed."""
    parameters = setup.shape.experts.parameters if setup.shape.experts else 0
    if setup.bits:
        return quantized_bytes(parameters, setup.bits)
    return parameters * (4 if setup.path is RunPath.SLOW else 2)


def reading_s(setup: Setup, host: Host) -> float:
    """What the disk adds to `frame_s`, were the cache no better than chance. A prompt needs every expert."""
    if not (setup.expert_cache and (experts := setup.shape.experts)):
        return 0
    passes = 1 + FRAME_TOKENS * experts.active / experts.count
    return (
        passes * max(0, expert_bytes(setup) - setup.expert_cache) / _DISK_BYTES_A_SECOND[bool(host.gpu_bytes)]
    )


def frame_s(setup: Setup, host: Host) -> float:
    """One picture and a short question, to `FRAME_TOKENS` tokens. It is right to within about twofold."""
    shape, speed = setup.shape, _speed(setup, host)
    token_flops = 2 * shape.active_parameters
    seeing = shape.tower.flops(setup.picture_side) if shape.tower else 0
    bits = setup.bits or (32 if setup.path is RunPath.SLOW else 16)
    token_s = max(
        quantized_bytes(shape.active_parameters, bits) / speed.bytes_a_second, token_flops / speed.flops
    )
    return (seeing + token_flops * _frame_tokens(setup)) / speed.flops + FRAME_TOKENS * token_s


def _frame_tokens(setup: Setup) -> int:
    return _WORDS_TOKENS + (setup.shape.tower.tokens(setup.picture_side) if setup.shape.tower else 0)


def _working_bytes(setup: Setup) -> int:
    tower = setup.shape.tower
    numbers = tower.patches(setup.picture_side) * tower.mlp_width if tower else 0
    if setup.path is RunPath.KERNELS:  # They reuse a few rows, where MLX holds a whole layer's results.
        return 16 * numbers + _streaming_bytes(setup) // 16
    return 32 * numbers + MLX_BUFFER_BYTES + _streaming_bytes(setup)


def _streaming_bytes(setup: Setup) -> int:
    """A long chunk's results for each pick, and on plain MLX a copy of the experts that it needs."""
    if not (setup.expert_cache and (experts := setup.shape.experts)):
        return 0
    results = 8 * _STREAMED_CHUNK_TOKENS * experts.active * setup.shape.width
    return results + (
        expert_bytes(setup) // experts.layers if setup.path in (RunPath.GPU, RunPath.SLOW) else 0
    )


def _speed(setup: Setup, host: Host) -> _Speed:
    if setup.path is RunPath.GPU:
        return _SLOWEST_MAC
    if setup.path is RunPath.KERNELS and host.kernels:
        return _Speed(_THREAD_FLOPS[host.kernels] * host.threads, _CPU_BYTES_A_SECOND)
    if setup.path is RunPath.MIXED:
        return _Speed(_MIXED_FLOPS, _CPU_BYTES_A_SECOND)
    flops = _MLX_QUANTIZED_FLOPS if setup.bits else _BLAS_THREAD_FLOPS * host.threads
    return _Speed(flops, _CPU_BYTES_A_SECOND)
