"""Decides whether a plan compresses the key-value cache."""

from dataclasses import replace

from vlm_engine.families import FAMILIES
from vlm_engine.options import KvBits, read_kv
from vlm_engine.planning.costs import MB, Setup, footprint

EXPECTED = KvBits(4, 4)
"""What "auto" is planned at, since only a loaded model can be calibrated."""
LEAST_SAVING = 0.05
"""Of the engine's memory. Less is not worth any change in the answers."""


def decide(setup: Setup, wish: str, *, drafts: bool) -> tuple[KvBits | None, str]:
    """The widths to plan for, if any, and a sentence that says why. `setup` is uncompressed."""
    plain = "The key-value cache is not compressed"
    if wish == "off":
        return None, f"{plain}, as you asked."
    if drafts or setup.shape.architecture not in FAMILIES:
        return None, f"{plain}: mlx-vlm's own loop runs {'a drafter' if drafts else 'this architecture'}."
    bits, tokens = read_kv(wish) or EXPECTED, setup.context_tokens
    before, after = (setup.context_bytes(tokens, each) for each in (None, bits))
    sizes = f"{tokens:,} tokens from {before / MB:,.0f} MB to {after / MB:,.0f}"
    if wish != "auto":
        return bits, f"TurboQuant at {bits} takes {sizes}."
    # A streamed model counts whole, so that the size of its cache of experts never changes its answers.
    if before - after < LEAST_SAVING * footprint(replace(setup, expert_cache=None)).total:
        is_hybrid = setup.shape.recurrent_bytes or any(kind.window for kind in setup.shape.attention)
        few = " Few of this model's layers keep a cache that grows." if is_hybrid else ""
        return (
            None,
            f"{plain}: taking {sizes} would save under {LEAST_SAVING:.0%} of the engine's memory.{few}",
        )
    return bits, (
        f"TurboQuant takes {sizes}, at {bits}. The model's first load measures the widths that it needs, "
        "and wider ones shorten the context."
    )
