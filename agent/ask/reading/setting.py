"""What a question is read against."""

from dataclasses import dataclass
from datetime import datetime, tzinfo

from agent.ask.reading.places import Names


@dataclass(frozen=True, slots=True)
class Setting:
    names: Names
    now: datetime
    zone: tzinfo
    has_live_cameras: bool = False
