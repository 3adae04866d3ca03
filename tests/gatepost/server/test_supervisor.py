"""One child process under its supervisor."""

import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gatepost.server import supervisor
from gatepost.server.supervisor import CallFailed, ChildLost, RestartPolicy, Supervisor
from gatepost.server.watchdog import ProcessUsage
from tests.gatepost.server.child_services import IgnoresStop, SampleService
from tests.gatepost.server.waiting import is_dead, until


@pytest.fixture
def reports():
    return []


@pytest.fixture
def start(reports):
    started = []

    def start(service=SampleService, on_report=reports.append, **policy):
        started.append(child := Supervisor("test", service, on_report, RestartPolicy(**policy)))
        child.start()
        until(lambda: child.status.pid)
        return child

    yield start
    for child in started:
        child.stop()


def test_answers_errors_logs_and_last_reports_come_back(start, reports, caplog):
    child = start()
    pid = child.call(SampleService.pid)
    assert pid == child.status.pid != os.getpid()
    with pytest.raises(CallFailed, match=r"^no$"):
        child.call(SampleService.fail)
    child.stop()
    assert [report.camera for report in reports] == ["final report"]
    assert (caplog.messages, is_dead(pid), child.status.restarts) == (["100% sure"], True, 0)
    with pytest.raises(ChildLost, match="not running"):
        child.call(SampleService.pid)


def test_a_running_child_follows_the_servers_log_level(start, caplog):
    child = start()
    assert child.call(SampleService.log_level) == logging.getLogger().level != logging.DEBUG
    caplog.set_level(logging.DEBUG)
    until(lambda: child.call(SampleService.log_level) == logging.DEBUG)


def test_a_call_in_flight_fails_when_the_child_dies(start, reports):
    child = start()
    with ThreadPoolExecutor() as threads:
        hanging = threads.submit(child.call, SampleService.hang)
        until(lambda: reports)
        os.kill(first := child.call(SampleService.pid), signal.SIGKILL)
        with pytest.raises(ChildLost, match="signal 9"):
            hanging.result()
    until(lambda: child.status.pid)
    assert (child.call(SampleService.pid) != first, child.status.restarts) == (True, 1)


def test_a_child_whose_thread_crashes_is_restarted(start):
    child = start()
    with pytest.raises(ChildLost, match="ZeroDivisionError"):
        child.call(SampleService.crash_a_thread)
    until(lambda: child.status.restarts and child.status.pid)


def test_a_silent_child_is_restarted(start):
    child = start(timeout_s=1)
    os.kill(first := child.status.pid, signal.SIGSTOP)
    until(lambda: child.status.restarts)
    assert (child.status.last_failure, is_dead(first)) == ("stopped responding", True)


def test_a_send_to_a_stopped_child_ends_when_the_child_is_killed(start):
    child = start(timeout_s=1)
    program = child.call(SampleService.start_program)
    try:
        os.kill(pid := child.status.pid, signal.SIGSTOP)
        until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)  # Until then, it can answer.
        with pytest.raises(ChildLost, match="stopped responding"):
            child.call(SampleService.echo, bytes(5_000_000))
        assert not is_dead(program)
    finally:
        os.kill(program, signal.SIGKILL)


def test_a_child_that_spins_is_restarted(start):
    with pytest.raises(ChildLost, match="stopped responding"):
        start(timeout_s=1).call(SampleService.spin)


def test_a_child_that_gets_no_cpu_is_not_restarted(start, monkeypatch):
    monkeypatch.setattr(supervisor, "read_usage", lambda pid: ProcessUsage("runnable"))
    child, more_than_a_socket_holds = start(timeout_s=0.2), bytes(range(256)) * 20_000
    os.kill(pid := child.status.pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(child.call, SampleService.echo, more_than_a_socket_holds)
        until(lambda: child.status.is_starved)
        os.kill(pid, signal.SIGCONT)
        assert answer.result() == more_than_a_socket_holds
    assert (child.status.pid, child.status.restarts) == (pid, 0)


def test_the_services_progress_reaches_the_server(start):
    child = start()
    assert until(lambda: child.sample().progress) == 7


def test_failures_in_a_row_are_one_outage_which_ends_once_the_child_is_stable(start):
    child = start(stable_after_s=3600)
    for restarts in (1, 2):
        os.kill(until(lambda: child.status.pid), signal.SIGKILL)
        until(lambda expected=restarts: child.status.restarts == expected)
    assert child.status.down_since < child.status.failed_at
    recovered = start(stable_after_s=0)
    os.kill(recovered.status.pid, signal.SIGKILL)
    until(lambda: recovered.status.restarts and recovered.status.down_since is None)


def test_a_child_that_will_not_stop_is_killed(start):
    child = start(IgnoresStop, stop_timeout_s=0.3)
    pid = child.call(SampleService.pid)
    child.stop()
    until(lambda: is_dead(pid))


def test_a_server_that_does_not_read_never_blocks_the_service(start, tmp_path, caplog):
    reading = threading.Event()
    child = start(on_report=lambda _: reading.wait())
    with ThreadPoolExecutor() as threads:
        threads.submit(child.call, SampleService.flood, 20_000, tmp_path / "done")
        try:
            until((tmp_path / "done").exists)
        finally:
            reading.set()
    until(lambda: "Dropped" in caplog.text)


def test_pauses_double_up_to_a_limit_and_reset_once_the_child_is_stable():
    policy, pauses = RestartPolicy(first_pause_s=1, max_pause_s=5, stable_after_s=60), [0]
    for uptime_s in (0, 3, 3, 3, 3, 61):
        pauses.append(policy.pause_after(pauses[-1], uptime_s))
    assert pauses[1:] == [1, 2, 4, 5, 5, 1]
