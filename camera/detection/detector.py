"""What the rest of Gatepost knows about any detector."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from camera.box import Box
from camera.labels import Label


class DetectorError(Exception):
    """A detector could not be loaded or run. The message is one line that names the file and the cause."""


@dataclass(frozen=True, slots=True)
class Detection:
    label: Label | None
    """None for a class that Gatepost does not track, such as a chair."""
    score: float
    box: Box
    name: str = ""
    """The model's own name for the class."""


class Detector(Protocol):
    @property
    def sure_score(self) -> float:
        """The score from which this model's detections can be trusted."""
        ...

    def detect(self, rgb: NDArray[np.uint8]) -> list[Detection]:
        """Objects in a frame or crop (height x width x 3), likeliest first, with boxes relative to it."""
        ...
