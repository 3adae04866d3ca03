"""What a rule is, and which tracks it matches. It is policy only."""

from collections.abc import Iterator, Sequence
from datetime import datetime, time, timedelta
from enum import StrEnum, auto
from typing import Annotated, Literal

from pydantic import Field

from agent.ask.answering.wording import length
from agent.results import Event, Result, Track
from camera.labels import Label
from camera.names import fold

Mode = Literal["home", "away"]
Seconds = Annotated[float, Field(ge=0, le=7 * 86_400)]
Weekday = Annotated[int, Field(ge=0, le=6)]
DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


class Severity(StrEnum):
    INFO = auto()
    WARNING = auto()
    CRITICAL = auto()

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


class Rule(Result):
    """A field that is empty lets everything through."""

    trigger: Literal["sighting", "camera"] = "sighting"
    cameras: tuple[str, ...] = ()
    zones: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    direction: Literal["in", "out"] | None = None
    labels: tuple[Label, ...] = ()
    dwell_s: Seconds = 0
    """In the zone, or else in view. For a camera, how long it must be out."""
    hours: tuple[time, time] | None = None
    weekdays: tuple[Weekday, ...] = ()
    mode: Mode | None = None
    severity: Severity = Severity.WARNING
    cooldown_s: Seconds = 0
    condition: str = ""
    """A yes/no question, which the model puts to the event's pictures."""

    def applies(self, camera: str, mode: Mode) -> bool:
        return self.mode in (None, mode) and (not self.cameras or fold(camera) in map(fold, self.cameras))

    def matching(self, event: Event, mode: Mode) -> list[Track]:
        """The event's times must be in the site's zone."""
        if self.trigger != "sighting" or not self.applies(event.camera, mode):
            return []
        return [track for track in event.tracks if self._matches(track)]

    def _matches(self, track: Track) -> bool:
        stays = [stay.dwell_seconds for stay in track.zones if stay.zone in self.zones]
        crossings = (
            c for c in track.crossings if c.line in self.lines and self.direction in (None, c.direction)
        )
        return (
            track.label in (self.labels or Label)
            and (bool(stays) or not self.zones)
            and (any(crossings) or not self.lines)
            and (sum(stays) if self.zones else track.end.timestamp() - track.start.timestamp())
            >= self.dwell_s
            and any(is_within(at, self.hours, self.weekdays) for at in (track.start, track.end))
        )

    def spelt_out(self) -> Iterator[str]:
        if self.trigger == "camera":
            yield f"When: a camera is offline, frozen or covered for {spelt_length(self.dwell_s)}"
            yield "Also: Gatepost itself has a problem, such as a full disk"
        else:
            yield f"What: {', '.join(self.labels) or 'anything that moves'}"
            if self.dwell_s:
                yield f"For: at least {spelt_length(self.dwell_s)}"
        yield f"Cameras: {', '.join(self.cameras) or 'all'}"
        if self.zones:
            yield f"Zones: {', '.join(self.zones)}"
        if self.lines:
            way = f"{self.direction}wards" if self.direction else "either way"
            yield f"Crossing: {', '.join(self.lines)}, {way}"
        if self.condition:
            yield f"The model checks: {self.condition}"
        hours = "{:%H:%M} to {:%H:%M}".format(*self.hours) if self.hours else "all day"
        yield f"Active: {hours}, {spelt_days(self.weekdays)}{f', while {self.mode}' if self.mode else ''}"
        yield f"Severity: {self.severity}"
        if self.cooldown_s:
            yield f"Cooldown: {spelt_length(self.cooldown_s)} on each camera"


def is_within(local: datetime, hours: tuple[time, time] | None, weekdays: Sequence[int] = ()) -> bool:
    """Hours that pass midnight belong to the day on which they begin."""
    day, clock = local.weekday(), local.time()
    if hours and hours[0] < hours[1] and not hours[0] <= clock < hours[1]:
        return False
    if hours and hours[0] >= hours[1] and clock < hours[0]:
        if clock >= hours[1]:
            return False
        day = (day - 1) % 7
    return not weekdays or day in weekdays


def spelt_days(weekdays: Sequence[int]) -> str:
    return f"on {', '.join(DAY_NAMES[day] for day in weekdays)}" if weekdays else "every day"


def spelt_length(seconds: float) -> str:
    return length(timedelta(seconds=seconds))
