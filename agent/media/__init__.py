"""Recorded video: indexing it, playing it and exporting it."""
