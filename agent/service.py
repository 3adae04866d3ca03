"""The facade that the command line and the web use."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Self

from sqlmodel import col

from agent import status
from agent.alerts.engine import ConditionVerifier, RuleEngine, run_alerts
from agent.alerts.faults import FaultAlerts
from agent.alerts.rules import RuleService
from agent.alerts.service import AlertService
from agent.ask.answerer import Answerer
from agent.ask.conversations import ConversationService
from agent.ask.live import NO_LIVE_VISION, LiveVision
from agent.ask.schemas import Answer
from agent.ask.service import AskOptions, QuestionService
from agent.ask.system import SystemState
from agent.auth.service import KnownClients, TokenService, UserService
from agent.browsing.listing import Listing, event_conditions
from agent.browsing.service import BrowsingService
from agent.cameras.service import CameraService
from agent.context import AppContext
from agent.db.cameras import camera_names
from agent.db.database import Database
from agent.db.events import backlog, event_row, newest_events, write_sidecar
from agent.db.media_folder import MediaFolder
from agent.db.tables import EventRow, JobKind
from agent.health.checks import clock_problems, media_problems
from agent.health.report import HealthCheck, HealthMonitor, Problem
from agent.inference.engines import EngineRegistry, engine_problems
from agent.inference.requests import InferenceClient, Priority
from agent.inference.router import InferenceRouter
from agent.ingest.importer import FramePipeline, Importer, ImportRequest
from agent.ingest.live import LiveIngest, LiveIntervals, stored_camera_problems
from agent.ingest.live_writer import ReportBuffer
from agent.ingest.path_hints import PathHints
from agent.ingest.uploads import UploadService
from agent.jobs.queue import backlog_problems
from agent.jobs.runner import JobHandlers, JobRunner
from agent.known_names import load_parse_context
from agent.media.service import ExportCache, MediaService
from agent.notifications.destinations import DestinationService
from agent.periodic import WorkerLoop
from agent.query.calendar import Calendar
from agent.query.filter import Filter
from agent.query.names import resolve_names
from agent.query.options import read_filter, with_options
from agent.query.question import Question
from agent.query.reading import ParseContext
from agent.reindex import reindex
from agent.retention.policy import RetentionLimits
from agent.retention.report import approve_deletion, storage_problems, storage_report
from agent.retention.schemas import StorageReport, WaitingDeletion
from agent.retention.service import RetentionService
from agent.schedules.service import ScheduleService, schedule_problems
from agent.schemas import (
    CameraStatus,
    Event,
    Export,
    Gap,
    ImportResult,
    JobBacklog,
    LookResult,
    Matches,
    NamedObject,
    Progress,
    ReindexResult,
    StorageSummary,
)
from agent.search import service as search
from agent.times import Clock, ZoneSource, system_clock
from agent.validation import (
    validate_camera_name,
    validate_limit,
    validate_span,
    validate_text,
    validate_time,
    validate_yes_no_question,
)
from agent.vision.scene import scene_in_file
from agent.vision.vqa import YesNoScorer, answer_question
from camera.config import CameraRegistry
from camera.layout import Layout

SAVE_LAST_USED_INTERVAL_S = 300.0


class Agent:
    """Builds the agent's parts, and validates the input of the calls that it passes on to them.

    It is thread-safe. Times in results are in `zone`, and so is any time that is given without an offset.

    With `write=True` it takes the data folder's lock (or raises `FolderBusy`), creates the folder and
    migrates the database. Otherwise it takes no lock, and a new folder reads as empty.

    `new_pipeline` is called once for each file that has to be analysed. `job_slots` returns how many model
    jobs `inference` can run at once, if that is not always one. `get_calendar` adds the site's location
    and opening hours to its time zone.
    """

    def __init__(
        self,
        data: Path,
        get_zone: ZoneSource,
        inference: InferenceClient,
        new_pipeline: Callable[[Layout], FramePipeline],
        *,
        write: bool = False,
        clock: Clock = system_clock,
        live_vision: LiveVision = NO_LIVE_VISION,
        database_url: str | None = None,
        job_slots: Callable[[], int] | None = None,
        get_calendar: Callable[[], Calendar] | None = None,
    ) -> None:
        self._live: LiveIngest | None = None
        self._database = Database(data, write=write, url=database_url)
        self._ctx = ctx = AppContext(
            self._database,
            MediaFolder(data),
            CameraRegistry(data),
            get_zone,
            clock,
            self._buffered_status,
            get_calendar,
        )

        self.engines = EngineRegistry(data, get_zone, clock)
        self._builtin_inference = inference
        self._inference_for = InferenceRouter(self.engines, inference, clock).inference
        self._live_vision = live_vision
        self._jobs = JobRunner(
            ctx.database, JobHandlers(ctx, self._inference_for("describe")), clock, job_slots
        )

        self._importer = Importer(ctx, self._jobs, new_pipeline)
        self.uploads = UploadService(ctx, self._importer)
        self._media = MediaService(ctx)
        self.downloads = ExportCache(ctx, self._media)
        self.browsing = BrowsingService(ctx)

        self.schedules = ScheduleService(ctx, self._inference_for("review"), live_vision)
        self.rules = RuleService(
            ctx, self._inference_for("check"), self._inference_for("ask"), self.schedules.reschedule
        )
        self.alerts = AlertService(ctx)
        self.destinations = DestinationService(ctx)
        self.conversations = ConversationService(ctx)
        system = SystemState(lambda: self.health.report(), self.rules.all, self.schedules.all)
        answerer = Answerer(ctx, self._inference_for("ask"), live_vision, system)
        self._questions = QuestionService(
            ctx, self._inference_for("ask"), answerer, self.conversations, self.rules
        )

        self.users = UserService(ctx)
        self.tokens = TokenService(ctx)
        self.known_clients = KnownClients(ctx)
        self.cameras = CameraService(ctx, self.tokens)

        self._stored_health = self._with_checks(HealthMonitor(get_zone, clock))
        self._stored_health.set_cameras(self.camera_status)
        self._stored_health.set_check("cameras", lambda: stored_camera_problems(ctx), is_slow=True)
        if write:
            self.cameras.finish_renames()

    @property
    def health(self) -> HealthMonitor:
        """The running monitor during `live`, and otherwise one that reads what `serve` last stored."""
        live = self._live
        return live.monitor if live else self._stored_health

    @property
    def zone(self) -> tzinfo:
        """The current time zone."""
        return self._ctx.zone

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the database and releases the lock."""
        self._database.close()

    def camera_names(self) -> list[str]:
        with self._database.read() as session:
            return list(camera_names(session).values())

    def parse_context(self) -> ParseContext:
        """Returns the names and the calendar that a sentence or a filter can use."""
        with self._database.read() as session:
            return load_parse_context(self._ctx, session, self._ctx.clock())

    def read_filter(self, text: str) -> Filter:
        """Reads a filter's JSON, and checks its names. Empty text selects everything."""
        return resolve_names(read_filter(text, self.zone), self.parse_context().names) if text else Filter()

    def events(
        self, *, camera: str | None = None, limit: int | None = None, filters: Filter | None = None
    ) -> list[Event]:
        """Lists events, newest first. `browsing.events` lists them in pages."""
        limit = None if limit is None else validate_limit(limit)
        listing = Listing(with_options(filters or Filter(), [] if camera is None else [camera]))
        with self._database.read() as session:
            return newest_events(
                session, self.zone, *event_conditions(self._ctx, session, listing), limit=limit
            )

    def event(self, event_id: int) -> Event:
        """Returns an event. It raises `NotFound`, as do `snapshot_path` and `clip_path`."""
        with self._database.read() as session:
            return newest_events(session, self.zone, col(EventRow.id) == event_row(session, event_id).id)[0]

    def snapshot_path(self, event_id: int) -> Path:
        return self._media.snapshot_path(event_id)

    def clip_path(self, event_id: int) -> Path:
        """Returns an event's clip, which begins at its `clip.start`. A live event's is made on demand."""
        return self._media.clip_path(event_id)

    def span_path(self, camera: str, start: datetime, end: datetime) -> Path:
        """Returns up to an hour of a camera's recording for a browser to play, or raises `NotFound`."""
        return self._media.span_path(camera, validate_span(start, end, self.zone))

    def export(
        self, camera: str, start: datetime, end: datetime, target: Path, *, overwrite: bool = False
    ) -> Export:
        return self._media.export(camera, validate_span(start, end, self.zone), target, overwrite)

    def export_event(self, event_id: int, target: Path, *, overwrite: bool = False) -> Export:
        return self._media.export_event(event_id, target, overwrite)

    def protect(self, event_id: int, on: bool) -> Event:
        """Sets whether an event is protected. Retention never removes a protected event or its footage."""
        with self._database.write() as session:
            event = event_row(session, event_id)
            event.is_protected = on
            write_sidecar(session, self._ctx.media, event)
        return self.event(event_id)

    def reindex(self, *, forget_missing: bool = False) -> ReindexResult:
        """Rebuilds rows from files. It refuses a folder that looks unmounted, unless `forget_missing`."""
        return reindex(self._ctx, forget_missing=forget_missing)

    def camera_status(self) -> list[CameraStatus]:
        return status.camera_status(self._ctx)

    def gaps(
        self, *, camera: str | None = None, start: datetime | None = None, end: datetime | None = None
    ) -> list[Gap]:
        """Lists the gaps of one camera, or of all that have been live, oldest first."""
        start, end = (at and validate_time(at, self.zone) for at in (start, end))
        return status.list_gaps(self._ctx, camera, start, end)

    def storage(self) -> StorageSummary:
        return status.storage_summary(self._ctx)

    def storage_report(self, limits: RetentionLimits | None = None) -> StorageReport:
        """Reports on storage and retention. `limits` default to those that were last applied."""
        return storage_report(self._ctx, limits)

    def approve_deletion(self, waiting_id: str | None = None) -> WaitingDeletion:
        """Approves the waiting deletion. Raises `BadInput` if there is none, or if its id has changed."""
        return approve_deletion(self._ctx, waiting_id)

    def names(self) -> list[NamedObject]:
        with self._database.read() as session:
            return search.list_names(session)

    def add_name(self, name: str, event_id: int, track: int | None = None) -> NamedObject:
        """Names the object of one track. `track` counts from 1, in the order of the event's tracks."""
        return search.give_name(self._ctx, name, event_id, track)

    def remove_name(self, name: str) -> None:
        with self._database.write() as session:
            search.forget_name(session, name)

    def backlog(self) -> JobBacklog:
        with self._database.read() as session:
            return backlog(session)

    def analyze(
        self,
        path: Path,
        *,
        camera: str | None = None,
        start: datetime | None = None,
        describe: bool = True,
        hints: PathHints | None = None,
        progress: Callable[[Progress], None] | None = None,
    ) -> ImportResult:
        """Imports one video file. A file that cannot be read raises `BadInput`.

        An exception raised by `progress` cancels the import, which can then be run again.
        """
        self._database.require_writer()
        request = ImportRequest(
            path=path,
            camera=None if camera is None else validate_camera_name(camera),
            start=None if start is None else validate_time(start, self.zone),
            kinds=(JobKind.EMBED, JobKind.DESCRIBE) if describe else (JobKind.EMBED,),
            hints=hints,
            progress=progress or (lambda _: None),
        )
        result = self._importer.run(request)
        RuleEngine(self._ctx).evaluate_pending()
        # Under `serve`, another thread verifies the rules' VLM conditions.
        if describe and self._live is None:
            for _ in ConditionVerifier(self._ctx, self._inference_for("check")).steps(only_history=True):
                request.progress(Progress(stage="describe", done=0, total=None))
        return result

    def search(
        self, text: str, *, limit: int = 10, filters: Filter | None = None, protected: bool | None = None
    ) -> Matches:
        """Searches events by text. Cameras, zones and days that the text names become filters."""
        text, limit = validate_text(text, "search"), validate_limit(limit)
        return search.search_by_text(
            self._ctx, self._builtin_inference, text, filters or Filter(), protected, limit
        )

    def similar(
        self,
        like: int | bytes,
        *,
        limit: int = 10,
        filters: Filter | None = None,
        protected: bool | None = None,
    ) -> Matches:
        """Finds the events that look like an event, given by its id, or like an encoded image."""
        return search.search_by_example(
            self._ctx, self._builtin_inference, like, filters or Filter(), protected, validate_limit(limit)
        )

    def ask(
        self,
        asked: str | Question,
        *,
        now: datetime | None = None,
        conversation: str | None = None,
        options: AskOptions | None = None,
    ) -> Answer:
        """Answers a sentence or a form. `conversation` is any id, and needs `write=True`."""
        asked = validate_text(asked, "question") if isinstance(asked, str) else asked
        now = validate_time(now or self._ctx.clock(), self.zone)
        conversation = None if conversation is None else validate_text(conversation, "conversation's id")
        return self._questions.ask(asked, now, conversation, options or AskOptions())

    def look(self, path: Path, question: str, at_s: float) -> LookResult:
        """Answers a yes/no question about an image, or one moment of a video, without the database."""
        question = validate_yes_no_question(question)
        scene = scene_in_file(path, at_s, self._live_vision.new_detector)
        verdict = answer_question(
            scene, question, YesNoScorer(self._inference_for("ask"), Priority.INTERACTIVE)
        )
        return LookResult(
            answer=verdict.answer, probability=round(verdict.probability, 3), basis=verdict.basis
        )

    def running_jobs(self, stop: threading.Event | None = None) -> AbstractContextManager[None]:
        """Runs queued model jobs in a thread, until the `with` block ends or `stop` is set."""
        self._database.require_writer()
        return self._jobs.in_background(stop or threading.Event())

    @contextmanager
    def live(
        self,
        get_limits: Callable[[], RetentionLimits],
        intervals: LiveIntervals | None = None,
        *,
        link: str | None = None,
        faults: FaultAlerts | None = None,
    ) -> Iterator[ReportBuffer]:
        """Runs `serve`'s threads until the block ends, and yields the buffer for the cameras' reports.

        The threads store reports, raise and send alerts, run schedules and retention, and import uploads and
        watched folders. `link` is the dashboard's address, for notifications. `faults`, if given, is already
        running.
        """
        self._database.require_writer()
        ctx = self._ctx
        retention = RetentionService(ctx, get_limits)
        try:
            with ExitStack() as stack:
                if faults is None:
                    faults = stack.enter_context(
                        FaultAlerts(ctx.media.data, ctx.get_zone, ctx.clock).running()
                    )
                stack.enter_context(faults.storing_in(ctx))
                monitor = self._with_checks(faults.monitor)
                on_stored = stack.enter_context(run_alerts(ctx, self._inference_for, link, monitor))
                self._live = LiveIngest(
                    ctx, self._importer, retention, intervals or LiveIntervals(), on_stored, monitor
                )
                stack.enter_context(self.schedules.running(retention.run))
                stack.enter_context(self.uploads.importing(get_limits))
                saving = WorkerLoop(
                    "saving login times", self.tokens.save_last_used, SAVE_LAST_USED_INTERVAL_S
                )
                stack.enter_context(saving.running(threading.Event(), last=self.tokens.save_last_used))
                yield stack.enter_context(self._live.running())
        finally:
            self._live = None

    def _buffered_status(self) -> list[CameraStatus]:
        live = self._live
        return live.buffered_status() if live else []

    def _with_checks(self, monitor: HealthMonitor) -> HealthMonitor:
        """Adds the health checks that any process can run."""
        ctx = self._ctx

        def check_backlog() -> list[Problem]:
            with ctx.database.read() as session:
                return list(backlog_problems(session, ctx.clock()))

        checks: dict[str, HealthCheck] = {
            "clock": lambda: clock_problems(ctx.media.data, system_clock().astimezone(ctx.zone)),
            "media folder": lambda: media_problems(ctx),
            "retention": lambda: storage_problems(ctx),
            "backlog": check_backlog,
            "destinations": self.destinations.problems,
            "schedules": lambda: schedule_problems(self.schedules.all()),
            "rules": self.rules.problems,
            "other engines": lambda: engine_problems(self.engines),
        }
        for name, check in checks.items():
            monitor.set_check(name, check, is_slow=True)
        return monitor
