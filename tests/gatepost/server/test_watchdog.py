"""Which children count as hung, and which as only slow."""

import pytest

from camera.types import AnalysisReport, ConnectionReport
from gatepost.server.watchdog import CHECK_INTERVAL_S, ProcessSample, ProcessUsage, Watchdog

ONLINE, OFFLINE = ConnectionReport("a", 0, True, 0), ConnectionReport("a", 0, False, None)
ANALYSED = AnalysisReport("a", 0, 2, "unanalysed", "all", "the detector is loading")
CHILDREN = ("recorder", "perception", "engine")

# What the system says of a process after so many seconds.
HUNG = {
    "deadlocked": lambda s: ProcessUsage("asleep", cpu_s=s / 5000),
    "stopped": lambda s: ProcessUsage("blocked"),
    "spinning": lambda s: ProcessUsage("runnable", cpu_s=s),
    "deadlocked on an idle Mac": lambda s: ProcessUsage("unknown", machine_idle_s=s / 2),
}
SLOW = {
    "waiting for the CPU": lambda s: ProcessUsage("runnable", cpu_s=s / 2000),
    "waiting for the disk": lambda s: ProcessUsage("blocked", num_reads=int(s)),
    "throttled by signals": lambda s: ProcessUsage("blocked", cpu_s=s / 2000),
}


def watch(
    watchdog, seconds, *, reports, stuck=None, usage=None, has_cameras=True, has_calls=True, uptime_s=1e9
):
    """Returns the first children to be restarted. All but `stuck` sleep, and make progress."""
    for number in range(int(seconds / CHECK_INTERVAL_S)):
        at_s = number * CHECK_INTERVAL_S
        for report in reports:
            watchdog.on_report(report)
        running = {name: ProcessSample(1, ProcessUsage("asleep"), number) for name in CHILDREN}
        if stuck:
            running[stuck] = ProcessSample(1 + int(at_s / uptime_s), usage(at_s))
        if found := watchdog.find_hung(running, has_cameras=has_cameras, engine_has_calls=has_calls):
            return found
    return []


EXPECTED_TO_WORK = [
    ("recorder", []),
    ("perception", [ONLINE]),
    ("perception", [ONLINE, ANALYSED]),
    ("engine", [OFFLINE]),
]


@pytest.mark.parametrize("how", HUNG)
@pytest.mark.parametrize(("name", "reports"), EXPECTED_TO_WORK)
def test_a_hung_child_is_restarted(name, reports, how):
    watchdog = Watchdog()
    assert watch(watchdog, 2000, reports=reports, stuck=name, usage=HUNG[how]) == [name]
    assert not watchdog.is_starved(name)


@pytest.mark.parametrize("how", SLOW)
@pytest.mark.parametrize(("name", "reports"), EXPECTED_TO_WORK)
def test_a_slow_child_is_reported_as_starved_and_not_restarted(name, reports, how):
    watchdog = Watchdog()
    assert watch(watchdog, 7200, reports=reports, stuck=name, usage=SLOW[how]) == []
    assert [each for each in CHILDREN if watchdog.is_starved(each)] == [name]


def test_where_threads_cannot_be_inspected_a_busy_machine_gets_ten_times_as_long():
    busy = {"reports": [ONLINE], "stuck": "perception", "usage": lambda s: ProcessUsage("unknown")}
    assert (watch(Watchdog(), 1100, **busy), watch(Watchdog(), 1300, **busy)) == ([], ["perception"])


def test_perception_that_makes_progress_but_reports_on_no_camera_is_restarted():
    assert watch(Watchdog(), 200, reports=[ONLINE]) == ["perception"]


@pytest.mark.parametrize(
    "case",
    [
        {"reports": [], "has_cameras": False},
        {"reports": [ONLINE, ANALYSED]},
        {"reports": [OFFLINE]},
        {"reports": [ONLINE, OFFLINE]},
        {"reports": [OFFLINE], "stuck": "engine", "usage": HUNG["deadlocked"], "has_calls": False},
        {"reports": [ONLINE], "stuck": "perception", "usage": HUNG["spinning"], "uptime_s": 100},
    ],
)
def test_a_child_that_is_working_idle_or_new_is_not_restarted(case):
    assert watch(Watchdog(), 4000, **case) == []


def test_the_engine_may_wait_for_a_model_that_a_starved_perception_is_converting():
    watchdog = Watchdog()
    for number in range(200):
        running = {
            "engine": ProcessSample(1, ProcessUsage("asleep")),
            "perception": ProcessSample(2, ProcessUsage("runnable", number / 10)),
        }
        assert watchdog.find_hung(running, has_cameras=False, engine_has_calls=True) == []
