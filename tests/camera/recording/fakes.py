"""A camera that plays a file as fast as it is read, while the host's clock seems to keep pace."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import av

from camera.config import CameraConfig, CameraRegistry
from camera.recording.connection import RecorderOptions
from camera.recording.recorder import Recorder
from camera.recording.segments import read_segment, segment_paths
from camera.sources import CameraStream, SourceError
from camera.video import Frame
from tests.camera.video.media import number_of

NOON = 1_772_452_800.0  # 2026-03-02 12:00 UTC
PORCH = CameraConfig(name="Porch é", url="rtsp://127.0.0.1:9/unused")


def wait_for(condition, timeout_s=40):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


@dataclass
class FileCamera:
    """Frame n arrives at `arrival(n)` seconds after `start_s`, just after `before(n)` is called."""

    video: Path
    start_s: float = NOON
    arrival: object = lambda number: number / 10
    before: object = lambda number: None
    has_timestamps: bool = True
    now_s: float = NOON
    finished: threading.Event = field(default_factory=threading.Event)

    @contextmanager
    def open(self, camera, *, substream=False, pins=None):
        if self.finished.is_set():
            raise SourceError("unreachable", "the file has been played")
        try:
            with av.open(str(self.video)) as container:
                video, audio = container.streams.video[0], next(iter(container.streams.audio), None)
                yield CameraStream(video, audio, lambda: self._packets(container), self.has_timestamps, 0.1)
        finally:
            self.finished.set()

    def _packets(self, container):
        number = 0
        for packet in container.demux():
            if packet.size and packet.stream.type == "video":
                self.before(number)
                self.now_s = self.start_s + self.arrival(number)
                number += 1
            if packet.size:
                yield packet
        raise SourceError("ended", "the file has ended")


@contextmanager
def recording(data, feed, cameras, report=None, **options):
    """Runs a recorder, and gives the list that its reports go to."""
    data.mkdir(exist_ok=True)
    for camera in cameras:
        CameraRegistry(data).put(camera)
    reports, stop = [], threading.Event()
    # Unless a test asks for batches, each packet is handled before the next, so that it can act in between.
    options = RecorderOptions(**{"config_poll_s": 0.02, "batch_s": 0} | options)
    recorder = Recorder(data, feed, report or reports.append, options)
    thread = threading.Thread(target=recorder.run, args=(stop,))
    thread.start()
    try:
        yield reports
    finally:
        stop.set()
        thread.join()


def segments_in(data):
    return [read_segment(path) for path in segment_paths(data)]


def frames_of(path):
    with av.open(str(path)) as container:
        return [Frame(frame.time, frame) for frame in container.decode(video=0)]


def numbers_in(*paths):
    return [number_of(frame) for path in paths for frame in frames_of(path)]


def recorded_numbers(segments):
    return numbers_in(*(segment.path for segment in segments))
