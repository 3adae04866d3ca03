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
from agent.alerts.service import AlertService, RuleService
from agent.ask.service import AskOptions, QuestionService
from agent.ask.visual import NO_LIVE_VISION, LiveVision
from agent.auth.service import KnownClients, TokenService, UserService
from agent.browsing.service import BrowsingService
from agent.cameras.service import CameraService
from agent.context import AppContext
from agent.db import events
from agent.db.cameras import camera_names, find_camera
from agent.db.database import Database
from agent.db.events import event_row, newest_events, older_than, write_sidecar
from agent.db.media_folder import MediaFolder
from agent.db.tables import EventRow, JobKind
from agent.health.checks import clock_problems, media_problems
from agent.health.report import HealthCheck, HealthMonitor, Problem
from agent.inference.engines import EngineRegistry, engine_problems
from agent.inference.requests import InferenceClient, Priority
from agent.inference.router import InferenceRouter
from agent.ingest.importer import FramePipeline, Importer, ImportRequest
from agent.ingest.live import LiveIntervals, run_live, stored_camera_problems
from agent.ingest.live_writer import ReportBuffer
from agent.ingest.path_hints import PathHints
from agent.ingest.uploads import UploadService
from agent.jobs.queue import backlog_problems
from agent.jobs.runner import JobHandlers, JobRunner
from agent.media.service import ExportCache, MediaService
from agent.notifications.destinations import DestinationService
from agent.periodic import WorkerLoop
from agent.reindex import reindex
from agent.retention.policy import RetentionLimits
from agent.retention.report import approve_deletion, storage_problems, storage_report
from agent.retention.schemas import StorageReport, WaitingDeletion
from agent.retention.service import RetentionService
from agent.schedules.service import ScheduleService, schedule_problems
from agent.schemas import (
    Answer,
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
from agent.search import service
from agent.search.service import SearchFilters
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

# MERGED
# The part of the facade that needs no model and starts no thread: what is stored, and its footage.


class Archive:
    """Safe to share between threads. Results are in `zone`, and so is any time given without an offset.

    With `write=True` it takes the data folder's lock (or raises `FolderBusy`), makes the folder and
    migrates the store. Without, it needs no lock, and a fresh folder reads as empty.
    """

    def __init__(
        self, data: Path, get_zone: ZoneSource, clock: Clock, *, write: bool, database_url: str | None
    ) -> None:
        self._clock = clock
        self._database = Database(data, write=write, url=database_url)
        self._ctx = AppContext(self._database, MediaFolder(data), CameraRegistry(data), get_zone, clock)
        self._library = MediaService(self._ctx)
        self.browsing = BrowsingService(self._ctx)
        self.downloads = ExportCache(self._ctx, self._library)

    @property
    def zone(self) -> tzinfo:
        """The site's time zone now."""
        return self._ctx.zone

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the store and lets go of the lock."""
        self._database.close()

    def camera_names(self) -> list[str]:
        with self._database.read() as session:
            return list(camera_names(session).values())

    def events(
        self, *, camera: str | None = None, limit: int | None = None, before: int | None = None
    ) -> list[Event]:
        """Newest first. `before` is the id of the last event of the previous page."""
        limit = None if limit is None else validate_limit(limit)
        with self._database.read() as session:
            conditions = [] if before is None else [older_than(event_row(session, before))]
            if camera is not None:
                if (found := find_camera(session, camera)) is None:
                    return []
                conditions.append(col(EventRow.camera_id) == found.id)
            return newest_events(session, self.zone, *conditions, limit=limit)

    def event(self, event_id: int) -> Event:
        """Raises `NotFound`, as do `snapshot_path` and `clip_path`."""
        with self._database.read() as session:
            return newest_events(session, self.zone, col(EventRow.id) == event_row(session, event_id).id)[0]

    def snapshot_path(self, event_id: int) -> Path:
        return self._library.snapshot_path(event_id)

    def clip_path(self, event_id: int) -> Path:
        """A live event's clip is made on demand. It begins at the event's `clip.start`."""
        return self._library.clip_path(event_id)

    def span_path(self, camera: str, start: datetime, end: datetime) -> Path:
        """Up to an hour of a live camera's recording, as a browser plays it. `NotFound` if there is none."""
        return self._library.span_path(camera, validate_span(start, end, self.zone))

    def export(
        self, camera: str, start: datetime, end: datetime, target: Path, *, overwrite: bool = False
    ) -> Export:
        return self._library.export(camera, validate_span(start, end, self.zone), target, overwrite)

    def export_event(self, event_id: int, target: Path, *, overwrite: bool = False) -> Export:
        return self._library.export_event(event_id, target, overwrite)

    def protect(self, event_id: int, on: bool) -> Event:
        """Retention never removes a protected event, or its footage."""
        with self._database.write() as session:
            event = event_row(session, event_id)
            event.is_protected = on
            write_sidecar(session, self._ctx.media, event)
        return self.event(event_id)

    def reindex(self, *, forget_missing: bool = False) -> ReindexResult:
        """Refuses a media folder that looks unmounted, unless told to forget what it held."""
        return reindex(self._ctx, forget_missing=forget_missing)

    def camera_status(self) -> list[CameraStatus]:
        return status.camera_status(self._ctx)

    def gaps(
        self, *, camera: str | None = None, start: datetime | None = None, end: datetime | None = None
    ) -> list[Gap]:
        """Oldest first. Of every camera that has been live, unless one is named."""
        start, end = (at and validate_time(at, self.zone) for at in (start, end))
        return status.list_gaps(self._ctx, camera, start, end)

    def storage(self) -> StorageSummary:
        return status.storage_summary(self._ctx)

    def storage_report(self, limits: RetentionLimits | None = None) -> StorageReport:
        """How long footage fits, what waits and what was removed. `limits` default to the last applied."""
        return storage_report(self._ctx, limits)

    def approve_deletion(self, waiting_id: str | None = None) -> WaitingDeletion:
        """Raises `BadInput` if nothing waits, or if what waits no longer has this id."""
        return approve_deletion(self._ctx, waiting_id)

    def names(self) -> list[NamedObject]:
        with self._database.read() as session:
            return service.list_names(session)

    def add_name(self, name: str, event_id: int, track: int | None = None) -> NamedObject:
        """`track` counts from 1, in the order of the event's tracks."""
        return service.give_name(self._ctx, name, event_id, track)

    def remove_name(self, name: str) -> None:
        with self._database.write() as session:
            service.forget_name(session, name)

    def backlog(self) -> JobBacklog:
        with self._database.read() as session:
            return events.backlog(session)


# MERGED
# The one facade that the command line and the web use.


class Agent(Archive):
    """Adds all that needs a model, a rule or a thread.

    `new_watcher` is called once for each file that has to be watched, and never otherwise.
    `room_for_jobs` says how many model jobs the executor can take at once, if that is not always one.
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
        eyes: LiveVision = NO_LIVE_VISION,
        database_url: str | None = None,
        job_slots: Callable[[], int] | None = None,
    ) -> None:
        super().__init__(data, get_zone, clock, write=write, database_url=database_url)
        self.engines = EngineRegistry(data, get_zone, clock)
        self._executor, self._executor_for = (
            inference,
            InferenceRouter(self.engines, inference, clock).inference,
        )
        self._jobs = JobRunner(
            self._database, JobHandlers(self._ctx, self._executor_for("describe")), clock, job_slots
        )
        self._importer = Importer(self._ctx, self._jobs, new_pipeline)
        self._eyes = eyes
        self._is_live = False
        self.schedules = ScheduleService(self._ctx, self._executor_for("review"), eyes)
        self.rules = RuleService(self._ctx, self._executor_for("check"), self.schedules.reschedule)
        self.alerts = AlertService(self._ctx)
        self.destinations = DestinationService(self._ctx)
        self.users, self.tokens = UserService(self._ctx), TokenService(self._ctx)
        self.known_clients = KnownClients(self._ctx)
        self.cameras = CameraService(self._ctx, self.tokens)
        self.uploads = UploadService(self._ctx, self._importer)
        self.health = self._with_checks(HealthMonitor(get_zone, clock))
        self.health.set_cameras(self.camera_status)
        self.health.set_check("cameras", lambda: stored_camera_problems(self._ctx), is_slow=True)
        self._desk = QuestionService(self._ctx, self._executor_for("ask"), eyes, self.rules)
        if write:
            self.cameras.finish_renames()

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
        analysis = self._importer.run(request)
        RuleEngine(self._ctx).evaluate_pending()
        # Under `serve`, its own thread checks worded conditions, and this need not wait.
        if describe and not self._is_live:
            for _ in ConditionVerifier(self._ctx, self._executor_for("check")).steps(only_history=True):
                request.progress(Progress(stage="describe", done=0, total=None))
        return analysis

    def search(self, text: str, *, limit: int = 10, filters: SearchFilters | None = None) -> Matches:
        """Cameras, zones and days that the text names are filters too."""
        text, limit = validate_text(text, "search"), validate_limit(limit)
        return service.search_by_text(self._ctx, self._executor, text, filters or SearchFilters(), limit)

    def similar(self, like: int | bytes, *, limit: int = 10, filters: SearchFilters | None = None) -> Matches:
        """To an event, by its id, or to an encoded picture."""
        return service.search_by_example(
            self._ctx, self._executor, like, filters or SearchFilters(), validate_limit(limit)
        )

    def ask(
        self,
        text: str,
        *,
        now: datetime | None = None,
        conversation: str | None = None,
        manner: AskOptions | None = None,
    ) -> Answer:
        """A conversation has any id that the caller likes. It is stored, so it needs `write=True`."""
        text, now = validate_text(text, "question"), validate_time(now or self._clock(), self.zone)
        conversation = None if conversation is None else validate_text(conversation, "conversation's id")
        return self._desk.ask(text, now, conversation, manner or AskOptions())

    def look(self, path: Path, question: str, at_s: float) -> LookResult:
        """A yes/no question about one moment of a video, or about a picture. The store is not used."""
        question = validate_yes_no_question(question)
        scene = scene_in_file(path, at_s, self._eyes.new_detector)
        verdict = answer_question(
            scene, question, YesNoScorer(self._executor_for("ask"), Priority.INTERACTIVE)
        )
        return LookResult(
            answer=verdict.answer, probability=round(verdict.probability, 3), basis=verdict.basis
        )

    def running_jobs(self, stop: threading.Event | None = None) -> AbstractContextManager[None]:
        """Drains the backlog in a thread for as long as the `with` block lasts, or until `stop` is set."""
        self._database.require_writer()
        return self._jobs.in_background(stop or threading.Event())

    @contextmanager
    def live(
        self,
        get_limits: Callable[[], RetentionLimits],
        pace: LiveIntervals | None = None,
        *,
        link: str | None = None,
        faults: FaultAlerts | None = None,
    ) -> Iterator[ReportBuffer]:
        """Stores reports, raises and sends alerts, runs schedules and retention, and imports from folders.

        `link` is the dashboard's address, for messages. `faults` is running already, if it is given.
        """
        self._database.require_writer()
        site, upkeep, stored_health = self._ctx, RetentionService(self._ctx, get_limits), self.health
        self._is_live = True
        try:
            with ExitStack() as stack:
                faults = faults or stack.enter_context(
                    FaultAlerts(site.media.data, site.get_zone, site.clock).running()
                )
                stack.enter_context(faults.storing_in(site))
                self.health = self._with_checks(faults.monitor)
                on_stored = stack.enter_context(run_alerts(site, self._executor_for, link, self.health))
                stack.enter_context(self.schedules.running(upkeep.run))
                stack.enter_context(self.uploads.importing(get_limits))
                noting = WorkerLoop("noting logins", self.tokens.save_last_used, 300)
                stack.enter_context(noting.running(threading.Event(), self.tokens.save_last_used))
                yield stack.enter_context(
                    run_live(site, self._importer, upkeep, pace or LiveIntervals(), on_stored, self.health)
                )
        finally:
            self._is_live, self.health = False, stored_health

    def _with_checks(self, monitor: HealthMonitor) -> HealthMonitor:
        """Adds the checks that any process can make."""
        site = self._ctx

        def backlog() -> list[Problem]:
            with site.database.read() as session:
                return list(backlog_problems(session, site.clock()))

        checks: dict[str, HealthCheck] = {
            "clock": lambda: clock_problems(site.media.data, system_clock().astimezone(site.zone)),
            "media folder": lambda: media_problems(site),
            "retention": lambda: storage_problems(site),
            "backlog": backlog,
            "destinations": self.destinations.problems,
            "schedules": lambda: schedule_problems(self.schedules.all()),
            "other engines": lambda: engine_problems(self.engines),
        }
        for name, check in checks.items():
            monitor.set_check(name, check, is_slow=True)
        return monitor
