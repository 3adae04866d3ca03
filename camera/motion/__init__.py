"""What changed in the picture, and where it went."""

from camera.motion.background import Background
from camera.motion.blobs import Blob
from camera.motion.change import SEE_THROUGH, Motion

__all__ = ["SEE_THROUGH", "Background", "Blob", "Motion"]
