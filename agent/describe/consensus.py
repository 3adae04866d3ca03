"""Keeps the part of an action that two views agree on."""

from collections.abc import Sequence
from itertools import combinations

EVERYDAY = frozenset({"standing", "walking", "driving", "moving"})
"""One view is enough for these. Anything more remarkable must be seen in two."""
SYNONYMS = {"sweeping": "cleaning", "mopping": "cleaning", "laying": "lying", "sleeping": "lying"}


def verb_of(action: str) -> str:
    verb = action.split()[0]
    return SYNONYMS.get(verb, verb)


def is_settled(actions: Sequence[str]) -> bool:
    """Whether another view could add nothing: the best view, which came first, has been borne out."""
    return any(verb_of(action) == verb_of(actions[0]) for action in actions[1:])


def agree(actions: Sequence[str]) -> str | None:
    """The most telling action seen twice, else an everyday verb. Its object stays only if named twice too."""
    pairs = [(a, b) for a, b in combinations(actions, 2) if verb_of(a) == verb_of(b)]
    whole = [min(a, b, key=len) for a, b in pairs if a.split()[-1] == b.split()[-1]]
    bare = [verb for verb in map(verb_of, [*(a for a, _ in pairs), *actions]) if verb in EVERYDAY]
    return min([*whole, *bare], key=lambda action: verb_of(action) in EVERYDAY, default=None)
