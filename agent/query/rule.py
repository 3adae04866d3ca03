"""Rules and schedules: a filter, and when and whom to tell. Their JSON is public, and is stored."""

from datetime import datetime, time, timedelta, tzinfo
from enum import StrEnum, auto
from itertools import count
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from agent.query.calendar import DAY, WallClock, local_to_utc
from agent.query.filter import MAX_ITEMS, Filter, Seconds, Text
from agent.schemas import Timestamp

RuleKind = Literal["sighting", "absence", "state", "camera", "digest", "mute"]


class Severity(StrEnum):
    INFO = auto()
    WARNING = auto()
    CRITICAL = auto()

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


class BaseRule(Filter):
    """What rules and schedules share. They repeat, so `periods` stays empty."""

    severity: Severity = Severity.WARNING
    starts: Timestamp | None = None
    expires: Timestamp | None = None
    destinations: Annotated[tuple[int, ...], Field(max_length=MAX_ITEMS)] = ()
    """The ids of the destinations to tell. If empty, all of them."""


class Rule(BaseRule):
    """When to create an alert, or for `mute`, when to send none.

    For a `camera` rule, `dwell_s` is how long the camera must be down.
    """

    trigger: Literal["sighting", "absence", "camera", "mute"] = "sighting"
    cooldown_s: Seconds = 0
    absent_s: Seconds = 0
    """An `absence` rule alerts after this long with no match. If 0, when its hours end with no match."""

    @property
    def kind(self) -> RuleKind:
        return self.trigger


class Schedule(BaseRule):
    """A job, and when it runs. A digest is sent on `weekdays`. A check runs only in its hours and days."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    job: Literal["digest", "check", "review", "retention", "backup"]
    at: WallClock = time(8)
    every_s: Annotated[float, Field(ge=60, le=7 * 86_400)] | None = None
    """If set, it runs at this interval, and `at` is ignored."""
    period: Text = "last 24 hours"
    """What a digest covers, as a time phrase."""
    condition: Text = Field(default="", alias="question")
    held_s: Seconds | None = None
    """A check alerts once the answer has been yes for this long. If None, whenever it changes."""

    @property
    def kind(self) -> RuleKind:
        return "state" if self.job == "check" else "digest"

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

    def next_run(self, last_run: datetime, zone: tzinfo) -> datetime | None:
        """Returns the first run after `last_run` that is not before `starts`, or None if it expires first."""
        due = self.next_after(last_run, zone)
        if self.starts and due < self.starts:
            due = self.starts if self.every_s else self.next_after(self.starts - timedelta.resolution, zone)
        return None if self.expires and due > self.expires else due
