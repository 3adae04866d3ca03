"""The health report: its order, its one line, and checks that fail or hang."""

import threading
from datetime import UTC

import pytest

from agent.errors import StoreError
from agent.health.report import HealthMonitor, Problem
from agent.ingest.live import store_problems
from agent.periodic import WorkerLoop
from camera.config import CameraRegistry
from camera.types import AnalysisReport, ConnectionReport
from tests.agent.fakes import START
from tests.agent.live import FAST_INTERVALS, NO_MIN_FREE, PORCH, T0
from tests.support.waiting import wait_until

NOTICE = Problem(component="models", kind="slow", level="notice", summary="The model is slow")
WARNING = Problem(component="backlog", kind="behind", level="warning", summary="Search is behind")
CAMERA = Problem(
    component="cameras", kind="offline", level="error", summary="Porch is offline", camera="Porch"
)
DISK = Problem(
    component="disk", kind="disk_full", level="error", summary="The disk is full", remedy="Make room."
)


@pytest.fixture
def monitor():
    return HealthMonitor(lambda: UTC, lambda: START)


def refuse():
    raise StoreError("the database is locked")


@pytest.mark.parametrize(
    ("problems", "status", "summary"),
    [
        ([], "ok", "All is well."),
        ([NOTICE], "ok", "All is well."),
        ([NOTICE, WARNING], "warning", "Search is behind."),
        ([WARNING, CAMERA], "error", "Porch is offline. There is 1 more problem."),
        ([NOTICE, WARNING, CAMERA, DISK], "error", "The disk is full. Make room. There are 2 more problems."),
    ],
)
def test_the_worst_problem_gives_the_status_and_the_line(monitor, problems, status, summary):
    monitor.set_check("all", lambda: problems, is_slow=True)
    report = monitor.report()
    assert (report.status, report.summary, report.problems) == (status, summary, problems[::-1])


def test_a_failing_check_keeps_its_problems_and_is_reported(monitor):
    answers = [lambda: [CAMERA]]
    monitor.set_check("cameras", lambda: answers[0](), is_slow=True)
    monitor.report()
    answers[0] = refuse
    camera, failure = monitor.report().problems
    assert (camera, failure.kind, failure.detail) == (CAMERA, "check_failed", "The database is locked.")


def test_a_check_that_hangs_is_an_error_and_delays_no_report(monitor, monkeypatch):
    monkeypatch.setattr("agent.health.report.HUNG_AFTER_S", 0)
    released = threading.Event()
    monitor.set_check("disk", lambda: released.wait(60) and [], is_slow=True)
    monitor.set_check("cameras", lambda: [CAMERA], is_slow=False)
    with monitor.running():
        wait_until(lambda: [each.kind for each in monitor.report().problems] == ["not_answering", "offline"])
        released.set()
        wait_until(lambda: monitor.report().problems == [CAMERA])


def test_a_worker_loop_that_keeps_failing_is_a_problem_unless_the_store_is_the_cause(monitor, monkeypatch):
    task = WorkerLoop("applying rules", refuse, 60)
    monitor.watch_loop(task, "destinations", "error")
    with task.running(threading.Event()):
        wait_until(lambda: task.failure)
    assert monitor.report().summary.startswith("Applying rules has stopped.")

    monitor.set_check("database", lambda: store_problems(task), is_slow=False)
    monkeypatch.setattr(WorkerLoop, "since_success_s", 20)
    [problem] = monitor.report().problems
    assert (problem.kind, problem.detail) == (
        "store_unwritable",
        "Events and their alerts are held up. The database is locked.",
    )


def test_a_damaged_cameras_file_is_one_problem(site, agent):
    CameraRegistry(site.data).put(PORCH)
    with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS):
        (site.data / "cameras.json").write_text("{")
        wait_until(lambda: agent._live._folder_loop.failure)

        def serious_kinds():
            return [each.kind for each in agent.health.fresh_report().problems if each.level != "notice"]

        wait_until(lambda: "settings_unreadable" in serious_kinds())
        assert serious_kinds() == ["settings_unreadable"]


def test_a_fresh_report_has_what_changed_since_the_last_round(monitor, monkeypatch):
    monkeypatch.setattr("agent.health.report.REFRESH_EVERY_S", 600)
    monkeypatch.setattr("agent.health.report.FRESH_WAIT_S", 60)
    problems = [DISK]
    monitor.set_check("disk", lambda: problems, is_slow=True)
    with monitor.running():
        assert monitor.fresh_report().problems == [DISK]
        problems.clear()
        assert (monitor.report().problems, monitor.fresh_report().problems) == ([DISK], [])


def test_the_cameras_pages_agree_with_the_report_while_the_store_takes_no_heartbeat(site, agent, monkeypatch):
    site.now = START
    CameraRegistry(site.data).put(PORCH)
    monkeypatch.setattr("agent.ingest.live.STORE_LATE_S", 0)
    monkeypatch.setattr(agent._ctx.database, "write", refuse)
    with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS) as buffer:
        buffer.add(ConnectionReport(PORCH.key, T0, is_online=True, received_until_s=T0))
        buffer.add(AnalysisReport(PORCH.key, T0 - 2, T0, "clear", "all"))
        assert wait_until(lambda: agent.health.report().cameras) == agent.camera_status()
        assert [camera.state for camera in agent.cameras.all()] == ["watching"]
    assert [camera.state for camera in agent.camera_status()] == ["down"]
