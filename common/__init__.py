"""Plumbing that every other package may use: files, locks, ONNX sessions and text formats."""
