"""The server keeps to its share of the memory, so it holds no model and no heap of freed pictures."""

import platform
import subprocess
import sys

import psutil
import pytest

from tests.gatepost.conftest import ROOT
from tests.gatepost.serving.waiting import until

COUNT_HEAPS = """
import ctypes, sys, threading
from gatepost.serving.heap import share_one_heap

if sys.argv[1] == "shared":
    share_one_heap()
all_running = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (bytearray(10**4), all_running.wait())) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
ctypes.CDLL(None).malloc_stats()
"""


@pytest.fixture
def holders(tmp_path, monkeypatch):
    (folder := tmp_path / "holders").mkdir()
    monkeypatch.setenv("FAKE_HOLDERS", str(folder))
    return lambda: [int(mark.name) for mark in folder.iterdir()]


def perception_of(server):
    return next(each.pid for each in psutil.Process(server.pid).children() if "perception" in each.cmdline())


def test_a_look_uses_the_cameras_detector(serve, run, holders, passer_by):
    server = serve().ready()
    seen, unseen = (
        run("look", passer_by, "Is there a person?", "--at", at, "--json").json for at in (2.5, 7)
    )
    assert (seen["answer"], unseen["answer"]) == (True, False)
    assert holders() == [perception_of(server)]


def test_a_look_says_why_the_cameras_have_no_detector(serve, run, video, monkeypatch):
    monkeypatch.setenv("FAKE_BROKEN_DETECTOR", "1")
    serve().ready()
    done = run("look", video, "Is there a person?")
    assert (done.status, done.errors) == (2, ["error: there is no detector: it is broken"])


def test_an_import_leaves_no_detector_in_the_server(serve, run, holders, video):
    server = serve().ready()
    assert len(run("analyze", video, "--json").json["events"]) == 2
    until(lambda: holders() == [perception_of(server)], seconds=10)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such heaps")
def test_threads_share_one_heap(monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)

    def count(manner):
        command = [sys.executable, "-c", COUNT_HEAPS, manner]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr.count(
            "Arena"
        )

    assert count("shared") == 1 < count("usual")
