"""The perception service: one thread for each live camera."""

import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2

from camera.config import CameraRegistry
from camera.detection import Detector
from camera.errors import CameraConfigError
from camera.layout import Layout
from camera.live.backlog import ClipBacklog
from camera.live.processor import BREAK_S, CameraProcessor
from camera.live.scheduler import SharedModels, allocate_decoding
from camera.recognisers.crop_classifier import CropClassifier
from camera.recording.feed import FeedPacket, StreamStart, read_feed
from camera.snapshots import take_snapshot
from camera.types import AnalysisReport, EventReport, Snapshot
from common.cpu import usable_cores

# MERGED
# Watches every live camera, on a budget, with one detector.


# MERGED
# Keeps one thread watching each camera in the roster, and shares the decoding budget among them.


log = logging.getLogger(__name__)

POLL_S = 0.5
RESTART_S = 2.0
DRIFT = 0.01
"""How fast a lasting delay comes to be taken for the camera's own, in seconds a second."""
CORES_A_BACKLOG_THREAD = 4
"""The detector serves one thread at a time, so more only help to decode."""


class PerceptionService:
    def __init__(
        self,
        data: Path,
        feed: Path,
        load_detector: Callable[[], Detector],
        second_opinion: CropClassifier,
        report: Callable[[AnalysisReport | EventReport], None],
        get_decode_share: Callable[[], float] = lambda: 0.25,
    ) -> None:
        self._roster, self._feed, self._report = CameraRegistry(data), feed, report
        self._models = SharedModels(load_detector, second_opinion, self._note_step)
        self._backlog = ClipBacklog()
        self._stepped: set[int] = set()
        self.progress = 0
        """Grows each time that every thread has taken a step, so it stands still if any one is stuck."""
        self._get_decode_share, self._cores = get_decode_share, usable_cores()
        self._workers: dict[str, _Worker] = {}
        self._roster_fault = ""

    def run(self, stop: threading.Event) -> None:
        # OpenCV's own threads would only spin: its pictures here are small, and cameras are parallel already.
        cv2.setNumThreads(0)
        threading.Thread(target=self._models.load, args=(stop,), name="models", daemon=True).start()
        analysers = [
            threading.Thread(
                target=self._backlog.run, args=(stop, self._note_step), name="backlog", daemon=True
            )
            for _ in range(math.ceil(usable_cores() / CORES_A_BACKLOG_THREAD))
        ]
        for thread in analysers:
            thread.start()
        try:
            while not stop.is_set():
                self._follow_roster()
                self._count_progress([*analysers, *(worker.thread for worker in self._workers.values())])
                allowed = allocate_decoding(
                    {key: w.post.demand() for key, w in self._workers.items()},
                    self._get_decode_share() * self._cores,
                )
                for key, worker in self._workers.items():
                    worker.post.may_decode_all = key in allowed
                stop.wait(POLL_S)
        finally:
            self._dismiss(list(self._workers))

    def preview(self, key: str) -> Snapshot | None:
        """The camera's newest frame, with its privacy masks."""
        worker = self._workers.get(key)
        frame = worker.post.latest if worker else None
        return take_snapshot(frame.rgb(), frame.at_s) if frame else None

    def acquire_detector(self) -> Detector:
        return self._models.lend()

    def _note_step(self) -> None:
        self._stepped.add(threading.get_ident())

    def _count_progress(self, threads: list[threading.Thread]) -> None:
        if all(thread.ident in self._stepped for thread in threads):
            self._stepped.clear()
            self.progress += 1

    def _follow_roster(self) -> None:
        try:
            layouts = {camera.key: camera.layout for camera in self._roster.cameras() if not camera.is_folder}
        except CameraConfigError as error:
            if str(error) != self._roster_fault:
                log.warning("Watching the cameras as they were: %s", error)
            self._roster_fault = str(error)
            return
        self._roster_fault = ""
        self._dismiss([key for key, worker in self._workers.items() if layouts.get(key) != worker.layout])
        for key in layouts.keys() - self._workers.keys():
            new_post = partial(CameraProcessor, key, layouts[key], self._models, self._backlog, self._report)
            self._workers[key] = _Worker(key, layouts[key], self._feed, new_post, self._note_step)

    def _dismiss(self, keys: list[str]) -> None:
        workers = [self._workers.pop(key) for key in keys]
        for worker in workers:
            worker.stop.set()
        for worker in workers:
            worker.thread.join()


class _Worker:
    """One camera's thread, which starts afresh if anything in it fails."""

    def __init__(
        self,
        key: str,
        layout: Layout,
        feed: Path,
        new_post: Callable[[], CameraProcessor],
        on_progress: Callable[[], None],
    ) -> None:
        self._key, self._feed, self.layout = key, feed, layout
        self._new_post, self._on_progress = new_post, on_progress
        self.post = self._new_post()
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"watch {key}", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while not self.stop.is_set():
            try:
                self._on_progress()
                self._read()
                self.post.close()
            except Exception:
                log.exception("Watching %s failed, and starts again", self._key)
                self.post.abandon()
                self.post = self._new_post()
                self.stop.wait(RESTART_S)

    def _read(self) -> None:
        heard_s, usual_delay_s = time.monotonic(), math.inf
        for item in read_feed(self._feed, self._key, self.stop):
            self._on_progress()
            now_s = time.monotonic()
            if isinstance(item, StreamStart):
                self.post.start(item)
            elif isinstance(item, FeedPacket):
                delay_s = time.time() - item.at_s
                usual_delay_s = min(delay_s, usual_delay_s + DRIFT * (now_s - heard_s))
                self.post.take(item, behind_s=delay_s - usual_delay_s)
                heard_s = now_s
            elif now_s - heard_s > BREAK_S:
                self.post.interrupt()
