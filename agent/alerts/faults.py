"""Creates an alert for each problem in the health report, and sends a message when it is resolved.

The state is kept in memory and the routing is copied to a file, because the database may be the problem.
"""

import json
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self

from sqlmodel import Session, col, func, select

from agent.alerts.matching import is_active
from agent.context import AppContext
from agent.db.alert_tables import AlertRow
from agent.db.cameras import camera_names, find_camera
from agent.db.database import read_meta, write_meta
from agent.db.tables import LiveCameraRow
from agent.errors import StoreError
from agent.health.checks import disk_problems
from agent.health.report import (
    STARTING,
    TASK_FAILED,
    HealthComponent,
    HealthMonitor,
    HealthReport,
    Problem,
    ProblemLevel,
)
from agent.notifications.fault_queue import FaultQueue, load_routing, read_routing, save_routing
from agent.notifications.outbox import Notification, choose_destinations, is_silenced, is_snoozed
from agent.periodic import WorkerLoop
from agent.query.calendar import Calendar
from agent.query.rule import Rule, Severity
from agent.times import Clock, ZoneSource, steady_seconds
from camera.config import RenameHistory
from camera.names import fold
from common.text import format_datetime, format_weekday_time

log = logging.getLogger(__name__)

UPDATE_EVERY_S = 2.0
SYNC_EVERY_S = 5.0
SYSTEM_ERROR_WAIT_S = 30.0
"""The longest delay before a system-wide error, such as a missing disk, gets an alert."""
RESOLVE_AFTER_S = {"error": 30.0, "warning": 300.0, "notice": 30.0}
"""How long a problem must be absent to count as resolved, so that flapping gives one alert."""
FORGET_AFTER_S = 30.0
"""The same for a problem with no alert yet, so that two brief problems minutes apart give none."""
MIN_DOWNTIME_S = 60.0
MAX_SEPARATE_MESSAGES = 3
"""More simultaneous problems than this probably share a cause, and are sent as one message."""
_OPEN_PROBLEMS_KEY = "open_problems"
"""A meta key. Its JSON maps each open alert's id to its incident key and level."""


@dataclass(slots=True)
class _Incident:
    """One problem, from when it is first reported until it is resolved."""

    key: str
    problem: Problem
    since: datetime
    first_seen_s: float
    last_seen_s: float
    title: str = ""
    severity: Severity | None = None
    """None until a rule has fired."""
    reasons: list[str] = field(default_factory=list)
    is_notified: bool = False
    fired: set[Rule] = field(default_factory=set)
    recipients: frozenset[int] = frozenset()
    """The destinations of all the rules that have fired."""
    told: frozenset[int] = frozenset()
    is_open: bool = True
    alert_id: int | None = None


