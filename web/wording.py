"""Short forms of lengths and labels, for cards and lists."""

from collections import Counter
from collections.abc import Iterable

from agent.vocabulary import KIND_OF_LABEL
from camera.labels import Label


def plural(label: Label) -> str:
    return KIND_OF_LABEL[label].many


def count_labels(labels: Iterable[Label]) -> list[str]:
    """Such as ["2 people", "dog"], the commonest first."""
    counts = Counter(labels).most_common()
    return [str(label) if count == 1 else f"{count} {plural(label)}" for label, count in counts]


def length(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 1), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
