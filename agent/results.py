"""What the agent returns. The JSON of these models is public: keys may be added, never renamed."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, PlainSerializer

from camera.labels import Label

# Pydantic would write UTC as "Z"; scripts are promised an offset.
Moment = Annotated[AwareDatetime, PlainSerializer(datetime.isoformat, return_type=str, when_used="json")]
StartSource = Literal["given", "metadata", "name", "modified"]
Stage = Literal["watch", "embed", "describe"]


class Result(BaseModel):
    model_config = ConfigDict(frozen=True)


class Window(Result):
    start: Moment
    end: Moment


class Track(Result):
    label: Label
    start: Moment
    end: Moment


class Event(Result):
    id: int
    camera: str
    start: Moment
    end: Moment
    description: str
    tracks: list[Track]
    described_by: Literal["model", "tracks"]
    clip: Window | None
    """The span that the clip covers, padding included; None if no clip could be cut."""


class Recording(Result):
    file: str
    camera: str
    start: Moment
    seconds: float
    width: int
    height: int
    warnings: list[str]
    start_source: StartSource
    already_analysed: bool


class Analysis(Result):
    recording: Recording
    events: list[Event]
    """Oldest first."""


class Progress(Result):
    """How far a stage has come: in seconds of video for "watch", in events for the others."""

    stage: Stage
    done: float
    total: float | None


class Match(Result):
    event_id: int
    camera: str
    at: Moment
    description: str


class Matches(Result):
    results: list[Match]
    warnings: list[str]


class Gap(Result):
    camera: str
    start: Moment
    end: Moment
    reason: Literal["not_watched", "not_analysed"]


class Answer(Result):
    answer: str
    window: Window | None
    count: int | None
    event_ids: list[int]
    gaps: list[Gap]


class Backlog(Result):
    """Model jobs that are still owed, and those that have run out of attempts."""

    pending: int
    failed: int
    last_error: str | None
