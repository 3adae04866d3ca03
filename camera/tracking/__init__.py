"""Follows individuals through motion and occasional detections."""
