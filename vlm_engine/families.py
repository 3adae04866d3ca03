"""The architectures that are proved to stop and resume mid-prompt, and what each needs for that."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    trims_logits: bool = False
    """It honours `logits_to_keep`. The others project every token that they are given onto the vocabulary."""
    grid_positions: bool = False
    """M-RoPE: a picture takes fewer positions than tokens, which shifts all that follows it."""


_QWEN = Family(trims_logits=True, grid_positions=True)
# By mlx-vlm's package, which is a config's model_type.
# An entry here needs a tiny model in tests/vlm_engine/test_families.py.
FAMILIES = {
    "gemma4": Family(trims_logits=True),
    "granitemoe": Family(),
    "idefics3": Family(),
    "llama": Family(),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "smolvlm": Family(),
}


def find_family(network: Any) -> Family | None:
    return FAMILIES.get(package_of(network))


def package_of(network: Any) -> str:
    return type(network).__module__.removeprefix("mlx_vlm.models.").partition(".")[0]
