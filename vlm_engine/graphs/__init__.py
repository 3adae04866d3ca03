"""Builds ONNX graphs of the detector and the embedder from their safetensors, so torch is not needed."""
