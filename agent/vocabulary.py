"""The words that owners use for the things that are tracked."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from camera.labels import ANIMALS, TWO_WHEELERS, VEHICLES, Label


@dataclass(frozen=True, slots=True)
class Kind:
    """A kind of thing that can be counted, and the labels that it covers."""

    one: str
    many: str
    labels: frozenset[Label]

    def counted(self, count: int) -> str:
        return f"{count:,} {self.one if count == 1 else self.many}"


def _kind(label: Label, many: str, one: str | None = None) -> Kind:
    return Kind(one or label.value, many, frozenset({label}))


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
    Kind("vehicle", "vehicles", VEHICLES | {Label.MOTORCYCLE}): "",
    Kind("bike", "bikes", TWO_WHEELERS): "",
    Kind("animal", "animals", ANIMALS): "creature creatures",
}
KIND_OF_WORD = {
    word: kind for kind, others in _SYNONYMS.items() for word in (kind.one, kind.many, *others.split())
}
_NARROWER = {
    KIND_OF_LABEL[Label.PERSON]: (
        "man/men woman/women lady/ladies boy girl child/children kid teenager toddler baby/babies pedestrian "
        "walker jogger runner worker adult"
    ),
    Kind(
        "vehicle", "vehicles", VEHICLES
    ): "van suv pickup taxi sedan hatchback minivan jeep tractor ambulance",
    KIND_OF_WORD["animal"]: (
        "fox/foxes deer/deer raccoon squirrel coyote bear rabbit rat hedgehog badger possum skunk "
        "puppy/puppies "
        "kitten pet horse"
    ),
}
NARROWER = {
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
