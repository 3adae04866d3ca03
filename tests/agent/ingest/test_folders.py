"""Importing from watched folders."""

import shutil
import threading

import pytest

from agent.ingest import importer
from agent.ingest.live import FolderWatcher
from camera.config import CameraConfig, CameraRegistry
from tests.agent.fakes import START, VISITS, make_video
from tests.agent.live import FAST_INTERVALS, NO_MIN_FREE, at
from tests.support.waiting import wait_until
from vlm_engine import ModelError

pytestmark = pytest.mark.only_on("sqlite")  # These are about files, not queries.

NAME = "20260302_080000.mp4"


@pytest.fixture
def folder(site, tmp_path):
    (tmp_path / "inbox").mkdir()
    CameraRegistry(site.data).put(CameraConfig(name="Doorbell", url=f"folder:{tmp_path / 'inbox'}"))
    return tmp_path / "inbox"


@pytest.fixture
def opened(monkeypatch):
    paths, open_video = [], importer.VideoFile
    monkeypatch.setattr(importer, "VideoFile", lambda path: paths.append(path.name) or open_video(path))
    return paths


def watch(agent, num_polls=3):
    watching = FolderWatcher(agent._ctx, agent._importer, threading.Event(), settle_s=0)
    for _ in range(num_polls):
        watching.poll()
    return watching


def test_a_file_is_imported_once_it_has_stopped_growing(agent, folder, video, opened):
    watching, content = watch(agent), video.read_bytes()
    for size in (100, 900, len(content)):
        (folder / NAME).write_bytes(content[:size])
        watching.poll()
    assert opened == []
    watching.poll()
    assert [(event.camera, event.start) for event in agent.events()][-1] == ("Doorbell", at(8))
    assert (agent.backlog().pending, (folder / NAME).read_bytes()) == (6, content)


def test_the_other_files_in_the_folder_resolve_an_ambiguous_date(agent, folder):
    for shade, name in enumerate(["03-02-2026/080000.mp4", "03-22-2026/080000.mp4"]):
        make_video(folder / name, shade=shade * 50)
    watch(agent)
    assert (len(agent.events()), agent.events()[-1].start) == (6, at(8))


def test_known_and_bad_files_are_read_again_only_if_they_change(agent, folder, video, opened):
    shutil.copy(video, folder / NAME)
    bad = folder / "bad.mp4"
    bad.write_text("not a video")
    watch(agent)
    watch(agent)
    assert sorted(opened) == [NAME, "bad.mp4"]
    assert "bad.mp4" in agent.camera_status()[0].faults[0]
    make_video(bad, shade=9)
    watch(agent)
    assert (len(opened), len(agent.events()), agent.camera_status()[0].faults) == (3, 6, [])


def test_a_bad_file_that_is_deleted_is_forgotten(agent, folder):
    (folder / "bad.mp4").write_text("not a video")
    watch(agent)
    (folder / "bad.mp4").unlink()
    watch(agent)
    assert agent.camera_status()[0].faults == []


def test_a_file_that_grows_after_a_pause_duplicates_no_event(site, agent, folder):
    for seconds, script in ((15, VISITS[:1]), (40, VISITS)):
        site.script = script
        make_video(folder / NAME, seconds)
        watch(agent)
    assert [event.start for event in agent.events()] == [at(35), at(20), at(8)]
    assert agent.ask("how many events").window.start == START


def test_a_file_is_retried_if_the_model_was_missing(site, agent, folder, video, opened, monkeypatch):
    def fail(_):
        raise ModelError("the detector is not downloaded")

    shutil.copy(video, folder / NAME)
    with monkeypatch.context() as patch:
        patch.setattr(agent._importer, "_new_pipeline", fail)
        [fault] = watch(agent, num_polls=6).errors.values()
    assert ("not downloaded" in fault, opened) == (True, [NAME])
    watch(agent)
    assert len(agent.events()) == 3


def test_a_vanished_folder_shows_in_the_status(agent, folder, video):
    with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS):
        shutil.copy(video, folder / NAME)
        wait_until(lambda: len(agent.events()) == 3 and agent.camera_status()[0].online)
        folder.rename(folder.with_name("away"))
        wait_until(lambda: any("folder cannot be read" in fault for fault in agent.camera_status()[0].faults))
        assert not agent.camera_status()[0].online
        folder.with_name("away").rename(folder)
        wait_until(lambda: agent.camera_status()[0].online)
    assert not agent.camera_status()[0].online
