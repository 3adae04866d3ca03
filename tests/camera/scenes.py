"""Drawn scenes, with a detector and a crop classifier that recognise objects by their colour."""

from functools import cache

import av
import cv2
import numpy as np

from camera.detection import Detection
from camera.pipeline import CameraPipeline
from camera.types import Box, Label
from camera.video import Frame

WIDTH, HEIGHT = 320, 180
RED, BLUE, GREEN, YELLOW = (230, 20, 20), (20, 20, 230), (10, 110, 10), (250, 240, 20)


@cache
def texture(width, height, seed):
    noise = np.random.default_rng(seed).normal(0, 1, (height, width)).astype(np.float32)
    return cv2.GaussianBlur(noise, (0, 0), 1.5) * 5


def ground():
    return np.repeat((150 + 14 * texture(WIDTH, HEIGHT, 0))[..., None], 3, axis=2)


def draw(canvas, colour, x, y, width=20, height=50):
    """A mottled block with its top left at (x, y), which may be outside the frame."""
    block = np.array(colour) * np.clip(0.85 + 0.12 * texture(width, height, 1), 0.65, 1)[..., None]
    x, y = round(x), round(y)
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + width, WIDTH), min(y + height, HEIGHT)
    if left < right and top < bottom:
        canvas[top:bottom, left:right] = block[top - y : bottom - y, left - x : right - x]


def pixels_of(rgb, colour):
    """Returns a mask of the pixels that have the colour's hue."""
    levels = rgb.astype(np.float32)
    brightness = np.sqrt(np.einsum("...c,...c->...", levels, levels))
    return levels @ np.float32(colour / np.linalg.norm(colour)) > 0.98 * brightness


class ColourDetector:
    sure_score = 0.9

    def __init__(self, labels):
        self.labels, self.num_calls = labels, 0

    def detect(self, rgb):
        self.num_calls += 1
        height, width = rgb.shape[:2]
        found = []
        for colour, label in self.labels.items():
            stats = cv2.connectedComponentsWithStats(pixels_of(rgb, colour).astype(np.uint8))[2]
            for x, y, w, h, area in stats[1:].tolist():
                if area > 150:
                    box = Box(x / width, y / height, (x + w) / width, (y + h) / height)
                    found.append(Detection(label=label, score=0.99, box=box, name=label.value))
        return found


class ColourClassifier:
    def __init__(self, labels):
        self.labels, self.num_calls = labels, 0

    def classify(self, crop, before):
        self.num_calls += 1
        return {
            label: float(pixels_of(crop, colour).mean() > pixels_of(before, colour).mean() + 0.03)
            for colour, label in self.labels.items()
        }


class ScenePlayer:
    def __init__(self, detected=None, classified=None, layout=None):
        self.detector = ColourDetector(
            {RED: Label.PERSON, GREEN: Label.PERSON, BLUE: Label.CAR} if detected is None else detected
        )
        self.classifier = ColourClassifier(classified or {})
        self.pipeline = CameraPipeline(self.detector, self.classifier, layout)
        self.reported_at = []

    def play(self, script, seconds, fps=10):
        events = []
        for at_s, rgb in film(script, seconds, fps):
            ended = self.pipeline.process(rgb_frame(at_s, rgb))
            events += ended
            self.reported_at += [at_s] * len(ended)
        return events + self.pipeline.finish()


def rgb_frame(at_s, rgb):
    return Frame(at_s, av.VideoFrame.from_ndarray(rgb, format="rgb24"))


def film(script, seconds, fps=10):
    """Calls `script(canvas, at_s)` for each frame; it paints, or returns another image."""
    empty = ground()
    noise = np.random.default_rng(2).normal(0, 1.5, (7, HEIGHT, WIDTH, 1)).astype(np.float32)
    for number in range(round(seconds * fps)):
        canvas, at_s = empty.copy(), number / fps
        other = script(canvas, at_s)
        image = canvas + noise[number % 7] if other is None else other
        yield at_s, np.clip(image, 0, 255).astype(np.uint8)


def at(at_s, *waypoints):
    """The position at a time, from (time, position) pairs."""
    return float(np.interp(at_s, *zip(*waypoints, strict=True)))


def labels(events):
    return [[track.label for track in event.tracks] for event in events]
