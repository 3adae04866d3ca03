"""What a schedule is, and when it next falls due. It is policy only."""

from collections.abc import Iterator
from datetime import datetime, time, timedelta, tzinfo
from itertools import count
from typing import Annotated, Literal

from pydantic import Field

from agent.alerts.rule import Mode, Seconds, Severity, Weekday, spelt_days, spelt_length
from agent.ask.times.when import DAY, instant
from agent.results import Result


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
        runs = (instant(day, clock, zone) for day in days if day.weekday() in (self.weekdays or range(7)))
        return next(run for run in runs if run > moment)

    def spelt_out(self) -> Iterator[str]:
        when = f"every {spelt_length(self.every_s)}" if self.every_s else f"at {self.at:%H:%M}"
        yield f"Runs: {when}, {spelt_days(self.weekdays)}"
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
