"""What a comparison finds. The JSON of these models is public, and names no address, folder or picture."""

from datetime import date
from typing import Literal

from pydantic import BaseModel


class Spread(BaseModel):
    median: float
    least: float
    most: float


class Speed(BaseModel):
    first_token_s: Spread
    prefill_tps: Spread | None
    """None if the engine does not count its tokens."""
    decode_tps: Spread | None
    frame_s: Spread | None
    """None if it cannot see, or may not be sent pictures."""
    frame_prompt_tokens: int | None
    frame_written_tokens: int | None


class Mark(BaseModel):
    passed: bool
    said: str
    failed: bool = False
    """The request itself did, and `said` is why."""


class TaskScore(BaseModel):
    task: str
    passed: int
    cases: int
    baseline: int
    """What the best fixed answer would pass."""
    marks: list[Mark]


class Entry(BaseModel):
    name: str
    model: str
    place: Literal["built in", "this machine", "elsewhere"]
    setup: str = ""
    speed: Speed | None = None
    peak_mb: int | None = None
    tasks: list[TaskScore] = []
    notes: list[str] = []
    fault: str | None = None


class Report(BaseModel):
    version: str
    suite: int
    day: date
    hardware: str
    rounds: int
    entries: list[Entry]
    notes: list[str]
