"""A camera that is renamed, merged or removed keeps its events and footage."""

import json
import shutil
import threading

import pytest

from agent.cameras.rename import move_camera
from agent.db.alert_tables import RuleRow
from agent.errors import BadInput, NotFound
from agent.ingest.live import FolderWatcher
from camera.config import CameraConfig, CameraRegistry
from camera.layout import Area, Layout
from tests.agent.fakes import START, add_rule, make_video
from tests.agent.live import (
    LEFT_HALF,
    PORCH,
    LiveRig,
    at,
    decode_frames,
    left_is_black,
    lose_database,
    sql,
    visit,
)

DOOR = PORCH.model_copy(update={"name": "Door"})
YARD = CameraConfig(name="Yard", url="rtsp://127.0.0.1:9/yard")


def cameras_of(agent):
    return [event.camera for event in reversed(agent.events())]


def segments_of(site):
    rows = sql(site, "SELECT name FROM segments JOIN cameras ON cameras.id = camera_id ORDER BY start_at")
    return [name for (name,) in rows]


def in_sidecars(site):
    return {json.loads(path.read_text())["camera"] for path in site.data.glob("media/events/*/*/event.json")}


def gaps_in_answer(agent):
    return {gap.camera for gap in agent.ask("how many people today?", now=at(3600)).gaps}


def test_a_renamed_live_camera_keeps_its_history_even_if_the_database_is_lost(site):
    site.now = START
    with site.open() as agent:
        rig = LiveRig(site, agent, PORCH.model_copy(update={"layout": LEFT_HALF}))
        rig.record(0)
        rig.run(0, 20)
        rig.report(visit(5, 8))
        rig.run(22, 30, sight=None, is_online=False)
        gaps = rig.gaps()
        rig.buffer.add(visit(12, 14))  # This report was in flight during the rename.
        assert agent.cameras.rename("porch", "Door") == "Door"
        rig.report()
        rig.record(40, camera=DOOR)
        rig.run_retention(now_s=30)
        assert (agent.camera_names(), cameras_of(agent), segments_of(site)) == (
            ["Door"],
            ["Door"] * 2,
            ["Door"] * 2,
        )
        assert rig.gaps(camera="Door") == gaps
        assert all(event.clip and left_is_black(agent.clip_path(event.id)) for event in agent.events())
        site.now = at(100)
        export = agent.export("Door", at(0), at(60), site.data.parent / "both.mp4")
        assert (export.start, export.end, len(export.gaps)) == (at(0), at(60), 1)
    lose_database(site)
    with site.open() as agent:
        assert agent.reindex().warnings == []
        assert (agent.camera_names(), cameras_of(agent), segments_of(site)) == (
            ["Door"],
            ["Door"] * 2,
            ["Door"] * 2,
        )


@pytest.mark.only_on("sqlite")
def test_two_cameras_can_swap_names_and_each_keeps_its_own_recordings(site, agent):
    rig = LiveRig(site, agent, PORCH.model_copy(update={"layout": LEFT_HALF}), YARD)
    rig.record(0), rig.record(20, camera=YARD)
    site.now = at(50)
    for old, new in (("Porch", "spare"), ("Yard", "Porch"), ("spare", "Yard")):
        agent.cameras.rename(old, new)
    rig.record(60)
    rig.run_retention(now_s=100)
    assert segments_of(site) == ["Yard", "Porch", "Porch"]
    assert left_is_black(agent.span_path("Yard", at(0), at(10)))
    assert not left_is_black(agent.span_path("Porch", at(60), at(70)))
    with pytest.raises(NotFound):
        agent.span_path("Porch", at(0), at(10))  # It would be played without its mask.


