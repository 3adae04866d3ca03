"""Deleting an event or adding a privacy mask leaves no copy of what it hides."""

import fcntl
import sqlite3
from contextlib import closing

import cv2
import numpy as np
import pytest

from agent.db.alert_tables import AlertRow
from agent.db.conversations import ERASED_ANSWER, add_turn
from agent.db.filters import index_event
from agent.db.tables import EventRow, TurnRow
from agent.errors import NotFound
from agent.media.cache import ClipCache
from agent.media.service import MediaService
from agent.notifications.outbox import summarise_held
from agent.schedules import jobs
from camera.config import CameraRegistry
from tests.agent.alerts.rig import EDGE, MIDDLE
from tests.agent.live import LEFT_HALF, PORCH, all_stored, at, left_is_black, sql

SECRET, OTHER = "A man in a zebrawood coat.", "A woman with a kumquat."
only_files = pytest.mark.only_on("sqlite")


def describe(agent, event_id, text):
    with agent._database.write() as session:
        event = session.get_one(EventRow, event_id)
        event.description, event.described_by = text, "model"
        index_event(session, event_id, text, ["person"])


def run_digest(rig):
    key = rig.add_rule("every day at 7 send me what happened today")
    return key, rig.agent.schedules.run_now(key).summary


def files_with(folder, word):
    return [path.name for path in folder.rglob("*") if path.is_file() and word in path.read_bytes()]


def cached(site):
    return sorted(site.data.glob("cache*/*"))


def test_no_word_of_a_deleted_event_is_left_and_the_others_stay(rig, agent, site):
    rig.add_rule("tell me if anyone comes")
    for start_s, text, event_id in ((0, SECRET, 1), (20, OTHER, 2)):
        rig.add_event(start_s)
        describe(agent, event_id, text)
    sql(site, "UPDATE alerts SET title = 'Porch: a zebrawood coat' WHERE event_id = 1")
    sql(
        site,
        "UPDATE messages SET title = 'Porch: a zebrawood coat', body = 'Zebrawood, it says' WHERE id = 1",
    )
    rig.advance()
    assert SECRET in agent.ask("what happened today", conversation="one").answer
    unrelated = agent.ask("were there any dogs today", conversation="two").answer
    assert SECRET in run_digest(rig)[1]
    jobs.run_backup(agent._ctx)
    assert b"zebrawood" in all_stored(site)

    assert agent.browsing.delete([1]).warnings == []

    assert b"ebrawood" not in all_stored(site)
    assert files_with(site.data, b"ebrawood") == []
    assert sql(site, "SELECT answer FROM turns ORDER BY id") == [(ERASED_ANSWER,), (unrelated,)]
    [(digest,)] = sql(site, "SELECT summary FROM runs")
    assert (OTHER in digest, "2 events" in digest) == (True, True)
    assert sql(site, "SELECT body FROM messages WHERE state = 'pending'") == [(digest,)]
    assert [match.event_id for match in agent.search("kumquat").results] == [2]
    assert "no event 1" in agent.ask("what was the first one wearing", conversation="one").answer
    with closing(sqlite3.connect(site.data / "backup" / "gatepost.db")) as copy:
        assert copy.execute("SELECT id, description FROM events").fetchall() == [(2, OTHER)]
        assert copy.execute("SELECT count(*) FROM discards").fetchall() == [(0,)]


@only_files
def test_a_digest_loses_the_line_even_if_the_description_has_changed_since(rig, agent, site):
    rig.add_rule("tell me if anyone comes")
    rig.add_event(0)
    describe(agent, 1, SECRET)
    run_digest(rig)
    describe(agent, 1, OTHER)
    agent.browsing.delete([1])
    assert b"zebrawood" not in all_stored(site)


@only_files
def test_an_alert_that_stays_says_nothing_of_the_deleted_event(rig, agent, site):
    rig.add_rule("tell me if anyone comes")
    rig.add_event(0, boxes=(EDGE, MIDDLE))
    rig.add_event(15, boxes=(MIDDLE, EDGE))
    rig.add_event(1000)
    agent.alerts.mark([2], "wrong")
    sql(site, "UPDATE alerts SET title = 'Porch: a zebrawood coat'")
    sql(site, "UPDATE messages SET title = 'Porch: a zebrawood coat', state = 'held'")
    with agent._database.write() as session:
        summarise_held(session, 1, site.now, site.zone)
    agent.browsing.delete([1, 3])
    assert [alert.title for alert in rig.alerts] == ["Porch: person", "Porch: a deleted event"]
    assert b"zebrawood" not in all_stored(site)
    assert rig.advance() == ["2 more alerts"]
    assert "Porch: person (2)" in sql(site, "SELECT body FROM messages WHERE state = 'sent'")[0][0]


@only_files
def test_an_answer_that_was_made_during_the_deletion_is_not_stored(rig, agent, site):
    with agent._database.write() as session:
        add_turn(session, TurnRow(conversation="a", asked_at=site.now, question="who", answer=SECRET), {1})
    assert sql(site, "SELECT answer FROM turns") == [(ERASED_ANSWER,)]


