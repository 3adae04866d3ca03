"""Recorded video and images: indexing, playback and export."""
