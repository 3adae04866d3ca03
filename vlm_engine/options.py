"""How a model is to be run. The planner fills these in from a memory budget."""

from dataclasses import dataclass

from vlm_engine.errors import ModelError

WEIGHT_BITS = (8, 4)


@dataclass(frozen=True)
class MlxLimits:
    """Bytes, for MLX's allocator on a GPU. They bind the whole process."""

    memory: int
    wired: int
    cache: int


@dataclass(frozen=True)
class Options:
    weight_bits: int | None = None
    """4 or 8, for a checkpoint that is not quantized. Left out: 8 on the CPU path, and as stored on MLX."""
    picture_side: int | None = None
    """A picture with more pixels than a square of this side is shrunk to that many."""
    context_tokens: int | None = None
    """The most that a prompt and its answer may add up to, if that is less than the model's own limit."""
    prefix_cache_bytes: int = 128 * 10**6
    draft_model: str | None = None
    """A drafter for speculative decoding, by hub id or folder."""
    mlx_limits: MlxLimits | None = None

    def __post_init__(self) -> None:
        if self.weight_bits not in (None, *WEIGHT_BITS):
            raise ModelError(f"weight_bits must be 4 or 8, not {self.weight_bits}")
        for name, least in (("picture_side", 1), ("context_tokens", 2), ("prefix_cache_bytes", 0)):
            if (value := getattr(self, name)) is not None and value < least:
                raise ModelError(f"{name} must be at least {least}, not {value}")


@dataclass(frozen=True)
class Candidate:
    model: str
    options: Options
