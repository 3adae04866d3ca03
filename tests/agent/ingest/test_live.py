"""Storing the events of live cameras."""

import errno
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from sqlalchemy import Engine, event

from agent.errors import NotFound, StoreError
from camera.config import CameraRegistry
from camera.types import ConnectionReport, EventReport, LineCrossing, ZoneVisit
from tests.agent.fakes import CAPTION, jpeg
from tests.agent.live import FAST_INTERVALS, NO_MIN_FREE, PORCH, T0, LiveRig, at, sql, visit
from tests.support.waiting import wait_until


def with_track(report, **changes):
    tracks = (replace(report.event.tracks[0], **changes),)
    return EventReport(report.camera, replace(report.event, tracks=tracks), report.is_final)


def test_an_event_opens_at_once_and_keeps_its_id(rig, agent):
    rig.report(visit(10, 13, final=False, frames=["red"]))
    [opened] = agent.events()
    assert (opened.camera, opened.ongoing, agent.backlog().pending) == ("Porch", True, 0)
    assert opened.description == "A person was moving from left to right."
    assert agent.snapshot_path(opened.id).read_bytes() == jpeg("red")
    for report in (visit(10, 18, final=False, frames=["green", "red"]), visit(9, 22, frames=["blue"])):
        rig.report(report)
        rig.assert_files_match_rows()
    [closed] = agent.events()
    assert (closed.id, closed.ongoing, closed.start, closed.end) == (opened.id, False, at(9), at(22))
    assert (len(closed.tracks), agent.backlog().pending) == (1, 2)
    assert agent.snapshot_path(opened.id).read_bytes() == jpeg("blue")


def test_tracks_give_their_zones_and_crossings(rig, agent):
    stays, crossings = (ZoneVisit("step", T0 + 11, T0 + 14.5),), (LineCrossing("door", T0 + 15, "out"),)
    rig.report(with_track(visit(10, 20), stays=stays, crossings=crossings))
    [track] = agent.events()[0].model_dump(mode="json")["tracks"]
    start, end = at(11).isoformat(), at(14.5).isoformat()
    assert track["zones"] == [{"zone": "step", "start": start, "end": end, "dwell_seconds": 3.5}]
    assert track["crossings"] == [{"line": "door", "at": at(15).isoformat(), "direction": "out"}]


def test_an_event_left_open_by_serve_is_closed_and_described(site, rig, agent):
    rig.report(visit(10, 13, final=False))
    (agent.snapshot_path(1).parent / "frame-0123456789ab.jpg").write_bytes(b"of an update that was cut off")
    with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS), agent.running_jobs():
        wait_until(lambda: CAPTION in agent.event(1).description)
    assert not agent.event(1).ongoing
    rig.assert_files_match_rows()


def test_a_restarted_perception_does_not_overwrite_the_open_event(rig, agent):
    rig.report(visit(10, 13, final=False))
    rig.report(visit(19, 22, final=False))
    assert [(event.start, event.ongoing) for event in agent.events()] == [(at(19), True), (at(10), False)]


def test_an_event_without_reports_is_closed_and_not_duplicated_if_it_resumes(rig, agent, monkeypatch):
    monkeypatch.setattr("agent.ingest.live_writer.ABANDONED_AFTER_S", -1)
    rig.report(visit(10, 13, final=False))
    assert (agent.event(1).ongoing, agent.backlog().pending) == (False, 2)
    rig.report(visit(10, 70))
    assert ([event.end for event in agent.events()], agent.backlog().pending) == ([at(70)], 2)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("busy_timeout_s", [60, 0.01])
def test_events_arrive_after_the_database_was_locked(site, agent, monkeypatch, caplog, busy_timeout_s):
    monkeypatch.setattr("agent.db.backend.BUSY_TIMEOUT_S", busy_timeout_s)
    CameraRegistry(site.data).put(PORCH)
    with closing(sqlite3.connect(site.data / "gatepost.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS) as buffer:
            for start_s in (0, 10, 20):
                buffer.add(visit(start_s, start_s + 3, final=False))
                buffer.add(visit(start_s, start_s + 6))
            wait_until(lambda: busy_timeout_s > 1 or "Storing events is held up" in caplog.text)
            assert agent.events() == []
            other.execute("ROLLBACK")
            wait_until(lambda: [event.end for event in agent.events()] == [at(26), at(16), at(6)])
    LiveRig(site, agent).assert_files_match_rows()


def test_waiting_events_are_bounded_and_those_lost_become_gaps(rig, agent, monkeypatch):
    monkeypatch.setattr("agent.ingest.live_writer.SNAPSHOT_ONLY_BYTES", 8_000)
    monkeypatch.setattr("agent.ingest.live_writer.MAX_BYTES", 16_000)
    for start_s in range(0, 100, 10):
        rig.buffer.add(visit(start_s, start_s + 5))
    assert sum(update.num_bytes for update in rig.buffer.unstored()[0]) <= 16_000
    rig.run(0, 100)
    stored = {event.start.timestamp() - T0 for event in agent.events()}
    lost = {start_s for _, start_s, _ in rig.gaps()}
    assert stored and lost
    assert sorted([*stored, *lost]) == list(range(0, 100, 10))


def test_a_full_disk_loses_images_but_no_event(rig, agent, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    rig.report(visit(10, 13, final=False, frames=["red"]))
    monkeypatch.setattr(Path, "write_bytes", full)
    monkeypatch.setattr(Path, "write_text", full)
    rig.report(visit(10, 20, frames=["blue"]), visit(30, 35))
    assert [event.end for event in agent.events()] == [at(35), at(20)]
    assert agent.snapshot_path(1).read_bytes() == jpeg("red")
    with pytest.raises(NotFound):
        agent.snapshot_path(2)
    rig.assert_files_match_rows()


@pytest.mark.only_on("sqlite")
def test_a_full_database_stays_whole_and_catches_up(site, rig, agent):
    def forbid_growth(connection, _):
        connection.execute("PRAGMA max_page_count=1")

    report = visit(10, 20)
    event.listen(Engine, "connect", forbid_growth)
    try:
        with pytest.raises(StoreError, match="full"):
            rig.report(with_track(report, path=report.event.tracks[0].path * 500), visit(30, 35))
    finally:
        event.remove(Engine, "connect", forbid_growth)
    assert (agent.events(), sql(site, "PRAGMA integrity_check")) == ([], [("ok",)])
    rig.report()
    assert len(agent.events()) == 2
    rig.assert_files_match_rows()


def test_a_report_that_cannot_be_stored_blocks_no_other(rig, agent):
    rig.report(with_track(visit(10, 20), confidence=float("nan")), visit(30, 35))
    assert [event.start for event in agent.events()] == [at(30)]


@pytest.mark.only_on("sqlite")
def test_a_heartbeat_is_one_transaction_and_adds_no_rows(site, rig):
    cameras = [PORCH.model_copy(update={"name": f"camera {number}"}) for number in range(16)]
    for camera in cameras:
        CameraRegistry(site.data).put(camera)
    statements = []

    def note(_connection, _cursor, statement, *_):
        statements.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        for now_s in range(0, 10, 2):
            rig.report(*(ConnectionReport(camera.key, T0 + now_s, True, T0 + now_s) for camera in cameras))
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    assert statements.count("BEGIN IMMEDIATE") == 5
    assert sql(site, "SELECT count(*) FROM spans") == [(16,)]
