"""Drawn scenes, with a detector and a second opinion that know things by their colour."""

import cv2
import numpy as np

from camera.detection import Detection
from camera.pipeline import CameraPipeline
from camera.types import Box, Label
from camera.video import Frame

WIDTH, HEIGHT = 320, 180
RED, BLUE, GREEN, YELLOW = (230, 20, 20), (20, 20, 230), (10, 110, 10), (250, 240, 20)


def texture(width, height, seed):
    noise = np.random.default_rng(seed).normal(0, 1, (height, width)).astype(np.float32)
    return cv2.GaussianBlur(noise, (0, 0), 1.5) * 5


def ground():
    return np.repeat((150 + 14 * texture(WIDTH, HEIGHT, 0))[..., None], 3, axis=2)


def draw(canvas, colour, x, y, width=20, height=50):
    """A mottled block with its top left at (x, y), which may be off the picture."""
    block = np.array(colour) * np.clip(0.85 + 0.12 * texture(width, height, 1), 0.65, 1)[..., None]
    x, y = round(x), round(y)
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + width, WIDTH), min(y + height, HEIGHT)
    if left < right and top < bottom:
        canvas[top:bottom, left:right] = block[top - y : bottom - y, left - x : right - x]


def pixels_of(rgb, colour):
    hue = rgb / (np.linalg.norm(rgb.astype(np.float32), axis=2, keepdims=True) + 1e-6)
    return hue @ (np.array(colour) / np.linalg.norm(colour)) > 0.98


class ColourDetector:
    sure_score = 0.9

    def __init__(self, labels):
        self.labels, self.looks = labels, 0

    def detect(self, rgb):
        self.looks += 1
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
        self.labels, self.asked = labels, 0

    def classify(self, crop, before):
        self.asked += 1
        return {
            label: float(pixels_of(crop, colour).mean() > pixels_of(before, colour).mean() + 0.03)
            for colour, label in self.labels.items()
        }


class ScenePlayer:
    def __init__(self, detected=None, judged=None, layout=None):
        self.detector = ColourDetector(
            {RED: Label.PERSON, GREEN: Label.PERSON, BLUE: Label.CAR} if detected is None else detected
        )
        self.opinion = ColourClassifier(judged or {})
        self.watcher = CameraPipeline(self.detector, self.opinion, layout)
        self.reported_at = []

    def play(self, script, seconds, fps=10):
        activities = []
        for at_s, rgb in film(script, seconds, fps):
            ended = self.watcher.process(Frame.from_rgb(at_s, rgb))
            activities += ended
            self.reported_at += [at_s] * len(ended)
        return activities + self.watcher.finish()


def film(script, seconds, fps=10):
    """Calls `script(canvas, at_s)` for each frame; it paints, or returns another picture."""
    empty = ground()
    noise = np.random.default_rng(2).normal(0, 1.5, (7, HEIGHT, WIDTH, 1)).astype(np.float32)
    for number in range(round(seconds * fps)):
        canvas, at_s = empty.copy(), number / fps
        other = script(canvas, at_s)
        picture = canvas + noise[number % 7] if other is None else other
        yield at_s, np.clip(picture, 0, 255).astype(np.uint8)


def at(at_s, *waypoints):
    """The position at a time, from (time, position) pairs."""
    return float(np.interp(at_s, *zip(*waypoints, strict=True)))


def labels(activities):
    return [[track.label for track in activity.tracks] for activity in activities]
