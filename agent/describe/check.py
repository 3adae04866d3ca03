"""Checks who a sentence says was there against who was tracked."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from camera.activity import Track
from camera.labels import ANIMALS, TWO_WHEELERS, Label, family

NOUNS: dict[Label, str] = {
    Label.PERSON: "person/people man/men woman/women child/children boy girl kid lady/ladies guy baby/babies "
    "someone somebody individual pedestrian worker driver passenger rider teenager student player",
    Label.CAR: "car vehicle van suv sedan hatchback taxi jeep minivan",
    Label.TRUCK: "truck lorry/lorries pickup tractor",
    Label.BUS: "bus/buses",
    Label.BICYCLE: "bicycle bike cyclist",
    Label.MOTORCYCLE: "motorcycle motorbike scooter motorcyclist",
    Label.DOG: "dog puppy/puppies",
    Label.CAT: "cat kitten",
    Label.BIRD: "bird owl duck chicken pigeon",
    Label.ANIMAL: "animal creature",
}
SPECIES = (
    "fox/foxes deer bear horse cow sheep goat pig rabbit raccoon squirrel rat mouse/mice monkey wolf/wolves "
    "coyote lion tiger leopard elephant giraffe zebra kangaroo badger snake fish"
)
"""Animals that Gatepost has no label for, and so cannot confirm."""
UNFOUNDED = re.compile(
    r"\b(?:intruder|burglar|thief|thieves|suspect|suspicious|steal\w*|robb\w+|breaking in\w*|gun|rifle|pistol"
    r"|knife|sword|weapon|dead|drunk|crash\w*|accident|ghost|toy|statue|mannequin)s?\b"
)
"""Claims that would alarm or mislead an owner, and that no track can bear out."""
NUMBERS = {"two": 2, "pair": 2, "couple": 2, "three": 3, "several": 3, "group": 3, "four": 4, "many": 4}
NUMBERS |= {"five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}


@dataclass(frozen=True, slots=True)
class Mention:
    label: Label | None
    at_least: int
    is_parked: bool


def _vocabulary() -> Iterator[tuple[str, tuple[Label | None, bool]]]:
    for label, nouns in [*NOUNS.items(), (None, SPECIES)]:
        for noun in nouns.split():
            singular, _, plural = noun.partition("/")
            yield singular, (label, False)
            yield plural or f"{singular}s", (label, True)


VOCABULARY = dict(_vocabulary())
PLACES = re.compile(
    r"\b(?:car park|bus stop|bus lane|bike lane|bike path|pedestrian crossing|teddy bear)s?\b"
)


def agrees_with(sentence: str, tracks: Sequence[Track]) -> bool:
    """True if the sentence is about something that was tracked, and adds nobody who was not."""
    text = PLACES.sub("place", sentence.lower())
    if UNFOUNDED.search(text):
        return False
    is_about_a_track = False
    for mention in _mentions(text):
        fitting = [track for track in tracks if _fits(mention.label, track.label)]
        if mention.is_parked:
            # Parked vehicles are scenery, so they may be named. But what was tracked was not parked.
            if fitting:
                return False
        elif len(fitting) < mention.at_least:
            return False
        else:
            is_about_a_track = True
    return is_about_a_track


def _mentions(text: str) -> Iterator[Mention]:
    words = re.findall(r"[a-z]+|\d+", text)
    since = 0
    for index, word in enumerate(words):
        if word not in VOCABULARY:
            continue
        label, is_plural = VOCABULARY[word]
        leading, since = words[max(since, index - 3) : index], index + 1
        stated = [int(w) if w.isdigit() else NUMBERS.get(w, 0) for w in leading]
        at_least = max([2, *stated]) if is_plural else 1 + ("another" in leading)
        can_park = label is not None and label != Label.PERSON and label not in ANIMALS
        yield Mention(label, at_least, can_park and "parked" in words[max(index - 3, 0) : index + 4])


def _fits(said: Label | None, tracked: Label) -> bool:
    if said is None:
        return False
    if said == Label.PERSON and tracked in TWO_WHEELERS:
        return True
    if said in ANIMALS and said != Label.ANIMAL:
        return said == tracked
    return tracked in family(said)
