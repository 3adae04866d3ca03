"""Words how things look, and what they do, as one yes/no question for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from agent.language.visual_questions import question_from_description, with_article
from camera.types import Label


@dataclass(slots=True)
class DescribedObject:
    """One of the things that a sentence is about, such as "a tall man with a dog, not wearing a hat"."""

    labels: frozenset[Label]
    noun: str
    is_plain: bool = True
    """Whether the noun says no more than the labels do."""
    adjectives: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    negated: list[str] = field(default_factory=list)

    @property
    def has_look(self) -> bool:
        return bool(not self.is_plain or self.adjectives or self.details)

    def describe(self, details: Sequence[str] = ()) -> str:
        words = [self.noun, *self.adjectives] if self.noun == "something" else [*self.adjectives, self.noun]
        return " ".join([*words, *details])

    def describe_fully(self) -> str:
        return self.describe([*self.details, "not", *self.negated] if self.negated else self.details)


def word_condition(things: Sequence[DescribedObject], excepted_looks: Sequence[str]) -> tuple[str, bool]:
    """Returns the question, or "" if labels are enough, and whether a match is one that is answered no."""
    negated = [each.describe(each.negated) for each in things if each.negated]
    is_one_of_several_negated = bool(negated) and not excepted_looks and len(things) > 1
    if any(each.has_look for each in things) or is_one_of_several_negated:
        wanted = _either([each.describe_fully() for each in things]).replace("not with ", "without ")
        others = "".join(f", other than {with_article(each)}" for each in excepted_looks)
        return question_from_description(wanted + others), False
    if negated or excepted_looks:
        return question_from_description(_either([*negated, *excepted_looks])), True
    return "", False


def _either(looks: Sequence[str]) -> str:
    """Joins descriptions with "or". All but the first get the article that they have after "Is there"."""
    others = (question_from_description(each).split(" ", 2)[2].rstrip("?") for each in looks[1:])
    return " or ".join([looks[0], *others])
