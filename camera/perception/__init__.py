"""Watches every live camera, on a budget, with one detector."""

from camera.perception.service import Perception

__all__ = ["Perception"]
