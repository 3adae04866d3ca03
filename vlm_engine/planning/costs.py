"""Estimates the memory and time that one way of running a model takes."""

from dataclasses import astuple, dataclass, replace
from enum import Enum

from vlm_engine.config import CPU_WEIGHT_BITS, FAMILIES, KvBits, parse_kv
from vlm_engine.planning.host import HostResources
from vlm_engine.planning.spec import ModelSpec, quantized_bytes

MB = 10**6
FRAME_TOKENS = 32
_QUESTION_TOKENS = 32

MLX_BUFFER_BYTES = 256 * MB
"""Freed buffers that MLX may keep for reuse."""
_LIBRARIES_BYTES = 150 * MB
_TOKENIZER_BYTES_PER_TOKEN = 1000
"""What a tokenizer takes for each token of its vocabulary."""
EMBEDDINGS_BYTES = 650 * MB
"""SigLIP2's picture tower, and its text tower for the moment of a search."""

AUTO_KV_BITS = KvBits(4, 4)
"""What "auto" is planned at, since only a loaded model can be calibrated."""
MIN_KV_SAVING = 0.05
"""Of the engine's memory. Less is not worth any change in the answers."""

# MERGED
# Estimates the memory and the time that one way of running a model takes.


class RunPath(Enum):
    GPU = "MLX on the GPU"
    KERNELS = "the CPU kernels"
    MIXED = "MLX on the CPU, with its matrices in the kernels"
    SLOW = "the slow path, plain MLX on the CPU"


@dataclass(frozen=True)
class _Speed:
    flops: float
    bytes_per_second: float


# For one thread. AVX-512 is from a Zen 5 and AVX2 from a Zen 1, rounded down. The others are guesses.
_THREAD_FLOPS = {"avx512": 200e9, "avx2": 30e9, "neon": 20e9, "portable": 8e9}
_CPU_BYTES_PER_SECOND = 15e9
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
class RunConfig:
    spec: ModelSpec
    path: RunPath
    bits: int | None
    """None for weights that stay in floats."""
    image_side: int
    context_tokens: int
    kv: KvBits | None = None
    expert_cache: int | None = None
    """In bytes, if the experts are streamed."""

    def context_bytes(self, tokens: int, bits: KvBits | None) -> int:
        return self.spec.context_bytes(tokens, 2 if self.path in (RunPath.GPU, RunPath.KERNELS) else 4, bits)


@dataclass(frozen=True)
class MemoryFootprint:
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


