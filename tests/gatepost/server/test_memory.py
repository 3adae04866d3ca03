"""The server keeps to its share of the memory, so it holds no model and no heap of freed images."""

import platform
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest

from tests.gatepost.server.waiting import until

pytestmark = pytest.mark.slow

HEAP_BYTES = 64 * 2**20
"""glibc puts each heap but the first at a multiple of this, with the part that is unused inaccessible."""


@pytest.fixture
def detector_pids(tmp_path, monkeypatch):
    (folder := tmp_path / "holders").mkdir()
    monkeypatch.setenv("FAKE_HOLDERS", str(folder))
    return lambda: [int(mark.name) for mark in folder.iterdir()]


def perception_of(server):
    return next(each.pid for each in server.children() if "perception" in each.cmdline())


def num_extra_heaps(process):
    areas = [
        (*(int(at, 16) for at in each.addr.split("-")), each.perms) for each in process.memory_maps(False)
    ]
    return sum(
        start % HEAP_BYTES == 0 and (use, rest, end - start) == ("rw-p", "---p", HEAP_BYTES)
        for (start, _, use), (_, end, rest) in pairwise(areas)
    )


def test_the_server_keeps_no_detector_and_no_process_has_extra_heaps(
    serve, run, detector_pids, passer_by, video, monkeypatch
):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    server = psutil.Process(serve().ready().pid)
    seen, unseen = (
        run("look", passer_by, "Is there a person?", "--at", at, "--json").json for at in (2.5, 7)
    )
    assert (seen["answer"], unseen["answer"]) == (True, False)
    assert detector_pids() == [perception_of(server)]

    assert len(run("analyze", video, "--json").json["events"]) == 2
    until(lambda: detector_pids() == [perception_of(server)], seconds=10)

    if platform.libc_ver()[0] == "glibc":  # Other allocators have no such heaps.
        assert [num_extra_heaps(each) for each in (server, *server.children())] == [0, 0, 0, 0]
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(bytearray, 10**4).result() and num_extra_heaps(psutil.Process()) > 0


def test_a_look_says_why_the_cameras_have_no_detector(serve, run, video, monkeypatch):
    monkeypatch.setenv("FAKE_BROKEN_DETECTOR", "1")
    serve().ready()
    done = run("look", video, "Is there a person?")
    assert (done.status, done.errors) == (2, ["error: there is no detector: it is broken"])
