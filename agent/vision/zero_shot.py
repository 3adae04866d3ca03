"""Classifies motion that the detector could not explain, by comparing a crop with text descriptions."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.special import expit

from camera.types import Label
from vlm_engine.embeddings import Embedder

SUBJECTS: dict[Label | None, tuple[str, ...]] = {
    Label.PERSON: (
        "a person",
        "a person walking",
        "a person seen from above",
        "a person lying on the ground",
        "a person's legs",
    ),
    Label.CAR: ("a car", "a car seen from above", "a van", "a car with its headlights on"),
    Label.TRUCK: ("a truck", "a tractor"),
    Label.BUS: ("a bus",),
    Label.BICYCLE: ("a person riding a bicycle",),
    Label.MOTORCYCLE: ("a person riding a motorcycle",),
    Label.DOG: ("a dog",),
    Label.CAT: ("a cat",),
    Label.BIRD: ("a bird",),
    Label.ANIMAL: ("a wild animal", "a small animal", "a fox", "a deer", "a rodent", "a farm animal"),
    Label.UNKNOWN: ("a robot", "a trolley", "a boat"),
    None: (
        "an empty road",
        "an empty room",
        "an empty floor",
        "a wall",
        "a door",
        "a curtain",
        "furniture",
        "leaves and branches",
        "grass",
        "bare ground",
        "water",
        "clouds",
        "rain or snow",
        "a shadow on the ground",
        "a patch of light",
        "a blurry white spot",
        "a cobweb",
        "a flying insect",
        "a flag",
        "text and numbers",
        "nothing but noise",
    ),
}
"""What a crop may show. `None` is for motion that should not make an event."""

TEMPLATES = ("a photo of {}.", "a blurry low resolution photo of {}.", "a dark night vision photo of {}.")

MIN_GAIN = 1.0
"""In logits: how much better a subject must match the crop than it matched the same place earlier."""


class ZeroShotClassifier:
    """A `CropClassifier` that uses the search embedder."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._labels = [label for label, subjects in SUBJECTS.items() for _ in subjects]

    def classify(self, crop: NDArray[np.uint8], before: NDArray[np.uint8]) -> Mapping[Label, float]:
        vectors = self._embedder.embed_images([Image.fromarray(crop), Image.fromarray(before)])
        now, then = vectors @ self._subjects.T * self._embedder.logit_scale
        chances = np.exp(now - now.max())
        # An object that was already there, such as a parked car in passing headlights, did not cause it.
        chances *= expit(2 * (now - then - MIN_GAIN)) / chances.sum()
        probabilities = dict.fromkeys(Label, 0.0)
        for label, chance in zip(self._labels, chances, strict=True):
            if label is not None:
                probabilities[label] += float(chance)
        return probabilities

    @cached_property
    def _subjects(self) -> NDArray[np.float32]:
        texts = [form.format(name) for names in SUBJECTS.values() for name in names for form in TEMPLATES]
        mean = self._embedder.embed_fixed_texts(texts).reshape(len(self._labels), len(TEMPLATES), -1).mean(1)
        return np.asarray(mean / np.linalg.norm(mean, axis=1, keepdims=True), np.float32)
