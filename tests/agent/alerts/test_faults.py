"""The owner is notified once of anything that stops recording or watching, and once when it ends."""

import shutil
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import pytest

from agent.alerts.faults import FaultAlerts
from agent.errors import StoreError
from agent.health.report import Problem
from agent.ingest.live import LiveHealth
from agent.periodic import WorkerLoop
from agent.query.rule import Rule, Severity
from camera.config import CameraConfig, CameraRegistry
from camera.recording.segments import mount_error
from camera.types import AnalysisReport
from tests.agent.live import PORCH, T0, at, sql
from tests.support.webhook_server import SECRET, WebhookServer

OFFLINE = {"sight": None, "is_online": False, "error": "the connection was refused"}
DISK_GONE = "The recordings' disk is missing"
BEHIND = Problem(component="backlog", kind="jobs_behind", level="warning", summary="Descriptions are behind")
NO_DATABASE = Problem(component="store", kind="store_not_open", level="error", summary="No database")
on_sqlite = pytest.mark.only_on("sqlite")


class Serve:
    """One run of `serve`'s fault threads, stepped by the test."""

    def __init__(self, rig, stack, *, has_store=True):
        self.rig, self.site, self.cameras = rig, rig.site, [PORCH]
        site = rig.agent._ctx
        self.faults = FaultAlerts(self.site.data, lambda: site.zone, site.clock, lambda: self.now_s)
        self.monitor = self.faults.monitor
        if has_store:
            stack.enter_context(self.faults.storing_in(site))
            live = LiveHealth(site, rig.buffer, rig.writer, {}, lambda: self.now_s)
            self.monitor.set_cameras(live.cameras)
            self.monitor.set_check("cameras", live.problems, is_slow=False)

    @property
    def now_s(self):
        return round(self.site.now.timestamp() - T0)

    def run(self, seconds, **state):
        """Advances the clock, and returns the titles of all messages sent so far."""
        for since_s in range(self.now_s, self.now_s + seconds, 10):
            for camera in self.cameras:
                with ignoring_the_store():
                    self.rig.run(since_s, since_s + 10, camera=camera, **state)
            self.site.now = at(since_s + 10)
            self.faults.update(self.monitor.report())
            with ignoring_the_store():
                self.faults.sync()
            for thread in self.faults.queue.send_overdue():
                thread.join()
            with ignoring_the_store():
                self.rig.advance(0)
        return self.rig.receiver.titles


@contextmanager
def ignoring_the_store():
    """As `WorkerLoop` does, which tries again."""
    try:
        yield
    except StoreError as error:
        assert "is down" in str(error)


@pytest.fixture
def start(rig, site):
    CameraRegistry(site.data).remove("Yard")
    with ExitStack() as stack:
        yield lambda **options: Serve(rig, stack, **options)


@pytest.fixture
def serve(start):
    return start()


@pytest.fixture
def break_store(agent, monkeypatch):
    def refuse():
        raise StoreError("the database is down")

    def break_store(*methods):
        for method in methods:
            monkeypatch.setattr(agent._ctx.database, method, refuse)

    return break_store


def test_a_camera_that_is_down_or_flapping_is_reported_once_and_so_is_its_return(serve, rig):
    assert serve.run(20, **OFFLINE) == serve.run(20) == serve.run(20, **OFFLINE) == []
    assert serve.run(10, **OFFLINE) == serve.run(100, **OFFLINE) == ["Porch is offline"]
    assert "The connection was refused. Check its power" in rig.receiver.messages[0].body
    assert serve.run(20) == ["Porch is offline"]
    assert serve.run(20) == ["Porch is offline", "Porch is back"]
    assert [(alert.kind, alert.camera) for alert in rig.alerts] == [("camera", "Porch")]


@on_sqlite
def test_an_outage_is_reported_after_a_snooze_and_again_for_a_more_severe_rule(start, rig, agent):
    rig.add_rule("urgently tell me if the porch camera is offline for 6 minutes")
    agent.alerts.update_preferences(snoozed_until=at(250))
    serve = start()
    assert [len(serve.run(100, **OFFLINE)) for _ in range(5)] == [0, 0, 1, 2, 2]
    assert [alert.severity for alert in rig.alerts] == [Severity.CRITICAL]


