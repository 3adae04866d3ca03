"""Estimates the memory and time that one way of running a model takes."""

from dataclasses import astuple, dataclass, replace
from enum import Enum

from common.text import MB, format_size
from vlm_engine.config import CPU_WEIGHT_BITS, FAMILIES, KvBits, parse_kv
from vlm_engine.planning.host import HostResources
from vlm_engine.planning.spec import ModelSpec, quantized_bytes

FRAME_TOKENS = 32
"""The length of the answer that a frame's time is estimated for."""
_QUESTION_TOKENS = 32

MLX_BUFFER_BYTES = 256 * MB
"""Freed buffers that MLX may keep for reuse."""
_LIBRARIES_BYTES = 150 * MB
_TOKENIZER_BYTES_PER_TOKEN = 1000
"""A tokenizer's memory for each token of its vocabulary."""
EMBEDDINGS_BYTES = 650 * MB
"""SigLIP2's vision encoder, and either its text encoder for a search or the smaller MiniLM for a sentence."""

AUTO_KV_BITS = KvBits(4, 4)
"""The widths assumed for "auto", since only a loaded model can be calibrated."""
MIN_KV_SAVING = 0.05
"""The share of the engine's memory that compression must save to be worth any change in the answers."""


class RunPath(Enum):
    """The backend that runs a model. The values are shown to the owner."""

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
"""Everything but the matrix products runs in MLX, on one thread with no SIMD, and takes most of the time."""
_DISK_BYTES_PER_SECOND = {True: 2e9, False: 0.9e9}
"""Keyed by whether the host is a Mac."""
_STREAMED_CHUNK_TOKENS = 2048


@dataclass(frozen=True)
class RunConfig:
    """One way to run a model."""

    spec: ModelSpec
    path: RunPath
    bits: int | None
    """The width of the weights, or None if they stay floating-point."""
    image_side: int
    context_tokens: int
    kv: KvBits | None = None
    expert_cache: int | None = None
    """Its size in bytes, if the experts are streamed."""

    def context_bytes(self, tokens: int, bits: KvBits | None) -> int:
        return self.spec.context_bytes(tokens, 2 if self.path in (RunPath.GPU, RunPath.KERNELS) else 4, bits)


@dataclass(frozen=True)
class MemoryFootprint:
    """The engine's memory in bytes, with every cache full."""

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
        """The extra memory in a process that already runs another model."""
        return self.total - _LIBRARIES_BYTES - self.embeddings


def choose_path(spec: ModelSpec, host: HostResources, *, has_draft: bool) -> RunPath:
    """Predicts which backend the engine will use for a model on a host."""
    if host.gpu_bytes:
        return RunPath.GPU
    widths = (
        spec.width,
        spec.mlp_width,
        *((spec.vision.width, spec.vision.mlp_width) if spec.vision else ()),
    )
    if not host.kernels or has_draft or spec.stored_bits not in (None, 4, 8):
        return RunPath.SLOW
    if spec.architecture in ("smolvlm", "idefics3", "granitemoe"):
        return RunPath.SLOW if any(width % 32 for width in widths) else RunPath.KERNELS
    if spec.architecture in FAMILIES and (spec.experts or spec.stored_bits):
        return RunPath.MIXED
    return RunPath.SLOW