class FaultAlerts:
    """Applies the fault rules to the health report.

    `update` never waits for the database. `sync` does, so it runs in another thread.
    """

    def __init__(
        self, data: Path, get_zone: ZoneSource, clock: Clock, elapsed_s: Callable[[], float] = steady_seconds
    ) -> None:
        self._data, self._get_zone, self._clock, self._elapsed_s = data, get_zone, clock, elapsed_s
        self._ctx: AppContext | None = None
        self._routing = self._saved_routing = load_routing(data)
        self._renames = RenameHistory()
        self._lock = threading.Lock()
        self._open: dict[str, _Incident] = {}
        self._unstored: dict[int, _Incident] = {}
        self._started_at, self._updated_s = clock(), elapsed_s()
        self.queue = FaultQueue(elapsed_s)
        self.monitor = HealthMonitor(get_zone, clock)
        self.monitor.set_check("fault rules", self._problems, is_slow=False)
        self.monitor.set_check("disk", lambda: disk_problems(data), is_slow=True)

    @contextmanager
    def running(self) -> Iterator[Self]:
        def update() -> None:
            self.update(self.monitor.report())
            if self._unstored or self.queue:
                syncing.wake()
            if not (self._routing and is_snoozed(self._routing.preferences, self._clock())):
                self.queue.send_overdue()

        stop = threading.Event()
        syncing = WorkerLoop("storing fault alerts", self.sync, SYNC_EVERY_S)
        updating = WorkerLoop("watching for faults", update, UPDATE_EVERY_S)
        self.monitor.watch_loop(updating, "destinations", "error")
        with self.monitor.running(), syncing.running(stop), updating.running(stop):
            yield self

    @contextmanager
    def storing_in(self, ctx: AppContext) -> Iterator[None]:
        """Stores alerts in the database, and resumes those that the last run left open.

        Enter it before the first camera heartbeat is stored, because the last heartbeat shows the downtime.
        """
        with ctx.database.read() as session:
            self._routing = read_routing(session)
            keys, names = json.loads(read_meta(session, _OPEN_PROBLEMS_KEY) or "{}"), camera_names(session)
            is_current = col(LiveCameraRow.removed_at).is_(None)
            heard_at = session.exec(select(func.max(LiveCameraRow.heard_at)).where(is_current)).one()
            with self._lock:
                for row in session.exec(select(AlertRow).where(col(AlertRow.is_open))):
                    key, level = keys.get(str(row.id), (str(row.id), "error"))
                    self._resume(row, key, level, names.get(row.camera_id or 0))
                if heard_at:
                    self._report_downtime(heard_at, self._started_at)
        self._ctx = ctx
        try:
            yield
        finally:
            self._ctx = None

    def update(self, health: HealthReport) -> None:
        """Opens and closes incidents to match a health report, and queues their messages."""
        now, now_s = self._clock(), self._elapsed_s()
        with self._lock:
            paused_s, self._updated_s = now_s - self._updated_s, now_s
            if paused_s >= MIN_DOWNTIME_S:  # The machine slept, so restart the wait of unalerted problems.
                self._open = {key: each for key, each in self._open.items() if each.severity}
            if health.cameras:
                self._report_downtime(now - timedelta(seconds=paused_s), now)
            self._follow_renames(health)
            # A starting camera is included, so that one that never connects is down from its start.
            tracked = (each for each in health.problems if each.level != "notice" or each.kind == STARTING)
            current = {_incident_key(each): each for each in tracked}
            for key, problem in current.items():
                incident = self._open.setdefault(key, _Incident(key, problem, now, now_s, now_s))
                incident.problem, incident.last_seen_s = problem, now_s
            absent = [each for key, each in self._open.items() if key not in current]
            self._send([self._close_alert(each, health, now_s) for each in absent], "Resolved")
            self._send([self._open_alert(self._open[key], now_s) for key in current], "Problems")

    def sync(self) -> None:
        """Reads the rules and destinations, and stores new alerts with their messages."""
        if (ctx := self._ctx) is None:
            return
        self._renames = ctx.registry.history()
        with ctx.database.read() as session:
            self._routing = routing = read_routing(session)
        if self._unstored or self.queue:
            self._store(ctx)
        if routing != self._saved_routing:
            save_routing(self._data, routing)
            self._saved_routing = routing

    def _problems(self) -> Iterator[Problem]:
        if (routing := self._routing) and routing.destinations and not routing.rules:
            yield Problem(
                component="destinations",
                kind="no_fault_rule",
                level="notice",
                summary="No alert is sent when a camera or the disk fails",
                remedy='Turn on the fault rule on the Rules page, or add "tell me if a camera goes offline".',
            )

    def _follow_renames(self, health: HealthReport) -> None:
        """Moves a renamed camera's incidents to its new name, unless that already has the same alert."""
        names = {fold(camera.name) for camera in health.cameras}
        for incident in list(self._open.values()):
            if not (old := incident.problem.camera) or fold(old) in names:
                continue
            new = self._renames.current_name(old)
            problem = incident.problem.model_copy(update={"camera": new})
            other = self._open.get(key := _incident_key(problem))
            if fold(new) in names and not (other and other.severity):
                self._open[key] = self._open.pop(incident.key)
                incident.key, incident.problem = key, problem
                incident.title = incident.title.replace(old, new, 1)

    def _open_alert(self, incident: _Incident, now_s: float) -> Notification | None:
        """Applies the rules to an incident. Returns its notification, if one is now due."""
        if (problem := incident.problem).level == "notice":
            return None
        for text, rule, severity in self._fired_rules(problem, now_s - incident.first_seen_s):
            if rule not in incident.fired:
                incident.fired.add(rule)
                incident.recipients |= self._destinations(rule.destinations)
            if incident.severity is None or severity.rank > incident.severity.rank:
                incident.title, incident.severity, incident.is_notified = problem.summary, severity, False
                incident.reasons = [*incident.reasons, text]
                self._unstored[id(incident)] = incident
        untold = incident.recipients - incident.told if incident.is_notified else incident.recipients
        is_done = incident.is_notified and not untold
        if incident.severity is None or is_done or self._is_silenced(incident.severity):
            return None
        incident.title, incident.is_notified, incident.told = problem.summary, True, incident.recipients
        self._unstored[id(incident)] = incident
        parts = (f"Since {self._format_time(incident.since)}.", problem.detail, problem.remedy)
        body = " ".join(filter(None, parts))
        return Notification(problem.summary, body, incident.severity, destinations=untold)

    def _destinations(self, chosen: Collection[int]) -> frozenset[int]:
        existing = [each.id for each in self._routing.destinations] if self._routing else []
        return frozenset(choose_destinations(chosen, existing))

    def _fired_rules(self, problem: Problem, lasted_s: float) -> Iterator[tuple[str, Rule, Severity]]:
        """Yields each rule that fires for a problem, with its text and the severity of its alert.

        A rule that names cameras also fires for a system-wide error, because that affects those cameras too.
        """
        if self._routing is None:
            return
        mode, ctx = self._routing.preferences.mode, self._ctx
        calendar = ctx.calendar if ctx else Calendar(self._get_zone())
        for text, rule in self._routing.rules:
            wait_s, severity = rule.dwell_s, rule.severity
            if problem.camera:
                applies = rule.has_camera(problem.camera)
            else:
                applies = problem.level == "error" or not rule.cameras
            if problem.level == "warning" and severity is Severity.CRITICAL:
                severity = Severity.WARNING
            if problem.level == "error" and (problem.camera is None or problem.component == "recording"):
                wait_s = min(wait_s, SYSTEM_ERROR_WAIT_S)
            if applies and lasted_s >= wait_s and is_active(rule, self._clock(), mode, calendar):
                yield text, rule, severity

    def _close_alert(self, incident: _Incident, health: HealthReport, now_s: float) -> Notification | None:
        """Handles an incident that is absent from the report. Returns a notification if it is resolved."""
        problem, name = incident.problem, incident.problem.camera
        camera = next((each for each in health.cameras if name and fold(each.name) == fold(name)), None)
        is_about_recording = problem.component == "recording"
        # A worse problem can hide this one. For example, an offline camera reports no recording error.
        if camera:
            is_hidden = not (camera.recording if is_about_recording else camera.state == "watching")
        else:
            errors = (each for each in health.problems if each.level == "error")
            needs_store = problem.level == "warning" or problem.kind.endswith(TASK_FAILED)
            is_hidden = needs_store and any(each.component in ("disk", "store") for each in errors)
        if incident.severity is None:
            is_explained = problem.kind == STARTING or (is_hidden and not camera)
            if is_explained or now_s - incident.last_seen_s >= FORGET_AFTER_S:
                del self._open[incident.key]
            return None
        if is_hidden:
            incident.last_seen_s = now_s
        if now_s - incident.last_seen_s < RESOLVE_AFTER_S[problem.level]:
            return None
        del self._open[incident.key]
        incident.is_open = False
        self._unstored[id(incident)] = incident
        was_removed = name and not camera
        if was_removed or not incident.is_notified or self._is_silenced(incident.severity):
            return None
        title = f"Resolved: {incident.title}"
        if camera:
            title = f"{camera.name} is {'being recorded again' if is_about_recording else 'back'}"
        until = self._clock() - timedelta(seconds=now_s - incident.last_seen_s)
        body = f"The problem lasted from {self._format_time(incident.since)} to {self._format_time(until)}."
        return Notification(title, body, incident.severity, destinations=incident.told)

    def _report_downtime(self, since: datetime, until: datetime) -> None:
        """Reports that the machine was off or asleep, which can only be done afterwards."""
        if (lasted_s := (until - since).total_seconds()) < MIN_DOWNTIME_S:
            return
        problem = Problem(
            component="service", kind="was_down", level="error", summary="Gatepost is running again"
        )
        incident = _Incident(_incident_key(problem), problem, since, 0.0, lasted_s, is_open=False)
        if notification := self._open_alert(incident, lasted_s):
            body = f"No camera was watched from {self._format_time(since)} to {self._format_time(until)}."
            body += " There may be no recording of that time."
            self._send([replace(notification, body=body)], "")

    def _resume(self, row: AlertRow, key: str, level: ProblemLevel, camera: str | None) -> None:
        """Recreates the incident of an alert that is still open in the database."""
        component: HealthComponent = "recording" if key.startswith("recording/") else "cameras"
        problem = Problem(
            component=component if camera else "service",
            kind="",
            level=level,
            summary=row.title,
            camera=camera,
        )
        key, now_s = _incident_key(problem) if camera else key, self._elapsed_s()
        incident = self._open.setdefault(key, _Incident(key, problem, row.start_at, now_s, now_s))
        incident.since, incident.title, incident.alert_id = row.start_at, row.title, row.id
        incident.severity, incident.reasons = Severity(row.severity), row.reasons
        incident.is_notified |= row.is_told
        incident.recipients |= self._destinations(row.sent_to or ())
        if row.is_told:
            incident.told = incident.recipients

    def _send(self, notifications: Sequence[Notification | None], heading: str) -> None:
        """Queues notifications for each destination. `heading` starts the title if they are combined."""
        if self._routing is None:
            return
        for destination in self._routing.destinations:
            min_rank = destination.least_severity.rank
            wanted = [
                each
                for each in filter(None, notifications)
                if each.severity.rank >= min_rank and destination.id in self._destinations(each.destinations)
            ]
            if len(wanted) > MAX_SEPARATE_MESSAGES:
                wanted = [_combine(wanted, heading)]
            for notification in wanted:
                self.queue.add(destination, notification, self._routing.preferences.link)

    def _store(self, ctx: AppContext) -> None:
        taken: dict[int, _Incident] = {}
        try:
            with self.queue.moving_to_store() as move, ctx.database.write() as session:
                with self._lock:
                    taken, self._unstored = self._unstored, {}
                    copies = {key: replace(each) for key, each in taken.items()}
                move(session, ctx.clock())
                ids = {key: _store_alert(session, each) for key, each in copies.items()}
        except StoreError:
            with self._lock:
                self._unstored = dict(list((taken | self._unstored).items())[-FaultQueue.MAX_MESSAGES :])
            raise
        for key, alert_id in ids.items():
            taken[key].alert_id = alert_id

    def _is_silenced(self, severity: Severity) -> bool:
        assert self._routing
        return is_silenced(self._routing.preferences, severity, self._clock().astimezone(self._get_zone()))

    def _format_time(self, at: datetime) -> str:
        is_recent = abs(self._clock() - at) < timedelta(days=6)
        local = at.astimezone(self._get_zone())
        return format_weekday_time(local, seconds=True) if is_recent else format_datetime(local)


