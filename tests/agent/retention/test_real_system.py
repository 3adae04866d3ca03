"""Retention on a small tmpfs that really fills, and in a process whose clock libfaketime really moves."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agent.errors import StoreError
from agent.retention import ages
from agent.times import system_clock
from camera.recording.segments import disk_error
from common.text import GB, MB
from tests.agent.fakes import START, FakeSite
from tests.agent.live import PORCH, LiveRig, visit
from tests.agent.retention.rounds import Serve, pad

SEGMENT_BYTES = 4 * MB
ROUNDS = """
import sys
from datetime import UTC
from pathlib import Path
from agent.retention.policy import RetentionLimits
from agent.retention.service import RetentionService
from agent.service import Agent

with Agent(Path(sys.argv[1]), lambda: UTC, inference=None, new_pipeline=None, write=True) as agent:
    retention = RetentionService(agent._ctx, lambda: RetentionLimits(min_free_bytes=0))
    for line in sys.stdin:
        if line == "approve\\n":
            agent.approve_deletion()
        retention.run()
        print(len(agent.events()), *(problem.kind for problem in retention.problems()), flush=True)
"""


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=300m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root on Linux")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def on_disk(small_disk, monkeypatch):
    """A run of `serve` that holds an event and twenty segments, all over an hour old."""
    monkeypatch.setattr(ages, "MAX_STEP_S", 2 * 3600)
    site = FakeSite(small_disk / "data")
    site.now = START
    with site.open() as agent:
        rig = LiveRig(site, agent, PORCH)
        for path in rig.record(*range(0, 400, 20)):
            pad(path, SEGMENT_BYTES)
        rig.report(visit(386, 390))
        Serve(rig).run(2 * 3600)
        yield rig


def leave_free(folder, free_bytes):
    """Fills the disk as another program would."""
    with (folder / "filler").open("ab", buffering=0) as file:
        os.posix_fallocate(file.fileno(), file.tell(), shutil.disk_usage(folder).free - free_bytes)


def test_nothing_is_removed_for_a_shortfall_that_footage_cannot_make_up(on_disk):
    serve = Serve(on_disk, min_free_bytes=2 * GB)
    serve.run()
    assert (len(on_disk.kept()), len(on_disk.agent.events()), serve.kinds()) == (20, 1, ["low_space"])


def test_a_disk_too_full_to_record_is_given_room(on_disk, small_disk):
    leave_free(small_disk, 100 * MB)
    assert "is full" in disk_error(on_disk.site.data)
    serve = Serve(on_disk, min_free_bytes=2 * GB)
    assert (disk_error(on_disk.site.data), len(on_disk.agent.events())) == (None, 1)
    assert on_disk.kept()[-1] == 380 and serve.kinds() == ["low_space"]


def test_with_no_byte_free_for_the_database_room_is_still_made(on_disk, small_disk):
    serve = Serve(on_disk, min_free_bytes=10 * MB)
    leave_free(small_disk, 0)
    with pytest.raises(StoreError, match="full"):
        serve.run()
    serve.run()
    assert on_disk.kept() == list(range(60, 400, 20))
    on_disk.assert_files_match_rows()


def test_deleting_stops_while_a_snapshot_holds_the_space(on_disk, small_disk):
    snapshot = small_disk / "snapshot"
    shutil.copytree(small_disk / "data/media", snapshot, copy_function=os.link)
    Serve(on_disk, min_free_bytes=(min_free_bytes := 220 * MB))
    leave_free(small_disk, 205 * MB)
    for _ in range(2):
        serve = Serve(on_disk, min_free_bytes=min_free_bytes)
        for _ in range(2):
            serve.run()
    assert (len(on_disk.kept()), len(on_disk.agent.events())) == (16, 1)
    assert serve.kinds()[0] == "deleting_frees_nothing"
    shutil.rmtree(snapshot)
    serve.run()
    assert (len(on_disk.kept()), "deleting_frees_nothing" in serve.kinds()) == (16, False)


@pytest.mark.slow
def test_a_real_jump_of_the_clock_removes_nothing_until_it_is_approved(tmp_path):
    def round_at(offset, line="\n"):
        clock.write_text(offset)
        process.stdin.write(line)
        process.stdin.flush()
        return process.stdout.readline().split()

    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        pytest.skip("libfaketime is not installed")
    site = FakeSite(tmp_path / "data")
    site.now = system_clock()
    with site.open() as agent:
        rig = LiveRig(site, agent, PORCH)
        rig.record(0, 20)
        rig.report(visit(6, 10))
        Serve(rig)
    (clock := tmp_path / "clock").write_text("+0")
    faked = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", ROUNDS, site.data], env=os.environ | faked, **pipes
    ) as process:
        assert round_at("+0") == ["1"]
        assert round_at("+365d") == ["1", "clock_jumped", "deletion_waiting"]
        assert (round_at("+0"), rig.kept()) == (["1"], [0, 20])
        assert round_at("-365d") == ["1", "clock_went_back"]
        assert round_at("+365d")[0] == "1"
        assert (round_at("+365d", "approve\n"), rig.kept()) == (["0"], [])