@on_sqlite
def test_a_recovery_is_not_sent_during_a_snooze(serve, agent, site):
    assert serve.run(70, **OFFLINE) == ["Porch is offline"]
    agent.alerts.update_preferences(snoozed_until=at(3600))
    assert serve.run(60) == ["Porch is offline"]
    assert sql(site, "SELECT count(*) FROM alerts WHERE is_open") == [(0,)]


@on_sqlite
def test_two_models_that_fail_in_the_same_way_are_each_reported(serve):
    first, second = (
        Problem(component="models", kind="model_failed", level="warning", summary=f"The {role} does not work")
        for role in ("search model", "description model")
    )
    serve.monitor.set_check("models", lambda: [first], is_slow=False)
    assert serve.run(70) == [first.summary]
    serve.monitor.set_check("models", lambda: [second, first], is_slow=False)
    assert serve.run(70) == [first.summary, second.summary]
    serve.monitor.set_check("models", lambda: [second], is_slow=False)
    assert serve.run(310)[2:] == [f"Resolved: {first.summary}"]


@on_sqlite
def test_a_camera_that_is_watched_but_not_recorded_is_reported_within_a_minute(serve):
    assert serve.run(40, recording_error="permission denied") == ["Porch is not being recorded"]
    assert serve.run(50, **OFFLINE) == ["Porch is not being recorded"]  # That is no recovery.
    assert serve.run(40)[1:] == ["Porch is being recorded again"]


@on_sqlite
def test_a_starting_camera_is_no_error_until_a_minute_has_passed(serve):
    serve.run(30, sight=None)
    report = serve.monitor.report()
    assert (report.status, report.summary) == ("ok", "Porch is starting.")
    assert serve.run(40, sight=None) == ["Porch is not being analysed"]


def test_a_missing_disk_is_one_message_within_a_minute_whatever_the_cameras(serve, site, rig, tmp_path):
    assert mount_error(site.data) is None
    shutil.move(site.data / "media", tmp_path / "disk")
    (site.data / "media").symlink_to(tmp_path / "unplugged")
    assert serve.run(40, recording_error="the disk is gone") == [DISK_GONE]
    assert [each.kind for each in serve.monitor.report().problems] == ["disk_missing"]
    (tmp_path / "disk").rename(tmp_path / "unplugged")
    assert serve.run(40) == [DISK_GONE, f"Resolved: {DISK_GONE}"]
    assert [(alert.kind, alert.camera) for alert in rig.alerts] == [("system", None)]


@pytest.mark.parametrize("broken", [["write"], ["read", "write"]])
def test_a_fault_and_its_end_are_sent_while_the_database_is_down(
    serve, rig, break_store, monkeypatch, broken
):
    serve.run(10)
    break_store(*broken)
    assert serve.run(90, **OFFLINE) == ["Porch is offline"]
    assert serve.run(50) == ["Porch is offline", "Porch is back"]
    monkeypatch.undo()
    assert serve.run(20) == ["Porch is offline", "Porch is back"]
    assert [alert.title for alert in rig.alerts] == ["Porch is offline"]


@on_sqlite
def test_messages_that_could_be_neither_stored_nor_sent_arrive_in_order(serve, rig, break_store, monkeypatch):
    serve.run(10)
    break_store("write")
    rig.receiver.is_down = True
    assert serve.run(90, **OFFLINE) == serve.run(50) == []
    monkeypatch.undo()
    rig.receiver.is_down = False
    assert serve.run(20) == ["Porch is offline", "Porch is back"]