def choose_path(shape: ModelSpec, host: HostResources, *, drafts: bool) -> RunPath:
    if host.gpu_bytes:
        return RunPath.GPU
    widths = (
        shape.width,
        shape.mlp_width,
        *((shape.vision.width, shape.vision.mlp_width) if shape.vision else ()),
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


def estimate_footprint(setup: RunConfig, draft_bytes: int = 0) -> MemoryFootprint:
    # The prefix cache gets as much when it is compressed. It then holds a whole context, and pictures too.
    two_frames = 2 * setup.context_bytes(_frame_tokens(setup), None)
    return MemoryFootprint(
        runtime=_LIBRARIES_BYTES + _TOKENIZER_BYTES_PER_TOKEN * setup.spec.vocabulary,
        weights=weight_bytes(setup) + draft_bytes - (expert_bytes(setup) if setup.expert_cache else 0),
        working=_working_bytes(setup),
        kv=setup.context_bytes(setup.context_tokens, setup.kv),
        prefix_cache=max(two_frames, setup.context_bytes(setup.context_tokens // 2, None)),
        embeddings=EMBEDDINGS_BYTES,
        expert_cache=setup.expert_cache or 0,
    )


def weight_bytes(setup: RunConfig) -> int:
    shape, tower = setup.spec, setup.spec.vision.parameters if setup.spec.vision else 0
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


def expert_bytes(setup: RunConfig) -> int:
    """The part of `weight_bytes` that can be streamed."""
    parameters = setup.spec.experts.parameters if setup.spec.experts else 0
    if setup.bits:
        return quantized_bytes(parameters, setup.bits)
    return parameters * (4 if setup.path is RunPath.SLOW else 2)


def estimate_disk_read_s(setup: RunConfig, host: HostResources) -> float:
    """What the disk adds to `frame_s`, were the cache no better than chance. A prompt needs every expert."""
    if not (setup.expert_cache and (experts := setup.spec.experts)):
        return 0
    passes = 1 + FRAME_TOKENS * experts.active / experts.count
    return (
        passes * max(0, expert_bytes(setup) - setup.expert_cache) / _DISK_BYTES_A_SECOND[bool(host.gpu_bytes)]
    )


def estimate_frame_s(setup: RunConfig, host: HostResources) -> float:
    """One picture and a short question, to `FRAME_TOKENS` tokens. It is right to within about twofold."""
    shape, speed = setup.spec, _speed(setup, host)
    token_flops = 2 * shape.active_parameters
    seeing = shape.vision.flops(setup.image_side) if shape.vision else 0
    bits = setup.bits or (32 if setup.path is RunPath.SLOW else 16)
    token_s = max(
        quantized_bytes(shape.active_parameters, bits) / speed.bytes_per_second, token_flops / speed.flops
    )
    return (seeing + token_flops * _frame_tokens(setup)) / speed.flops + FRAME_TOKENS * token_s


def _frame_tokens(setup: RunConfig) -> int:
    return _QUESTION_TOKENS + (setup.spec.vision.tokens(setup.image_side) if setup.spec.vision else 0)


def _working_bytes(setup: RunConfig) -> int:
    tower = setup.spec.vision
    numbers = tower.patches(setup.image_side) * tower.mlp_width if tower else 0
    if setup.path is RunPath.KERNELS:  # They reuse a few rows, where MLX holds a whole layer's results.
        return 16 * numbers + _streaming_bytes(setup) // 16
    return 32 * numbers + MLX_BUFFER_BYTES + _streaming_bytes(setup)


def _streaming_bytes(setup: RunConfig) -> int:
    """A long chunk's results for each pick, and on plain MLX a copy of the experts that it needs."""
    if not (setup.expert_cache and (experts := setup.spec.experts)):
        return 0
    results = 8 * _STREAMED_CHUNK_TOKENS * experts.active * setup.spec.width
    return results + (
        expert_bytes(setup) // experts.layers if setup.path in (RunPath.GPU, RunPath.SLOW) else 0
    )


def _speed(setup: RunConfig, host: HostResources) -> _Speed:
    if setup.path is RunPath.GPU:
        return _SLOWEST_MAC
    if setup.path is RunPath.KERNELS and host.kernels:
        return _Speed(_THREAD_FLOPS[host.kernels] * host.threads, _CPU_BYTES_PER_SECOND)
    if setup.path is RunPath.MIXED:
        return _Speed(_MIXED_FLOPS, _CPU_BYTES_PER_SECOND)
    flops = _MLX_QUANTIZED_FLOPS if setup.bits else _BLAS_THREAD_FLOPS * host.threads
    return _Speed(flops, _CPU_BYTES_PER_SECOND)


# MERGED
# Decides whether a plan compresses the key-value cache.


def choose_kv_bits(setup: RunConfig, wish: str, *, drafts: bool) -> tuple[KvBits | None, str]:
    """The widths to plan for, if any, and a sentence that says why. `setup` is uncompressed."""
    plain = "The key-value cache is not compressed"
    if wish == "off":
        return None, f"{plain}, as you asked."
    if drafts or setup.spec.architecture not in FAMILIES:
        return None, f"{plain}: mlx-vlm's own loop runs {'a drafter' if drafts else 'this architecture'}."
    bits, tokens = parse_kv(wish) or AUTO_KV_BITS, setup.context_tokens
    before, after = (setup.context_bytes(tokens, each) for each in (None, bits))
    sizes = f"{tokens:,} tokens from {before / MB:,.0f} MB to {after / MB:,.0f}"
    if wish != "auto":
        return bits, f"TurboQuant at {bits} takes {sizes}."
    # A streamed model counts whole, so that the size of its cache of experts never changes its answers.
    if before - after < MIN_KV_SAVING * estimate_footprint(replace(setup, expert_cache=None)).total:
        is_hybrid = setup.spec.recurrent_bytes or any(kind.window for kind in setup.spec.attention)
        few = " Few of this model's layers keep a cache that grows." if is_hybrid else ""
        return (
            None,
            f"{plain}: taking {sizes} would save under {MIN_KV_SAVING:.0%} of the engine's memory.{few}",
        )
    return bits, (
        f"TurboQuant takes {sizes}, at {bits}. The model's first load measures the widths that it needs, "
        "and wider ones shorten the context."
    )
