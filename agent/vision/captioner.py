"""Writes an event's description: one or two plain sentences.

Asked for a free caption, a small model invents drivers, ages and motives. So the tracks say who was there,
and the model is asked only how they looked and what they did. Answers that fail a check are left out.
"""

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
from common.text import as_sentence, format_count, format_list

log = logging.getLogger(__name__)

Captioner = Callable[[Sequence[str], bytes, int], Sequence[str]]
"""Takes prompts, a JPEG image and a token limit, and returns the model's raw reply to each."""

ACTION_PROMPT = "In one short sentence, what is the {} doing?"
CLOTHING_PROMPT = "What is the person wearing? Answer in one short sentence."
COLOUR_PROMPT = "What color is the {}? Answer in one word."
MAX_TOKENS = 32

MAX_STATIONARY_SPEED = 0.6
"""In the object's own sizes per second. Anything faster is not standing, sitting or lying."""

NUMBER_WORDS = ("no", "one", "two", "three", "four", "five", "six")
"""Larger counts are given as "about", since the tracks of a crowd are not exact."""
MIN_CROSSING = 0.2
"""The share of the frame that a track must cross to be given a direction."""


@dataclass(frozen=True)
class CaptionSubject:
    """A tracked object that a description is about."""

    track: TrackedObject
    ride: Label | None
    """What it rode, if it is a person who moved together with a two-wheeler."""
    aspect: float
    """The frame's width over its height."""

    def is_moving_fast(self, at_s: float) -> bool:
        near = self._around(at_s)
        elapsed_s = near[-1].at_s - near[0].at_s if near else 0.0
        if elapsed_s <= 0:
            return False
        speed = math.hypot(*near[0].box.offset_to(near[-1].box)) / elapsed_s
        return speed > MAX_STATIONARY_SPEED * near[0].box.size

    def is_upright(self, at_s: float) -> bool:
        return 0 < self.aspect_ratio(at_s) < 0.5

    @property
    def has_fallen(self) -> bool:
        """Whether a person who had been upright was last seen wider than tall."""
        was_upright = any(self.is_upright(point.at_s) for point in self.track.path[::5])
        return self.track.label == Label.PERSON and was_upright and self.aspect_ratio(self.track.end_s) > 1.3

    def aspect_ratio(self, at_s: float) -> float:
        """Returns its width over its height at that time, or 0 if it was not seen then."""
        boxes = [point.box for point in self._around(at_s) if point.box.height]
        return median(box.width * self.aspect / box.height for box in boxes) if boxes else 0.0

    def _around(self, at_s: float) -> list[TrackPoint]:
        return [point for point in self.track.path if abs(point.at_s - at_s) <= 0.6]


def _fits_movement(verb: str, subject: CaptionSubject, at_s: float) -> bool:
    """Returns whether the verb is possible, given the track's speed and shape at that time."""
    if verb in ("sitting", "lying") and subject.is_upright(at_s):
        return False
    if verb in ("standing", "sitting", "lying", "resting"):
        return not subject.is_moving_fast(at_s)
    return True


@dataclass(frozen=True, slots=True)
class Description:
    text: str
    by_model: bool
    """False if no answer of the model passed the checks, so the text comes from the tracks alone."""


def caption(
    inference: InferenceClient, priority: int, prompts: Sequence[str], image: bytes, max_tokens: int
) -> list[str]:
    """Answers prompts about one image. With its first two arguments bound, it is a `Captioner`."""
    request = GenerateEach(prompts, max_tokens, images=[image], priority=priority)
    return [generation.text for generation in inference.submit(request)]


def describe(event: DetectedEvent, caption: Captioner) -> Description:
    from_tracks = sentence_from_tracks(event.tracks)
    subjects = find_subjects(event) if event.frames else []
    chosen = subjects if len(subjects) <= 2 else subjects[:1]
    captioners = [_SubjectCaptioner(subject, event, caption) for subject in chosen]
    sentences = [captioner.sentence() for captioner in captioners]
    if len(subjects) > len(set(sentences)):
        sentences = [from_tracks, sentences[0]]
    elif len(subjects) == 1 and (ending := captioners[0].ending()):
        sentences.append(ending)
    if not any(captioner.used_model for captioner in captioners):
        return Description(from_tracks, by_model=False)
    return Description(" ".join(sentences), by_model=True)


