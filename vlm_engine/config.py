"""The options for running a model, and the architectures that the engine knows."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlm_engine.errors import ModelError

WEIGHT_BITS = (8, 4)
CPU_WEIGHT_BITS = 8
"""The width that weights are quantized to for the CPU kernels, unless the options give another."""
_MINIMUMS = {
    "expert_cache_bytes": 1,
    "picture_side": 1,
    "context_tokens": 2,
    "prefix_cache_bytes": 0,
    "context_bytes": 1,
}


class KvBits(NamedTuple):
    """The bit widths of a quantized KV cache."""

    keys: int
    values: int
    sensitive: tuple[int, ...] = ()
    """Layers that get more bits: 4, or 8 if they have 4 already. Only full-attention layers are numbered."""

    def __str__(self) -> str:
        widths = f"k{self.keys}v{self.values}"
        return f"{widths}+{','.join(map(str, self.sensitive))}" if self.sensitive else widths

    def widths(self, layers: int) -> tuple[tuple[int, int], ...]:
        """Returns the key and value bits of each of `layers` full-attention layers."""
        if any(layer >= layers for layer in self.sensitive):
            raise ModelError(f"kv is {self}, but the model's full-attention layers are 0 to {layers - 1}")
        minimum = 4 if min(self.keys, self.values) < 4 else 8
        normal, wide = (self.keys, self.values), (max(self.keys, minimum), max(self.values, minimum))
        return tuple(wide if layer in self.sensitive else normal for layer in range(layers))


def parse_kv(setting: str) -> KvBits | None:
    """Parses a setting such as "k4v3" or "k3v3+0,5". Returns None for "off" and "auto"."""
    if found := re.fullmatch(r"k([2348])v([2348])(?:\+([0-9]{1,4}(?:,[0-9]{1,4})*))?", setting):
        layers = {int(each) for each in found[3].split(",")} if found[3] else set()
        return KvBits(int(found[1]), int(found[2]), tuple(sorted(layers)))
    if setting not in ("off", "auto"):
        raise ModelError(
            f"kv must be off, auto, or widths of 2, 3, 4 or 8 bits such as k4v4, not {setting!r}"
        )
    return None


def normalize_kv(typed: str) -> str:
    """Checks a setting as a person typed it, and returns it in the form that `Options` takes."""
    parse_kv(setting := typed.strip().lower())
    return setting


@dataclass(frozen=True)
class MlxLimits:
    """Limits in bytes for MLX's allocator on a GPU. They apply to the whole process."""

    memory: int
    wired: int
    cache: int


@dataclass(frozen=True)
class Options:
    """How to run a model. The planner fills these in from a memory budget."""

    weight_bits: int | None = None
    """4 or 8, for a checkpoint that is not quantized. The default is 8 on the CPU, and as stored on MLX."""
    picture_side: int | None = None
    """An image with more pixels than a square of this side is shrunk to that many."""
    context_tokens: int | None = None
    """The limit on a prompt and its answer together, if that is less than the model's own limit."""
    prefix_cache_bytes: int = 128 * 10**6
    draft_model: str | None = None
    """A drafter for speculative decoding, by hub id or folder."""
    mlx_limits: MlxLimits | None = None
    kv: str = "off"
    """TurboQuant for the KV cache: "off", "auto", or widths such as "k4v3"."""
    context_bytes: int | None = None
    """The context is shortened so that its KV cache fits in this, at the widths that `kv` resolves to."""
    expert_cache_bytes: int | None = None
    """If set, a mixture's experts stay on disk, and at most this many bytes of them are in memory."""

    def __post_init__(self) -> None:
        parse_kv(self.kv)
        if self.weight_bits not in (None, *WEIGHT_BITS):
            raise ModelError(f"weight_bits must be 4 or 8, not {self.weight_bits}")
        for name, minimum in _MINIMUMS.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ModelError(f"{name} must be at least {minimum}, not {value}")


@dataclass(frozen=True)
class ModelCandidate:
    """A model to try, and the options to run it with."""

    model: str
    options: Options


@dataclass(frozen=True)
class ModelFamily:
    """An architecture whose prefill is tested to pause and resume, and what it needs for that."""

    trims_logits: bool = False
    """Whether it honours `logits_to_keep`. The others compute logits for every token that they are given."""
    uses_mrope: bool = False
    """With M-RoPE, an image takes fewer positions than tokens, which shifts everything after it."""


_QWEN = ModelFamily(trims_logits=True, uses_mrope=True)
# The keys are mlx-vlm's package names, which are a config's `model_type`.
# An entry here needs a tiny model in tests/vlm_engine/backends/test_mlx.py.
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
    """The name of the mlx-vlm package that implements a network."""
    return type(network).__module__.removeprefix("mlx_vlm.models.").partition(".")[0]