def test_a_merge_must_be_asked_for_and_keeps_the_masks_and_watched_time_of_both(site, agent):
    corner = Area(name="garden", corners=((0.9, 0.9), (1, 0.9), (1, 1)))
    source = PORCH.model_copy(update={"layout": LEFT_HALF.model_copy(update={"zones": (corner,)})})
    rig = LiveRig(site, agent, source, YARD.model_copy(update={"layout": Layout(privacy=(corner,))}))
    rig.record(0), rig.run(0, 20), rig.report(visit(5, 8))
    rig.run(22, 60, sight=None, is_online=False)
    rig.run(30, 60, camera=YARD), rig.report(visit(40, 45, camera=YARD))
    for name, merge, cause in (
        ("YARD", False, "already a camera named Yard"),
        ("Shed", True, "no other camera"),
    ):
        with pytest.raises(BadInput, match=cause):
            agent.cameras.rename("Porch", name, merge=merge)
    assert agent.camera_names() == ["Porch", "Yard"]

    assert agent.cameras.rename("Porch", "yard", merge=True) == "Yard"
    rig.report()
    (kept,) = agent.cameras.configs()
    assert (kept.url, [mask.name for mask in kept.layout.privacy]) == (YARD.url, ["garden", "garden 2"])
    assert kept.layout.zones == (corner,)
    assert (agent.camera_names(), cameras_of(agent), in_sidecars(site)) == (["Yard"], ["Yard"] * 2, {"Yard"})
    assert rig.gaps() == [("offline", 20, 30)]
    assert left_is_black(agent.clip_path(agent.events()[-1].id))


@pytest.mark.only_on("sqlite")
def test_merged_cameras_that_recorded_at_the_same_time_play_as_one(site, agent, tmp_path):
    rig = LiveRig(site, agent, PORCH, YARD)
    rig.record(0, 20, 40), rig.record(10, 30, 60, camera=YARD)
    site.now = at(100)
    agent.cameras.rename("Porch", "Yard", merge=True)
    export = agent.export("Yard", at(0), at(80), tmp_path / "both.mp4")
    assert (export.start, export.end, export.gaps) == (at(0), at(80), [])
    assert len(decode_frames(tmp_path / "both.mp4")) == 160


@pytest.mark.only_on("sqlite")
def test_the_masks_of_a_removed_camera_follow_it(rig, site, agent):
    agent.cameras.set_layout("Porch", LEFT_HALF)
    rig.record(0), rig.run(0, 20), rig.report(visit(5, 8))
    agent.cameras.remove("Porch")
    agent.cameras.rename("Porch", "Door")
    assert left_is_black(agent.clip_path(agent.events()[0].id))
    CameraRegistry(site.data).add(DOOR), CameraRegistry(site.data).add(PORCH)
    assert [config.layout for config in agent.cameras.configs()] == [LEFT_HALF, Layout()]


def test_rules_schedules_neighbours_pairings_and_conversations_follow(site, agent, video):
    CameraRegistry(site.data).put(YARD)
    token = agent.cameras.pair_phone("Porch").token
    agent.analyze(video, camera="Porch")
    for text in ("tell me if a car comes on Porch", "every day at 7 send me what happened on Porch"):
        add_rule(agent, text)
    agent.alerts.set_neighbours("Porch", "Yard", True)
    before = agent.ask("how many people on Porch?", conversation="c")
    agent.cameras.rename("Porch", "Door")
    assert agent.rules.all()[-1].rule.cameras == agent.schedules.all()[-1].schedule.cameras == ("Door",)
    assert agent.alerts.preferences().neighbours == (("Door", "Yard"),)
    assert agent.tokens.authenticate(token).name == agent.cameras.phone("Porch").name == "Door"
    assert before.count == agent.ask("and how many today?", conversation="c", now=at(3600)).count > 0

    agent.cameras.rename("Door", "Yard", merge=True)
    assert (agent.tokens.authenticate(token), agent.alerts.preferences().neighbours) == (None, ())


@pytest.mark.only_on("sqlite")
def test_exceptions_follow_and_a_merge_never_leaves_a_rule_with_no_camera(agent):
    specs = [{"except_cameras": ["porch"]}, {"cameras": ["Door"], "except_cameras": ["Porch", "Yard"]}]
    with agent._ctx.database.write() as session:
        session.add_all(rows := [RuleRow(text="", spec=spec) for spec in specs])
        move_camera(session, "Porch", "Door")
        assert [row.spec for row in rows] == [
            {"except_cameras": ["Door"]},
            {"cameras": ["Door"], "except_cameras": ["Yard"]},
        ]


