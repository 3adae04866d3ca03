"""The models in which retention reports to the owner. Their JSON is public."""

from pydantic import Field

from agent.health.report import Problem
from agent.retention.ages import DAY_S
from agent.retention.policy import Reason, RetentionLimits
from agent.schemas import Result, Timestamp
from common.text import format_count, format_rough_duration, format_size


class Removal(Result):
    """What was removed for one reason, within one day."""

    reason: Reason
    summary: str = Field(description="What was removed and why, as a sentence.")
    first_at: Timestamp
    last_at: Timestamp
    segments: int
    events: int
    size_bytes: int
    footage_start: Timestamp = Field(description="When the oldest of it was recorded.")
    footage_end: Timestamp


class WaitingDeletion(Result):
    """A deletion that goes ahead when the owner approves it, or after a day of running time."""

    id: str = Field(description="Changes when something else begins to wait.")
    causes: list[str] = Field(description="Why it waits. Each is a sentence.")
    summary: str = Field(description="What would be removed, as a sentence.")
    segments: int
    events: int
    size_bytes: int
    wait_seconds: int = Field(description="The running time until it goes ahead by itself.")
    approved: bool = Field(default=False, description="It goes ahead in the next round of `serve`.")

    @property
    def wait(self) -> str:
        return format_rough_duration(self.wait_seconds)


class RoundReport(Result):
    """What the last round of retention found."""

    running_s: float = 0.0
    limits: RetentionLimits | None = None
    waiting: WaitingDeletion | None = None
    problems: list[Problem] = Field(default_factory=list)
    removals: list[Removal] = Field(default_factory=list)


class StorageReport(Result):
    """The storage in use, how long footage fits, what waits for approval and what was removed."""

    used_bytes: int
    free_bytes: int | None
    daily_bytes: int = Field(description="What a whole day of recording adds.")
    keep_days: float
    keep_event_days: float
    max_storage: int | None
    min_free: int
    days_that_fit: float | None = Field(
        description="Of continuous footage, under `max_storage` and `min_free`. Null if none is recorded."
    )
    waiting: WaitingDeletion | None
    removals: list[Removal] = Field(description="The newest first.")
    problems: list[Problem]

    @property
    def is_cut_short(self) -> bool:
        """Whether lack of room removes footage before `keep_days`."""
        return self.days_that_fit is not None and self.days_that_fit < self.keep_days

    @property
    def kept_for(self) -> str:
        if not self.is_cut_short:
            return format_count(self.keep_days, "day")
        return (
            f"About {format_rough_duration(self.days_that_fit * DAY_S)}" if self.days_that_fit else "Minutes"
        )

    def facts(self) -> dict[str, str]:
        """Returns the figures as text by label, for the dashboard and the command line."""
        cap = "" if self.max_storage is None else f", of at most {format_size(self.max_storage)}"
        free = "Unknown" if self.free_bytes is None else format_size(self.free_bytes)
        kept, events_kept = self.kept_for, format_count(self.keep_event_days, "day")
        if self.is_cut_short:
            kept += f". There is no room for the {format_count(self.keep_days, 'day')} set"
            events_kept = f"Up to {events_kept}"
        return {
            "Footage and events": format_size(self.used_bytes) + cap,
            "Free": f"{free}. Gatepost leaves {format_size(self.min_free)} free",
            "A day adds": format_size(self.daily_bytes)
            if self.daily_bytes
            else "Nothing has been recorded yet",
            "Footage is kept for": kept,
            "Events are kept for": events_kept,
        }
