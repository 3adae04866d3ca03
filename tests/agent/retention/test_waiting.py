"""Retention under wrong clocks, changed limits and a database that cannot be written."""

import logging
import shutil
from dataclasses import replace

import pytest

from agent.db.tables import TurnRow
from agent.errors import BadInput, StoreError
from agent.media import segment_index
from agent.retention import ages
from agent.retention.report import storage_problems
from camera.recording import segments
from common.text import GB, MB
from tests.agent.live import DAY_S, T0, at, sql, visit, write_segment
from tests.agent.retention.rounds import Serve, pad

YEAR_S = 365 * DAY_S

pytestmark = pytest.mark.only_on("sqlite")


@pytest.fixture(autouse=True)
def long_rounds(monkeypatch):
    """Lets a day of running time pass in one round."""
    monkeypatch.setattr(ages, "MAX_STEP_S", 100 * DAY_S)


@pytest.fixture
def with_footage(rig):
    """Two segments of an event, and two quiet ones, from an earlier run."""
    rig.record(0, 20, 40, 60)
    rig.report(visit(22, 30))
    rig.site.now = at(100)
    Serve(rig)
    return rig


def held(rig):
    return len(rig.kept()), len(rig.agent.events())


@pytest.mark.parametrize("jump_s", [YEAR_S, -YEAR_S, -T0])
def test_a_briefly_wrong_clock_removes_nothing_then_or_later(with_footage, jump_s, caplog):
    serve = Serve(with_footage)
    serve.run(jump_s=jump_s)
    assert serve.kinds()[0] == ("clock_jumped" if jump_s > 0 else "clock_went_back")
    assert "The clock" in caplog.text
    serve.run(jump_s=-jump_s)
    assert serve.kinds() == []
    serve.run(6 * DAY_S)
    assert held(with_footage) == (4, 1)
    serve.run(1.1 * DAY_S)
    assert held(with_footage) == (2, 1)


def test_a_deletion_after_a_long_stop_waits_for_a_day_of_running_time_across_restarts(with_footage, agent):
    with_footage.site.now = at(40 * DAY_S)
    for _ in range(3):
        Serve(with_footage).run(7.9 * 3600)
    [problem] = storage_problems(agent._ctx)
    assert (held(with_footage), problem.kind, problem.level) == ((4, 1), "deletion_waiting", "warning")
    assert "40 days" in problem.detail and "4 recording files and 1 event" in problem.detail
    Serve(with_footage).run(0.4 * 3600)
    assert (held(with_footage), storage_problems(agent._ctx)) == ((0, 0), [])


def test_footage_recorded_under_a_wrong_clock_is_kept_for_exactly_its_limit(with_footage, site, monkeypatch):
    monkeypatch.setattr(segment_index, "FULL_SCAN_ROUNDS", 1)
    serve = Serve(with_footage)
    for jump_s in (-YEAR_S, YEAR_S):
        write_segment(site.data, jump_s)
        with_footage.report(visit(jump_s + 100, jump_s + 105, final=False))
        serve.run(jump_s=jump_s)
        with_footage.report(visit(jump_s + 100, jump_s + 110))
        serve.run(jump_s=-jump_s)
    write_segment(site.data, -2 * YEAR_S)  # No round saw this clock.
    serve.run()
    serve.run(6.9 * DAY_S)
    assert held(with_footage) == (7, 3)
    serve.run(24 * DAY_S)
    assert held(with_footage) == (0, 0)


def test_a_limit_that_is_lowered_while_running_waits_and_can_be_taken_back(with_footage):
    serve = Serve(with_footage)
    serve.run(3 * DAY_S)
    before, lowered = serve.limits, replace(serve.limits, quiet_days=1, event_days=1)
    for limits, kinds in ((lowered, ["deletion_waiting"]), (before, []), (lowered, ["deletion_waiting"])):
        serve.limits = limits
        serve.run()
        assert (held(with_footage), serve.kinds()) == ((4, 1), kinds)
    serve.approve()
    assert held(with_footage) == (0, 0)


def test_an_approval_covers_only_what_was_shown(with_footage, agent):
    with pytest.raises(BadInput, match="no deletion is waiting"):
        agent.approve_deletion()
    with_footage.site.now = at(8 * DAY_S)
    serve = Serve(with_footage)
    shown = agent.storage_report().waiting
    assert (shown.segments, shown.events) == (2, 0)
    agent.approve_deletion(shown.id)
    serve.run(jump_s=YEAR_S)
    assert held(with_footage) == (2, 1)
    with pytest.raises(BadInput, match="has changed"):
        agent.approve_deletion(shown.id)
    serve.approve()
    assert held(with_footage) == (0, 0)


@pytest.mark.parametrize("limits", [{"quiet_days": 0.5, "event_days": 0.5}, {"max_bytes": 1}])
def test_a_tightened_limit_waits_and_correcting_it_removes_nothing(with_footage, agent, limits):
    Serve(with_footage).run(DAY_S)
    Serve(with_footage, **limits).run(0.9 * DAY_S)
    assert (held(with_footage), agent.storage_report().waiting.events) == ((4, 1), 1)
    Serve(with_footage).run(0.2 * DAY_S)
    assert (held(with_footage), agent.storage_report().waiting) == ((4, 1), None)
    serve = Serve(with_footage, **limits)
    serve.run(0.9 * DAY_S)
    assert held(with_footage) == (4, 1)
    serve.run(0.2 * DAY_S)
    assert held(with_footage) == (0, 0)