def estimate_footprint(config: RunConfig, draft_bytes: int = 0) -> MemoryFootprint:
    # The prefix cache keeps this size when compressed, and then holds a whole context as well as images.
    two_frames = 2 * config.context_bytes(_frame_tokens(config), None)
    return MemoryFootprint(
        runtime=_LIBRARIES_BYTES + _TOKENIZER_BYTES_PER_TOKEN * config.spec.vocabulary,
        weights=weight_bytes(config) + draft_bytes - (expert_bytes(config) if config.expert_cache else 0),
        working=_working_bytes(config),
        kv=config.context_bytes(config.context_tokens, config.kv),
        prefix_cache=max(two_frames, config.context_bytes(config.context_tokens // 2, None)),
        embeddings=EMBEDDINGS_BYTES,
        expert_cache=config.expert_cache or 0,
    )


def weight_bytes(config: RunConfig) -> int:
    """Returns the memory of all the model's weights, including experts that may be streamed."""
    spec, vision = config.spec, config.spec.vision.parameters if config.spec.vision else 0
    bits = config.bits or CPU_WEIGHT_BITS
    if config.path is RunPath.KERNELS:  # Unless streamed, weights are mapped and lookup tables stay unread.
        return quantized_bytes(spec.parameters - (0 if config.expert_cache else spec.lookup_parameters), bits)
    if config.path is RunPath.MIXED:
        vision_bits = CPU_WEIGHT_BITS if spec.stored_bits else bits
        return quantized_bytes(spec.text_parameters, bits) + quantized_bytes(vision, vision_bits)
    if config.path is RunPath.SLOW:  # Floats are widened to fp32.
        return spec.file_bytes + 2 * vision if spec.stored_bits else 4 * spec.parameters
    if spec.stored_bits or config.bits is None:
        return spec.file_bytes
    return quantized_bytes(spec.text_parameters, config.bits) + 2 * vision


def expert_bytes(config: RunConfig) -> int:
    """Returns the part of `weight_bytes` that can be streamed."""
    parameters = config.spec.experts.parameters if config.spec.experts else 0
    if config.bits:
        return quantized_bytes(parameters, config.bits)
    return parameters * (4 if config.path is RunPath.SLOW else 2)


def estimate_disk_read_s(config: RunConfig, host: HostResources) -> float:
    """Estimates the time that streaming adds to a frame, if the expert cache does no better than chance.

    Prefill needs every expert, and each generated token needs the active ones.
    """
    if not (config.expert_cache and (experts := config.spec.experts)):
        return 0
    passes = 1 + FRAME_TOKENS * experts.active / experts.count
    uncached_bytes = max(0, expert_bytes(config) - config.expert_cache)
    return passes * uncached_bytes / _DISK_BYTES_PER_SECOND[bool(host.gpu_bytes)]


def estimate_frame_s(config: RunConfig, host: HostResources) -> float:
    """Estimates the time to answer a short question about one image, to within a factor of two."""
    spec, speed = config.spec, _speed(config, host)
    token_flops = 2 * spec.active_parameters
    vision_flops = spec.vision.flops(config.image_side) if spec.vision else 0
    bits = config.bits or (32 if config.path is RunPath.SLOW else 16)
    token_s = max(
        quantized_bytes(spec.active_parameters, bits) / speed.bytes_per_second, token_flops / speed.flops
    )
    return (vision_flops + token_flops * _frame_tokens(config)) / speed.flops + FRAME_TOKENS * token_s


def _frame_tokens(config: RunConfig) -> int:
    return _QUESTION_TOKENS + (config.spec.vision.tokens(config.image_side) if config.spec.vision else 0)


def _working_bytes(config: RunConfig) -> int:
    vision = config.spec.vision
    activations = vision.patches(config.image_side) * vision.mlp_width if vision else 0
    if config.path is RunPath.KERNELS:  # The kernels reuse a few rows. MLX holds a whole layer's output.
        return 16 * activations + _streaming_bytes(config) // 16
    return 32 * activations + MLX_BUFFER_BYTES + _streaming_bytes(config)


def _streaming_bytes(config: RunConfig) -> int:
    """Returns streaming's extra memory: a prefill chunk's expert outputs, and on MLX one layer's experts."""
    if not (config.expert_cache and (experts := config.spec.experts)):
        return 0
    results = 8 * _STREAMED_CHUNK_TOKENS * experts.active * config.spec.width
    return results + (
        expert_bytes(config) // experts.layers if config.path in (RunPath.GPU, RunPath.SLOW) else 0
    )


def _speed(config: RunConfig, host: HostResources) -> _Speed:
    if config.path is RunPath.GPU:
        return _SLOWEST_MAC
    if config.path is RunPath.KERNELS and host.kernels:
        return _Speed(_THREAD_FLOPS[host.kernels] * host.threads, _CPU_BYTES_PER_SECOND)
    if config.path is RunPath.MIXED:
        return _Speed(_MIXED_FLOPS, _CPU_BYTES_PER_SECOND)
    flops = _MLX_QUANTIZED_FLOPS if config.bits else _BLAS_THREAD_FLOPS * host.threads
    return _Speed(flops, _CPU_BYTES_PER_SECOND)


def choose_kv_bits(config: RunConfig, setting: str, *, has_draft: bool) -> tuple[KvBits | None, str]:
    """Decides whether to compress the KV cache of `config`, and returns the widths and the reason."""
    uncompressed = "The key-value cache is not compressed"
    if setting == "off":
        return None, f"{uncompressed}, as you asked."
    if has_draft or config.spec.architecture not in FAMILIES:
        what = "a drafter" if has_draft else "this architecture"
        return None, f"{uncompressed}: mlx-vlm's own loop runs {what}."
    bits, tokens = parse_kv(setting) or AUTO_KV_BITS, config.context_tokens
    before, after = (config.context_bytes(tokens, each) for each in (None, bits))
    sizes = f"{tokens:,} tokens from {format_size(before)} to {format_size(after)}"
    if setting != "auto":
        return bits, f"TurboQuant at {bits} takes {sizes}."
    # A streamed model counts in full, so that the size of its expert cache never changes its answers.
    if before - after < MIN_KV_SAVING * estimate_footprint(replace(config, expert_cache=None)).total:
        is_hybrid = config.spec.recurrent_bytes or any(kind.window for kind in config.spec.attention)
        note = " Few of this model's layers keep a cache that grows." if is_hybrid else ""
        saving = f"taking {sizes} would save under {MIN_KV_SAVING:.0%} of the engine's memory"
        return None, f"{uncompressed}: {saving}.{note}"
    return bits, (
        f"TurboQuant takes {sizes}, at {bits}. The model's first load measures the widths that it needs, "
        "and wider ones shorten the context."
    )
