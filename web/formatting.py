"""Describes tracks and figures in a few words, for the dashboard and the command line's lists."""

from collections import Counter
from collections.abc import Iterable, Sequence

from agent.language.vocabulary import KIND_OF_LABEL
from agent.schemas import Figure, Track
from camera.types import Label
from common.text import format_duration


def plural(label: Label) -> str:
    return KIND_OF_LABEL[label].many


def count_labels(labels: Iterable[Label]) -> list[str]:
    """Returns a list such as ["2 people", "dog"], the most common first."""
    counts = Counter(labels).most_common()
    return [str(label) if count == 1 else f"{count} {plural(label)}" for label, count in counts]


def describe_places(tracks: Sequence[Track]) -> list[str]:
    """Returns a list such as ["porch, 12 s", "gate: 2 in, 1 out"]. A zone gets its longest dwell time."""
    dwell_s: dict[str, float] = {}
    crossings: dict[str, Counter[str]] = {}
    for track in tracks:
        for zone in dict.fromkeys(visit.zone for visit in track.zones):
            spent_s = sum(visit.dwell_seconds for visit in track.zones if visit.zone == zone)
            dwell_s[zone] = max(dwell_s.get(zone, 0), spent_s)
        for crossing in track.crossings:
            crossings.setdefault(crossing.line, Counter())[crossing.direction] += 1
    return [f"{zone}, {format_length(seconds)}" for zone, seconds in dwell_s.items()] + [
        f"{line}: " + ", ".join(f"{count} {direction}" for direction, count in sorted(directions.items()))
        for line, directions in crossings.items()
    ]


def format_length(seconds: float) -> str:
    """Formats the length of an event or a visit, which is shown as at least one second."""
    return format_duration(max(seconds, 1))


def figure_size(figure: Figure) -> float:
    """Returns the number that a figure's bar stands for."""
    return next(size for size in (figure.seconds, figure.value, figure.count) if size is not None)


def format_figure(figure: Figure) -> str:
    if figure.watched == "none":
        return "Not watched"
    if figure.seconds is not None:
        return format_duration(figure.seconds)
    return f"{figure_size(figure):,.1f}".removesuffix(".0")
