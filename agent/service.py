"""The one facade that the command line and the web use."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Self

from sqlmodel import col

from agent import names, status
from agent.access.keys import Keys
from agent.access.users import Users
from agent.alerts.conditions import Checker
from agent.alerts.inbox import Inbox
from agent.alerts.rulebook import RuleBook
from agent.alerts.running import run_alerts
from agent.alerts.sentinel import Sentinel
from agent.ask import searching
from agent.ask.answering.present import BLIND, Eyes
from agent.ask.desk import Desk
from agent.ask.manner import Manner
from agent.ask.searching import Filters
from agent.browsing.browser import Browser
from agent.cameras.setup import CameraSetup
from agent.clock import Clock, system_clock
from agent.delivery.destinations import Destinations
from agent.engines.book import Engines
from agent.engines.routing import Router
from agent.footage.library import Library
from agent.footage.parcels import Parcels
from agent.footage.reindex import reindex
from agent.imports.importer import Importer, ImportRequest, Watching
from agent.imports.uploads import Uploads
from agent.jobs import queue
from agent.jobs.executor import Executor, Priority
from agent.jobs.runner import JobRunner
from agent.jobs.tasks import Tasks
from agent.limits import (
    checked_camera_name,
    checked_closed_question,
    checked_limit,
    checked_moment,
    checked_span,
    checked_text,
)
from agent.live.intake import Intake
from agent.live.running import Pace, run_live
from agent.looking.files import scene_in_file
from agent.looking.judge import Judge
from agent.looking.look import look
from agent.periodic import Periodic
from agent.results import (
    Analysis,
    Answer,
    Backlog,
    CameraStatus,
    Event,
    Export,
    Gap,
    Look,
    Matches,
    NamedThing,
    Progress,
    Reindexed,
    Storage,
)
from agent.retention.policy import Retention
from agent.retention.upkeep import Upkeep
from agent.schedules.clockwork import run_schedules
from agent.schedules.schedules import Schedules
from agent.site import Site
from agent.store.cameras import camera_names, find_camera
from agent.store.database import Database
from agent.store.events import event_row, newest_events, older_than
from agent.store.media import Media
from agent.store.sidecars import write_sidecar
from agent.store.tables import EventRow, JobKind
from camera.layout import Layout
from camera.live.roster import Roster


class Agent:
    """Safe to share between threads. Results are in `zone`, and so is any time given without an offset.

    With `write=True` it takes the data folder's lock (or raises `FolderBusy`), makes the folder and
    migrates the store. Without, it needs no lock, and a fresh folder reads as empty.
    `new_watcher` is called once for each file that has to be watched, and never otherwise.
    `room_for_jobs` says how many model jobs the executor can take at once, if that is not always one.
    """

    def __init__(
        self,
        data: Path,
        zone: tzinfo,
        executor: Executor,
        new_watcher: Callable[[Layout], Watching],
        *,
        write: bool = False,
        clock: Clock = system_clock,
        eyes: Eyes = BLIND,
        database_url: str | None = None,
        room_for_jobs: Callable[[], int] | None = None,
    ) -> None:
        self._zone = zone
        self.engines = Engines(data, zone, clock)
        self._executor, self._executor_for = executor, Router(self.engines, executor, clock).executor
        self._clock = clock
        self._database = Database(data, write=write, url=database_url)
        self._site = Site(self._database, Media(data), Roster(data), zone, clock)
        self._jobs = JobRunner(
            self._database, Tasks(self._site, self._executor_for("describe")), clock, room_for_jobs
        )
        self._importer = Importer(self._site, self._jobs, new_watcher)
        self._library = Library(self._site)
        self._eyes = eyes
        self._is_live = False
        self.rules = RuleBook(self._site, self._executor_for("check"))
        self.alerts = Inbox(self._site)
        self.destinations = Destinations(self._site)
        self.schedules = Schedules(self._site, self._executor_for("review"), eyes)
        self.users, self.keys = Users(self._site), Keys(self._site)
        self.setup = CameraSetup(self._site, self.keys)
        self.browser = Browser(self._site)
        self.parcels = Parcels(self._site, self._library)
        self.uploads = Uploads(self._site, self._importer)
        self._desk = Desk(self._site, self._executor_for("ask"), eyes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the store and lets go of the lock."""
        self._database.close()

    def analyze(
        self,
        path: Path,
        *,
        camera: str | None = None,
        start: datetime | None = None,
        describe: bool = True,
        progress: Callable[[Progress], None] | None = None,
    ) -> Analysis:
        """Imports one video file. A file that cannot be read raises `BadInput`.

        An exception raised by `progress` cancels the import, which can then be run again.
        """
        self._database.require_writer()
        request = ImportRequest(
            path=path,
            camera=None if camera is None else checked_camera_name(camera),
            start=None if start is None else checked_moment(start, self._zone),
            kinds=(JobKind.EMBED, JobKind.DESCRIBE) if describe else (JobKind.EMBED,),
            progress=progress or (lambda _: None),
        )
        analysis = self._importer.run(request)
        Sentinel(self._site).judge_arrivals()
        if (
            describe and not self._is_live
        ):  # Or else `serve` checks worded conditions, and this need not wait.
            for _ in Checker(self._site, self._executor_for("check")).steps(only_history=True):
                request.progress(Progress(stage="describe", done=0, total=None))
        return analysis

    def cameras(self) -> list[str]:
        with self._database.read() as session:
            return list(camera_names(session).values())

    def events(
        self, *, camera: str | None = None, limit: int | None = None, before: int | None = None
    ) -> list[Event]:
        """Newest first. `before` is the id of the last event of the previous page."""
        limit = None if limit is None else checked_limit(limit)
        with self._database.read() as session:
            conditions = [] if before is None else [older_than(event_row(session, before))]
            if camera is not None:
                if (found := find_camera(session, camera)) is None:
                    return []
                conditions.append(col(EventRow.camera_id) == found.id)
            return newest_events(session, self._zone, *conditions, limit=limit)

    def event(self, event_id: int) -> Event:
        """Raises `NotFound`, as do `snapshot_path` and `clip_path`."""
        with self._database.read() as session:
            return newest_events(session, self._zone, col(EventRow.id) == event_row(session, event_id).id)[0]

    def snapshot_path(self, event_id: int) -> Path:
        return self._library.snapshot_path(event_id)

    def clip_path(self, event_id: int) -> Path:
        """A live event's clip is made on demand. It begins at the event's `clip.start`."""
        return self._library.clip_path(event_id)

    def span_path(self, camera: str, start: datetime, end: datetime) -> Path:
        """Up to an hour of a live camera's recording, as a browser plays it. `NotFound` if there is none."""
        return self._library.span_path(camera, checked_span(start, end, self._zone))

    def is_recorded(self, camera: str, start: datetime, end: datetime) -> bool:
        """Whether `span_path` has anything to give. That may take minutes, and this is quick."""
        return self._library.is_recorded(camera, checked_span(start, end, self._zone))

    def export(
        self, camera: str, start: datetime, end: datetime, target: Path, *, overwrite: bool = False
    ) -> Export:
        return self._library.export(camera, checked_span(start, end, self._zone), target, overwrite)

    def export_event(self, event_id: int, target: Path, *, overwrite: bool = False) -> Export:
        return self._library.export_event(event_id, target, overwrite)

    def protect(self, event_id: int, on: bool) -> Event:
        """Retention never removes a protected event, or its footage."""
        with self._database.write() as session:
            event = event_row(session, event_id)
            event.is_protected = on
            write_sidecar(session, self._site.media, event)
        return self.event(event_id)

    def reindex(self, *, forget_missing: bool = False) -> Reindexed:
        """Refuses a media folder that looks unmounted, unless told to forget what it held."""
        return reindex(self._site, forget_missing=forget_missing)

    def camera_status(self) -> list[CameraStatus]:
        return status.camera_status(self._site)

    def gaps(
        self, *, camera: str | None = None, start: datetime | None = None, end: datetime | None = None
    ) -> list[Gap]:
        """Oldest first. Of every camera that has been live, unless one is named."""
        start, end = (at and checked_moment(at, self._zone) for at in (start, end))
        return status.list_gaps(self._site, camera, start, end)

    def storage(self) -> Storage:
        return status.storage(self._site)

    def search(self, text: str, *, limit: int = 10, filters: Filters | None = None) -> Matches:
        """Cameras, zones and days that the text names are filters too."""
        text, limit = checked_text(text, "search"), checked_limit(limit)
        return searching.by_words(self._site, self._executor, text, filters or Filters(), limit)

    def similar(self, like: int | bytes, *, limit: int = 10, filters: Filters | None = None) -> Matches:
        """To an event, by its id, or to an encoded picture."""
        return searching.by_likeness(
            self._site, self._executor, like, filters or Filters(), checked_limit(limit)
        )

    def ask(
        self,
        text: str,
        *,
        now: datetime | None = None,
        conversation: str | None = None,
        manner: Manner | None = None,
    ) -> Answer:
        """A conversation has any id that the caller likes. It is stored, so it needs `write=True`."""
        text, now = checked_text(text, "question"), checked_moment(now or self._clock(), self._zone)
        conversation = None if conversation is None else checked_text(conversation, "conversation's id")
        return self._desk.ask(text, now, conversation, manner or Manner())

    def look(self, path: Path, question: str, at_s: float) -> Look:
        """A yes/no question about one moment of a video, or about a picture. The store is not used."""
        question = checked_closed_question(question)
        scene = scene_in_file(path, at_s, self._eyes.new_detector)
        verdict = look(scene, question, Judge(self._executor_for("ask"), Priority.PERSON_WAITING))
        return Look(answer=verdict.answer, probability=round(verdict.probability, 3), basis=verdict.basis)

    def names(self) -> list[NamedThing]:
        with self._database.read() as session:
            return names.list_names(session)

    def give_name(self, name: str, event_id: int, track: int | None = None) -> NamedThing:
        """`track` counts from 1, in the order of the event's tracks."""
        return names.give_name(self._site, name, event_id, track)

    def forget_name(self, name: str) -> None:
        with self._database.write() as session:
            names.forget_name(session, name)

    def backlog(self) -> Backlog:
        with self._database.read() as session:
            return queue.backlog(session)

    def working_in_background(self, stop: threading.Event | None = None) -> AbstractContextManager[None]:
        """Drains the backlog in a thread for as long as the `with` block lasts, or until `stop` is set."""
        self._database.require_writer()
        return self._jobs.in_background(stop or threading.Event())

    @contextmanager
    def live(
        self, retention: Retention, pace: Pace | None = None, *, link: str | None = None
    ) -> Iterator[Intake]:
        """Stores reports, raises and sends alerts, runs schedules and retention, and imports from folders.

        `link` is the dashboard's address, for messages.
        """
        self._database.require_writer()
        upkeep = Upkeep(self._site, retention)
        self._is_live, self.schedules.free_space = True, upkeep.run
        try:
            with (
                run_alerts(self._site, self._executor_for, link) as on_stored,
                run_schedules(self._site, self.schedules),
                self.uploads.importing(retention),
                Periodic("noting logins", self.keys.store_use, 300).running(
                    threading.Event(), self.keys.store_use
                ),
                run_live(self._site, self._importer, upkeep, pace or Pace(), on_stored) as intake,
            ):
                yield intake
        finally:
            self._is_live, self.schedules.free_space = False, None
