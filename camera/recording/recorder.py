"""Records every camera on the roster, and follows changes to it."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from camera.live.config import CameraConfig
from camera.live.reports import HEARTBEAT_S, LinkReport
from camera.live.roster import Roster, RosterError
from camera.recording.feed import FeedServer
from camera.recording.link import CONNECTING, Tuning
from camera.recording.segments import remove_empty_segments
from camera.recording.station import Station, needs_reconnecting
from camera.sources.certificates import PinStore
from camera.sources.phone import Phones

log = logging.getLogger(__name__)

_HANG_UP_S = 0.3
_CLOSING_S = 10.0


class Recorder:
    def __init__(
        self, data: Path, feed: Path, report: Callable[[LinkReport], None], tuning: Tuning | None = None
    ) -> None:
        """`feed` is where it listens for `read_feed`. `report` may block or fail without harm."""
        self._data, self._feed_path, self._report = data, feed, report
        self.phones = Phones()
        self._tuning = tuning or Tuning()
        self._roster, self._pins = Roster(data), PinStore(data)
        self._roster_fault: str | None = None
        # Replaced and never changed, because the reporting thread reads it.
        self._stations: dict[str, Station] = {}
        self._closing: list[threading.Thread] = []
        self._changed = threading.Event()

    def run(self, stop: threading.Event) -> None:
        """Returns once `stop` is set and the open segments are on disk."""
        done = threading.Event()
        with FeedServer(self._feed_path) as feed:
            threading.Thread(target=self._keep_reporting, args=(done,), name="reports", daemon=True).start()
            tidying = (self._data, time.time())
            threading.Thread(target=remove_empty_segments, args=tidying, name="tidying", daemon=True).start()
            try:
                while not stop.is_set():
                    self._follow_roster(feed)
                    stop.wait(self._tuning.roster_poll_s)
            finally:
                done.set()
                self._changed.set()
                self._replace_stations({})
                deadline = time.monotonic() + _CLOSING_S
                for thread in self._closing:
                    thread.join(max(0, deadline - time.monotonic()))

    def _follow_roster(self, feed: FeedServer) -> None:
        try:
            cameras = {camera.key: camera for camera in self._roster.cameras() if not camera.is_folder}
        except RosterError as error:
            if str(error) != self._roster_fault:
                log.warning("Going on with the cameras as they were, because %s", error)
            self._roster_fault = str(error)
            return
        self._roster_fault = None
        stations = {
            key: station
            for key, station in self._stations.items()
            if key in cameras and not needs_reconnecting(station.camera, cameras[key])
        }
        self._replace_stations(dict(stations))
        for key, camera in cameras.items():
            if key in stations:
                stations[key].update(camera)
            else:
                stations[key] = Station(
                    camera, self._data, feed, self._tuned(camera), self._pins, self._changed.set
                )
        if stations != self._stations:
            self._stations = stations
            self._changed.set()

    def _tuned(self, camera: CameraConfig) -> Tuning:
        """Waiting for a phone costs nothing, so there is no pause in which to miss it."""
        if not camera.is_phone:
            return self._tuning
        return replace(
            self._tuning, open_stream=lambda camera, **_: self.phones.open(camera.key), retry_s=(0.1,)
        )

    def _replace_stations(self, kept: dict[str, Station]) -> None:
        """Each of the others closes on a thread of its own, so that one slow disk write holds up no other."""
        self._closing = [thread for thread in self._closing if thread.is_alive()]
        for key in self._stations.keys() - kept.keys():
            close = self._stations[key].close
            self._closing.append(threading.Thread(target=close, args=(_HANG_UP_S,), daemon=True))
            self._closing[-1].start()
        self._stations = kept

    def _keep_reporting(self, done: threading.Event) -> None:
        told: dict[str, tuple[str | None, str | None]] = {}
        beat_s = time.monotonic() + HEARTBEAT_S
        while True:
            self._changed.wait(max(0, beat_s - time.monotonic()))
            self._changed.clear()
            if done.is_set():
                return
            if is_beat := time.monotonic() >= beat_s:
                beat_s = time.monotonic() + HEARTBEAT_S
            for key, station in self._stations.items():
                report = station.report()
                faults = report.fault, report.recording_fault
                if is_beat or faults != told.get(key, (CONNECTING, None)):
                    told[key] = faults
                    self._send(report)

    def _send(self, report: LinkReport) -> None:
        try:
            self._report(report)
        except Exception:
            log.exception("A report on %s was lost", report.camera)
