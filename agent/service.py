"""The one facade that the command line and the web use."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime, tzinfo
from pathlib import Path

from agent.access.clients import KnownClients
from agent.access.keys import Keys
from agent.access.users import Users
from agent.alerts.conditions import Checker
from agent.alerts.faults import FaultAlerts
from agent.alerts.inbox import Inbox
from agent.alerts.rulebook import RuleBook
from agent.alerts.running import run_alerts
from agent.alerts.sentinel import Sentinel
from agent.archive import Archive
from agent.ask import searching
from agent.ask.answering.present import BLIND, Eyes
from agent.ask.desk import Desk
from agent.ask.manner import Manner
from agent.ask.searching import Filters
from agent.cameras.setup import CameraSetup
from agent.clock import Clock, system_clock
from agent.delivery.destinations import Destinations
from agent.engines.book import Engines
from agent.engines.routing import Router
from agent.health.checks import clock_problems, engine_problems, media_problems, schedule_problems
from agent.health.monitor import Check, HealthMonitor
from agent.health.problem import Problem
from agent.imports.hints import Hints
from agent.imports.importer import Importer, ImportRequest, Watching
from agent.imports.uploads import Uploads
from agent.jobs.executor import Executor, Priority
from agent.jobs.queue import backlog_problems
from agent.jobs.runner import JobRunner
from agent.jobs.tasks import Tasks
from agent.limits import (
    checked_camera_name,
    checked_closed_question,
    checked_limit,
    checked_moment,
    checked_text,
)
from agent.live.health import stored_camera_problems
from agent.live.intake import Intake
from agent.live.running import Pace, run_live
from agent.looking.files import scene_in_file
from agent.looking.judge import Judge
from agent.looking.look import look
from agent.periodic import Periodic
from agent.results import (
    Analysis,
    Answer,
    Look,
    Matches,
    Progress,
)
from agent.retention.policy import Retention
from agent.retention.report import storage_problems
from agent.retention.upkeep import Upkeep
from agent.schedules.clockwork import run_schedules
from agent.schedules.schedules import Schedules
from agent.store.tables import JobKind
from camera.layout import Layout


class Agent(Archive):
    """Adds all that needs a model, a rule or a thread.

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
        super().__init__(data, zone, clock, write=write, database_url=database_url)
        self.engines = Engines(data, zone, clock)
        self._executor, self._executor_for = executor, Router(self.engines, executor, clock).executor
        self._jobs = JobRunner(
            self._database, Tasks(self._site, self._executor_for("describe")), clock, room_for_jobs
        )
        self._importer = Importer(self._site, self._jobs, new_watcher)
        self._eyes = eyes
        self._is_live = False
        self.rules = RuleBook(self._site, self._executor_for("check"))
        self.alerts = Inbox(self._site)
        self.destinations = Destinations(self._site)
        self.schedules = Schedules(self._site, self._executor_for("review"), eyes)
        self.users, self.keys = Users(self._site), Keys(self._site)
        self.known_clients = KnownClients(self._site)
        self.setup = CameraSetup(self._site, self.keys)
        self.uploads = Uploads(self._site, self._importer)
        self.health = self._with_checks(HealthMonitor(zone, clock))
        self.health.set_cameras(self.camera_status)
        self.health.set_check("cameras", lambda: stored_camera_problems(self._site), is_slow=True)
        self._desk = Desk(self._site, self._executor_for("ask"), eyes)
        if write:
            self.setup.finish_renames()

    def analyze(
        self,
        path: Path,
        *,
        camera: str | None = None,
        start: datetime | None = None,
        describe: bool = True,
        hints: Hints | None = None,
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
            hints=hints,
            progress=progress or (lambda _: None),
        )
        analysis = self._importer.run(request)
        Sentinel(self._site).judge_arrivals()
        # Under `serve`, its own thread checks worded conditions, and this need not wait.
        if describe and not self._is_live:
            for _ in Checker(self._site, self._executor_for("check")).steps(only_history=True):
                request.progress(Progress(stage="describe", done=0, total=None))
        return analysis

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

    def working_in_background(self, stop: threading.Event | None = None) -> AbstractContextManager[None]:
        """Drains the backlog in a thread for as long as the `with` block lasts, or until `stop` is set."""
        self._database.require_writer()
        return self._jobs.in_background(stop or threading.Event())

    @contextmanager
    def live(
        self,
        retention: Retention,
        pace: Pace | None = None,
        *,
        link: str | None = None,
        faults: FaultAlerts | None = None,
    ) -> Iterator[Intake]:
        """Stores reports, raises and sends alerts, runs schedules and retention, and imports from folders.

        `link` is the dashboard's address, for messages. `faults` is running already, if it is given.
        """
        self._database.require_writer()
        site, upkeep, stored_health = self._site, Upkeep(self._site, retention), self.health
        self._is_live, self.schedules.free_space = True, upkeep.run
        try:
            with ExitStack() as stack:
                faults = faults or stack.enter_context(
                    FaultAlerts(site.media.data, site.zone, site.clock).running()
                )
                stack.enter_context(faults.storing_in(site))
                self.health = self._with_checks(faults.monitor)
                on_stored = stack.enter_context(run_alerts(site, self._executor_for, link, self.health))
                stack.enter_context(run_schedules(site, self.schedules))
                stack.enter_context(self.uploads.importing(retention))
                noting = Periodic("noting logins", self.keys.store_use, 300)
                stack.enter_context(noting.running(threading.Event(), self.keys.store_use))
                yield stack.enter_context(
                    run_live(site, self._importer, upkeep, pace or Pace(), on_stored, self.health)
                )
        finally:
            self._is_live, self.schedules.free_space, self.health = False, None, stored_health

    def _with_checks(self, monitor: HealthMonitor) -> HealthMonitor:
        """Adds the checks that any process can make."""
        site = self._site

        def backlog() -> list[Problem]:
            with site.database.read() as session:
                return list(backlog_problems(session, site.clock()))

        checks: dict[str, Check] = {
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
