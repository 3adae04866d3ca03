"""Tracks objects from motion in every frame and detections in some frames."""
