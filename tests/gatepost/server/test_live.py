"""The four processes together, from an RTSP server to the store and the dashboard."""

import io
import os
import signal
import sqlite3
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from agent.db.backend import FolderLock
from camera.config import CameraRegistry
from camera.layout import Area, Layout, Line
from camera.recording.segments import SegmentError, is_being_written, read_segment, segment_paths
from gatepost.app import App
from gatepost.rpc.client import connect
from gatepost.rpc.messages import ChildrenRequest
from gatepost.settings import load_settings
from tests.camera import scenes
from tests.gatepost.server.waiting import is_dead, until

pytestmark = pytest.mark.slow

LAYOUT = Layout(
    zones=(Area(name="path", corners=((0.2, 0.4), (0.8, 0.4), (0.8, 1), (0.2, 1))),),
    lines=(Line(name="gate", start=(0.5, 0), end=(0.5, 1)),),
    privacy=(Area(name="window", corners=((0, 0), (0.3, 0), (0.3, 0.3), (0, 0.3))),),
)


@pytest.fixture
def agent():
    with closing(App(load_settings())) as reader:
        yield reader.agent


def state(agent):
    return agent.camera_status()[0].state


def pids():
    with connect(load_settings()) as service:
        return {child.name: child.pid for child in service.call(ChildrenRequest()).children}


def recorded_until_s(data):
    for path in reversed(list(segment_paths(data))):
        try:
            return read_segment(path).end_s
        except SegmentError:
            continue  # It has no frame yet.
    return 0


def wait_for_recording(data, seconds=1):
    moment_s = time.time() + seconds
    return until(lambda: recorded_until_s(data) > moment_s)


def is_masked(rgb):
    return rgb[:40, :80].max() < 30 < rgb[:40, -80:].min()


def test_a_camera_added_while_serving_gives_events_that_play(serve, add_camera, run, agent, data):
    server = serve().ready()
    assert "No cameras yet" in server.get("/live").text
    outcomes = [add_camera()]
    CameraRegistry(data).change("porch", lambda camera: camera.model_copy(update={"layout": LAYOUT}))

    def described_crossing():
        done = [event for event in agent.events() if not event.ongoing and event.described_by == "model"]
        return next((event for event in done if event.tracks[0].crossings), None)

    until(lambda: "Ongoing" in server.get("/").text)
    event = until(described_crossing)
    with av.open(io.BytesIO(server.get(f"/api/events/{event.id}/clip").content)) as clip:
        frames = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
    assert sum(scenes.pixels_of(frame, scenes.RED).sum() > 500 for frame in frames) >= 15
    assert all(map(is_masked, frames))
    assert is_masked(np.asarray(Image.open(io.BytesIO(server.get("/api/cameras/porch/picture").content))))
    assert server.client.get("/api/cameras/porch/video").status_code == 409  # It would have no mask.

    pages = [server.get(path).text for path in ("/", "/live", "/timeline", "/cameras/porch", "/api/cameras")]
    assert (f"/events/{event.id}" in pages[0], "Watching" in pages[1]) == (True, True)
    found = server.get("/api/footage/next", camera="porch", at=event.start.isoformat()).json()
    span = server.get("/api/footage", camera="porch", start=found["start"], end=found["end"])
    with av.open(io.BytesIO(span.content)) as footage:
        assert is_masked(next(footage.decode(video=0)).to_ndarray(format="rgb24"))
    outcomes += [run("camera", "list", "--json"), run("doctor"), run("events")]
    assert outcomes[1].json["cameras"][0]["online"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in data.glob("*.sock")} == {0o600}
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    assert len(processes) == 4
    shown = [*pages, *(each.out + each.err for each in outcomes), *(str(p.cmdline()) for p in processes)]

    os.killpg(server.pid, signal.SIGINT)  # As Ctrl-C does.
    assert server.wait(60) == 0
    assert all(is_dead(process.pid) for process in processes)
    assert "restarted" not in server.log.read_text()
    files = [
        server.log,
        *(path for path in data.rglob("*") if path.is_file() and path.name != "cameras.json"),
    ]
    assert "hunter2" not in "".join(shown)
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []


def live_video(server, camera, num_fragments=10):
    received = b""
    with server.client.stream("GET", f"/api/cameras/{camera}/video") as reply:
        for piece in reply.raise_for_status().iter_bytes():
            if (received := received + piece).count(b"moof") > num_fragments:
                break
    with av.open(io.BytesIO(received[: received.rindex(b"moof") - 4])) as video:
        return list(video.decode(video=0))


