"""Which parts of a window a camera's footage leaves out."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from agent.ask.query import Span

# Recorders name their files to the second, so those that follow one another seldom meet exactly.
SEAM = timedelta(seconds=1)


@dataclass(frozen=True, slots=True)
class Hole:
    camera: str
    span: Span
    recorded: bool
    """There is footage of it, which is not analysed yet."""


def holes_in(window: Span, camera: str, recorded: Iterable[Span], analysed: Iterable[Span]) -> list[Hole]:
    """In order of time."""
    unwatched = uncovered(window, recorded)
    holes = [Hole(camera, span, recorded=False) for span in unwatched]
    holes += [Hole(camera, span, recorded=True) for span in uncovered(window, [*analysed, *unwatched])]
    kept = (hole for hole in holes if hole.span.end - hole.span.start > SEAM or hole.span == window)
    return sorted(kept, key=lambda hole: hole.span)


def uncovered(window: Span, spans: Iterable[Span]) -> list[Span]:
    left, reached = [], window.start
    for span in sorted(spans):
        if span.start < min(span.end, window.end):
            if span.start > reached:
                left.append(Span(reached, span.start))
            reached = max(reached, span.end)
    if reached < window.end:
        left.append(Span(reached, window.end))
    return left
