"""What a round of retention removes, and what it keeps."""

import fcntl
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from agent.errors import NotFound, StoreError
from agent.media import segment_index
from camera.config import CameraRegistry
from tests.agent.fakes import START
from tests.agent.live import DAY_S, PORCH, at, sql, visit, write_segment
from tests.agent.retention.rounds import age

EVENTS_ONLY = PORCH.model_copy(update={"record": "events"})


def test_events_outlast_quiet_footage_with_their_padding(rig, agent):
    rig.record(0, 20, 40, 60)
    rig.run(0, 80)
    rig.report(visit(22, 30))
    age(rig, 6 * DAY_S)
    assert rig.kept() == [0, 20, 40, 60]
    age(rig, 8 * DAY_S)
    assert (rig.kept(), agent.clip_path(1).is_file()) == ([0, 20], True)
    age(rig, 31 * DAY_S)
    assert (rig.kept(), agent.events(), agent.search("person").results) == ([], [], [])
    assert list(rig.site.data.glob("media/events/*")) == []
    answer = agent.ask("did anyone come in the last 1 minute", now=at(60))
    assert answer.headline == "No, nobody since 08:00:00 today, in what was watched."
    assert [(gap.reason, gap.start, gap.end) for gap in answer.gaps] == [("expired", at(22), at(30))]


def test_footage_indexed_before_its_event_is_kept_for_it(rig):
    rig.record(0, 20)
    rig.run_retention(40)
    rig.report(visit(2, 8))
    age(rig, 8 * DAY_S)
    assert rig.kept() == [0]


def test_protected_footage_is_kept_and_a_problem_says_that_nothing_more_can_be_removed(rig, agent, caplog):
    rig.record(0, 20, 40, 60)
    rig.report(visit(6, 10), visit(46, 57))
    assert agent.protect(2, True).protected
    serve = age(rig, 400 * DAY_S, max_bytes=1)
    serve.run()
    assert (rig.kept(), [event.id for event in agent.events()]) == ([40, 60], [2])
    assert "nothing more can be freed" in agent.storage().faults[0]
    assert caplog.text.count("nothing more can be freed") == 1
    agent.protect(2, False)
    age(rig, max_bytes=1)
    assert (rig.kept(), agent.storage().faults, agent.storage().used_bytes) == ([], [], 0)


def test_a_full_disk_frees_only_what_it_must(site, rig, agent, monkeypatch):
    paths = rig.record(0, 20, 40, 60)
    rig.report(visit(12, 18))
    age(rig, DAY_S)
    size, usage = paths[0].stat().st_size, shutil.disk_usage(site.data)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=(4 - len(rig.kept())) * size))
    age(rig, min_free_bytes=size)
    assert rig.kept() == [0, 20, 60]
    age(rig, min_free_bytes=3 * size)
    assert (rig.kept(), agent.event(1).clip.start) == ([20], at(20))
    age(rig, min_free_bytes=4 * size)
    assert (agent.event(1).clip, agent.snapshot_path(1).is_file()) == (None, True)
    with pytest.raises(NotFound):
        agent.clip_path(1)


def test_events_only_drops_quiet_footage_once_it_is_analysed(site, rig):
    CameraRegistry(site.data).put(EVENTS_ONLY)
    rig.record(0, 20, 40, 60, 200, 300, 320)
    rig.run(-10, 190)
    rig.report(visit(42, 50))
    rig.run(190, 230, sight="unanalysed")
    rig.report(visit(322, 325, final=False))
    rig.run(230, 600)
    rig.run_retention()
    assert rig.kept() == [20, 40, 200, 300, 320]
    rig.assert_files_match_rows()


def test_switching_to_events_only_keeps_earlier_footage(site, rig):
    rig.record(0)
    rig.run(-10, 200)
    rig.run_retention()
    CameraRegistry(site.data).put(EVENTS_ONLY)
    rig.run_retention()
    assert rig.kept() == [0]


