"""What streaming needs, and what it has cost."""

from __future__ import annotations

from dataclasses import astuple, dataclass

from vlm_engine.errors import ModelError


def check_cache_size(cache_bytes: int, layer_bytes: int) -> None:
    """A chunk of a prompt may need every expert of a layer at once."""
    if layer_bytes > cache_bytes:
        raise ModelError(
            f"An expert cache of {cache_bytes / 10**6:g} MB is too small: "
            f"it must hold one layer's experts, which take {-(-layer_bytes // 10**6)} MB"
        )


@dataclass(frozen=True)
class ExpertUse:
    """An expert that a layer needs counts once for each step, however many of the step's tokens pick it."""

    tokens: int = 0
    hits: int = 0
    """Those that were in the cache, and took no read."""
    prefetched: int = 0
    """Those whose read had begun on a guess."""
    misses: int = 0
    read_bytes: int = 0
    wasted_bytes: int = 0
    """The part of `read_bytes` that went on wrong guesses."""
    stalled_s: float = 0.0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.prefetched + self.misses)

    @property
    def bytes_per_token(self) -> float:
        return self.read_bytes / max(1, self.tokens)

    def figures(self) -> dict[str, float]:
        return {**vars(self), "hit_rate": self.hit_rate, "bytes_per_token": self.bytes_per_token}

    def __add__(self, other: ExpertUse) -> ExpertUse:
        return ExpertUse(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: ExpertUse) -> ExpertUse:
        return self + ExpertUse(*(-each for each in astuple(other)))