def test_removals_are_logged_at_the_default_level_once_an_hour_and_listed(rig, site, agent, caplog):
    assert logging.getLogger().level == logging.WARNING
    serve = Serve(rig, quiet_days=0.001)
    for start_s in range(0, 200, 20):
        write_segment(site.data, start_s)
        serve.run()
    [first] = caplog.records
    assert (first.levelname, "1 recording file" in first.message, "keep_days" in first.message) == (
        "INFO",
        True,
        True,
    )
    serve.retention.close()
    assert "4 recording files" in caplog.records[1].message
    [removal] = agent.storage_report().removals
    assert (removal.reason, removal.segments, removal.footage_start) == ("age", 5, at(0))


def test_old_questions_expire_by_running_time(rig, site, agent):
    with agent._ctx.database.write() as session:
        session.add(TurnRow(conversation="a", asked_at=at(-T0), question="who came?", answer="Nobody."))
    serve = Serve(rig)
    serve.run(jump_s=YEAR_S)
    serve.run(jump_s=-YEAR_S)
    serve.run(29 * DAY_S)
    assert sql(site, "SELECT count(*) FROM turns") == [(1,)]
    serve.run(2 * DAY_S)
    assert sql(site, "SELECT count(*) FROM turns") == [(0,)]


@pytest.mark.parametrize("refused", [["write"], ["write", "read"]])
def test_a_full_disk_makes_room_while_the_database_is_down(with_footage, site, agent, monkeypatch, refused):
    def refuse():
        raise StoreError("the database is down")

    def usage(_):
        return real._replace(free=free_bytes + (4 - len(with_footage.kept())) * size)

    real, free_bytes = shutil.disk_usage(site.data), 10 * GB
    size = min(site.data.glob("media/recordings/*/*/*.mp4")).stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", usage)
    serve = Serve(with_footage, min_free_bytes=GB)
    serve.run(2 * 3600)
    free_bytes = 200 * MB - size
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        for name in refused:
            patch.setattr(agent._ctx.database, name, refuse)
        serve.run(jump_s=YEAR_S)
    assert (with_footage.kept(), serve.kinds()) == ([0, 20, 60], ["clock_jumped"])
    serve.run(jump_s=-YEAR_S)
    with_footage.assert_files_match_rows()
    assert [(each.reason, each.segments) for each in agent.storage_report().removals] == [("full_disk", 1)]


def test_writes_by_other_programs_during_a_removal_are_not_mistaken_for_a_snapshot(
    with_footage, site, agent, monkeypatch
):
    def write_while_others_do():
        nonlocal free_bytes
        free_bytes -= size
        return write()

    def usage(_):
        return real._replace(free=free_bytes + (4 - len(with_footage.kept())) * size)

    real, free_bytes, write = shutil.disk_usage(site.data), 10 * GB, agent._ctx.database.write
    size = min(site.data.glob("media/recordings/*/*/*.mp4")).stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", usage)
    serve = Serve(with_footage, min_free_bytes=GB)
    serve.run(2 * 3600)
    free_bytes = GB
    with monkeypatch.context() as patch:
        patch.setattr(agent._ctx.database, "write", write_while_others_do)
        serve.run()
    serve.run(60)
    assert with_footage.kept() == [0, 20]
    assert "deleting_frees_nothing" not in serve.kinds()


def test_the_estimate_of_days_that_fit_is_right_after_an_outage(rig, site, agent, monkeypatch):
    usage = shutil.disk_usage(site.data)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100 * GB))
    for path in rig.record(0, 20, 18 * 3600):
        pad(path, 8 * GB * 20 // DAY_S)
    rig.run(18 * 3600, 18 * 3600 + 30)
    serve = Serve(rig, max_bytes=2 * GB)
    report = agent.storage_report()
    assert (report.daily_bytes, report.days_that_fit) == pytest.approx((8 * GB, 0.25), rel=1e-3)
    assert (report.kept_for, serve.kinds()) == ("About 6 hours", ["retention_shorter_than_set"])
    Serve(rig, min_free_bytes=84 * GB)
    assert agent.storage_report().kept_for == "About 2 days"
    Serve(rig)
    assert agent.storage_report().kept_for == "7 days"


def test_on_a_mac_the_recordings_are_left_out_of_time_machine(rig, site, tmp_path, monkeypatch, caplog):
    (tmutil := tmp_path / "tmutil").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > "{tmp_path}/called"\n')
    monkeypatch.setattr(segments, "TMUTIL", str(tmutil))
    monkeypatch.setattr(segments.sys, "platform", "darwin")
    segments.exclude_from_time_machine(site.data)
    assert "Time Machine may back up the recordings" in caplog.text
    tmutil.chmod(0o700)
    Serve(rig)
    folders = [str((site.data / name).resolve()) for name in ("media/recordings", "cache")]
    assert (tmp_path / "called").read_text().splitlines() == ["addexclusion", *folders]
