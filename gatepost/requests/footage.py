"""What commands ask of footage and its events."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal

from pydantic import AwareDatetime

from agent.browsing.results import Deletion
from agent.limits import YEARS, checked_span
from agent.results import Analysis, Answer, Event, Look, Matches, NamedThing, Reindexed
from camera.labels import Label
from gatepost.requests.base import AnyPath, Message, OnProgress, Request

if TYPE_CHECKING:
    from agent.imports.hints import Hints
    from gatepost.local import LocalService


class AnalyzeOptions(Message):
    camera: str | None = None
    start: AwareDatetime | None = None
    describe: bool = True
    detector: AnyPath | None = None
    date_order: Literal["ymd", "dmy", "mdy"] | None = None


class FileHints(Message):
    """`agent.imports.hints.Hints` as it is sent to `serve`."""

    camera: str
    date_order: Literal["ymd", "dmy", "mdy"] | None
    is_counter: bool
    local_tag_example: AnyPath | None


class AnalyzeRequest(Request[Analysis]):
    path: AnyPath
    options: AnalyzeOptions
    file_hints: FileHints | None = None

    def hints(self) -> "Hints | None":
        from agent.imports.hints import Hints
        from camera.video import StartHints

        if (sent := self.file_hints) is None:
            return None
        is_given = self.options.date_order is not None
        return Hints(
            sent.camera, StartHints(sent.date_order, is_given, sent.is_counter, sent.local_tag_example)
        )

    def do(self, service: "LocalService", on_progress: OnProgress) -> Analysis:
        return service.analyze(self, on_progress)


class SearchRequest(Request[Matches]):
    """By its text, unless it has an event or a picture to be like."""

    text: str
    limit: int
    like_event: int | None = None
    like_picture: bytes | None = None
    cameras: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> Matches:
        from agent.ask.searching import Filters

        first, last = (datetime(year, 1, 1, tzinfo=UTC) for year in (YEARS[0], YEARS[-1]))
        span = checked_span(self.start or first, self.end or last, UTC) if self.start or self.end else None
        filters, like = Filters(self.cameras, span, self.labels), self.like_picture or self.like_event
        if like is None:
            return service.agent.search(self.text, limit=self.limit, filters=filters)
        return service.agent.similar(like, limit=self.limit, filters=filters)


class AskRequest(Request[Answer]):
    text: str
    now: AwareDatetime | None = None
    conversation: str | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> Answer:
        return service.agent.ask(self.text, now=self.now, conversation=self.conversation)


class LookRequest(Request[Look]):
    path: AnyPath
    question: str
    at_s: float

    def do(self, service: "LocalService", on_progress: OnProgress) -> Look:
        return service.look(self)


class NamedThings(Message):
    names: list[NamedThing]


class NameRequest(Request[NamedThings]):
    """With no event, the name is forgotten. It returns all that are then known."""

    name: str
    event_id: int | None
    track: int | None = None

    def do(self, service: "LocalService", on_progress: OnProgress) -> NamedThings:
        if self.event_id is None:
            service.agent.forget_name(self.name)
        else:
            service.agent.give_name(self.name, self.event_id, self.track)
        return NamedThings(names=service.agent.names())


class ProtectRequest(Request[Event]):
    event_id: int
    on: bool

    def do(self, service: "LocalService", on_progress: OnProgress) -> Event:
        return service.agent.protect(self.event_id, self.on)


class DeleteRequest(Request[Deletion]):
    ids: tuple[int, ...]
    erase_recording: bool = False
    erase_names: bool = False
    dry_run: bool = False

    def do(self, service: "LocalService", on_progress: OnProgress) -> Deletion:
        return service.agent.browser.delete(
            self.ids, erase_recording=self.erase_recording, erase_names=self.erase_names, dry_run=self.dry_run
        )


class ReindexRequest(Request[Reindexed]):
    forget_missing: bool = False

    def do(self, service: "LocalService", on_progress: OnProgress) -> Reindexed:
        return service.agent.reindex(forget_missing=self.forget_missing)
