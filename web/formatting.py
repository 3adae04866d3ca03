"""Short forms of lengths, sizes, days and labels, for cards and lists."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date, datetime

from agent.language.vocabulary import KIND_OF_LABEL
from agent.schemas import Track
from camera.types import Label


def plural(label: Label) -> str:
    return KIND_OF_LABEL[label].many


def count_labels(labels: Iterable[Label]) -> list[str]:
    """Such as ["2 people", "dog"], the commonest first."""
    counts = Counter(labels).most_common()
    return [str(label) if count == 1 else f"{count} {plural(label)}" for label, count in counts]


def name_places(tracks: Sequence[Track]) -> list[str]:
    """Such as ["porch, 12 s", "gate: 2 in, 1 out"]. A zone's time is its longest visitor's."""
    dwell_s: dict[str, float] = {}
    crossings: dict[str, Counter[str]] = {}
    for track in tracks:
        for zone in dict.fromkeys(stay.zone for stay in track.zones):
            spent_s = sum(stay.dwell_seconds for stay in track.zones if stay.zone == zone)
            dwell_s[zone] = max(dwell_s.get(zone, 0), spent_s)
        for crossing in track.crossings:
            crossings.setdefault(crossing.line, Counter())[crossing.direction] += 1
    return [f"{zone}, {length(seconds)}" for zone, seconds in dwell_s.items()] + [
        f"{line}: " + ", ".join(f"{count} {way}" for way, count in sorted(ways.items()))
        for line, ways in crossings.items()
    ]


def length(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 1), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def size(num_bytes: float) -> str:
    if num_bytes >= 10**12:
        return f"{num_bytes / 10**12:,.1f} TB"
    return f"{num_bytes / 10**9:,.1f} GB" if num_bytes >= 10**9 else f"{num_bytes / 10**6:,.0f} MB"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (not text.endswith((".", "?", "!")))


def counted(count: int, one: str) -> str:
    return f"{count:,} {one}{'s' * (count != 1)}"


def day_name(day: date, today: date) -> str:
    full = f"{day:%A} {day.day} {day:%B}{f' {day.year}' * (day.year != today.year)}"
    return {0: "Today", 1: "Yesterday"}.get((today - day).days, full)


def moment(at: datetime, today: date) -> str:
    """Such as "Today 14:05" or "Tue 3 Mar 14:05"."""
    short = f"{at:%a} {at.day} {at:%b}{f' {at.year}' * (at.year != today.year)}"
    names = {-1: "Tomorrow", 0: "Today", 1: "Yesterday"}
    return f"{names.get((today - at.date()).days, short)} {at:%H:%M}"
