"""The words for the kinds of object that are tracked."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from agent.times import Span
from camera.types import ANIMALS, TWO_WHEELERS, VEHICLES, Label

# MERGED
# The words that owners use for the things that are tracked.


@dataclass(frozen=True, slots=True)
class ObjectKind:
    """A kind of thing that can be counted, and the labels that it covers."""

    one: str
    many: str
    labels: frozenset[Label]

    def format_count(self, count: int) -> str:
        return f"{count:,} {self.one if count == 1 else self.many}"


def _kind(label: Label, many: str, one: str | None = None) -> ObjectKind:
    return ObjectKind(one or label.value, many, frozenset({label}))


KIND_OF_LABEL = {
    Label.PERSON: _kind(Label.PERSON, "people"),
    Label.CAR: _kind(Label.CAR, "cars"),
    Label.TRUCK: _kind(Label.TRUCK, "trucks"),
    Label.BUS: _kind(Label.BUS, "buses"),
    Label.BICYCLE: _kind(Label.BICYCLE, "bicycles"),
    Label.MOTORCYCLE: _kind(Label.MOTORCYCLE, "motorcycles"),
    Label.DOG: _kind(Label.DOG, "dogs"),
    Label.CAT: _kind(Label.CAT, "cats"),
    Label.BIRD: _kind(Label.BIRD, "birds"),
    Label.ANIMAL: _kind(Label.ANIMAL, "unidentified animals", "unidentified animal"),
    Label.UNKNOWN: _kind(Label.UNKNOWN, "unidentified objects", "unidentified object"),
}

_SYNONYMS = {
    KIND_OF_LABEL[Label.PERSON]: (
        "persons ppl human humans visitor visitors guest guests anyone anybody someone somebody"
    ),
    KIND_OF_LABEL[Label.CAR]: "automobile automobiles",
    KIND_OF_LABEL[Label.TRUCK]: "lorry lorries",
    KIND_OF_LABEL[Label.BUS]: "busses",
    KIND_OF_LABEL[Label.BICYCLE]: "cyclist cyclists",
    KIND_OF_LABEL[Label.MOTORCYCLE]: "motorbike motorbikes",
    KIND_OF_LABEL[Label.DOG]: "",
    KIND_OF_LABEL[Label.CAT]: "",
    KIND_OF_LABEL[Label.BIRD]: "",
    ObjectKind("vehicle", "vehicles", VEHICLES | {Label.MOTORCYCLE}): "",
    ObjectKind("bike", "bikes", TWO_WHEELERS): "",
    ObjectKind("animal", "animals", ANIMALS): "creature creatures",
}
KIND_OF_WORD = {
    word: kind for kind, others in _SYNONYMS.items() for word in (kind.one, kind.many, *others.split())
}
_NARROWER = {
    KIND_OF_LABEL[Label.PERSON]: (
        "man/men woman/women lady/ladies boy girl child/children kid teenager toddler baby/babies pedestrian "
        "walker jogger runner worker adult"
    ),
    ObjectKind(
        "vehicle", "vehicles", VEHICLES
    ): "van suv pickup taxi sedan hatchback minivan jeep tractor ambulance",
    KIND_OF_WORD["animal"]: (
        "fox/foxes deer/deer raccoon squirrel coyote bear rabbit rat hedgehog badger possum skunk "
        "puppy/puppies "
        "kitten pet horse"
    ),
}
SUBTYPE_WORDS = {
    word: (one, kind)
    for kind, entries in _NARROWER.items()
    for one, _, many in (entry.partition("/") for entry in entries.split())
    for word in (one, many or f"{one}s")
}
"""Words that say more than a label knows, with their singular and the kind among which to look."""


def one_of(words: Iterable[str] | str) -> str:
    """A pattern for any of them, which tries the longest first. In a string, commas part them."""
    listed = [each.strip() for each in words.split(",")] if isinstance(words, str) else words
    return f"(?:{'|'.join(sorted(listed, key=len, reverse=True))})"


def split_words(text: str) -> list[str]:
    """In lower case, without punctuation; "what's" is one word."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return re.findall(r"[^\W_]+", re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", folded))


# MERGED
# Times, lengths and tallies, in words.


EVENTS = ObjectKind("event", "events", frozenset())


def listed(items: Sequence[str], joint: str = "and") -> str:
    return f"{', '.join(items[:-1])} {joint} {items[-1]}" if len(items) > 1 else items[0]


def format_counts(tracks: Mapping[Label, int]) -> str:
    return listed([KIND_OF_LABEL[label].format_count(tracks[label]) for label in Label if label in tracks])


def format_span(span: Span, zone: tzinfo) -> str:
    start, end = span.start.astimezone(zone), span.end.astimezone(zone)
    first_zone = f" {start:%Z}" if start.utcoffset() != end.utcoffset() else ""
    last_day = f"{day(end)} " if start.date() != end.date() else ""
    return f"from {day(start)} {clock(start)}{first_zone} to {last_day}{clock(end)} {end:%Z}"


def moment(at: datetime, zone: tzinfo) -> str:
    return f"{day(at.astimezone(zone))} {clock(at.astimezone(zone))}"


def day(at: datetime) -> str:
    return f"{at:%a} {at.day} {at:%b %Y}"


def clock(at: datetime) -> str:
    return f"{at:%H:%M:%S}".removesuffix(":00")


def length(span: timedelta) -> str:
    """In its two largest units."""
    left, parts = round(span.total_seconds()), list[tuple[int, str]]()
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        count, left = divmod(left, size)
        parts += [(count, unit)] * bool(count or parts)
    return " ".join(f"{count} {unit}" for count, unit in parts[:2] if count) or "under a second"
