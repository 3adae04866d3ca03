"""The words for the kinds of object that are tracked."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from camera.types import ANIMALS, TWO_WHEELERS, VEHICLES, Label
from common.text import format_count, format_list


@dataclass(frozen=True, slots=True)
class ObjectKind:
    """A kind of object that can be counted: its singular, its plural and the labels that it covers."""

    one: str
    many: str
    labels: frozenset[Label]

    def format_count(self, count: int) -> str:
        return format_count(count, self.one, self.many)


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
_SUBTYPES = {
    KIND_OF_LABEL[Label.PERSON]: (
        "man/men woman/women lady/ladies boy girl child/children kid teenager toddler baby/babies pedestrian "
        "walker jogger runner worker adult"
    ),
    ObjectKind("vehicle", "vehicles", VEHICLES): (
        "van suv pickup taxi sedan hatchback minivan jeep tractor ambulance"
    ),
    KIND_OF_WORD["animal"]: (
        "fox/foxes deer/deer raccoon squirrel coyote bear rabbit rat hedgehog badger possum skunk "
        "puppy/puppies kitten pet horse"
    ),
}
SUBTYPE_WORDS = {
    word: (one, kind)
    for kind, entries in _SUBTYPES.items()
    for one, _, many in (entry.partition("/") for entry in entries.split())
    for word in (one, many or f"{one}s")
}
"""Words more specific than a label, such as "van", with their singular and the kind to search."""


def one_of(words: Iterable[str] | str) -> str:
    """Returns a regex that matches any of the words, longest first. A string is split at commas."""
    listed = [each.strip() for each in words.split(",")] if isinstance(words, str) else words
    return f"(?:{'|'.join(sorted(listed, key=len, reverse=True))})"


def split_words(text: str) -> list[str]:
    """Splits text into lower-case words without punctuation. "What's" is one word."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return re.findall(r"[^\W_]+", re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", folded))


EVENTS = ObjectKind("event", "events", frozenset())


def format_counts(tracks: Mapping[Label, int]) -> str:
    """Formats counts by label, such as "2 people and 1 car"."""
    return format_list(
        [KIND_OF_LABEL[label].format_count(tracks[label]) for label in Label if label in tracks]
    )
