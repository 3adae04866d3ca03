"""The camera commands."""

import io
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from urllib.parse import quote

import pytest
from PIL import Image

from agent.health.report import make_report
from agent.schemas import CameraStatus
from camera.config import CameraConfig, CameraRegistry
from tests.camera.sources.mocks import PASSWORD, Certificate, encrypt, http_camera, leaks, write_video
from tests.camera.sources.onvif_mock import discoverable, onvif_camera
from tests.support.rtsp_server import RtspServer, free_port

RTSP_PASSWORD = PASSWORD.replace(":", "")


@pytest.fixture(scope="module")
def server(tmp_path_factory, program):
    program("mediamtx"), program("ffmpeg")
    folder = tmp_path_factory.mktemp("rtsp")
    with RtspServer(folder, password=RTSP_PASSWORD) as server:
        server.publish("main", write_video(folder / "main.mkv", sound=True))
        yield server


@pytest.fixture
def web():
    with http_camera() as server:
        yield server


@pytest.fixture
def gate(data):
    """A camera that is off."""
    url = f"rtsp://127.0.0.1:{free_port()}/main"
    CameraRegistry(data).add(CameraConfig(name="Gate", url=url, user="admin", password=PASSWORD))
    return lambda: CameraRegistry(data).get("gate")


def logged_in(url, password):
    return url.replace("://", f"://admin:{password}@")


@pytest.mark.parametrize("typed", [PASSWORD, quote(PASSWORD, safe="")])
@pytest.mark.parametrize("where", ["login", "option", "query", "stdin"])
def test_the_password_encoding_that_the_camera_accepts_is_stored(run, data, web, monkeypatch, where, typed):
    monkeypatch.setenv("GATEPOST_LOG", "debug")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{typed}\n"))
    url = f"{web.url}/digest/stream"
    arguments = {
        "login": [logged_in(url, typed)],
        "option": [url, "--user", "admin", "--password", typed],
        "query": [f"{web.url}/query/stream?user=admin&pwd={typed}&n=1"],
        "stdin": [url, "--user", "admin", "--password", "-"],
    }
    added = run("camera", "add", "Gate", *arguments[where], "--json")
    assert [(camera["name"], camera["online"]) for camera in added.json["cameras"]] == [("Gate", True)]
    assert CameraRegistry(data).get("gate").password == PASSWORD
    assert "s3c" not in added.out + added.err + run("camera", "list").out


def test_an_rtsp_camera_is_added_and_tested_with_a_snapshot(run, data, server, tmp_path):
    added = run("camera", "add", "Gate", logged_in(server.url("main"), RTSP_PASSWORD), "--record", "events")
    assert "H.264, 320 x 180, 10 fps" in added.err
    assert CameraRegistry(data).get("gate").record == "events"
    assert data.stat().st_mode & 0o777 == 0o700
    run("camera", "privacy", "add", "gate", "window", "0.5,0.5", "1,1")
    run("camera", "line", "add", "gate", "step", "0.25,0.1", "0.25,0.9")
    tried = run("camera", "test", "gate", "--snapshot", tmp_path / "gate.png", "--json")
    stream = {"codec": "h264", "width": 320, "height": 180, "fps": 10, "keyframe_interval_s": 0.5}
    assert tried.json == {"ok": True, "url": server.url("main"), "stream": stream | {"audio": "pcm_mulaw"}}
    with Image.open(tmp_path / "gate.png") as picture:
        hidden, shown, on_line = (picture.getpixel((x, y)) for x, y in ((820, 350), (820, 80), (240, 80)))
    assert (hidden, on_line) == ((0, 0, 0), (255, 208, 48))
    assert max(shown) > 200


def test_camera_test_distinguishes_a_wrong_password_path_and_host(run, data, server):
    urls = {
        "password": logged_in(server.url("main"), "s3c@wrong"),
        "path": logged_in(server.url("nothing"), quote(RTSP_PASSWORD, safe="")),
        "unreachable": logged_in(f"rtsp://127.0.0.1:{free_port()}/main", PASSWORD),
    }
    for fault, url in urls.items():
        tried = run("camera", "test", url, "--json")
        assert (tried.status, tried.json["stream"]["fault"]) == (1, fault)
        assert fault in tried.errors[0]
        assert "s3c" not in tried.out + tried.err
    assert not data.exists()


def test_an_unreachable_camera_is_stored_with_a_warning(run):
    added = run("camera", "add", "Gate", f"rtsp://127.0.0.1:{free_port()}/main", "--json")
    assert (added.status, added.json["cameras"][0]["online"]) == (0, False)
    assert "warning: " in added.err
    assert "unreachable" in added.err


