"""The cameras' status and gaps, as their reports make them."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from agent.errors import NotFound
from camera.config import CameraRegistry
from camera.types import AnalysisReport
from tests.agent.live import PORCH, T0, LiveRig, at, visit

YARD = PORCH.model_copy(update={"name": "Yard"})


def test_a_healthy_camera_has_no_gap_for_its_last_seconds(site, rig, agent):
    rig.run(0, 120)
    site.now = at(124)
    answer = agent.ask("did anyone come in the last 2 minutes")
    assert (answer.answer[:4], answer.gaps, rig.gaps()) == ("No, ", [], [])
    with site.open(write=False) as reader:
        [status] = reader.camera_status()
    assert (status.online, status.state, status.recording, status.last_seen) == (
        True,
        "watching",
        True,
        at(120),
    )


def test_offline_time_begins_with_the_last_packet(rig, agent):
    rig.run(0, 20)
    rig.run(22, 28, sight=None, received_until_s=T0 + 20)
    rig.run(30, 60, sight=None, is_online=False, received_until_s=T0 + 20, error="it is silent")
    [status] = agent.camera_status()
    assert (status.online, status.state, status.faults) == (False, "offline", ["it is silent"])
    rig.run(62, 80)
    assert rig.gaps() == [("offline", 20, 62)]
    answer = agent.ask("did anyone come")
    assert answer.headline == "No, nobody, in what was watched."
    assert answer.answer.endswith("Camera offline: Porch, for 42 s.")
    assert answer.gap_details == ["Camera offline: Porch from Mon 2 Mar 2026 08:00:20 to 08:01:02 UTC."]


@pytest.mark.parametrize(
    ("sight", "reason"), [("frozen", "frozen"), ("covered", "covered"), ("unanalysed", "not_analysed")]
)
def test_a_frozen_or_covered_span_overrides_time_reported_as_clear(rig, agent, sight, reason):
    rig.run(0, 40)
    rig.report(AnalysisReport(PORCH.key, T0 + 25, T0 + 40, sight, "all"))
    rig.run(40, 120, sight)
    assert (rig.gaps(), agent.camera_status()[0].state) == ([(reason, 25, 120)], reason)
    assert agent.ask("what happened in the last 1 minute").answer.startswith("I cannot say")


def test_footage_is_not_analysed_while_perception_sends_no_reports(rig, agent):
    rig.run(0, 20)
    rig.run(20, 60, sight=None)
    assert (rig.gaps(), agent.camera_status()[0].state) == ([("not_analysed", 20, 60)], "not_analysed")


def test_time_watched_but_not_recorded_has_its_own_reason(rig, agent):
    rig.run(0, 30, recording_error="the disk is full")
    answer = agent.ask("did anyone come")
    assert (answer.answer[:4], rig.gaps()) == ("No, ", [("not_recorded", 0, 30)])
    assert "Watched but not recorded: Porch" in answer.answer
    assert not agent.camera_status()[0].recording


def test_time_after_a_kill_is_down_before_and_after_the_restart(site, rig, agent):
    rig.run(0, 20)
    site.now = at(500)
    assert (rig.gaps(), agent.camera_status()[0].online) == ([("down", 20, 500)], False)
    assert "Gatepost not running: Porch" in agent.ask("what happened").answer
    again = LiveRig(site, agent)
    again.report()
    again.run(600, 620)
    again.run(620, 640)
    assert rig.gaps() == [("down", 20, 600)]


def test_a_clean_stop_is_down_at_once(site, rig, agent):
    rig.run(0, 20)
    rig.writer.write(is_last=True)
    site.now = at(23)
    assert (rig.gaps(), agent.camera_status()[0].state) == ([("down", 20, 23)], "down")


def test_a_sleeping_host_was_down(rig):
    rig.run(0, 20)
    rig.run(900, 920)
    assert rig.gaps() == [("down", 20, 900)]


def test_a_clock_set_back_loses_nothing(rig, agent):
    rig.run(100, 120)
    rig.report(visit(105, 110))
    rig.run(60, 130)
    rig.report(visit(105, 110))
    assert (rig.gaps(), len(agent.events())) == ([], 2)


def test_before_a_camera_was_added_and_after_it_was_removed(site, rig, agent):
    CameraRegistry(site.data).put(YARD)
    rig.run(0, 20, camera=YARD)
    CameraRegistry(site.data).remove("Yard")
    rig.run(0, 300)
    assert agent.ask("what happened in the last 2 minutes").gaps == []
    assert agent.ask("what happened in the yard in the last 2 minutes").answer.startswith("I cannot say")
    [before] = agent.ask("what happened on the porch today").gaps
    assert (before.reason, before.end, rig.gaps()) == ("not_watched", at(0), [])
    CameraRegistry(site.data).put(YARD)
    rig.run(300, 310, camera=YARD)
    assert rig.gaps(camera="yard") == [("not_watched", 20, 300)]
    with pytest.raises(NotFound, match="Porch, Yard"):
        agent.gaps(camera="shed")


def test_a_damaged_cameras_file_removes_no_camera(site, rig):
    rig.run(0, 10)
    CameraRegistry(site.data).path.write_text("{")
    rig.run(10, 60)
    site.now = at(200)
    assert rig.gaps() == [("down", 60, 200)]


@pytest.mark.parametrize(
    ("change", "hours", "shown"),
    [
        (datetime(2026, 11, 1, 7, tzinfo=UTC), 25, ["01:30:00-06:00", "01:30:00-05:00"]),
        (datetime(2026, 3, 8, 8, tzinfo=UTC), 23, ["03:30:00-05:00", "01:30:00-06:00"]),
    ],
)
def test_no_hour_is_overwritten_when_the_clocks_change(site, change, hours, shown):
    site.zone, change_s = ZoneInfo("America/Chicago"), int(change.timestamp() - T0)
    with site.open() as agent:
        rig = LiveRig(site, agent, PORCH)
        rig.record(change_s - 1810, change_s + 1790)
        rig.run(change_s - 1810, change_s + 1810)
        rig.report(visit(change_s - 1800, change_s - 1796), visit(change_s + 1800, change_s + 1804))
        rig.run_retention()
        assert [event.start.isoformat()[11:] for event in agent.events()] == shown
        assert agent.clip_path(1) != agent.clip_path(2)
        assert (rig.gaps(), agent.backlog().pending) == ([], 4)
        rig.assert_files_match_rows()
        answer = agent.ask("what happened yesterday", now=change + timedelta(days=1))
    assert (answer.count, answer.window.end.timestamp() - answer.window.start.timestamp()) == (
        2,
        hours * 3600,
    )


def test_a_tiny_break_between_imported_files_is_not_a_gap(agent, video):
    agent.analyze(video, start=at(0))
    agent.analyze(video, start=at(40.5))
    assert agent.ask("what happened").gaps == []


def test_a_short_outage_is_a_gap_even_if_perception_bridged_it(rig):
    rig.run(0, 20)
    rig.run(22, 22, is_online=False, received_until_s=T0 + 20)
    rig.run(24, 40)
    rig.report(AnalysisReport(PORCH.key, T0 + 20, T0 + 26, "clear", "all"))
    assert rig.gaps() == [("offline", 20, 24)]
