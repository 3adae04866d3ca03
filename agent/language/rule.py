"""Rules and schedules as typed values, with the logic that needs no database."""

from collections.abc import Iterator, Sequence
from datetime import datetime, time, timedelta, tzinfo
from itertools import count
from typing import Annotated, Literal

from pydantic import Field

from agent.language.time_filter import DAY, local_to_utc
from agent.query.rule import Severity
from agent.schemas import Event, Result, Track
from camera.names import fold
from camera.types import Label
from common.text import format_duration, format_time

Mode = Literal["home", "away"]
Seconds = Annotated[float, Field(ge=0, le=7 * 86_400)]
Weekday = Annotated[int, Field(ge=0, le=6)]
DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


class Rule(Result):
    """When to create an alert. An empty field matches everything."""

    trigger: Literal["sighting", "camera"] = "sighting"
    cameras: tuple[str, ...] = ()
    zones: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    direction: Literal["in", "out"] | None = None
    labels: tuple[Label, ...] = ()
    dwell_s: Seconds = 0
    """The minimum time in the zone, or else in view. For a camera rule, how long it must be down."""
    hours: tuple[time, time] | None = None
    weekdays: tuple[Weekday, ...] = ()
    mode: Mode | None = None
    severity: Severity = Severity.WARNING
    cooldown_s: Seconds = 0
    condition: str = ""
    """A yes/no question that the model answers from the event's images."""

    def applies(self, camera: str, mode: Mode) -> bool:
        return self.mode in (None, mode) and (not self.cameras or fold(camera) in map(fold, self.cameras))

    def matching(self, event: Event, mode: Mode) -> list[Track]:
        """Returns the event's tracks that match. The event's times must be in the local time zone."""
        if self.trigger != "sighting" or not self.applies(event.camera, mode):
            return []
        return [track for track in event.tracks if self._matches(track)]

    def _matches(self, track: Track) -> bool:
        dwells_s = [visit.dwell_seconds for visit in track.zones if visit.zone in self.zones]
        crossings = (
            c for c in track.crossings if c.line in self.lines and self.direction in (None, c.direction)
        )
        return (
            track.label in (self.labels or Label)
            and (bool(dwells_s) or not self.zones)
            and (any(crossings) or not self.lines)
            and (sum(dwells_s) if self.zones else track.end.timestamp() - track.start.timestamp())
            >= self.dwell_s
            and any(is_within(at, self.hours, self.weekdays) for at in (track.start, track.end))
        )

    def describe(self) -> Iterator[str]:
        """Yields lines that explain the rule to the owner."""
        if self.trigger == "camera":
            yield f"When: a camera is offline, frozen or covered for {format_duration(self.dwell_s)}"
            yield "Also: Gatepost itself has a problem, such as a full disk"
        else:
            yield f"What: {', '.join(self.labels) or 'anything that moves'}"
            if self.dwell_s:
                yield f"For: at least {format_duration(self.dwell_s)}"
        yield f"Cameras: {', '.join(self.cameras) or 'all'}"
        if self.zones:
            yield f"Zones: {', '.join(self.zones)}"
        if self.lines:
            way = f"{self.direction}wards" if self.direction else "either way"
            yield f"Crossing: {', '.join(self.lines)}, {way}"
        if self.condition:
            yield f"The model checks: {self.condition}"
        days = _format_weekdays(self.weekdays)
        yield f"Active: {_format_hours(self.hours)}, {days}{_format_mode(self.mode)}"
        yield f"Severity: {self.severity}"
        if self.cooldown_s:
            yield f"Cooldown: {format_duration(self.cooldown_s)} on each camera"


class Schedule(Result):
    """A job, and when it runs."""

    job: Literal["digest", "check", "review", "retention", "backup"]
    at: time = time(8)
    weekdays: tuple[Weekday, ...] = ()
    every_s: Annotated[float, Field(ge=60, le=7 * 86_400)] | None = None
    """If set, it runs at this interval, and `at` is ignored."""
    cameras: tuple[str, ...] = ()
    period: str = "last 24 hours"
    """What a digest covers, as a time phrase."""
    question: str = ""
    held_s: Seconds | None = None
    """A check alerts once the answer has been yes for this long. If None, whenever it changes."""
    zones: tuple[str, ...] = ()
    hours: tuple[time, time] | None = None
    mode: Mode | None = None
    severity: Severity = Severity.WARNING

    def next_after(self, moment: datetime, zone: tzinfo) -> datetime:
        """Returns the first run after `moment`.

        A time that daylight saving skips runs at the change, and a repeated time runs only the first time.
        """
        if self.every_s:
            return moment + timedelta(seconds=self.every_s)
        days = (moment.astimezone(zone).date() + n * DAY for n in count())
        clock = timedelta(hours=self.at.hour, minutes=self.at.minute)
        runs = (
            local_to_utc(day, clock, zone) for day in days if day.weekday() in (self.weekdays or range(7))
        )
        return next(run for run in runs if run > moment)

    def describe(self) -> Iterator[str]:
        """Yields lines that explain the schedule to the owner."""
        when = f"every {format_duration(self.every_s)}" if self.every_s else f"at {format_time(self.at)}"
        yield f"Runs: {when}, {_format_weekdays(self.weekdays)}"
        if self.job == "digest":
            yield f"Sends: a digest of {self.period}, for {', '.join(self.cameras) or 'all cameras'}"
        if self.job == "check":
            yield f"Looks at: {', '.join([*self.cameras, *self.zones])}"
            yield f"The model checks: {self.question}"
            held = f"has been yes for {format_duration(self.held_s)}" if self.held_s else "becomes yes"
            yield f"Alerts: when the answer {'changes' if self.held_s is None else held} ({self.severity})"
            if self.hours or self.mode:
                yield f"Active: {_format_hours(self.hours)}{_format_mode(self.mode)}"


class RuleProposal(Result):
    """A parsed sentence, which is either a rule or a schedule."""

    text: str
    rule: Rule | None = None
    schedule: Schedule | None = None
    understood: list[str]
    not_understood: list[str]


def is_within(local: datetime, hours: tuple[time, time] | None, weekdays: Sequence[int] = ()) -> bool:
    """Whether a local time is in these hours and weekdays. Hours past midnight count as the day before."""
    day, clock = local.weekday(), local.time()
    if hours and hours[0] < hours[1] and not hours[0] <= clock < hours[1]:
        return False
    if hours and hours[0] >= hours[1] and clock < hours[0]:
        if clock >= hours[1]:
            return False
        day = (day - 1) % 7
    return not weekdays or day in weekdays


def _format_weekdays(weekdays: Sequence[int]) -> str:
    return f"on {', '.join(DAY_NAMES[day] for day in weekdays)}" if weekdays else "every day"


def _format_hours(hours: tuple[time, time] | None) -> str:
    return f"{format_time(hours[0])} to {format_time(hours[1])}" if hours else "all day"


def _format_mode(mode: Mode | None) -> str:
    return f", while {mode}" if mode else ""
