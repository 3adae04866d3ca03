"""The models that browsing returns. Their JSON is public."""

from datetime import date

from pydantic import Field

from agent.alerts.schemas import Alert
from agent.schemas import Event, Gap, Result, Timestamp, Window
from camera.types import Label


class EventPage(Result):
    events: list[Event]
    next_cursor: str | None
    """None on the last page."""


class AlertPage(Result):
    alerts: list[Alert]
    next_cursor: str | None


class TrackPath(Result):
    """Where a track was during its event."""

    label: Label
    points: list[tuple[float, float, float, float, float]]
    """Seconds after the event's start, then the left, top, right and bottom as fractions of the frame."""


class EventRecording(Result):
    """The continuous recording that shows the events being deleted. It is erased in whole files."""

    seconds: int
    """How much of it can be erased."""
    protected_seconds: int
    """How much more is kept in any case, because it also shows a protected or ongoing event."""
    other_event_ids: list[int]
    """The other events that lose video if it is erased."""


class Deletion(Result):
    """The result of deleting events."""

    deleted: list[int]
    kept: dict[int, str]
    """The reason for each event that was not deleted."""
    recording: EventRecording
    names: list[str]
    """The names that have a reference image from one of the deleted events."""
    erased_recording: bool
    erased_names: bool
    dry_run: bool
    """If true, nothing was changed, and the rest says what would happen."""
    warnings: list[str] = Field(default_factory=list)


class TimelineMarker(Window):
    """An event on the timeline."""

    event_id: int
    alerted: bool


class TimelineLane(Result):
    """One camera's day."""

    camera: str
    footage: list[Window]
    events: list[TimelineMarker]
    gaps: list[Gap]


class Timeline(Window):
    """Each camera's footage, events and gaps on one day."""

    day: date
    lanes: list[TimelineLane]


class Playable(Result):
    """A piece of footage that can be played."""

    camera: str
    start: Timestamp
    """The time of its first frame."""
    end: Timestamp
    event_id: int | None
    """Set for imported video, of which only the events' clips are kept."""


class DayActivity(Result):
    """The number of events in each hour of one day."""

    day: date
    hours: list[int]
    """The number of events that began in each hour of the day, in local time."""
    unwatched: list[int]
    """The hours that no camera watched, or that are in the future."""
