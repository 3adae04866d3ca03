"""Asks the model narrow questions about several views, and builds sentences from what holds up.

Asked for a free caption, a small model invents drivers, ages and motives. So the tracks say who was there,
and the model supplies only how they looked and what they did.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agent.describe.check import agrees_with, fits_movement
from agent.describe.consensus import agree, is_settled, verb_of
from agent.describe.plain import one, sentence_from_tracks, what_it_did
from agent.describe.subjects import Subject, find_subjects, is_monochrome
from agent.describe.tidy import action_in, clothing_in, colour_in
from camera.activity import Activity, Picture
from camera.labels import VEHICLES, Label

log = logging.getLogger(__name__)

Captioner = Callable[[Sequence[str], bytes, int], Sequence[str]]
"""Takes prompts, a JPEG picture and a limit on tokens, and returns the model's raw reply to each."""

DOING = "In one short sentence, what is the {} doing?"
WEARING = "What is the person wearing? Answer in one short sentence."
COLOUR = "What color is the {}? Answer in one word."
MAX_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Description:
    text: str
    by_model: bool
    """False when nothing that the model said held up, so that the text comes from the tracks alone."""


def describe(activity: Activity, caption: Captioner) -> Description:
    plain = sentence_from_tracks(activity.tracks)
    subjects = find_subjects(activity) if activity.frames else []
    chosen = subjects if len(subjects) <= 2 else subjects[:1]
    interviews = [_Interview(subject, activity, caption) for subject in chosen]
    sentences = [interview.sentence() for interview in interviews]
    if len(subjects) > len(set(sentences)):
        sentences = [plain, sentences[0]]
    elif len(subjects) == 1 and (ending := interviews[0].ending()):
        sentences.append(ending)
    if not any(interview.has_helped for interview in interviews):
        return Description(plain, by_model=False)
    return Description(" ".join(sentences), by_model=True)


class _Interview:
    """The questions about one subject.

    Each picture is sent once, with all its questions. A second sending might or might not find it in an
    engine's cache, and the reply, and so the description, would depend on which worker took it.
    """

    def __init__(self, subject: Subject, activity: Activity, caption: Captioner) -> None:
        self._subject, self._track = subject, subject.track
        self._activity, self._caption = activity, caption
        self._doing = DOING.format(subject.track.label)
        self._replies: dict[tuple[str, Picture], str] = {}
        self.has_helped = False

    def sentence(self) -> str:
        who, action = self._who(), self._action()
        if action and " " in action:
            did = f"was {action}"
        else:
            did = what_it_did(self._track, action, self._subject.ride)
        return f"{who[0].upper()}{who[1:]} {did}."

    def ending(self) -> str | None:
        """What became of someone who went down, if the model sees it too."""
        if not self._subject.went_down:
            return None
        last = max(self._activity.frames, key=lambda frame: frame.at_s)
        action = self._action_at(last)
        if action is None or verb_of(action) not in ("lying", "falling", "crawling"):
            return None
        self.has_helped = True
        return f"They ended up {' '.join([verb_of(action), *action.split()[1:]])}."

    def _who(self) -> str:
        label, crops = self._track.label, self._track.crops
        if crops and not is_monochrome(self._activity.frames[0]):
            if label == Label.PERSON and (clothing := self._looks(WEARING, clothing_in)):
                self.has_helped = True
                return f"a person in {clothing}"
            if label in VEHICLES and (colour := self._looks(COLOUR.format(label), colour_in)):
                self.has_helped = True
                return one(f"{colour} {label}")
        return one(label)

    def _looks(self, question: str, read: Callable[[str], str | None]) -> str | None:
        best = self._track.crops[0]
        self._send([question, self._doing], best)
        return self._ask(question, best, read)

    def _action(self) -> str | None:
        if self._track.label == Label.UNKNOWN:
            return None
        # Whole frames show what a crop cuts off, but would leave the model to choose among several subjects.
        crops, frames = self._track.crops, self._activity.frames if len(self._activity.tracks) == 1 else ()
        fresh = [frame for frame in frames if all(abs(frame.at_s - crop.at_s) >= 1 for crop in crops)]
        seen: list[str] = []
        for picture in (*crops[:2], *fresh[:1], *crops[2:]):
            if not is_settled(seen) and (action := self._action_at(picture)):
                seen.append(action)
        agreed = agree(seen)
        self.has_helped |= agreed is not None
        return agreed

    def _action_at(self, picture: Picture) -> str | None:
        action = self._ask(self._doing, picture, action_in)
        return action if action and fits_movement(verb_of(action), self._subject, picture.at_s) else None

    def _ask(self, question: str, picture: Picture, read: Callable[[str], str | None]) -> str | None:
        if (question, picture) not in self._replies:
            self._send([question], picture)
        reply = self._replies[question, picture]
        phrase = read(reply)
        is_true = phrase is not None and agrees_with(f"{self._track.label} {phrase}", self._activity.tracks)
        log.debug("At %.1f s, %r: %r%s", picture.at_s, question, reply, "" if is_true else " (set aside)")
        return phrase if is_true else None

    def _send(self, questions: Sequence[str], picture: Picture) -> None:
        for question, reply in zip(
            questions, self._caption(questions, picture.jpeg, MAX_TOKENS), strict=True
        ):
            self._replies[question, picture] = reply
