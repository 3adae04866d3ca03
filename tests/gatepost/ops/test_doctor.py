"""What `doctor` reports, and the line that a server without libGL gets."""

import io
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from gatepost.errors import OPENCV_REMEDY
from tests.support.rtsp_server import RtspServer
from vlm_engine import Finding


@pytest.fixture
def doctor(run, monkeypatch):
    monkeypatch.setattr("vlm_engine.diagnose", lambda: [Finding("kernels", False, "not built")])
    monkeypatch.setattr("vlm_engine.hub.is_cached", lambda _: False)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**11))
    monkeypatch.setattr(
        "gatepost.ops.doctor.installation.run_command", lambda *_: SimpleNamespace(stdout="yes\n")
    )

    def doctor():
        done = run("doctor", "--json")
        checks = {check["name"]: check for check in done.json["checks"]}
        assert all(check["remedy"] for check in checks.values() if check["status"] != "ok")
        assert done.json["ok"] == (done.status == 0)
        return done.status, {name: check["status"] for name, check in checks.items()}

    return doctor


def test_fallbacks_and_absent_models_are_only_notes(doctor, data):
    status, checks = doctor()
    notes = {name for name in checks if checks[name] == "note"}
    assert (status, notes) == (0, {"kernels", "VLM", "embeddings", "detector", "dashboard"})
    assert not data.exists()


def test_a_dashboard_without_an_admin_is_a_note_until_one_is_added(doctor, run, monkeypatch):
    run("token", "create", "script")
    assert (doctor()[1]["dashboard"], "gatepost user add NAME" in run("doctor").out) == ("note", True)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"correct horse\n")))
    run("user", "add", "Ada")
    assert doctor()[1]["dashboard"] == "ok"


def test_a_damaged_store_is_a_fault_that_hides_nothing_else(doctor, run, video, data):
    run("analyze", video)
    (database,) = (path for path in data.iterdir() if path.suffix in (".db", ".sqlite", ".sqlite3"))
    database.write_bytes(b"not a database" * 100)
    status, checks = doctor()
    assert (status, checks["store"], checks["serve"]) == (1, "fault", "ok")


def test_damage_is_found_in_a_table_that_nothing_has_read_yet(doctor, run, video, data):
    run("analyze", video)
    with closing(sqlite3.connect(data / "gatepost.db")) as store:
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (page,) = store.execute("SELECT rootpage FROM sqlite_master WHERE name = 'tracks'").fetchone()
        (size,) = store.execute("PRAGMA page_size").fetchone()
    with (data / "gatepost.db").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    assert doctor()[1]["store"] == "fault"


def test_a_bad_detector_a_full_disk_and_a_misplaced_folder_are_faults(doctor, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("words")
    monkeypatch.setenv("GATEPOST_DETECTOR", str(tmp_path / "file"))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    status, checks = doctor()
    assert (status, checks["detector"], checks["disk"]) == (1, "fault", "fault")
    monkeypatch.setenv("GATEPOST_DATA", str(tmp_path / "file" / "data"))
    assert doctor()[1]["data folder"] == "fault"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["analyze", "doctor"])
def test_a_missing_libgl_gets_its_remedy(tmp_path, video, command):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object', name='cv2')")
    done = subprocess.run(
        [sys.executable, "-m", "gatepost", command, *([video] if command == "analyze" else [])],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert (done.stdout + done.stderr).count(OPENCV_REMEDY) == 1
    assert "Traceback" not in done.stderr


def test_recordings_that_the_store_does_not_know_bring_advice_to_reindex(doctor, run, data, video):
    assert run("analyze", video).status == 0
    assert "reindex" not in run("doctor").out
    for file in data.glob("gatepost.db*"):
        file.unlink()
    assert "gatepost reindex" in run("doctor").out


def test_a_clock_that_is_behind_the_stores_files_is_a_fault(doctor, run, data, monkeypatch):
    run("mode", "away")
    monkeypatch.setattr(
        "gatepost.ops.doctor.installation.run_command", lambda *_: SimpleNamespace(stdout="no\n")
    )
    assert doctor()[1]["clock"] == "note"
    os.utime(data / "gatepost.db", (time.time() + 3600,) * 2)
    assert doctor()[1]["clock"] == "fault"


def test_with_no_serve_each_camera_is_probed(doctor, run, program, tmp_path, video):
    program("mediamtx"), program("ffmpeg")
    with RtspServer(tmp_path / "rtsp", password="right") as rtsp:
        url = rtsp.publish("porch", video)
        for password in ("right", "wrong"):
            run("camera", "add", password, url, "--user", rtsp.user, "--password", password)
        status, checks = doctor()
        assert "camera set wrong --user" in run("doctor").out
    assert (status, checks["camera right"], checks["camera wrong"], checks["service"]) == (
        1,
        "ok",
        "fault",
        "note",
    )