@on_sqlite
def test_a_database_that_never_opens_is_reported_to_the_current_destinations(start, agent, site):
    with WebhookServer() as removed:
        agent.destinations.remove(agent.destinations.add(removed.url).id)
        serve = start(has_store=False)
        serve.monitor.set_check("database", lambda: [NO_DATABASE], is_slow=False)
        assert (serve.run(50), removed.titles) == (["No database"], [])
    assert (site.data / "fault-routing.json").stat().st_mode & 0o077 == 0


def test_a_restart_repeats_no_alert_and_still_reports_the_recovery(start):
    first = start()
    first.monitor.set_check("backlog", lambda: [BEHIND], is_slow=True)
    sent = ["Descriptions are behind", "Porch is offline"]
    assert sorted(first.run(70, **OFFLINE)) == sent
    second = start()
    second.monitor.set_check("backlog", lambda: [BEHIND], is_slow=True)
    assert sorted(second.run(70, **OFFLINE)) == sent
    assert start().run(300)[2:] == ["Porch is back", "Resolved: Descriptions are behind"]


@on_sqlite
def test_an_alert_that_the_last_release_left_open_is_closed(start, rig, site):
    start().run(70, **OFFLINE)
    sql(site, "DELETE FROM notes WHERE name = 'open_problems'")
    assert start().run(40) == ["Porch is offline", "Porch is back"]


@on_sqlite
def test_a_camera_that_is_removed_while_down_is_not_said_to_be_back(serve, site):
    serve.run(70, **OFFLINE)
    CameraRegistry(site.data).remove("Porch")
    assert serve.run(60) == ["Porch is offline"]
    assert sql(site, "SELECT count(*) FROM alerts WHERE is_open") == [(0,)]


@on_sqlite
@pytest.mark.parametrize("how", ["power cut", "sleep"])
@pytest.mark.parametrize("away_s", [40, 3600])
def test_a_minute_or_more_without_gatepost_is_reported_afterwards(start, rig, site, how, away_s):
    serve = start()
    serve.run(20)
    site.now += timedelta(seconds=away_s)
    serve = serve if how == "sleep" else start()
    assert serve.run(100) == (["Gatepost is running again"] if away_s > 60 else [])
    assert all("No camera was watched from" in each.body for each in rig.receiver.messages)


@on_sqlite
def test_many_cameras_that_fail_together_are_one_message_and_one_line(serve, site, rig):
    for number in range(4):
        serve.cameras.append(CameraConfig(name=f"Shed {number}", url=PORCH.url))
        CameraRegistry(site.data).put(serve.cameras[-1])
    serve.run(10)
    assert serve.run(70, **OFFLINE) == ["Problems: Porch is offline, and 4 more"]
    assert "Shed 3 is offline." in rig.receiver.messages[0].body
    assert serve.monitor.report().summary.startswith("All 5 cameras are offline. Check")


@on_sqlite
def test_with_the_fault_rule_off_nothing_is_sent_and_the_report_says_so(start, agent):
    agent.rules.enable(next(each.id for each in agent.rules.all() if each.rule.trigger == "camera"), False)
    serve = start()
    assert serve.run(90, **OFFLINE) == []
    assert [each.kind for each in serve.monitor.report().problems] == ["offline", "no_fault_rule"]


@on_sqlite
def test_a_failing_destination_is_reported_to_the_others_until_a_test_works(start, rig, agent):
    with WebhookServer() as broken:
        broken.is_down = True
        key = agent.destinations.add(broken.url).id
        serve = start()
        serve.monitor.set_check("destinations", agent.destinations.problems, is_slow=True)
        titles = serve.run(110, **OFFLINE)
        assert [title.partition(" json")[0] for title in titles] == [
            "Porch is offline",
            "Alerts are not reaching",
        ]
        assert SECRET not in serve.monitor.report().model_dump_json()
        broken.is_down = False
        assert agent.destinations.test(key) == {key: None}
        assert list(agent.destinations.problems()) == []


