"""The models that the agent returns. Their JSON is public: keys may be added, never renamed."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, PlainSerializer

from camera.types import Label

# Pydantic would write UTC as "Z", but the API documents a numeric offset.
Timestamp = Annotated[AwareDatetime, PlainSerializer(datetime.isoformat, return_type=str, when_used="json")]
StartSource = Literal["given", "metadata", "name", "date", "modified"]
START_NOTES: dict[str, str] = {
    "modified": "the time is a guess from the file's modification time, which copying often changes, because "
    "its name, folders and contents give none. To correct it, import the file again with its start time",
    "date": "the time is a guess, because the file's name and folders give the day but not the exact time. "
    "To correct it, import the file again with its start time",
}
Stage = Literal["watch", "embed", "describe", "write"]
GapReason = Literal[
    "offline", "frozen", "covered", "down", "not_analysed", "not_watched", "not_recorded", "expired"
]


class Result(BaseModel):
    """The base of every immutable model that the agent returns."""

    model_config = ConfigDict(frozen=True)


class Window(Result):
    """A span of time."""

    start: Timestamp
    end: Timestamp


class ZoneVisitInfo(Result):
    """The time that a track spent in a zone."""

    zone: str
    start: Timestamp
    end: Timestamp
    dwell_seconds: float


class CrossingInfo(Result):
    """A track's crossing of a line."""

    line: str
    at: Timestamp
    direction: Literal["in", "out"]


class Track(Result):
    """An object that was followed through an event."""

    label: Label
    start: Timestamp
    end: Timestamp
    zones: list[ZoneVisitInfo] = []
    crossings: list[CrossingInfo] = []


class Event(Result):
    """A period of activity on one camera."""

    id: int
    camera: str
    start: Timestamp
    end: Timestamp
    description: str
    tracks: list[Track]
    described_by: Literal["model", "tracks"]
    clip: Window | None
    """The span that the clip covers, padding included, or None if there is no footage."""
    ongoing: bool = False
    protected: bool = False
    start_note: str | None = None
    """If an imported event's time is a guess: why, and how to correct it."""


class Recording(Result):
    """An imported video file."""

    file: str
    camera: str
    start: Timestamp
    seconds: float
    width: int
    height: int
    warnings: list[str]
    start_source: StartSource
    already_analysed: bool
    start_note: str | None = None
    """If the start is a guess: why, and how to correct it."""


class ImportResult(Result):
    """What importing one file found."""

    recording: Recording
    events: list[Event]
    """Oldest first. The first and the last may also be in the files before and after."""
    removed_event_ids: list[int] = []
    """The stored events that this file caused to be merged into an earlier event."""


class Progress(Result):
    """A stage's progress, in seconds of video for "watch", characters for "write", and otherwise events."""

    stage: Stage
    done: float
    total: float | None
    text: str = ""
    """For "write", the answer so far."""


class Match(Result):
    """An event that a search found."""

    event_id: int
    camera: str
    at: Timestamp
    description: str


class Matches(Result):
    results: list[Match]
    warnings: list[str]
    window: Window | None = None
    """The time to which the search was narrowed, if any."""
    cameras: list[str] = []
    """The cameras to which the search was narrowed, if any."""
    understood: list[str] = []
    """The filters that were taken from the text, such as "Cameras: porch"."""


class Gap(Result):
    """A span that a camera did not watch or record."""

    camera: str
    start: Timestamp
    end: Timestamp
    reason: GapReason


class Evidence(Match):
    """An event that an answer cites."""

    status: Literal["tracked", "confirmed", "possible"]


class Figure(Result):
    """One labelled count in a chart."""

    label: str
    count: int
    watched: Literal["all", "part", "none"] = "all"
    """How much of its time was watched. If none was, `count` is 0 and means nothing."""
    value: float | None = None
    """For an average, the mean. `count` is then the nearest whole number."""
    seconds: float | None = None
    """For a question about how long, the time. `count` is then the number of stays."""


class LookResult(Result):
    """The answer to a yes/no question about one image."""

    answer: bool | None
    probability: float
    basis: str


class NamedObject(Result):
    """A person, animal or vehicle that the owner has named."""

    name: str
    label: Label
    event_ids: list[int]
    """The events that its reference images came from. They may have been removed since."""


class JobBacklog(Result):
    """The model jobs that are pending, and those that have run out of attempts."""

    pending: int
    failed: int
    last_error: str | None


class CameraStatus(Result):
    """The status of a configured camera. It is never online unless `serve` is running."""

    name: str
    online: bool
    state: Literal["watching", "offline", "frozen", "covered", "not_analysed", "down"]
    recording: bool
    decoding: Literal["all", "keyframes"] | None
    last_seen: Timestamp | None
    faults: list[str]
    """One line for each error, and for each fallback that is in use."""


class Export(Result):
    """An exported video. This is also the content of `record_file`, which is written beside it."""

    file: str
    record_file: str
    sha256: str
    camera: str
    start: Timestamp
    end: Timestamp
    gaps: list[Window]
    """The parts of the requested span that have no footage."""
    event_id: int | None
    privacy_masks: list[str]


class ReindexResult(Result):
    segments_added: int
    segments_dropped: int
    events_restored: int
    events_without_files: int
    warnings: list[str]


class StorageSummary(Result):
    used_bytes: int
    """The size of the recordings and events that are in the database."""
    free_bytes: int | None
    daily_bytes: int = 0
    """The growth per day, at the rate of the last day of recording."""
    faults: list[str]
    """One line for each problem, ending with its remedy."""