def test_onvif_discovers_a_camera_and_supplies_its_streams(run, data, web, monkeypatch):
    with discoverable() as responder:
        monkeypatch.setattr("camera.sources.onvif.MULTICAST", responder.server_address)
        found = run("camera", "discover", "--interface", "127.0.0.1", "--seconds", 1)
    assert "onvif://127.0.0.1:8899  Front Gate  GC-1" in found.out
    with onvif_camera(f"{web.url}/basic/stream?{{}}") as device:
        added = run("camera", "add", "Gate", logged_in(device.url, quote(PASSWORD, safe="")))
    stored = CameraRegistry(data).get("gate")
    assert (stored.url, stored.substream_url) == tuple(f"{web.url}/basic/stream?{n}" for n in ("main", "sub"))
    assert "Substream: JPEG, 64 x 48" in added.err


def test_a_folder_is_a_camera_and_removing_it_keeps_its_footage(run, data, video):
    assert "1 video in it" in run("camera", "add", "Shed", video.parent).err
    assert CameraRegistry(data).get("shed").url == f"folder:{video.parent}"
    assert run("camera", "test", "shed").status == 0
    run("analyze", video, "--camera", "Shed", "--no-describe")
    assert run("camera", "remove", "shed", "--json").json == {"cameras": []}
    assert len(run("events", "--json").json["events"]) == 2


def test_an_imported_camera_is_listed_renamed_merged_and_removed(run, gate, video):
    run("analyze", video, "--camera", "ch01", "--no-describe")
    assert "2 events from imported files" in run("camera", "list").out
    listed = run("camera", "rename", "ch01", "Shed", "--json").json
    assert listed == run("camera", "list", "--json").json
    assert [[each["name"] for each in listed[key]] for key in ("cameras", "imported")] == [["Gate"], ["Shed"]]
    assert "imported" not in run("camera", "remove", "shed", "--json").json
    assert "--merge" in run("camera", "rename", "Shed", "gate").errors[0]
    assert run("camera", "rename", "Shed", "gate", "--merge").out == "Merged Shed into Gate.\n"
    assert [event["camera"] for event in run("events", "--json").json["events"]] == ["Gate"] * 2


def test_set_changes_only_what_it_is_given(run, gate, web):
    run("camera", "zone", "add", "gate", "path", "0,0", "1,1")
    before = gate()
    assert run("camera", "set", "gate", "--audio", "--mask-recording").err == ""
    assert gate() == before.model_copy(update={"audio": True, "mask_recording": True})
    url, small = f"{web.url}/basic/stream", f"{web.url}/basic/stream?small"
    run("camera", "set", "gate", "--url", url, "--substream", small, "--no-audio", "--no-mask-recording")
    assert gate() == before.model_copy(update={"url": url, "substream_url": small})
    assert "wrong user name" in run("camera", "set", "gate", "--password", "new", "--substream", "").err
    assert gate() == before.model_copy(update={"url": url, "password": "new"})


