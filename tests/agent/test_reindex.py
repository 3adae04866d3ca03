"""Rebuilding the database's rows from the media folder."""

import shutil

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine

from agent.db import backend
from tests.agent.fakes import jpeg
from tests.agent.live import (
    DAY_S,
    FAST_INTERVALS,
    NO_MIN_FREE,
    PORCH,
    T0,
    LiveRig,
    at,
    lose_database,
    sql,
    visit,
    write_segment,
)
from tests.agent.retention.rounds import age


def without_ids(events):
    return [event.model_dump(exclude={"id"}) for event in events]


@pytest.fixture
def lost(site, video):
    """Imports events, deletes the database, and returns the events."""
    with site.open() as agent:
        rig = LiveRig(site, agent, PORCH.model_copy(update={"record": "events"}))
        rig.record(0, 20, 40)
        rig.report(visit(6, 10), visit(46, 50))
        agent.protect(1, True)
        agent.analyze(video, camera="shed", start=at(-900))
        events = agent.events()
    lose_database(site)
    return events


def test_a_missing_database_deletes_nothing_and_offers_a_reindex(site, lost, caplog):
    before = set(site.data.glob("media/*/**/*.*"))
    with site.open(write=False) as reader:
        assert "gatepost reindex" in reader.storage().faults[0]
    site.now = at(99 * DAY_S)
    with site.open() as agent:
        with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS):
            assert "gatepost reindex" in caplog.text
        write_segment(site.data, 99 * DAY_S)
        for _ in range(2):
            LiveRig(site, agent).run_retention(max_bytes=1)
        assert "gatepost reindex" in agent.storage().faults[0]
        assert sql(site, "SELECT count(*) FROM segments") == [(1,)]
    assert before <= set(site.data.glob("media/*/**/*.*"))


def test_reindex_restores_events_and_protection_once(site, lost, video):
    site.now = at(99 * DAY_S)
    with site.open() as agent:
        done = agent.reindex()
        assert (done.segments_added, done.events_restored, agent.storage().faults) == (3, 5, [])
        assert without_ids(agent.events()) == without_ids(lost)
        assert not any(agent.reindex().model_dump().values())
        assert len(agent.analyze(video, camera="shed").events) == 3
        assert all(agent.clip_path(event.id) for event in agent.events())
        rig = LiveRig(site, agent)
        age(rig, 120 * DAY_S)
        assert (rig.kept(), len(agent.events())) == ([0, 20, 40], 5)
        age(rig, 130 * DAY_S)
        assert (rig.kept(), [event.start for event in agent.events()]) == ([0], [at(6)])


def test_reindex_keeps_protection_that_an_older_database_lacks(site, rig, agent):
    rig.record(0, 20)
    rig.report(visit(6, 10))
    agent.protect(1, True)
    sql(site, "UPDATE events SET is_protected = false")
    agent.reindex()
    age(rig, 99 * DAY_S)
    assert (rig.kept(), agent.event(1).protected) == ([0], True)


def test_events_that_an_older_database_lacks_keep_their_footage_without_a_reindex(site, rig, agent):
    rig.record(0, 20)
    rig.report(visit(6, 10))
    agent.protect(1, True)
    for table in ("jobs", "pictures", "tracks", "events", "segments"):
        sql(site, f"DELETE FROM {table}")
    age(rig, 99 * DAY_S)
    assert (rig.kept(), [event.protected for event in agent.events()]) == ([0], [True])


def test_a_file_imported_again_before_the_reindex_is_not_duplicated(site, lost, video):
    with site.open() as agent:
        agent.analyze(video, camera="shed", start=at(-900))
        assert (agent.reindex().events_restored, len(agent.events())) == (2, 5)


def test_damaged_files_are_named_and_left(site, lost):
    damaged = [
        min(site.data.glob("media/events/*/*/event.json")),
        min(site.data.glob("media/rec*/*/*/*.mp4")),
    ]
    for path in damaged:
        path.write_text("{")
    with site.open() as agent:
        done = agent.reindex()
    assert (done.segments_added, done.events_restored) == (2, 4)
    assert [warning.partition(": ")[0] for warning in done.warnings] == [str(path) for path in damaged]


def test_a_restore_without_recordings_is_not_reported_as_stopped_recording(site, rig, agent):
    rig.record(0)
    rig.run_retention(60)
    shutil.rmtree(site.data / "media")
    [problem] = [each for each in agent.health.report().problems if each.component == "disk"]
    assert (problem.kind, "recorded" in problem.detail) == ("files_missing", False)
    assert "--forget-missing" in problem.remedy


def test_rows_whose_files_are_gone_are_dropped(site, rig, agent):
    first, _ = rig.record(0, 20)
    rig.report(visit(6, 10))
    rig.run_retention(60)
    first.unlink()
    shutil.rmtree(agent.snapshot_path(1).parent)
    done = agent.reindex()
    assert (done.segments_dropped, done.events_without_files, agent.event(1).clip) == (1, 1, None)
    rig.assert_files_match_rows()
    shutil.rmtree(site.data / "media")
    (site.data / "media").mkdir()
    assert agent.reindex(forget_missing=True).segments_dropped == 1
    assert agent.storage().faults == []
    assert write_segment(site.data, 80).is_file()


def test_a_first_format_store_is_migrated_with_its_rows(site):
    folder = site.data / "media/events/2026-03-02/20260302T080008Z-abc-1"
    folder.mkdir(parents=True)
    (folder / "frame-0.jpg").write_bytes(jpeg("red"))
    start, end = round((T0 + 8) * 1e6), round((T0 + 12) * 1e6)
    span = f"{start}, {end}"
    engine = create_engine((site.url or f"sqlite:///{site.data}/gatepost.db").replace("ql:", "ql+psycopg:"))
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(backend.MIGRATIONS))
        command.upgrade(config, "0001")
        for table, values in {
            "cameras": "'porch', 'porch'",
            "recordings": f"1, true, 'f', 'a', 'abc', 'name', {span}, {end}, 9, 9, '[]', {end}, {end}",
            "events": f"1, 1, {span}, 'A person.', 'model', NULL, NULL, NULL",
            "tracks": f"1, 'person', 0.9, {span}, '[[0, 0, 0, 1, 1]]'",
            "pictures": f"1, NULL, 'frame', 0, {start}, 'events/2026-03-02/{folder.name}/frame-0.jpg'",
        }.items():
            connection.exec_driver_sql(f"INSERT INTO {table} VALUES (1, {values})")
    engine.dispose()
    with site.open() as agent:
        LiveRig(site, agent).run_retention(DAY_S)
        [event] = agent.events()
        assert (event.start, event.ongoing, event.protected, event.tracks[0].zones) == (
            at(8),
            False,
            False,
            [],
        )
        assert (agent.snapshot_path(1).parent, agent.storage().faults) == (folder, [])
        assert agent.storage().used_bytes > len(jpeg("red"))
    lose_database(site)
    with site.open() as agent:
        agent.reindex()
        assert agent.events() == [event]
