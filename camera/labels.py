"""The kinds of thing that Gatepost tracks."""

from collections.abc import Mapping
from enum import StrEnum


class Label(StrEnum):
    PERSON = "person"
    CAR = "car"
    TRUCK = "truck"
    BUS = "bus"
    BICYCLE = "bicycle"
    MOTORCYCLE = "motorcycle"
    DOG = "dog"
    CAT = "cat"
    BIRD = "bird"
    ANIMAL = "animal"
    UNKNOWN = "unknown"
    """Something that moved like an object and could not be named."""


VEHICLES = frozenset({Label.CAR, Label.TRUCK, Label.BUS})
TWO_WHEELERS = frozenset({Label.BICYCLE, Label.MOTORCYCLE})
ANIMALS = frozenset({Label.DOG, Label.CAT, Label.BIRD, Label.ANIMAL})
LIVING = ANIMALS | {Label.PERSON}


def family(label: Label) -> frozenset[Label]:
    """The labels that models confuse with this one, itself included."""
    return next((kind for kind in (VEHICLES, TWO_WHEELERS, ANIMALS) if label in kind), frozenset({label}))


def is_rider_and_ride(first: Label, second: Label) -> bool:
    """Two things that rightly share one place."""
    return Label.PERSON in (first, second) and bool({first, second} & TWO_WHEELERS)


def elect(votes: Mapping[Label, float]) -> Label:
    """The most voted label of the most voted family."""

    def standing(label: Label) -> tuple[float, float]:
        return sum(votes.get(kin, 0.0) for kin in family(label)), votes[label]

    return max(votes, key=standing, default=Label.UNKNOWN)