def test_shapes_are_added_listed_and_removed(run, gate):
    for kind in ("zone", "line", "ignore", "privacy"):
        run("camera", kind, "add", "gate", f"My {kind}", "0.1,0.2", "0.5,0.6")
    run("camera", "zone", "add", "gate", "lawn", "0,0 1,0", "0.5,1")
    layout = gate().layout
    assert layout.zones[0].corners == ((0.1, 0.2), (0.5, 0.2), (0.5, 0.6), (0.1, 0.6))
    assert [layout.ignore[0].name, layout.privacy[0].name] == ["My ignore", "My privacy"]
    line = {"name": "My line", "start": [0.1, 0.2], "end": [0.5, 0.6]}
    assert run("camera", "line", "list", "gate", "--json").json == {"lines": [line]}
    assert run("camera", "zone", "remove", "gate", "my ZONE").out == "lawn  0,0 1,0 0.5,1\n"
    assert "already has" in run("camera", "zone", "add", "gate", "Lawn", "0,0", "1,1").errors[0]
    assert gate().layout == layout.model_copy(update={"zones": layout.zones[1:]})


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("add GATE rtsp://127.0.0.1:1/x", "already a camera named Gate"),
        ("add Yard rtsp://admin:s3c@/x", "no valid host"),
        ("add Yard rtsp://admin:open s3c@127.0.0.1:1/x", "put quotes"),
        ("add rtsp://admin:s3c@127.0.0.1:1/x Yard", "URL where the camera's name"),
        ("add Yard {data}/media", "inside the data folder"),
        ("add Yard webcam:0 --substream rtsp://127.0.0.1:1/x", "only a network camera"),
        ("set gate", "say what to change"),
        ("set gate --substream rtsp://admin:other@127.0.0.1:1/x", "same user and password"),
        ("set gate --record never", "--record"),
        ("remove yard", "there are: Gate"),
        ("rename yard shed", "there are: Gate"),
        ("rename gate rtsp://admin:s3c@127.0.0.1:1/x", "URL where the camera's name"),
        ("test yard", "there are: Gate"),
        ("test admin:s3c@127.0.0.1", "neither a folder nor a URL"),
        ("test gate --snapshot gate.txt", ".jpg"),
        ("zone add gate path 100,200 300,400", "not pixels"),
        ("zone add gate path -0.1,0 1,1", "outside the picture"),
        ("zone add gate path nan,0 1,1", "outside the picture"),
        ("zone add gate path 0.5 1,1", "not a point"),
        ("zone add gate path 0,0", "three or more corners"),
        ("zone add gate 0,0 1,0 1,1", "a name before"),
        ("zone add gate path 0,0 0.5,0.5 1,1", "enclose nothing"),
        (f"zone add gate {'x' * 101} 0,0 1,1", "at most 100 characters"),
        ("line add gate step 0,0 0,0", "same point"),
        ("line add gate step 0,0 0,1 1,1", "two points"),
        ("privacy remove gate window", "no privacy mask named window"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_gets_one_line_and_changes_nothing(run, data, gate, command, words):
    before = CameraRegistry(data).cameras()
    refused = run("camera", *(word.format(data=data) for word in command.split()))
    assert (refused.status, refused.out, refused.err.count("\n")) == (2, "", 1)
    assert words in refused.err
    assert "s3c" not in refused.err
    assert CameraRegistry(data).cameras() == before


def test_list_shows_how_each_camera_is_doing(run, gate, monkeypatch):
    doing = {"state": "covered", "recording": False, "decoding": "keyframes", "faults": ["the disk is full"]}
    status = CameraStatus(name="Gate", online=True, last_seen=None, **doing)
    monkeypatch.setattr("agent.service.Agent.camera_status", lambda _: [status])
    listed = run("camera", "list").out
    assert all(words in listed for words in ("covered", "keyframes only", "the disk is full"))
    assert run("camera", "list", "--json").json["cameras"][0].items() >= (doing | {"online": True}).items()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_list_asks_serve_when_the_store_has_no_heartbeat(run, data, gate, monkeypatch, is_damaged):
    doing = {"state": "watching", "recording": True, "decoding": "all", "faults": []}
    cameras = [CameraStatus(name="Gate", online=True, last_seen=None, **doing)]
    report = make_report([], cameras, datetime.now(UTC))
    monkeypatch.setattr("gatepost.cli.camera_setup.find_server", lambda _: data / "control.sock")
    monkeypatch.setattr("gatepost.rpc.client.SocketClient.call", lambda *_: report)
    if is_damaged:
        (data / "gatepost.db").write_bytes(b"not a database" * 100)
    assert run("camera", "list", "--json").json["cameras"][0].items() >= doing.items()


def test_list_works_with_the_database_missing_locked_or_damaged(run, data, gate, monkeypatch):
    def listed():
        outcome = run("camera", "list", "--json")
        assert not leaks(outcome.out)
        return [(camera["name"], camera["online"], camera["state"]) for camera in outcome.json["cameras"]]

    assert listed() == [("Gate", False, "down")]
    monkeypatch.setattr("gatepost.cli.camera_setup.STATUS_TIMEOUT_S", 0.2)
    with closing(sqlite3.connect(data / "gatepost.db", isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert listed() == [("Gate", False, "unknown")]
    (data / "gatepost.db").write_bytes(b"not a database" * 100)
    assert listed() == [("Gate", False, "unknown")]


def test_a_changed_certificate_is_refused_until_trust_accepts_it(run, data, tmp_path, program):
    program("openssl")
    old, new = (Certificate(tmp_path / name) for name in ("old.pem", "new.pem"))
    with http_camera() as server:
        url = f"https://127.0.0.1:{encrypt(server, old).server_port}/basic/stream"
        assert run("camera", "add", "Gate", url, "--user", "admin", "--password", PASSWORD).status == 0
        assert "has not changed" in run("camera", "trust", "Gate").out
        server.certificates, server.logins = [new], []
        refused = run("camera", "test", "Gate")
        assert (refused.status, "gatepost camera trust Gate" in refused.err) == (1, True)
        assert "has changed" in run("camera", "set", "Gate", "--password", PASSWORD).err
        asked = run("camera", "trust", "Gate")
        assert asked.status == 2
        assert f"Trusted: {old.fingerprint}" in asked.out and f"New:     {new.fingerprint}" in asked.out
        assert run("camera", "trust", "Gate", "--fingerprint", "AB" * 32).status == 2
        assert (run("camera", "test", "Gate").status, server.logins) == (1, [])
        [shown] = json.loads(run("camera", "trust", "Gate", "--yes", "--json").out)["certificates"]
        assert (shown["fingerprint"], shown["new_fingerprint"]) == (new.fingerprint, None)
        assert run("camera", "test", "Gate").status == 0
