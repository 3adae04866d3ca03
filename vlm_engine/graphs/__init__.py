"""ONNX graphs of the small models, built from their safetensors so that torch is never needed."""