def _incident_key(problem: Problem) -> str:
    """Identifies an incident. A camera that goes from offline to covered keeps the same one."""
    if problem.camera:
        return f"{problem.component}/camera/{fold(problem.camera)}"
    # Two models can fail in the same way, and then only the summary says which is which.
    return f"{problem.component}/{problem.summary if problem.component == 'models' else problem.kind}"


def _combine(notifications: Sequence[Notification], heading: str) -> Notification:
    first, *others = notifications
    title = f"{heading}: {first.title.removeprefix(f'{heading}: ')}, and {len(others)} more"
    body = "\n".join([first.body, *(f"{each.title}." for each in others)])
    return Notification(title, body, max(notifications, key=lambda each: each.severity.rank).severity)


def _store_alert(session: Session, incident: _Incident) -> int:
    assert incident.severity
    row = session.get(AlertRow, incident.alert_id) if incident.alert_id else None
    if row is None:
        camera = find_camera(session, name) if (name := incident.problem.camera) else None
        kind, camera_id = "camera" if name else "system", camera.id if camera else None
        row = AlertRow(kind=kind, camera_id=camera_id, start_at=incident.since, title="", severity="")
    row.title, row.severity, row.reasons = incident.title, incident.severity, incident.reasons
    row.is_told, row.is_open = incident.is_notified, incident.is_open
    row.sent_to = sorted(incident.recipients)
    session.add(row)
    session.flush()
    keys = json.loads(read_meta(session, _OPEN_PROBLEMS_KEY) or "{}")
    keys[str(row.id)] = incident.key, incident.problem.level
    if not incident.is_open:
        del keys[str(row.id)]
    write_meta(session, _OPEN_PROBLEMS_KEY, json.dumps(keys))
    return row.id
