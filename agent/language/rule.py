"""Rules and schedules as typed values, with the logic that needs no database."""

from collections.abc import Iterator, Sequence
from datetime import datetime, time, timedelta, tzinfo
from enum import StrEnum, auto
from itertools import count
from typing import Annotated, Literal

from pydantic import Field

from agent.language.time_filter import DAY, local_to_utc
from agent.language.vocabulary import length
from agent.schemas import Event, Result, Track
from camera.names import fold
from camera.types import Label

Mode = Literal["home", "away"]
Seconds = Annotated[float, Field(ge=0, le=7 * 86_400)]
Weekday = Annotated[int, Field(ge=0, le=6)]
DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")

# MERGED
# What a rule is, and which tracks it matches. It is policy only.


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

    def describe(self) -> Iterator[str]:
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
        yield f"Active: {hours}, {format_weekdays(self.weekdays)}{f', while {self.mode}' if self.mode else ''}"
        yield f"Severity: {self.severity}"
        if self.cooldown_s:
            yield f"Cooldown: {spelt_length(self.cooldown_s)} on each camera"


# MERGED
# What a schedule is, and when it next falls due. It is policy only.


class Schedule(Result):
    job: Literal["digest", "check", "review", "retention", "backup"]
    at: time = time(8)
    weekdays: tuple[Weekday, ...] = ()
    every_s: Annotated[float, Field(ge=60, le=7 * 86_400)] | None = None
    """With this, it runs at that interval, and not `at` a time of day."""
    cameras: tuple[str, ...] = ()
    period: str = "last 24 hours"
    """What a digest covers, as a time phrase."""
    question: str = ""
    held_s: Seconds | None = None
    """A check alerts once the answer has been yes for this long. With None, whenever the answer changes."""
    zones: tuple[str, ...] = ()
    hours: tuple[time, time] | None = None
    mode: Mode | None = None
    severity: Severity = Severity.WARNING

    def next_after(self, moment: datetime, zone: tzinfo) -> datetime:
        """A day has one run: at the change if the clocks skip its time, and the first if they repeat it."""
        if self.every_s:
            return moment + timedelta(seconds=self.every_s)
        days = (moment.astimezone(zone).date() + n * DAY for n in count())
        clock = timedelta(hours=self.at.hour, minutes=self.at.minute)
        runs = (
            local_to_utc(day, clock, zone) for day in days if day.weekday() in (self.weekdays or range(7))
        )
        return next(run for run in runs if run > moment)

    def describe(self) -> Iterator[str]:
        when = f"every {spelt_length(self.every_s)}" if self.every_s else f"at {self.at:%H:%M}"
        yield f"Runs: {when}, {format_weekdays(self.weekdays)}"
        if self.job == "digest":
            yield f"Sends: a digest of {self.period}, for {', '.join(self.cameras) or 'all cameras'}"
        if self.job == "check":
            yield f"Looks at: {', '.join([*self.cameras, *self.zones])}"
            yield f"The model checks: {self.question}"
            held = f"has been yes for {spelt_length(self.held_s)}" if self.held_s else "becomes yes"
            yield f"Alerts: when the answer {'changes' if self.held_s is None else held} ({self.severity})"
            if self.hours or self.mode:
                hours = "{:%H:%M} to {:%H:%M}".format(*self.hours) if self.hours else "all day"
                yield f"Active: {hours}{f', while {self.mode}' if self.mode else ''}"


class RuleProposal(Result):
    """What a sentence was taken to mean: a rule, or a schedule."""

    text: str
    rule: Rule | None = None
    schedule: Schedule | None = None
    understood: list[str]
    not_understood: list[str]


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


def format_weekdays(weekdays: Sequence[int]) -> str:
    return f"on {', '.join(DAY_NAMES[day] for day in weekdays)}" if weekdays else "every day"


def spelt_length(seconds: float) -> str:
    return length(timedelta(seconds=seconds))