class _SubjectCaptioner:
    """Asks the model about one subject, and writes its sentences.

    Each image is sent once, with all its questions. A second request might or might not hit an engine's
    cache, so the description would depend on which worker ran it.
    """

    def __init__(self, subject: CaptionSubject, event: DetectedEvent, caption: Captioner) -> None:
        self._subject, self._track = subject, subject.track
        self._event, self._caption = event, caption
        self._action_prompt = ACTION_PROMPT.format(subject.track.label)
        self._replies: dict[tuple[str, Snapshot], str] = {}
        self.used_model = False

    def sentence(self) -> str:
        who, action = self._who(), self._action()
        if action and " " in action:
            did = f"was {action}"
        else:
            did = _movement_phrase(self._track, action, self._subject.ride)
        return as_sentence(f"{who} {did}")

    def ending(self) -> str | None:
        """Returns a sentence about a fall, if both the track and the model show one."""
        if not self._subject.has_fallen:
            return None
        last = max(self._event.frames, key=lambda frame: frame.at_s)
        action = self._action_at(last)
        if action is None or verb_of(action) not in ("lying", "falling", "crawling"):
            return None
        self.used_model = True
        return f"They ended up {' '.join([verb_of(action), *action.split()[1:]])}."

    def _who(self) -> str:
        label, crops = self._track.label, self._track.crops
        if crops and not is_monochrome(self._event.frames[0]):
            if label == Label.PERSON and (clothing := self._appearance(CLOTHING_PROMPT, extract_clothing)):
                self.used_model = True
                return f"a person in {clothing}"
            if label in VEHICLES and (
                colour := self._appearance(COLOUR_PROMPT.format(label), extract_colour)
            ):
                self.used_model = True
                return with_article(f"{colour} {label}")
        return with_article(label)

    def _appearance(self, question: str, extract: Callable[[str], str | None]) -> str | None:
        best = self._track.crops[0]
        self._send([question, self._action_prompt], best)
        return self._ask(question, best, extract)

    def _action(self) -> str | None:
        if self._track.label == Label.UNKNOWN:
            return None
        # Whole frames show what a crop cuts off, but with several subjects the model might pick another.
        crops, frames = self._track.crops, self._event.frames if len(self._event.tracks) == 1 else ()
        other_moments = [frame for frame in frames if all(abs(frame.at_s - crop.at_s) >= 1 for crop in crops)]
        seen: list[str] = []
        for snapshot in (*crops[:2], *other_moments[:1], *crops[2:]):
            if not is_settled(seen) and (action := self._action_at(snapshot)):
                seen.append(action)
        agreed = agreed_action(seen)
        self.used_model |= agreed is not None
        return agreed

    def _action_at(self, snapshot: Snapshot) -> str | None:
        action = self._ask(self._action_prompt, snapshot, extract_action)
        return action if action and _fits_movement(verb_of(action), self._subject, snapshot.at_s) else None

    def _ask(self, question: str, snapshot: Snapshot, extract: Callable[[str], str | None]) -> str | None:
        if (question, snapshot) not in self._replies:
            self._send([question], snapshot)
        reply = self._replies[question, snapshot]
        phrase = extract(reply)
        is_grounded = phrase is not None and agrees_with_tracks(
            f"{self._track.label} {phrase}", self._event.tracks
        )
        log.debug("At %.1f s, %r: %r%s", snapshot.at_s, question, reply, "" if is_grounded else " (rejected)")
        return phrase if is_grounded else None

    def _send(self, questions: Sequence[str], snapshot: Snapshot) -> None:
        replies = self._caption(questions, snapshot.jpeg, MAX_TOKENS)
        for question, reply in zip(questions, replies, strict=True):
            self._replies[question, snapshot] = reply


def find_subjects(event: DetectedEvent) -> list[CaptionSubject]:
    """Returns the subjects, most prominent first. A rider and their two-wheeler are one subject."""
    with Image.open(io.BytesIO(event.frames[0].jpeg)) as image:
        aspect = image.width / image.height
    rides = [track for track in event.tracks if track.label in TWO_WHEELERS]
    subjects = []
    for track in event.tracks:
        if track.label not in TWO_WHEELERS:
            ride = next((ride for ride in rides if _rides(track, ride)), None)
            rides = [other for other in rides if other is not ride]
            subjects.append(CaptionSubject(track, ride.label if ride else None, aspect))
    subjects += [CaptionSubject(ride, None, aspect) for ride in rides]
    return sorted(subjects, key=lambda subject: -_prominence(subject.track.path))


def is_monochrome(snapshot: Snapshot) -> bool:
    """Returns whether an image has no real colour, as in infrared. An even tint does not count."""
    with Image.open(io.BytesIO(snapshot.jpeg)) as image:
        chroma = np.asarray(image.convert("YCbCr").resize((96, 96)), np.float32)[..., 1:]
    return bool(np.percentile(np.abs(chroma - np.median(chroma, axis=(0, 1))), 99.5) < 2)


def _rides(person: TrackedObject, ride: TrackedObject) -> bool:
    together = sum(
        any(abs(a.at_s - b.at_s) < 0.3 and a.box.overlap(b.box) > 0.2 for b in ride.path) for a in person.path
    )
    return person.label == Label.PERSON and together > 0.6 * len(person.path)


def _prominence(path: Sequence[TrackPoint]) -> float:
    return max((point.box.size for point in path), default=0.0) * math.sqrt(len(path))


def sentence_from_tracks(tracks: Sequence[TrackedObject]) -> str:
    """Describes an event without a model: who was there, which way they went, and for how long."""
    if not tracks:
        return "Nothing was tracked."
    counts = Counter(track.label for track in tracks)
    names = [_count(label, number) for label, number in counts.most_common()]
    duration = _duration(max(track.end_s for track in tracks) - min(track.start_s for track in tracks))
    did = _movement_phrase(tracks[0]) if len(tracks) == 1 else f"were seen over {duration}"
    return as_sentence(f"{format_list(names)} {did}")


def _movement_phrase(track: TrackedObject, verb: str | None = None, ride: Label | None = None) -> str:
    """Says how a track moved, with a verb such as "walking" if one is known."""
    duration, heading = _duration(track.end_s - track.start_s), _heading(track)
    if ride:
        return f"rode {with_article(ride)} {heading or 'past'}"
    if verb == "standing":
        return f"was in view for {duration}, standing"
    return f"was {verb or 'moving'} {heading}" if heading else f"was in view for {duration}"


def _count(label: Label, number: int) -> str:
    if number == 1:
        return with_article(label)
    amount = NUMBER_WORDS[number] if number < len(NUMBER_WORDS) else f"about {number}"
    return f"{amount} {KIND_OF_LABEL[label].many}"


def _heading(track: TrackedObject) -> str | None:
    dx, dy = track.path[0].box.offset_to(track.path[-1].box) if track.path else (0.0, 0.0)
    if max(abs(dx), abs(dy)) < MIN_CROSSING:
        return None
    if abs(dx) >= abs(dy):
        return "from left to right" if dx > 0 else "from right to left"
    return "past"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return format_count(max(round(seconds), 1), "second")
    return format_count(round(seconds / 60), "minute")
