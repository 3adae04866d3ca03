"""One finding about an installation."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: Literal["ok", "note", "fault"]
    """With a note, Gatepost works, though less well than it could. With a fault, it does not."""
    detail: str
    remedy: str | None = None
