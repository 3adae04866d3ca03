"""The options for running a model, and the architectures that the engine knows."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlm_engine.errors import ModelError

WEIGHT_BITS = (8, 4)
CPU_WEIGHT_BITS = 8
"""What the kernels round weights to, unless they are told."""
_MINIMUMS = {
    "expert_cache_bytes": 1,
    "picture_side": 1,
    "context_tokens": 2,
    "prefix_cache_bytes": 0,
    "context_bytes": 1,
}

# MERGED
# How a model is to be run. The planner fills these in from a memory budget.


class KvBits(NamedTuple):
    keys: int
    values: int
    sensitive: tuple[int, ...] = ()
    """Layers that get more: 4 bits, or 8 if they have 4 already. Only full-attention layers are counted."""

    def __str__(self) -> str:
        return f"k{self.keys}v{self.values}" + "+" * bool(self.sensitive) + ",".join(map(str, self.sensitive))

    def widths(self, layers: int) -> tuple[tuple[int, int], ...]:
        if any(layer >= layers for layer in self.sensitive):
            raise ModelError(f"kv is {self}, but the model's full-attention layers are 0 to {layers - 1}")
        least = 4 if min(self.keys, self.values) < 4 else 8
        usual, wide = (self.keys, self.values), (max(self.keys, least), max(self.values, least))
        return tuple(wide if layer in self.sensitive else usual for layer in range(layers))


def parse_kv(setting: str) -> KvBits | None:
    """The widths that a setting names. "off" and "auto" name none."""
    if found := re.fullmatch(r"k([2348])v([2348])(?:\+([0-9]{1,4}(?:,[0-9]{1,4})*))?", setting):
        layers = {int(each) for each in found[3].split(",")} if found[3] else set()
        return KvBits(int(found[1]), int(found[2]), tuple(sorted(layers)))
    if setting not in ("off", "auto"):
        raise ModelError(
            f"kv must be off, auto, or widths of 2, 3, 4 or 8 bits such as k4v4, not {setting!r}"
        )
    return None


def normalize_kv(typed: str) -> str:
    """A setting as a person typed it, in the spelling that `Options` takes."""
    parse_kv(setting := typed.strip().lower())
    return setting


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
    kv: str = "off"
    """TurboQuant for the key-value cache: "off", "auto", or widths such as "k4v3"."""
    context_bytes: int | None = None
    """The context is shortened to fit in this many, at the widths that `kv` turns out to mean."""
    expert_cache_bytes: int | None = None
    """With this, a mixture's experts stay on disk, and no more of them than this are in memory."""

    def __post_init__(self) -> None:
        parse_kv(self.kv)
        if self.weight_bits not in (None, *WEIGHT_BITS):
            raise ModelError(f"weight_bits must be 4 or 8, not {self.weight_bits}")
        for name, least in _MINIMUMS.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise ModelError(f"{name} must be at least {least}, not {value}")


@dataclass(frozen=True)
class ModelCandidate:
    model: str
    options: Options


# MERGED
# The architectures that are proved to stop and resume mid-prompt, and what each needs for that.


@dataclass(frozen=True)
class ModelFamily:
    trims_logits: bool = False
    """It honours `logits_to_keep`. The others project every token that they are given onto the vocabulary."""
    grid_positions: bool = False
    """M-RoPE: a picture takes fewer positions than tokens, which shifts all that follows it."""


_QWEN = ModelFamily(trims_logits=True, grid_positions=True)
# By mlx-vlm's package, which is a config's model_type.
# An entry here needs a tiny model in tests/vlm_engine/test_families.py.
FAMILIES = {
    "gemma4": ModelFamily(trims_logits=True),
    "granitemoe": ModelFamily(),
    "idefics3": ModelFamily(),
    "llama": ModelFamily(),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "smolvlm": ModelFamily(),
}


def find_family(network: Any) -> ModelFamily | None:
    return FAMILIES.get(model_type_of(network))


def model_type_of(network: Any) -> str:
    return type(network).__module__.removeprefix("mlx_vlm.models.").partition(".")[0]
