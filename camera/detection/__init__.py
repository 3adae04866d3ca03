"""Finding objects in a picture."""

from camera.detection.detector import Detection, Detector, DetectorError
from camera.detection.onnx_detector import OnnxDetector

__all__ = ["Detection", "Detector", "DetectorError", "OnnxDetector"]
