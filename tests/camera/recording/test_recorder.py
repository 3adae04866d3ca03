"""The recorder when a disk, a thread, the config file or the receiver of its reports fails."""

import logging
import resource
import shutil
import subprocess
import sys
import threading

import pytest

from camera.config import CameraRegistry
from camera.layout import Layout
from camera.recording import segments
from camera.recording.feed import FeedServer
from camera.recording.recorder import CameraRecorder
from camera.sources import SourceError
from tests.camera.recording.fakes import (
    NOON,
    PORCH,
    FileCamera,
    recorded_numbers,
    recording,
    segments_in,
    wait_for,
)
from tests.camera.recording.media import LEFT
from tests.camera.video.media import write_video


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / "a.mp4")


@pytest.fixture
def record_through(data, feed, video, monkeypatch):
    """Causes a failure from frame 25 to frame 65, and returns what was reported and what was recorded."""
    fed = []
    monkeypatch.setattr(FeedServer, "publish", lambda _, key, start, packet: fed.append(packet))

    def record_through(begin, end):
        def before(number):
            if number == 25:
                begin()
            elif number == 65:
                seen.append(wait_for(lambda: reports and reports[-1].recording_error and reports[-1]))
                end()
            elif number == 99:
                wait_for(lambda: reports[-1].recording_error is None)

        camera, reports, seen = FileCamera(video, before=before), [], []
        with recording(
            data, feed, [PORCH], reports.append, open_stream=camera.open, clock=lambda: camera.now_s
        ):
            assert camera.finished.wait(60)
        assert seen[0].is_online and len(fed) == 100
        return seen[0].recording_error, recorded_numbers(segments_in(data))

    return record_through


def test_a_disk_that_is_nearly_full_is_left_alone_until_there_is_room(record_through, monkeypatch):
    error, numbers = record_through(
        lambda: monkeypatch.setattr(segments, "RESERVE_BYTES", 1 << 60),
        lambda: monkeypatch.setattr(segments, "RESERVE_BYTES", 0),
    )
    assert "is full" in error
    assert numbers == [*range(30), *range(70, 100)]


def test_writes_that_fail_leave_no_files_and_resume(record_through):
    # The kernel refuses these writes just as it does on a full disk.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    logging.disable()
    try:
        error, numbers = record_through(
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1])),
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits),
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logging.disable(logging.NOTSET)
    assert error == "cannot write a recording: File too large"
    assert numbers[:20] == list(range(20)) and numbers[-30:] == list(range(70, 100))


def test_nothing_is_written_beneath_a_mount_that_has_gone(record_through, data, tmp_path):
    def unmount():
        (data / "media").rename(tmp_path / "disk")
        (data / "media").mkdir()

    def mount():
        (data / "media").rmdir()  # It fails unless the folder is still empty.
        (tmp_path / "disk").rename(data / "media")

    error, numbers = record_through(unmount, mount)
    assert "mount its disk" in error
    assert numbers == [*range(30), *range(70, 100)]


def test_a_dangling_link_pauses_recording(record_through, data, tmp_path):
    for folder in (data, tmp_path / "disk"):
        folder.mkdir()
    (data / "media").symlink_to(tmp_path / "disk")
    error, numbers = record_through(
        lambda: (tmp_path / "disk").rename(tmp_path / "away"),
        lambda: (tmp_path / "away").rename(tmp_path / "disk"),
    )
    assert "is a link" in error
    assert numbers == [*range(30), *range(70, 100)]


def test_a_deleted_media_folder_or_a_new_disk_starts_afresh(data):
    data.mkdir()
    assert segments.mount_error(data) is None
    shutil.rmtree(data / "media")
    assert segments.mount_error(data) is None
    shutil.rmtree(data / "media/recordings")
    assert "--forget-missing" in segments.mount_error(data)
    segments.forget_mount(data)
    assert segments.mount_error(data) is None


def test_a_crashed_thread_restarts_and_logs_no_password(data, feed, video, caplog):
    def crash_once(config, *, substream, pins):
        if not tries:
            tries.append(config)
            raise RuntimeError(f"rtsp://admin:{config.password}@camera")
        return camera.open(config)

    camera, tries = FileCamera(video), []
    config = PORCH.model_copy(update={"password": "hunter2"})
    with recording(data, feed, [config], open_stream=crash_once, clock=lambda: camera.now_s, retry_s=(0.01,)):
        assert camera.finished.wait(60)
    assert recorded_numbers(segments_in(data)) == list(range(100))
    assert "RuntimeError" in caplog.text and "hunter2" not in caplog.text


