"""The perception service: runs one thread for each live camera, and shares the decoding budget."""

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
from camera.layout import Layout
from camera.live.backlog import ClipBacklog
from camera.live.processor import BREAK_S, CameraProcessor
from camera.live.scheduler import SharedModels, allocate_decoding
from camera.recognisers.crop_classifier import CropClassifier
from camera.recording.feed import FeedPacket, StreamStart, read_feed
from camera.snapshots import take_snapshot
from camera.types import AnalysisReport, EventReport, Snapshot
from common.cpu import usable_cores

log = logging.getLogger(__name__)

POLL_S = 0.5
RESTART_S = 2.0
DRIFT = 0.01
"""How fast a lasting delay is accepted as the camera's own latency, in seconds a second."""
CORES_PER_BACKLOG_THREAD = 4
"""The detector serves one thread at a time, so more only help to decode."""


class PerceptionService:
    """Analyses every camera in `cameras.json`, from the packets that the recorder publishes on `feed`."""

    def __init__(
        self,
        data: Path,
        feed: Path,
        load_detector: Callable[[], Detector],
        classifier: CropClassifier,
        report: Callable[[AnalysisReport | EventReport], None],
        get_decode_share: Callable[[], float] = lambda: 0.25,
    ) -> None:
        self._registry, self._feed, self._report = CameraRegistry(data), feed, report
        self._models = SharedModels(load_detector, classifier, self._note_step)
        self._backlog = ClipBacklog()
        self._stepped: set[int] = set()
        self.progress = 0
        """Grows each time every thread has taken a step, so it stops growing if any one is stuck."""
        self._get_decode_share, self._cores = get_decode_share, usable_cores()
        self._workers: dict[str, _Worker] = {}

    def run(self, stop: threading.Event) -> None:
        # OpenCV's own threads would only spin: the images are small, and cameras already run in parallel.
        cv2.setNumThreads(0)
        threading.Thread(target=self._models.load, args=(stop,), name="models", daemon=True).start()
        analysers = [
            threading.Thread(
                target=self._backlog.run, args=(stop, self._note_step), name="backlog", daemon=True
            )
            for _ in range(math.ceil(self._cores / CORES_PER_BACKLOG_THREAD))
        ]
        for thread in analysers:
            thread.start()
        try:
            while not stop.is_set():
                self._apply_config()
                self._count_progress([*analysers, *(worker.thread for worker in self._workers.values())])
                demands = {key: worker.processor.demand() for key, worker in self._workers.items()}
                allowed = allocate_decoding(demands, self._get_decode_share() * self._cores)
                for key, worker in self._workers.items():
                    worker.processor.may_decode_all = key in allowed
                stop.wait(POLL_S)
        finally:
            self._stop_workers(list(self._workers))

    def preview(self, key: str) -> Snapshot | None:
        """Returns the camera's newest frame, with its privacy masks."""
        worker = self._workers.get(key)
        frame = worker.processor.latest if worker else None
        return take_snapshot(frame.rgb(), frame.at_s) if frame else None

    def acquire_detector(self) -> Detector:
        """Returns the detector for one use by a caller that is not a camera. Raises `DetectorError`."""
        return self._models.acquire()

    def _note_step(self) -> None:
        self._stepped.add(threading.get_ident())

    def _count_progress(self, threads: list[threading.Thread]) -> None:
        if all(thread.ident in self._stepped for thread in threads):
            self._stepped.clear()
            self.progress += 1

    def _apply_config(self) -> None:
        layouts = {key: camera.layout for key, camera in self._registry.live_cameras().items()}
        self._stop_workers(
            [key for key, worker in self._workers.items() if layouts.get(key) != worker.layout]
        )
        for key in layouts.keys() - self._workers.keys():
            new_processor = partial(
                CameraProcessor, key, layouts[key], self._models, self._backlog, self._report
            )
            self._workers[key] = _Worker(key, layouts[key], self._feed, new_processor, self._note_step)

    def _stop_workers(self, keys: list[str]) -> None:
        workers = [self._workers.pop(key) for key in keys]
        for worker in workers:
            worker.stop.set()
        for worker in workers:
            worker.thread.join()


class _Worker:
    """One camera's thread. After any failure it starts again with a new processor."""

    def __init__(
        self,
        key: str,
        layout: Layout,
        feed: Path,
        new_processor: Callable[[], CameraProcessor],
        on_progress: Callable[[], None],
    ) -> None:
        self._key, self._feed, self.layout = key, feed, layout
        self._new_processor, self._on_progress = new_processor, on_progress
        self.processor = self._new_processor()
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"analyse {key}", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while not self.stop.is_set():
            try:
                self._on_progress()
                self._read()
                self.processor.close()
            except Exception:
                log.exception("Analysing %s failed, and is restarted", self._key)
                self.processor.abandon()
                self.processor = self._new_processor()
                self.stop.wait(RESTART_S)

    def _read(self) -> None:
        received_s, latency_s = time.monotonic(), math.inf
        for item in read_feed(self._feed, self._key, self.stop):
            self._on_progress()
            now_s = time.monotonic()
            if isinstance(item, StreamStart):
                self.processor.start(item)
            elif isinstance(item, FeedPacket):
                delay_s = time.time() - item.at_s
                latency_s = min(delay_s, latency_s + DRIFT * (now_s - received_s))
                self.processor.process(item, behind_s=delay_s - latency_s)
                received_s = now_s
            elif now_s - received_s > BREAK_S:
                self.processor.interrupt()
