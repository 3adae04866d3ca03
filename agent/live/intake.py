"""Holds the reports of live cameras in bounded memory, until they can be stored."""

import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from agent.clock import from_unix
from agent.live.timeline import Timeline
from agent.store.media import event_folder
from agent.store.tables import SpanState
from camera.activity import Activity
from camera.live.reports import ActivityReport, LinkReport, Report, SightReport

log = logging.getLogger(__name__)

ROOMY_BYTES = 32 * 2**20
MAX_BYTES = 64 * 2**20
ABANDONED_AFTER_S = 30.0
_SIGHTING_BYTES = 300
_REPORT_BYTES = 2000


@dataclass(frozen=True, slots=True)
class Update:
    """The latest state of one event, which its folder stands for."""

    folder: str
    report: ActivityReport
    num_bytes: int


@dataclass(frozen=True, slots=True)
class _OpenEvent:
    folder: str
    end_s: float
    heard_s: float


class Intake:
    """Safe to share between threads. Its lock is never held across I/O."""

    def __init__(self, on_activity: Callable[[], None]) -> None:
        self._on_activity = on_activity
        self._lock = threading.Lock()
        self._timelines: dict[str, Timeline] = defaultdict(Timeline)
        self._open: dict[str, _OpenEvent] = {}
        self._updates: dict[str, Update] = {}
        self._num_bytes = 0

    def take(self, report: Report) -> None:
        """Never waits for the database or the disk."""
        with self._lock:
            match report:
                case LinkReport():
                    self._timelines[report.camera] = self._timelines[report.camera].with_link(report)
                case SightReport():
                    self._timelines[report.camera] = self._timelines[report.camera].with_sight(report)
                case ActivityReport():
                    self._hold(self._folder_for(report), report)
                    self._on_activity()

    def unstored(self) -> tuple[list[Update], dict[str, Timeline]]:
        """Events in the order in which they opened, and the timelines as of the same moment."""
        with self._lock:
            return list(self._updates.values()), dict(self._timelines)

    def open_folders(self) -> set[str]:
        """Those of the events that perception is still reporting on, or that have yet to be stored."""
        since_s = time.monotonic() - ABANDONED_AFTER_S
        with self._lock:
            return {
                *self._updates,
                *(event.folder for event in self._open.values() if event.heard_s > since_s),
            }

    def release(self, update: Update, *, is_lost: bool = False) -> None:
        with self._lock:
            if self._updates.get(update.folder) is update:
                self._num_bytes -= self._updates.pop(update.folder).num_bytes
            if is_lost:
                self._mark_lost(update.report)

    def release_timelines(self, stored: Mapping[str, Timeline], current_keys: set[str]) -> None:
        with self._lock:
            for key, timeline in stored.items():
                self._timelines[key] = self._timelines[key].without(timeline)
                if key not in current_keys and not self._timelines[key].unstored:
                    del self._timelines[key]

    def _folder_for(self, report: ActivityReport) -> str:
        activity, known = report.activity, self._open.pop(report.camera, None)
        # What starts after the open event's end is another one: perception was restarted in between.
        if known and activity.start_s <= known.end_s:
            folder = known.folder
        else:
            folder = str(event_folder(from_unix(activity.start_s), secrets.token_hex(6), 1))
        if not report.is_final:
            self._open[report.camera] = _OpenEvent(folder, activity.end_s, time.monotonic())
        return folder

    def _hold(self, folder: str, report: ActivityReport) -> None:
        earlier = self._updates.get(folder)
        others_bytes = self._num_bytes - (earlier.num_bytes if earlier else 0)
        if others_bytes > ROOMY_BYTES:
            report = replace(report, activity=_with_snapshot_only(report.activity))
        update = Update(folder, report, _num_bytes(report.activity))
        if others_bytes and others_bytes + update.num_bytes > MAX_BYTES:
            log.warning("Too many events are waiting for the store, so one from %s is lost", report.camera)
            self._mark_lost(report)
        else:
            self._updates[folder] = update
            self._num_bytes = others_bytes + update.num_bytes

    def _mark_lost(self, report: ActivityReport) -> None:
        self._timelines[report.camera] = self._timelines[report.camera].with_span(
            SpanState.UNANALYSED, report.activity.start_s, report.activity.end_s
        )


def _with_snapshot_only(activity: Activity) -> Activity:
    tracks = tuple(replace(track, crops=()) for track in activity.tracks)
    return replace(activity, tracks=tracks, frames=activity.frames[:1])


def _num_bytes(activity: Activity) -> int:
    pictures = [*activity.frames, *(crop for track in activity.tracks for crop in track.crops)]
    num_sightings = sum(len(track.path) for track in activity.tracks)
    return _REPORT_BYTES + _SIGHTING_BYTES * num_sightings + sum(len(picture.jpeg) for picture in pictures)
