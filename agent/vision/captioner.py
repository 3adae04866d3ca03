"""Writes the description of an event."""

import io
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from PIL import Image

from agent.inference.requests import GenerateEach, InferenceClient
from agent.language.visual_questions import with_article
from agent.language.vocabulary import KIND_OF_LABEL
from agent.vision.grounding import (
    agreed_action,
    agrees_with_tracks,
    extract_action,
    extract_clothing,
    extract_colour,
    is_settled,
    verb_of,
)
from camera.types import TWO_WHEELERS, VEHICLES, DetectedEvent, Label, Snapshot, TrackedObject, TrackPoint

# MERGED
# One or two true, plain sentences about an activity.


log = logging.getLogger(__name__)

Captioner = Callable[[Sequence[str], bytes, int], Sequence[str]]
"""Takes prompts, a JPEG picture and a limit on tokens, and returns the model's raw reply to each."""

ACTION_PROMPT = "In one short sentence, what is the {} doing?"
CLOTHING_PROMPT = "What is the person wearing? Answer in one short sentence."
COLOUR_PROMPT = "What color is the {}? Answer in one word."
MAX_TOKENS = 32

BRISK = 0.6
"""In its own sizes a second: anything faster is not standing, sitting or lying."""

NUMBERS = ("no", "one", "two", "three", "four", "five", "six")
"""Past these, a crowd's tracks are only roughly its individuals."""
CROSSING = 0.2
"""The share of the picture that a track must cover to be given a direction."""

# MERGED
# Picks who a description is about, and reads what their track says of them.


@dataclass(frozen=True)
class CaptionSubject:
    track: TrackedObject
    ride: Label | None
    """What it rode, if it is a person who moved together with a two-wheeler."""
    aspect: float
    """The picture's width over its height."""

    def is_brisk(self, at_s: float) -> bool:
        near = self._around(at_s)
        elapsed_s = near[-1].at_s - near[0].at_s if near else 0.0
        if elapsed_s <= 0:
            return False
        return math.hypot(*near[0].box.offset_to(near[-1].box)) / elapsed_s > BRISK * near[0].box.size

    def is_upright(self, at_s: float) -> bool:
        return 0 < self.breadth(at_s) < 0.5

    @property
    def went_down(self) -> bool:
        """Whether a person who had been upright was last seen wider than tall."""
        was_upright = any(self.is_upright(sighting.at_s) for sighting in self.track.path[::5])
        return self.track.label == Label.PERSON and was_upright and self.breadth(self.track.end_s) > 1.3

    def breadth(self, at_s: float) -> float:
        """Its width over its height; 0 if it was not seen then."""
        boxes = [sighting.box for sighting in self._around(at_s) if sighting.box.height]
        return median(box.width * self.aspect / box.height for box in boxes) if boxes else 0.0

    def _around(self, at_s: float) -> list[TrackPoint]:
        return [sighting for sighting in self.track.path if abs(sighting.at_s - at_s) <= 0.6]


def fits_movement(verb: str, subject: CaptionSubject, at_s: float) -> bool:
    """Whether the track's speed and outline at that moment leave room for what the verb says."""
    if verb in ("sitting", "lying") and subject.is_upright(at_s):
        return False
    if verb in ("standing", "sitting", "lying", "resting"):
        return not subject.is_brisk(at_s)
    return True


# MERGED
# Asks the model narrow questions about several views, and builds sentences from what holds up.
#
# Asked for a free caption, a small model invents drivers, ages and motives. So the tracks say who was there,
# and the model supplies only how they looked and what they did.


@dataclass(frozen=True, slots=True)
class Description:
    text: str
    by_model: bool
    """False when nothing that the model said held up, so that the text comes from the tracks alone."""


def caption(
    inference: InferenceClient, priority: int, prompts: Sequence[str], image: bytes, max_tokens: int
) -> list[str]:
    """Answers prompts about one image. With its first two arguments bound, it is a `Captioner`."""
    request = GenerateEach(prompts, max_tokens, images=[image], priority=priority)
    return [generation.text for generation in inference.submit(request)]


