"""Checks what the model says against the tracks."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from agent.describe.subjects import Subject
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
    """True if the sentence names nobody who was not tracked, and makes no alarming claim."""
    text = PLACES.sub("place", sentence.lower())
    if UNFOUNDED.search(text):
        return False
    named: Counter[Label | None] = Counter()
    for label, at_least in _mentions(text):
        named[label] += at_least
    return all(sum(_fits(label, track.label) for track in tracks) >= count for label, count in named.items())


def fits_movement(verb: str, subject: Subject, at_s: float) -> bool:
    """Whether the track's speed and outline at that moment leave room for what the verb says."""
    if verb in ("sitting", "lying") and subject.is_upright(at_s):
        return False
    if verb in ("standing", "sitting", "lying", "resting"):
        return not subject.is_brisk(at_s)
    return True


def _mentions(text: str) -> Iterator[tuple[Label | None, int]]:
    """Each kind of thing named, and how many of it at least. Parked vehicles are scenery."""
    words = re.findall(r"[a-z]+", text)
    for index, word in enumerate(words):
        leading = words[max(index - 2, 0) : index]
        if word in VOCABULARY and "parked" not in leading:
            label, is_plural = VOCABULARY[word]
            yield label, max(2, *(NUMBERS.get(w, 0) for w in ["", *leading])) if is_plural else 1


def _fits(said: Label | None, tracked: Label) -> bool:
    if said is None:
        return False
    if said == Label.PERSON and tracked in TWO_WHEELERS:
        return True
    if said in ANIMALS and said != Label.ANIMAL:
        return said == tracked
    return tracked in family(said)