def test_an_imported_camera_is_listed_renamed_merged_and_imported_again(site, agent, video, tmp_path):
    other = make_video(tmp_path / "ch01_20260302_083000.mp4", shade=7)
    agent.analyze(video), agent.analyze(other, camera="wrong")
    count = len(agent.events())
    agent.add_name("Ann", agent.events(camera="wrong")[0].id)
    assert [camera.name for camera in agent.cameras.stored()] == ["porch", "wrong"]
    agent.cameras.rename("porch", "Porch"), agent.cameras.rename("Porch", "Door")
    agent.cameras.rename("wrong", "Door", merge=True)
    again = agent.analyze(video), agent.analyze(other, camera="wrong"), agent.analyze(other, camera="Door")
    assert {each.recording.camera for each in again} == gaps_in_answer(agent) == in_sidecars(site) == {"Door"}
    assert [(camera.name, camera.events) for camera in agent.cameras.stored()] == [("Door", count)]
    assert [thing.name for thing in agent.names()] == ["Ann"]
    assert (
        agent.analyze(make_video(tmp_path / "porch_20260303_080000.mp4", shade=8)).recording.camera == "Door"
    )
    with pytest.raises(NotFound, match="wrong is now named Door"):
        agent.cameras.remove("wrong")


def test_watched_folders_are_renamed_and_merged_without_importing_again(site, agent, tmp_path):
    make_video(tmp_path / "inbox" / "20260302_080000.mp4")
    for name in ("Bell", "Bell again"):
        CameraRegistry(site.data).put(CameraConfig(name=name, url=f"folder:{tmp_path / 'inbox'}"))
    folders = FolderWatcher(agent._ctx, agent._importer, threading.Event(), settle_s=0)
    folders.poll(), folders.poll(), folders.poll()
    count, num_watched = len(agent.events()), site.num_watched
    agent.cameras.rename("Bell", "Door"), agent.cameras.rename("Bell again", "Door", merge=True)
    folders.poll(), folders.poll(), folders.poll()
    assert (cameras_of(agent), site.num_watched) == (["Door"] * count, num_watched) and count


def test_a_removed_camera_is_no_gap_until_it_gets_another_file(site, agent, video, tmp_path):
    agent.analyze(video), agent.analyze(make_video(tmp_path / "a.mp4", shade=7), camera="wrong", start=at(99))
    count = len(agent.events())
    assert gaps_in_answer(agent) == {"porch", "wrong"}
    assert agent.cameras.remove("WRONG") == "wrong"
    LiveRig(site, agent).report()
    assert (gaps_in_answer(agent), len(agent.events())) == ({"porch"}, count)
    assert agent.ask("how many people on wrong today?", now=at(3600)).gaps
    site.now += at(1) - at(0)
    agent.analyze(make_video(tmp_path / "b.mp4", shade=8), camera="wrong", start=at(200))
    assert gaps_in_answer(agent) == {"porch", "wrong"}


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("step", ["move_camera", "write_sidecar"])
def test_an_interrupted_rename_is_finished_by_the_next_writer(site, video, monkeypatch, step):
    def die(*_):
        raise KeyboardInterrupt

    with site.open() as agent, monkeypatch.context() as patch:
        agent.analyze(video)
        CameraRegistry(site.data).put(PORCH.model_copy(update={"name": "porch", "layout": LEFT_HALF}))
        patch.setattr(f"agent.cameras.rename.{step}", die)
        with pytest.raises(KeyboardInterrupt):
            agent.cameras.rename("porch", "Door")
        target = site.data.parent / "meanwhile.mp4"
        assert agent.export_event(agent.events()[0].id, target).privacy_masks == ["garden"]
    with site.open() as agent:
        assert CameraRegistry(site.data).last_masks("porch") is None
        assert (agent.camera_names(), in_sidecars(site)) == (["Door"], {"Door"})
        assert agent.cameras.rename("porch", "Door") == "Door"


@pytest.mark.only_on("sqlite")
def test_a_database_from_before_the_rename_gets_the_rename(site, video, tmp_path):
    with site.open() as agent:
        agent.analyze(video)
    shutil.copy(site.data / "gatepost.db", tmp_path / "older.db")
    with site.open() as agent:
        agent.cameras.rename("porch", "Door")
    shutil.copy(tmp_path / "older.db", site.data / "gatepost.db")
    with site.open() as agent:
        assert set(cameras_of(agent)) == {"Door"}


@pytest.mark.only_on("sqlite")
def test_a_blank_name_is_refused(rig, agent, video):
    for name in ("", " \t", "\u200b", "\ufeff\u00a0", "\u3164"):
        for use in (lambda n: agent.cameras.rename("Porch", n), agent.cameras.pair_phone):
            with pytest.raises(BadInput, match="camera name is empty"):
                use(name)
        with pytest.raises(BadInput, match="camera name is empty"):
            agent.analyze(video, camera=name)
