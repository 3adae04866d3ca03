"""One or two true, plain sentences about an activity."""

from agent.describe.plain import sentence_from_tracks
from agent.describe.writer import Captioner, Description, describe

__all__ = ["Captioner", "Description", "describe", "sentence_from_tracks"]
