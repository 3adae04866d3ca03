"""What changed in the picture, and where it went."""

from camera.motion.background import Background, Motion
from camera.motion.blobs import Blob

__all__ = ["Background", "Blob", "Motion"]