def describe(activity: DetectedEvent, caption: Captioner) -> Description:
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

    def __init__(self, subject: CaptionSubject, activity: DetectedEvent, caption: Captioner) -> None:
        self._subject, self._track = subject, subject.track
        self._activity, self._caption = activity, caption
        self._doing = ACTION_PROMPT.format(subject.track.label)
        self._replies: dict[tuple[str, Snapshot], str] = {}
        self.has_helped = False

    def sentence(self) -> str:
        who, action = self._who(), self._action()
        if action and " " in action:
            did = f"was {action}"
        else:
            did = movement_phrase(self._track, action, self._subject.ride)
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
            if label == Label.PERSON and (clothing := self._looks(CLOTHING_PROMPT, extract_clothing)):
                self.has_helped = True
                return f"a person in {clothing}"
            if label in VEHICLES and (colour := self._looks(COLOUR_PROMPT.format(label), extract_colour)):
                self.has_helped = True
                return with_article(f"{colour} {label}")
        return with_article(label)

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
        agreed = agreed_action(seen)
        self.has_helped |= agreed is not None
        return agreed

    def _action_at(self, picture: Snapshot) -> str | None:
        action = self._ask(self._doing, picture, extract_action)
        return action if action and fits_movement(verb_of(action), self._subject, picture.at_s) else None

    def _ask(self, question: str, picture: Snapshot, read: Callable[[str], str | None]) -> str | None:
        if (question, picture) not in self._replies:
            self._send([question], picture)
        reply = self._replies[question, picture]
        phrase = read(reply)
        is_true = phrase is not None and agrees_with_tracks(
            f"{self._track.label} {phrase}", self._activity.tracks
        )
        log.debug("At %.1f s, %r: %r%s", picture.at_s, question, reply, "" if is_true else " (set aside)")
        return phrase if is_true else None

    def _send(self, questions: Sequence[str], picture: Snapshot) -> None:
        for question, reply in zip(
            questions, self._caption(questions, picture.jpeg, MAX_TOKENS), strict=True
        ):
            self._replies[question, picture] = reply


def find_subjects(activity: DetectedEvent) -> list[CaptionSubject]:
    """The most prominent first. A rider and their ride are one subject."""
    with Image.open(io.BytesIO(activity.frames[0].jpeg)) as snapshot:
        aspect = snapshot.width / snapshot.height
    rides = [track for track in activity.tracks if track.label in TWO_WHEELERS]
    subjects = []
    for track in activity.tracks:
        if track.label not in TWO_WHEELERS:
            ride = next((ride for ride in rides if _rides(track, ride)), None)
            rides = [other for other in rides if other is not ride]
            subjects.append(CaptionSubject(track, ride.label if ride else None, aspect))
    subjects += [CaptionSubject(ride, None, aspect) for ride in rides]
    return sorted(subjects, key=lambda subject: -_prominence(subject.track.path))


def is_monochrome(picture: Snapshot) -> bool:
    """Infrared pictures show no true colours, though they may have a tint."""
    with Image.open(io.BytesIO(picture.jpeg)) as image:
        chroma = np.asarray(image.convert("YCbCr").resize((96, 96)), np.float32)[..., 1:]
    return bool(np.percentile(np.abs(chroma - np.median(chroma, axis=(0, 1))), 99.5) < 2)


def _rides(person: TrackedObject, ride: TrackedObject) -> bool:
    together = sum(
        any(abs(a.at_s - b.at_s) < 0.3 and a.box.overlap(b.box) > 0.2 for b in ride.path) for a in person.path
    )
    return person.label == Label.PERSON and together > 0.6 * len(person.path)


def _prominence(path: Sequence[TrackPoint]) -> float:
    return max((sighting.box.size for sighting in path), default=0.0) * math.sqrt(len(path))


# MERGED
# The sentence that needs no model: who was there, which way they went, and for how long.


def sentence_from_tracks(tracks: Sequence[TrackedObject]) -> str:
    if not tracks:
        return "Nothing was tracked."
    counts = Counter(track.label for track in tracks)
    names = [_count(label, number) for label, number in counts.most_common()]
    subject = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    lasted = _duration(max(track.end_s for track in tracks) - min(track.start_s for track in tracks))
    did = movement_phrase(tracks[0]) if len(tracks) == 1 else f"were seen over {lasted}"
    return f"{subject[0].upper()}{subject[1:]} {did}."


def movement_phrase(track: TrackedObject, verb: str | None = None, ride: Label | None = None) -> str:
    """Told from the track, with a verb such as "walking" if one is known."""
    lasted, heading = _duration(track.end_s - track.start_s), _heading(track)
    if ride:
        return f"rode {with_article(ride)} {heading or 'past'}"
    if verb == "standing":
        return f"was in view for {lasted}, standing"
    return f"was {verb or 'moving'} {heading}" if heading else f"was in view for {lasted}"


def _count(label: Label, number: int) -> str:
    if number == 1:
        return with_article(label)
    amount = NUMBERS[number] if number < len(NUMBERS) else f"about {number}"
    return f"{amount} {KIND_OF_LABEL[label].many}"


def _heading(track: TrackedObject) -> str | None:
    dx, dy = track.path[0].box.offset_to(track.path[-1].box) if track.path else (0.0, 0.0)
    if max(abs(dx), abs(dy)) < CROSSING:
        return None
    if abs(dx) >= abs(dy):
        return "from left to right" if dx > 0 else "from right to left"
    return "past"


def _duration(seconds: float) -> str:
    amount, unit = (max(round(seconds), 1), "second") if seconds < 90 else (round(seconds / 60), "minute")
    return f"{amount} {unit}{'' if amount == 1 else 's'}"