@on_sqlite
def test_a_camera_that_is_renamed_while_down_is_reported_once_and_is_back_under_its_new_name(
    serve, rig, agent
):
    serve.run(70, **OFFLINE)
    agent.cameras.rename("Porch", "Door")
    serve.cameras = [PORCH.model_copy(update={"name": "Door"})]
    assert serve.run(90, **OFFLINE) == ["Porch is offline"]
    assert serve.run(40) == ["Porch is offline", "Door is back"]
    assert [(alert.camera, alert.title) for alert in rig.alerts] == [("Door", "Door is offline")]


@on_sqlite
def test_a_warning_that_shows_for_a_moment_twice_is_not_reported(serve):
    for problems, seconds in (([BEHIND], 10), ([], 90), ([BEHIND], 10)):
        serve.monitor.set_check("backlog", problems.copy, is_slow=True)
        assert serve.run(seconds) == []


@on_sqlite
@pytest.mark.parametrize("is_reported", [False, True])
def test_a_task_that_fails_around_a_database_outage_gets_no_false_message(serve, is_reported):
    loop = WorkerLoop("applying rules", list, 1)
    loop.failure = "the database is down"
    serve.monitor.watch_loop(loop, "destinations", "error")
    sent = list(serve.run(40 if is_reported else 10))
    assert len(sent) == is_reported
    serve.monitor.set_check("database", lambda: [NO_DATABASE], is_slow=False)
    assert serve.run(40 if is_reported else 20) == sent + ["No database"] * is_reported
    serve.monitor.set_check("database", list, is_slow=False)
    assert serve.run(10) == sent + ["No database"] * is_reported


@on_sqlite
def test_a_warning_that_takes_a_while_to_show_again_after_a_restart_is_not_resolved_meanwhile(start):
    first = start()
    first.monitor.set_check("backlog", lambda: [BEHIND], is_slow=True)
    assert first.run(70) == [BEHIND.summary]
    second = start()
    second.run(50)
    second.monitor.set_check("backlog", lambda: [BEHIND], is_slow=True)
    assert second.run(70) == [BEHIND.summary]


@on_sqlite
def test_time_asleep_does_not_count_towards_a_camera_s_outage(serve, site):
    serve.run(10, **OFFLINE)
    site.now += timedelta(hours=1)
    assert serve.run(10, **OFFLINE) == serve.run(60) == ["Gatepost is running again"]


@on_sqlite
def test_a_deleted_cameras_file_is_reported(serve, site, tmp_path):
    serve.run(10)
    shutil.move(site.data / "cameras.json", tmp_path / "cameras.json")
    assert serve.run(40) == ["The cameras' settings cannot be read"]
    shutil.move(tmp_path / "cameras.json", site.data / "cameras.json")
    assert serve.run(40)[1:] == ["Resolved: The cameras' settings cannot be read"]


@on_sqlite
def test_a_detector_that_cannot_be_downloaded_is_reported_with_its_cause(serve, rig, site):
    cause = "there is no detector: the hub cannot be reached"
    for since_s in range(0, 70, 10):
        rig.run(since_s, since_s + 10, sight=None)
        rig.report(
            AnalysisReport(PORCH.key, T0 + since_s, T0 + since_s + 10, "unanalysed", "keyframes", cause)
        )
        serve.faults.update(serve.monitor.report())
    assert serve.run(10, sight=None) == ["Porch is not being analysed"]
    assert "There is no detector: the hub cannot be reached." in rig.receiver.messages[0].body


@on_sqlite
def test_a_fault_reaches_the_destinations_of_each_rule_that_fires(start, rig, agent):
    with WebhookServer() as installer:
        key = agent.destinations.add(installer.url).id
        agent.rules.replace("rule", 3, Rule(trigger="camera", dwell_s=60, destinations=[1]))
        agent.rules.add(Rule(trigger="camera", dwell_s=200, destinations=[key]))
        agent.rules.add(Rule(trigger="mute", severity="critical"))
        serve = start()
        assert (serve.run(100, **OFFLINE), installer.titles) == (["Porch is offline"], [])
        assert serve.run(150, **OFFLINE) == installer.titles == ["Porch is offline"]
        assert serve.run(50) == installer.titles == ["Porch is offline", "Porch is back"]
