"""What streaming has cost."""

from __future__ import annotations

from dataclasses import astuple, dataclass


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
