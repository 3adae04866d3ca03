"""Consecutive files of one camera. The fake pipeline tracks a white square in the frames that it is given."""

import shutil
from datetime import timedelta
from itertools import pairwise

import numpy as np
import pytest
from sqlalchemy import Engine
from sqlalchemy import event as sql_event
from sqlmodel import select

from agent.db.alert_tables import AlertRow
from agent.ingest import import_writer
from camera.config import CameraConfig, CameraRegistry
from camera.types import Box, DetectedEvent, Label, Snapshot, TrackedObject, TrackPoint
from camera.video import VideoFile
from camera.video.clips import plays_cleanly
from tests.agent.fakes import START, add_rule, jpeg
from tests.agent.ingest.test_folders import watch
from tests.agent.ingest.test_uploads import kept, send
from tests.agent.live import NO_MIN_FREE
from tests.camera.video.media import write_video
from tests.support.waiting import wait_until

on_sqlite = pytest.mark.only_on("sqlite")


class SquarePipeline:
    """Like the real pipeline, it must see an object for a while before it reports it."""

    def __init__(self):
        self.path, self.latest_s = [], 0.0

    def process(self, frame):
        self.latest_s = frame.at_s
        columns = np.flatnonzero(frame.gray(frame.width).max(axis=0) > 128) / frame.width
        if len(columns):
            self.path.append(TrackPoint(frame.at_s, Box(float(columns[0]), 0.3, float(columns[-1]), 0.7)))
        return self.finish() if self.path and frame.at_s > self.path[-1].at_s + 2 else []

    def finish(self):
        path, self.path = tuple(self.path), []
        if len(path) < 8:
            return []
        start_s, end_s = path[0].at_s, path[-1].at_s
        images = (Snapshot(start_s, jpeg("grey")),)
        track = TrackedObject(Label.PERSON, 0.9, start_s, end_s, path, images)
        return [DetectedEvent(start_s, min(end_s + 2, self.latest_s), (track,), images)]


@pytest.fixture(autouse=True)
def square_pipeline(site):
    site._new_pipeline = lambda layout: SquarePipeline()