def test_a_stuck_report_does_not_hold_up_recording_or_stopping(data, feed, video):
    stuck, release = threading.Event(), threading.Event()
    camera = FileCamera(video, before=lambda number: number == 10 and stuck.wait(60))
    report = lambda _: (stuck.set(), release.wait())  # noqa: E731
    with recording(data, feed, [PORCH], report, open_stream=camera.open, clock=lambda: camera.now_s):
        assert camera.finished.wait(60)
    release.set()
    assert stuck.is_set() and recorded_numbers(segments_in(data)) == list(range(100))


def test_a_stop_closes_the_segment_of_a_camera_that_is_stuck(data, feed, video):
    is_stuck, release = threading.Event(), threading.Event()
    camera = FileCamera(video, before=lambda number: number == 15 and (is_stuck.set(), release.wait()))
    with recording(data, feed, [PORCH], open_stream=camera.open, clock=lambda: camera.now_s):
        assert is_stuck.wait(60)
    assert recorded_numbers(segments_in(data)) == list(range(15))
    release.set()
    assert camera.finished.wait(60)
    assert recorded_numbers(segments_in(data)) == list(range(15))


def test_a_camera_whose_thread_is_stuck_is_reported_offline(data, feed, video, monkeypatch):
    monkeypatch.setattr("camera.recording.recorder.HEARTBEAT_S", 0.02)
    release = threading.Event()
    camera = FileCamera(video, before=lambda number: number == 15 and release.wait())
    with recording(
        data, feed, [PORCH], open_stream=camera.open, clock=lambda: camera.now_s, stale_s=0
    ) as seen:
        last = wait_for(lambda: seen and (seen[-1].received_until_s or 0) > NOON + 1.35 and seen[-1])
        wait_for(lambda: not seen[-1].is_online)
        release.set()
    assert last.received_until_s == pytest.approx(NOON + 1.4, abs=0.001, rel=0)


def test_a_wrong_password_is_not_tried_again_until_it_is_changed(data, feed):
    tries = []

    def refuse(config, *, substream, pins):
        tries.append(config.password)
        raise SourceError("unreachable" if config.password else "password", "refused")

    with recording(data, feed, [PORCH], open_stream=refuse, retry_s=(0.001,)) as reports:
        assert wait_for(lambda: reports)[0].error == "refused"
        CameraRegistry(data).put(PORCH.model_copy(update={"password": "new"}))
        wait_for(lambda: tries.count("new") > 20)
    assert tries.count(None) == 1


def test_drawing_or_a_damaged_config_file_does_not_interrupt_recording(
    record, data, video, caplog, monkeypatch
):
    drawn = PORCH.model_copy(update={"record": "events", "layout": Layout(zones=(LEFT,), privacy=(LEFT,))})
    followed, update = [], CameraRecorder.update
    monkeypatch.setattr(CameraRecorder, "update", lambda self, new: (update(self, new), followed.append(new)))

    def change_config(number):
        if number == 25:
            CameraRegistry(data).put(drawn)
            wait_for(lambda: drawn in followed)
        elif number == 55:
            CameraRegistry(data).path.write_text("{")
            wait_for(lambda: "is damaged" in caplog.text)

    assert recorded_numbers(record(video, before=change_config)) == list(range(100))


def test_the_recorder_loads_nothing_heavy():
    script = "import sys, camera.recording.recorder; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"cv2", "mlx", "onnxruntime", "sqlalchemy", "sqlite3"} & set(loaded.stdout.split())


def test_a_write_that_hangs_is_reported_as_a_disk_error_and_not_a_camera_error(
    data, feed, video, monkeypatch
):
    released = threading.Event()
    monkeypatch.setattr("camera.recording.writer.fsync", lambda _: released.wait(60))
    monkeypatch.setattr("camera.recording.recorder.HEARTBEAT_S", 0.02)
    camera = FileCamera(video)
    options = {"open_stream": camera.open, "clock": lambda: camera.now_s, "segment_s": 3, "stale_s": 0.05}
    with recording(data, feed, [PORCH], **options) as reports:
        try:
            report = wait_for(lambda: reports and reports[-1].recording_error and reports[-1])
        finally:
            released.set()
    assert (report.is_online, report.error) == (True, None)
    assert report.recording_error == "the recordings' disk is not answering"
