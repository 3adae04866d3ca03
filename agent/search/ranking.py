"""How the evidence of pictures and of words becomes one order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agent.store.sieve import Ids


@dataclass(frozen=True, slots=True)
class TermHits:
    num_events: int
    """How many events in the whole store have the term."""
    ids: Ids
    """Those of them that pass the search's filters."""


def word_scores(terms: Sequence[TermHits], num_events: int) -> tuple[Ids, NDArray[np.float64]]:
    """Events, and the share of the search that each event's text matches, with rare words counting for more.

    A word that no event has counts most, so "person in a red coat" is hardly matched by "person" alone.
    """
    weights = [math.log(1 + (num_events - term.num_events + 0.5) / (term.num_events + 0.5)) for term in terms]
    ids, places = np.unique(
        np.concatenate([np.empty(0, np.int64), *(t.ids for t in terms)]), return_inverse=True
    )
    each = np.repeat(weights, [len(term.ids) for term in terms]) if terms else np.empty(0)
    return ids, np.bincount(places, each, len(ids)) / (sum(weights) or 1)


def fuse(cosines: Mapping[int, float], words: Mapping[int, float]) -> list[int]:
    """Event ids, best first, with pictures and words weighing the same; the later stored wins a tie.

    Cosines only rank, so they are stretched to run from 0 to 1. An event whose pictures are not
    embedded yet is taken at its words.
    """
    low, high = min(cosines.values(), default=0.0), max(cosines.values(), default=0.0)

    def score(event_id: int) -> tuple[float, int]:
        by_words = words.get(event_id, 0.0)
        by_pictures = (
            (cosines[event_id] - low) / (high - low) if event_id in cosines and high > low else by_words
        )
        return by_pictures + by_words, event_id

    return sorted({*cosines, *words}, key=score, reverse=True)