def split_into_files(folder, cuts_s, walks_s, camera="porch", size=(96, 48), **options):
    """Writes a file from each cut to the next, named to the second.

    In each walk, a square crosses the frame.
    """

    def draw(number, width, height):
        rgb = np.full((48, 96, 3), number % 50, np.uint8)
        for start_s, end_s in walks_s:
            if start_s * 10 <= number < end_s * 10:
                left = 4 + int((number / 10 - start_s) / (end_s - start_s) * 72)
                rgb[16:32, left : left + 16] = 255
        return rgb.repeat(height // 48, axis=0).repeat(width // 96, axis=1)

    folder.mkdir(exist_ok=True)
    files = []
    for start_s, end_s in pairwise(cuts_s):
        path = folder / f"{camera}_{START + timedelta(seconds=int(start_s)):%Y%m%d_%H%M%S}.mp4"
        numbers = range(round(start_s * 10), round(end_s * 10))
        files.append(write_video(path, numbers, ticks=range(len(numbers)), draw=draw, size=size, **options))
    return files


def seen(agent):
    """Returns the first and the last second of each track, by event."""
    return [
        [tuple(round((at - START).total_seconds()) for at in (t.start, t.end)) for t in event.tracks]
        for event in agent.events()[::-1]
    ]


def assert_one_walk(site, agent, span_s):
    assert seen(agent) == [[span_s]]
    [event] = agent.events()
    answer = agent.ask("how many people")
    assert (answer.count, answer.gaps) == (1, [])
    with VideoFile(agent.clip_path(event.id)) as clip:
        num_with_square = sum(frame.gray(96).max() > 128 for frame in clip.frames())
    assert num_with_square == (span_s[1] - span_s[0]) * 10
    assert plays_cleanly(agent.clip_path(event.id))
    assert clip.seconds == pytest.approx((event.clip.end - event.clip.start).total_seconds(), abs=0.11)
    assert list(site.data.glob("media/events/*/*")) == [agent.clip_path(event.id).parent]
    return event


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_one_walk_over_three_files_is_one_event(site, agent, tmp_path, order):
    files = split_into_files(tmp_path, (0, 8, 12, 20), [(5, 15)], x264="bframes=2")
    analyses = [agent.analyze(files[index]) for index in order]
    event = assert_one_walk(site, agent, (5, 15))
    assert len(analyses[-1].removed_event_ids) == (order[-1] == 1)
    assert (event.described_by, agent.backlog().pending) == ("model", 0)
    assert [agent.analyze(file).events for file in files] == [[event]] * 3


@on_sqlite
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_files_that_are_deleted_once_imported_are_joined_too(site, agent, tmp_path, order):
    files = split_into_files(tmp_path, (0, 8, 16), [(5, 11)])
    for index in order:
        agent.analyze(files[index])
        files[index].unlink()
    assert_one_walk(site, agent, (5, 11))


@on_sqlite
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_walk_that_is_too_brief_in_each_file_is_still_seen(site, agent, tmp_path, order):
    files = split_into_files(tmp_path, (0, 8, 16), [(7.4, 8.6)])
    for index in order:
        agent.analyze(files[index])
    assert seen(agent) == [[(7, 8)]]
    with VideoFile(agent.clip_path(agent.events()[0].id)) as clip:
        assert sum(frame.gray(96).max() > 128 for frame in clip.frames()) == 12


@on_sqlite
def test_a_cut_between_whole_seconds_loses_no_frame(site, agent, tmp_path):
    for file in split_into_files(tmp_path, (0, 8.7, 16), [(5, 11)]):
        agent.analyze(file)
    [event] = agent.events()
    with VideoFile(agent.clip_path(event.id)) as clip:
        assert (len(event.tracks), sum(frame.gray(96).max() > 128 for frame in clip.frames())) == (1, 60)


@on_sqlite
def test_files_in_different_codecs_give_one_clip(site, agent, tmp_path):
    agent.analyze(split_into_files(tmp_path, (0, 8), [(5, 11)])[0])
    agent.analyze(split_into_files(tmp_path, (8, 16), [(5, 11)], codec="mpeg4")[0])
    assert_one_walk(site, agent, (5, 11))


@on_sqlite
def test_other_walks_and_other_cameras_stay_apart(agent, tmp_path):
    for file in split_into_files(tmp_path, (0, 8, 16), [(2, 6), (10, 14)]):
        agent.analyze(file)
    assert seen(agent) == [[(2, 6)], [(10, 14)]]
    agent.analyze(split_into_files(tmp_path, (20, 28), [(25, 31)])[0])
    agent.analyze(split_into_files(tmp_path, (28, 36), [(25, 31)], camera="yard")[0])
    assert seen(agent)[2:] == [[(25, 28)], [(28, 31)]]


@on_sqlite
def test_an_event_that_would_grow_too_long_ends_at_the_cut(agent, tmp_path, monkeypatch):
    monkeypatch.setattr(import_writer, "MAX_JOINED", timedelta(seconds=5))
    for file in split_into_files(tmp_path, (0, 8, 16), [(5, 11)]):
        agent.analyze(file)
    assert seen(agent) == [[(5, 8)], [(8, 11)]]


@on_sqlite
def test_a_joined_event_stays_protected_and_survives_losing_the_database(site, tmp_path):
    files = split_into_files(tmp_path, (0, 8, 12, 20), [(5, 15)])
    with site.open() as agent:
        agent.analyze(files[0])
        agent.protect(agent.analyze(files[2]).events[0].id, True)
        agent.analyze(files[1])
    for file in site.data.glob("gatepost.db*"):
        file.unlink()
    with site.open() as agent:
        agent.reindex()
        for file in files:
            agent.analyze(file)
        assert assert_one_walk(site, agent, (5, 15)).protected


@on_sqlite
def test_correcting_a_start_joins_or_separates_files(site, agent, tmp_path):
    first, second = split_into_files(tmp_path, (0, 8, 16), [(5, 11)])
    agent.analyze(first)
    undated = shutil.copy(second, tmp_path / "porch.mp4")
    assert "modification time" in agent.analyze(undated).events[0].start_note
    assert "have moved" in agent.analyze(second).recording.warnings[0]
    assert assert_one_walk(site, agent, (5, 11)).start_note is None
    agent.analyze(second, camera="yard")
    assert [event.camera for event in agent.events()] == ["yard", "porch"]


@on_sqlite
def test_a_joined_event_raises_no_second_alert(agent, tmp_path):
    add_rule(agent, "tell me if someone comes")
    for file in split_into_files(tmp_path, (0, 8, 16), [(5, 11)]):
        agent.analyze(file)
    with agent._database.read() as session:
        assert session.exec(select(AlertRow.event_id)).all() == [agent.events()[0].id]


class Killed(BaseException):
    pass


@on_sqlite
@pytest.mark.parametrize("step", ["INSERT INTO arrivals", "DELETE FROM discards", "finished_at="])
def test_an_interrupted_join_can_be_run_again(site, agent, tmp_path, step):
    first, second = split_into_files(tmp_path, (0, 8, 16), [(5, 11)])
    agent.analyze(first)

    def kill(connection, cursor, statement, *_):
        if step in statement:
            raise Killed

    sql_event.listen(Engine, "after_cursor_execute", kill)
    try:
        with pytest.raises(Killed):
            agent.analyze(second)
    finally:
        sql_event.remove(Engine, "after_cursor_execute", kill)
    [first_part] = agent.events()
    assert plays_cleanly(agent.clip_path(first_part.id))
    agent.analyze(second)
    assert assert_one_walk(site, agent, (5, 11)).id == first_part.id


MAIN, SUB = (192, 96), (96, 48)


@on_sqlite
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_a_main_stream_and_its_substream_count_once(site, agent, tmp_path, order):
    files = [
        *split_into_files(tmp_path / "main", (0, 8, 16), [(5, 11)], size=MAIN),
        *split_into_files(tmp_path / "sub", (1, 8, 16), [(5, 11)], size=SUB),
    ]
    analyses = [agent.analyze(files[index]) for index in order]
    event = assert_one_walk(site, agent, (5, 11))
    assert "already stored from the camera's 192 x 96 stream" in analyses[-1].recording.warnings[0]
    assert [agent.analyze(file).events for file in files] == [[event]] * 4


@on_sqlite
def test_a_substream_adds_only_what_the_main_stream_did_not_record(agent, tmp_path):
    walks = [(2, 6), (12, 16)]
    agent.analyze(split_into_files(tmp_path / "main", (0, 9), walks, size=MAIN)[0])
    agent.analyze(split_into_files(tmp_path / "sub", (0, 20), walks, size=SUB)[0])
    assert seen(agent) == [[(2, 6)], [(12, 16)]]


@on_sqlite
def test_a_substream_follows_the_name_that_the_owner_gave_its_main_stream(agent, tmp_path):
    agent.analyze(split_into_files(tmp_path / "main", (0, 8), [(2, 6)], size=MAIN)[0], camera="Front door")
    agent.analyze(split_into_files(tmp_path / "sub", (0, 8), [(2, 6)], size=SUB)[0])
    assert [event.camera for event in agent.events()] == ["Front door"]


@on_sqlite
def test_another_view_under_the_same_camera_name_is_not_a_substream(agent, tmp_path):
    agent.analyze(split_into_files(tmp_path / "front", (0, 8), [(1, 4)], size=MAIN)[0], camera="Van")
    agent.analyze(split_into_files(tmp_path / "rear", (0, 8), [(0, 7)], size=SUB)[0], camera="Van")
    assert seen(agent) == [[(0, 7)], [(1, 4)]]


def card_with_two_streams(folder):
    """One walk over two files, in each stream. The substream's files come first by name."""
    return [
        *split_into_files(folder, (0, 8, 16), [(5, 11)], camera="ch1_main", size=MAIN),
        *split_into_files(folder, (0, 8, 16), [(5, 11)], camera="ch1_extra1", size=SUB),
    ]


@on_sqlite
def test_a_watched_folder_joins_files_and_keeps_the_main_stream(site, agent, tmp_path):
    card_with_two_streams(tmp_path / "inbox")
    CameraRegistry(site.data).put(CameraConfig(name="Doorbell", url=f"folder:{tmp_path / 'inbox'}"))
    assert watch(agent).errors == {}
    with VideoFile(agent.clip_path(assert_one_walk(site, agent, (5, 11)).id)) as clip:
        assert (clip.width, clip.height) == MAIN


@on_sqlite
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 3, 0, 2)])
def test_uploads_are_joined_and_count_each_stream_once(site, agent, tmp_path, order):
    files = card_with_two_streams(tmp_path / "card")
    for index in order:
        send(agent, files[index].read_bytes(), f"card/{files[index].name}")
    with agent.uploads.importing(lambda: NO_MIN_FREE):
        wait_until(lambda: not kept(site))
    event = assert_one_walk(site, agent, (5, 11))
    assert {(each.state, each.camera, *each.event_ids) for each in agent.uploads.all()} == {
        ("done", "ch1", event.id)
    }
