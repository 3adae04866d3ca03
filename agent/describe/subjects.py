"""Picks who a description is about, and reads what their track says of them."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from PIL import Image

from camera.activity import Activity, Picture, Sighting, Track
from camera.labels import TWO_WHEELERS, Label

BRISK = 0.6
"""In its own sizes a second: anything faster is not standing, sitting or lying."""


@dataclass(frozen=True)
class Subject:
    track: Track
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

    def _around(self, at_s: float) -> list[Sighting]:
        return [sighting for sighting in self.track.path if abs(sighting.at_s - at_s) <= 0.6]


def find_subjects(activity: Activity) -> list[Subject]:
    """The most prominent first. A rider and their ride are one subject."""
    with Image.open(io.BytesIO(activity.frames[0].jpeg)) as snapshot:
        aspect = snapshot.width / snapshot.height
    rides = [track for track in activity.tracks if track.label in TWO_WHEELERS]
    subjects = []
    for track in activity.tracks:
        if track.label not in TWO_WHEELERS:
            ride = next((ride for ride in rides if _rides(track, ride)), None)
            rides = [other for other in rides if other is not ride]
            subjects.append(Subject(track, ride.label if ride else None, aspect))
    subjects += [Subject(ride, None, aspect) for ride in rides]
    return sorted(subjects, key=lambda subject: -_prominence(subject.track.path))


def is_monochrome(picture: Picture) -> bool:
    """Infrared pictures show no true colours, though they may have a tint."""
    with Image.open(io.BytesIO(picture.jpeg)) as image:
        chroma = np.asarray(image.convert("YCbCr").resize((96, 96)), np.float32)[..., 1:]
    return bool(np.percentile(np.abs(chroma - np.median(chroma, axis=(0, 1))), 99.5) < 2)


def _rides(person: Track, ride: Track) -> bool:
    together = sum(
        any(abs(a.at_s - b.at_s) < 0.3 and a.box.overlap(b.box) > 0.2 for b in ride.path) for a in person.path
    )
    return person.label == Label.PERSON and together > 0.6 * len(person.path)


def _prominence(path: Sequence[Sighting]) -> float:
    return max((sighting.box.size for sighting in path), default=0.0) * math.sqrt(len(path))