def test_live_video_is_streamed_until_the_camera_gets_a_privacy_mask(serve, add_camera, agent, data):
    add_camera()
    server = serve().ready()
    until(lambda: state(agent) == "watching")
    frames = live_video(server, "porch")
    times = [frame.time for frame in frames]
    assert (len(frames) >= 10, frames[0].width, times) == (True, scenes.WIDTH, sorted(set(times)))

    with server.client.stream("GET", "/api/cameras/porch/video") as reply:
        pieces, deadline = reply.iter_bytes(), time.monotonic() + 60
        assert b"ftyp" in next(pieces)
        CameraRegistry(data).change("porch", lambda camera: camera.model_copy(update={"layout": LAYOUT}))
        assert all(time.monotonic() < deadline for _ in pieces)
    assert "Traceback" not in server.log.read_text()


def test_a_paired_phone_is_recorded_and_streamed_in_either_orientation(serve, agent, data):
    server = serve().ready()
    token = server.client.post("/api/cameras/pair", json={"name": "shed"}).json()["token"]
    headers, size, stop = {"Authorization": f"Bearer {token}"}, [320, 240], threading.Event()

    def send():
        while not stop.wait(0.1):
            jpeg = io.BytesIO()
            Image.effect_noise(tuple(size), 30).convert("RGB").save(jpeg, "JPEG")
            reply = server.client.post("/api/phone/pictures", content=jpeg.getvalue(), headers=headers)
            reply.raise_for_status()

    with ThreadPoolExecutor(1) as thread:
        phone = thread.submit(send)
        try:
            until(lambda: state(agent) == "watching")
            assert live_video(server, "shed", 3)[-1].width == 320
            size.reverse()
            wait_for_recording(data, seconds=2)
            assert live_video(server, "shed", 3)[-1].width == 240
        finally:
            stop.set()
            phone.result()


def test_a_freeze_and_a_restart_of_the_camera_become_gaps(serve, add_camera, rtsp, run, agent):
    add_camera()
    server = serve().ready()
    for fail, recover in ((rtsp.freeze, rtsp.thaw), (rtsp.stop, rtsp.start)):
        until(lambda: state(agent) == "watching")
        fail()
        until(lambda: state(agent) == "offline")
        offline_at = datetime.now(UTC)
        assert "Offline" in server.get("/live").text
        assert "camera test porch" in run("doctor").out
        recover()
        until(lambda: state(agent) == "watching")
        assert [gap.reason for gap in agent.gaps() if gap.start <= offline_at <= gap.end] == ["offline"]
    assert "hunter2" not in server.log.read_text()


def test_each_killed_process_comes_back_and_no_event_is_lost(serve, add_camera, run, agent, data):
    add_camera()
    server = serve().ready()
    until(agent.events)
    for name in ("engine", "perception", "recorder"):
        before = pids()
        os.kill(before[name], signal.SIGKILL)
        until(lambda: pids()[name] not in (None, before[name]))  # noqa: B023 - it is called at once.
        assert pids() | {name: before[name]} == before
    restarted = datetime.now(UTC)
    wait_for_recording(data)
    assert run("generate", "hi", "--json").json["tokens"] == [pids()["engine"]]
    assert run("doctor").out.count("restarted once") == 3
    until(lambda: agent.events()[0].start > restarted)

    children, stored = pids().values(), {event.id for event in agent.events()}
    server.kill()
    restarted_server = serve()
    until(lambda: all(map(is_dead, children)), seconds=10)
    restarted_server.ready()
    wait_for_recording(data)
    assert sum(map(is_being_written, segment_paths(data))) <= 1
    assert stored <= {event.id for event in agent.events()}
    until(lambda: "down" in [gap.reason for gap in agent.gaps()])


def test_recording_continues_and_events_wait_while_the_store_is_locked(serve, add_camera, agent, data):
    add_camera()
    importing = FolderLock(data)
    server = serve()
    wait_for_recording(data)
    importing.release()
    server.ready()
    until(lambda: state(agent) == "watching")
    with closing(sqlite3.connect(data / "gatepost.db", timeout=60, isolation_level=None)) as other_writer:
        other_writer.execute("BEGIN EXCLUSIVE")
        locked, known = datetime.now(UTC), {event.id for event in agent.events()}
        wait_for_recording(data, seconds=9)  # Longer than the scene, so somebody passes.
        assert server.get("/").status_code == 200
        unlocked = datetime.now(UTC)
    until(lambda: [e for e in agent.events() if e.id not in known and e.start < unlocked and e.end > locked])


def test_a_damaged_store_stops_serve_only_if_there_is_nothing_to_record(serve, add_camera, run, data):
    data.mkdir(mode=0o700)
    (data / "gatepost.db").write_bytes(b"not a database" * 100)
    done = run("serve", "--port", 0)
    assert (done.status, "damaged" in done.errors[0]) == (2, True)
    add_camera()
    server = serve()
    until(lambda: "damaged" in server.log.read_text())
    wait_for_recording(data, seconds=0)
    server.terminate()
    assert server.wait(30) == 0
