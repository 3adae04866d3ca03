"""Reaches cameras of every kind, and hands over their packets in one form."""

from camera.sources.errors import SourceError
from camera.sources.opening import open_stream
from camera.sources.stream import Stream

__all__ = ["SourceError", "Stream", "open_stream"]
