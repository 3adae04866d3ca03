"""Exporting, protecting, deleting, listing gaps and re-indexing from the command line."""

import io
import signal
import subprocess
import sys

import pytest

from camera.recording.segments import segment_paths
from tests.agent.fakes import FakeSite
from tests.agent.live import PORCH, LiveRig, visit

SPAN = ("--camera", "porch", "--start", "2026-03-02T02:00:04", "--end", "2026-03-02T02:00:30")
KILLED = """
import os, signal, sys
from gatepost.cli import main
def kill_at_last_step(step, arguments):
    if step == "os.rename" and "a.mp4" in str(arguments[1]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_at_last_step)
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def recorded(data):
    site = FakeSite(data)
    with site.open() as agent:
        rig = LiveRig(site, agent, PORCH)
        rig.record(0)
        rig.run(0, 20)
        rig.report(visit(9, 12))


def test_export_writes_once_unless_told_to_overwrite(run, tmp_path):
    first = run("export", tmp_path / "a.mp4", *SPAN, "--json")
    assert (first.json["start"], "no footage from" in first.err) == ("2026-03-02T02:00:04-06:00", True)
    again = run("export", tmp_path / "a.mp4", "--event", 1)
    assert (again.status, "--overwrite" in again.errors[0]) == (2, True)
    assert "a.mp4.json" in run("export", tmp_path / "a.mp4", "--event", 1, "--overwrite").out


@pytest.mark.parametrize("options", [(), SPAN[:4], ("--event", 1, *SPAN), ("--event", 7)])
def test_a_bad_export_is_one_line(run, tmp_path, options):
    outcome = run("export", tmp_path / "a.mp4", *options)
    assert (outcome.status, len(outcome.errors), (tmp_path / "a.mp4").exists()) == (2, 1, False)


def test_protection_survives_losing_the_database(run, data):
    assert run("protect", 1, "--json").json["protected"]
    for file in data.glob("gatepost.db*"):
        file.unlink()
    assert run("reindex").out.splitlines()[1].startswith("Events: 1 restored")
    assert run("events", "--json").json["events"][0]["protected"]
    assert run("protect", 1, "--off").out == "Event 1 is not protected.\n"


def test_gaps_names_the_time_since_gatepost_stopped(run):
    assert run("gaps", "--end", "2026-03-02T03:00").out == (
        "Porch from Mon 2 Mar 2026 02:00:20 CST to Mon 2 Mar 2026 03:00:00 CST: Gatepost not running\n"
    )
    assert run("gaps", "--end", "2026-03-02T02:00:10", "--json").json == {"gaps": []}


def test_delete_erases_the_recording_only_if_told_to(run, data):
    plan = run("delete", 1, "--erase-recording", "--dry-run").out
    assert plan == "Would delete event 1.\nWould erase 20 s of continuous recording.\n"
    done = run("delete", 1, 2**70, "--json")
    assert (done.status, done.json["deleted"], list(done.json["kept"].values())) == (
        1,
        [1],
        ["there is no such event"],
    )
    assert (run("events", "--json").json["events"], len(list(segment_paths(data)))) == ([], 1)


@pytest.mark.parametrize(("typed", "num_left"), [("y\ny\n", 0), ("y\nn\n", 1)])
def test_delete_offers_to_erase_the_recording_at_a_terminal(run, data, monkeypatch, typed, num_left):
    monkeypatch.setattr("sys.stdin", keys := io.StringIO(typed))
    monkeypatch.setattr(keys, "isatty", lambda: True)
    assert "Also erase 20 s of continuous recording?" in run("delete", 1).err
    assert len(run("events", "--json").json["events"]) == len(list(segment_paths(data))) == num_left


@pytest.mark.parametrize("command", [("export", "--event", "1"), ("backup",)])
@pytest.mark.slow
def test_the_next_run_removes_the_leftovers_of_a_killed_export_or_backup(run, data, tmp_path, command):
    (out := tmp_path / "out").mkdir()
    killed = subprocess.run([sys.executable, "-c", KILLED, *command, out / "a.mp4"], check=False)
    assert (killed.returncode, any(out.glob(".*/*.[mz][pi][4p]"))) == (-signal.SIGKILL, True)
    assert run(*command, out / "b.mp4").status == 0
    assert {path.name for path in out.iterdir()} <= {"b.mp4", "b.mp4.json"}
    assert list(data.glob(".*")) == []