@only_files
def test_exports_and_cached_clips_go_with_their_event_only(rig, agent, site):
    rig.record(0, 100)
    rig.add_event(5)
    rig.add_event(105)
    kept = agent.downloads.export_events([2], records=False)
    before = cached(site)
    gone = [
        agent.downloads.export_events([1], records=False),
        agent.downloads.export_events([1, 2], records=True),
        agent.downloads.export_span("porch", at(0), at(20), records=False),
    ]
    agent.clip_path(1)
    agent.span_path("porch", at(4), at(12))
    agent.browsing.delete([1])
    assert cached(site) == before
    assert agent.downloads.path(kept.id).exists()
    for parcel in gone:
        with pytest.raises(NotFound, match="make it again"):
            agent.downloads.path(parcel.id)


@only_files
def test_an_export_that_was_being_made_during_the_deletion_is_never_served(agent, site, video, monkeypatch):
    agent.analyze(video, describe=False)
    export_event = agent._media.export_event

    def export_and_delete(*arguments, **options):
        made = export_event(*arguments, **options)
        agent.browsing.delete([1])
        return made

    monkeypatch.setattr(agent._media, "export_event", export_and_delete)
    with pytest.raises(NotFound, match="deleted or masked"):
        agent.downloads.export_events([1], records=False)
    assert cached(site) == []


@only_files
def test_a_new_mask_removes_earlier_exports_whichever_process_adds_it(rig, agent, site):
    rig.record(0)
    rig.add_event(5)
    parcels = [agent.downloads.export_events([1], records=records) for records in (False, True)]
    agent.clip_path(1)
    (cache := ClipCache(agent._ctx.media)).trim()
    assert len(cached(site)) == 6
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": LEFT_HALF}))
    with pytest.raises(NotFound, match="make it again"):
        agent.downloads.path(parcels[0].id)
    cache.trim()
    assert cached(site) == []
    assert left_is_black(agent.downloads.path(agent.downloads.export_events([1], records=False).id))


@only_files
def test_a_queued_live_image_gets_a_mask_that_was_added_later(rig, agent, site):
    rig.add_event(0)
    jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), 200, np.uint8))[1].tobytes()
    with agent._database.write() as session:
        session.add(
            AlertRow(kind="check", camera_id=1, start_at=site.now, title="Open? Yes", severity="info")
        )
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": LEFT_HALF}))
    masked = MediaService(agent._ctx).mask_check_image("Open? Yes", jpeg)
    picture = cv2.imdecode(np.frombuffer(masked, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert (picture[:, :16].max() < 25, picture[:, -16:].min() > 150) == (True, True)


def test_erasing_the_recording_spares_a_protected_events_footage(rig, agent, site):
    rig.record(0, 20, 40, 60, 80)
    rig.run_retention(200)
    rig.record(100)  # Too new to be indexed.
    for start_s in (5, 32, 48, 95):
        rig.add_event(start_s)
    agent.protect(3, True)
    plan = agent.browsing.delete([2, 3, 4], erase_recording=True, dry_run=True)
    assert (plan.deleted, plan.kept) == ([2, 4], {3: "it is protected"})
    assert (plan.recording.seconds, plan.recording.protected_seconds) == (60, 20)
    assert (len(agent.events()), rig.kept()) == (4, [0, 20, 40, 60, 80, 100])
    done = agent.browsing.delete([2, 3, 4], erase_recording=True)
    assert done == plan.model_copy(update={"dry_run": False})
    assert rig.kept() == [0, 40, 60]
    rig.assert_files_match_rows()
    assert agent.clip_path(3).exists()
    assert agent.browsing.delete([1]).recording.seconds == 20
    assert rig.kept() == [0, 40, 60]


@only_files
def test_an_event_waits_for_its_recording_to_be_closed_and_names_those_that_share_it(rig, agent):
    [segment] = rig.record(0)
    rig.add_event(0)
    rig.add_event(12)
    with segment.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "try again" in agent.browsing.delete([1], erase_recording=True).kept[1]
    assert agent.browsing.delete([1], erase_recording=True).recording.other_event_ids == [2]
    assert (rig.kept(), agent.event(2).clip) == ([], None)


def test_names_lose_an_events_images_only_if_asked(rig, agent):
    for start_s in (0, 100, 200):
        rig.add_event(start_s)
    for name, event_id in (("Ann", 1), ("Bob", 2), ("Cy", 2), ("Cy", 3)):
        agent.add_name(name, event_id)
    assert agent.browsing.delete([1]).names == ["Ann"]
    assert agent.browsing.delete([2], erase_names=True).names == ["Bob", "Cy"]
    assert [(each.name, each.event_ids) for each in agent.names()] == [("Ann", [1]), ("Cy", [3])]


@only_files
def test_files_left_by_a_crash_are_deleted_but_an_owners_file_stays(rig, agent, site):
    rig.add_event(0)
    [folder] = site.data.glob("media/events/*/*")
    for name in (".event.json.part", "frame-0123456789ab.jpg", "notes.txt"):
        (folder / name).write_text("left")
    agent.browsing.delete([1])
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@only_files
def test_a_copy_that_cannot_be_changed_is_reported_and_the_rest_still_goes(rig, agent, site):
    rig.add_event(0)
    describe(agent, 1, SECRET)
    (site.data / "backup").mkdir()
    (site.data / "backup" / "gatepost.db").write_bytes(b"damaged" * 1000)
    [warning] = agent.browsing.delete([1]).warnings
    assert "backup/gatepost.db is damaged" in warning
    assert files_with(site.data, b"zebrawood") == []