def test_files_that_are_unknown_or_being_written_are_never_deleted(rig):
    done, growing = rig.record(0, 20)
    strangers = [done.with_name("notes.txt"), done.with_name("20260302T070000.000Z.mp4")]
    for path in strangers:
        path.write_text("the owner's")
    with growing.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        age(rig, 99 * DAY_S, max_bytes=1)
    assert sorted(done.parent.iterdir()) == sorted([*strangers, growing])


def test_an_old_files_events_are_kept_from_the_day_of_the_import(rig, agent, video):
    agent.analyze(video, start=START - timedelta(days=900))
    age(rig, 600, max_bytes=1)
    age(rig, 29 * DAY_S)
    agent.protect(2, True)
    assert len(agent.events()) == 3
    age(rig, 31 * DAY_S)
    assert ([event.id for event in agent.events()], video.is_file()) == ([2], True)
    assert len(agent.analyze(video).events) == 3


@pytest.mark.parametrize("suffix", [".mp4", ".jpg"])
def test_a_removal_that_a_crash_interrupted_is_finished_later(rig, agent, monkeypatch, suffix):
    def die_after(path, missing_ok=False):
        unlink(path, missing_ok)
        if path.suffix == suffix:
            raise SystemExit

    unlink = Path.unlink
    rig.record(0, 20)
    rig.report(visit(6, 10, frames=["red", "blue"]))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "unlink", die_after)
        age(rig, 40 * DAY_S)
    assert all(agent.snapshot_path(event.id) for event in agent.events())
    age(rig)
    assert (rig.kept(), list(rig.site.data.glob("media/events/*"))) == ([], [])
    rig.assert_files_match_rows()


def test_a_file_that_cannot_be_deleted_blocks_no_other(rig, agent, monkeypatch):
    def refuse(path, missing_ok=False):
        if path == stuck:
            raise PermissionError(1, "Operation not permitted")
        unlink(path, missing_ok)

    unlink, (stuck, _) = Path.unlink, rig.record(0, 20)
    monkeypatch.setattr(Path, "unlink", refuse)
    age(rig, 9 * DAY_S)
    assert (rig.kept(), "cannot delete" in agent.storage().faults[0]) == ([0], True)


def test_a_cached_file_that_cannot_be_deleted_does_not_stop_retention(site, rig, agent):
    rig.record(0, 20)
    (site.data / "cache" / "stuck").mkdir(parents=True)
    age(rig, 9 * DAY_S)
    assert (rig.kept(), "cannot delete" in agent.storage().faults[0]) == ([], True)


@pytest.mark.parametrize("mount", ["media", "media/recordings"])
def test_a_missing_mount_is_not_mistaken_for_deleted_files(site, rig, agent, tmp_path, mount):
    rig.record(0, 20)
    rig.report(visit(6, 10))
    rig.run_retention(60)
    (site.data / mount).rename(tmp_path / "disk")
    (site.data / mount).mkdir()
    for work in (agent.reindex, lambda: rig.run_retention(99 * DAY_S)):
        with pytest.raises(StoreError, match="mount its disk"):
            work()
    rig.report(visit(70, 75))
    assert "mount its disk" in agent.storage().faults[0]
    assert (len(agent.events()), list((site.data / mount).iterdir())) == (2, [])
    (tmp_path / "disk").rename(site.data / mount)
    assert agent.storage().faults == []
    rig.assert_files_match_rows()


def test_a_round_opens_only_new_files(site, rig, monkeypatch):
    rig.record(*(day * DAY_S for day in range(5)))
    rig.run_retention(4 * DAY_S + 30)
    newest, opened, read = write_segment(site.data, 4 * DAY_S + 20), [], segment_index.read_segment
    monkeypatch.setattr(segment_index, "read_segment", lambda path: opened.append(path) or read(path))
    rig.run_retention(4 * DAY_S + 60)
    assert (opened, sql(site, "SELECT count(*) FROM segments")) == ([newest], [(6,)])


def test_a_damaged_cameras_file_does_not_stop_retention(site, rig):
    rig.record(0)
    CameraRegistry(site.data).path.write_text("{")
    age(rig, 8 * DAY_S)
    assert rig.kept() == []
