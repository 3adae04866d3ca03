"""Videos that are uploaded to the dashboard."""

import errno
import shutil
import threading
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from agent.errors import BadInput, StoreError
from agent.ingest import uploads
from agent.retention.policy import RetentionLimits
from tests.agent.fakes import VISITS, ScriptedPipeline, make_video
from tests.agent.live import at
from tests.support.waiting import wait_until

pytestmark = pytest.mark.only_on("sqlite")  # These are about files, not queries.

FREE_BYTES = 10**10


@pytest.fixture(autouse=True)
def large_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=FREE_BYTES))


def send(agent, content, name="porch_20260302_080000.mp4", camera=None, start=None, modified=None):
    upload = agent.uploads.new(name, camera, start)
    with agent.uploads.receiving(upload, len(content), modified) as file:
        file.write(content)
    return upload


def kept(site):
    return list(site.data.glob("uploads/*"))


def import_all(site, agent):
    with agent.uploads.importing():
        wait_until(lambda: not kept(site))
    return agent.uploads.all()


def test_an_upload_gets_its_camera_and_time_from_its_name_and_is_then_deleted(site, agent, video):
    with agent.uploads.importing():
        send(agent, video.read_bytes())
        wait_until(lambda: not kept(site))
    [done] = agent.uploads.all()
    assert (done.state, done.fraction, done.camera, done.event_ids) == ("done", 1, "porch", [1, 2, 3])
    assert (agent.event(1).start, agent.clip_path(1).is_file()) == (at(8), True)


def test_a_waiting_upload_follows_a_rename_and_a_later_one_may_use_the_old_name(site, agent, video, tmp_path):
    agent.analyze(video, camera="Gate")
    send(agent, make_video(tmp_path / "a.mp4", shade=40).read_bytes(), camera="Gate")
    agent.cameras.rename("Gate", "Drive", merge=False)
    send(agent, make_video(tmp_path / "b.mp4", shade=80).read_bytes(), camera="Gate")
    assert [each.camera for each in import_all(site, agent)] == ["Gate", "Drive"]


def test_uploads_take_hints_from_their_folders_and_from_each_other(site, agent, tmp_path):
    names = [
        "Gate/03-02-2026/080000.mp4",
        "Gate/03-22-2026/080000.mp4",
        "Shed/IMG_0001.mp4",
        "04.05.2026 0800.mp4",
    ]
    for shade, name in enumerate(names):
        send(agent, make_video(tmp_path / "a.mp4", shade=shade * 50).read_bytes(), name)
    unclear, shed, _, gate = import_all(site, agent)
    assert (gate.camera, gate.notes, agent.event(gate.event_ids[0]).start) == ("Gate", [], at(8))
    assert (shed.camera, "modification time" in shed.notes[0]) == ("Shed", True)
    assert (unclear.state, "5 April 2026 or 4 May 2026" in unclear.notes[0]) == ("failed", True)


def test_a_nameless_video_is_not_named_after_a_folder_or_dated_by_its_arrival(site, agent, video):
    send(agent, video.read_bytes(), "IMG_0001.mp4", modified=at(40))
    [done] = import_all(site, agent)
    assert (done.camera, agent.event(1).start.date()) == ("imported", at(0).date())


@pytest.mark.parametrize(
    "name",
    ["../../gatepost.db", "/a/b", "..", "", " . ", ".upload.json", "a\0\n\udcff\\b", "é" * 999, "concat:a|b"],
    ids=range(9),
)
def test_no_file_name_escapes_the_upload_folder_or_overwrites_its_metadata(site, agent, name):
    upload = send(agent, b"content", name)
    [folder] = kept(site)
    assert {path.name for path in folder.iterdir()} == {upload.name, uploads.METADATA_NAME}
    assert (folder / upload.name).read_bytes() == b"content"


def test_a_file_that_is_not_a_video_fails_under_its_own_name_and_blocks_no_other(site, agent, video):
    send(agent, b"shopping list", "list.mp4")
    send(agent, f"ffconcat version 1.0\nfile '{video}'\n".encode(), "playlist.mp4")
    send(agent, video.read_bytes())
    done, playlist, failed = import_all(site, agent)
    assert (done.state, playlist.state, failed.state) == ("done", "failed", "failed")
    assert ("list.mp4" in failed.notes[0], str(site.data) in failed.notes[0]) == (True, False)


@pytest.mark.parametrize(
    ("fault", "raised"), [(EOFError(), EOFError), (OSError(errno.ENOSPC, "No space left"), StoreError)]
)
def test_an_interrupted_upload_or_a_full_disk_leaves_nothing(site, agent, fault, raised):
    upload = agent.uploads.new("a.mp4", None, None)
    with pytest.raises(raised), agent.uploads.receiving(upload, 100) as file:
        file.write(b"half")
        raise fault
    assert (kept(site), agent.uploads.all()) == ([], [])


def test_an_upload_over_a_limit_is_refused_before_it_is_sent(site, agent, monkeypatch):
    upload = agent.uploads.new("a.mp4", None, None)
    for size_bytes, cause in ((uploads.MAX_UPLOAD_BYTES + 1, "16 GB"), (FREE_BYTES - 1, "no room")):
        with pytest.raises(BadInput, match=cause), agent.uploads.receiving(upload, size_bytes):
            pytest.fail("the video was asked for")
    with (
        pytest.raises(BadInput, match="between the years"),
        agent.uploads.receiving(upload, 1, datetime(1601, 1, 1, tzinfo=UTC)),
    ):
        pytest.fail("the video was asked for")
    monkeypatch.setattr(uploads, "MAX_WAITING", 1)
    send(agent, b"first")
    with pytest.raises(BadInput, match="waiting already"):
        send(agent, b"second")
    assert len(kept(site)) == 1


def test_space_is_reserved_for_uploads_in_progress(site, agent, monkeypatch):
    def disk_usage(_):
        written = sum(path.stat().st_size for path in site.data.glob("uploads/*/*.mp4"))
        return SimpleNamespace(free=RetentionLimits().min_free_bytes + 100 - written)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.raises(EOFError), agent.uploads.receiving(agent.uploads.new("a.mp4", None, None), 60) as file:
        file.write(bytes(30))
        file.flush()
        with pytest.raises(BadInput, match=r"no room.*other uploads"):
            send(agent, bytes(41))
        send(agent, bytes(40))
        raise EOFError
    send(agent, bytes(60))
    assert len(kept(site)) == 2


def test_an_upload_in_progress_counts_as_waiting(agent, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_WAITING", 1)
    first = agent.uploads.new("a.mp4", None, None)
    with agent.uploads.receiving(first, 0), pytest.raises(BadInput, match="waiting already"):
        send(agent, b"second")


def test_a_restart_imports_complete_uploads_and_deletes_incomplete_ones(site, video):
    with site.open() as agent:
        whole = send(agent, video.read_bytes(), camera="Gate", start=at(3600))
        (site.data / "uploads" / send(agent, b"half").id / uploads.METADATA_NAME).unlink()
    with site.open() as agent:
        assert [(each.id, each.state) for each in import_all(site, agent)] == [(whole.id, "done")]
        assert (agent.event(1).camera, agent.event(1).start) == ("Gate", at(3608))


def test_stopping_during_an_import_loses_and_duplicates_nothing(site, agent, video, monkeypatch):
    process, watching = ScriptedPipeline.process, threading.Event()

    def run_slowly(pipeline, frame):
        if frame.at_s > 15:
            watching.set()
            agent.uploads._stop.wait(60)
        return process(pipeline, frame)

    send(agent, video.read_bytes())
    with monkeypatch.context() as patch, agent.uploads.importing():
        patch.setattr(ScriptedPipeline, "process", run_slowly)
        assert watching.wait(60)
    wait_until(lambda: all(thread.name != "importing uploads" for thread in threading.enumerate()))
    assert len(kept(site)) == 1
    [done] = import_all(site, agent)
    assert len(done.event_ids) == len(agent.events()) == len(VISITS)


@pytest.mark.parametrize("fault", [StoreError("the disk is full"), OSError("the disk is full")])
def test_an_upload_is_retried_after_an_error_that_is_not_in_the_video(site, agent, video, monkeypatch, fault):
    def fail(*_):
        raise fault

    send(agent, video.read_bytes())
    with monkeypatch.context() as patch, agent.uploads.importing():
        patch.setattr(ScriptedPipeline, "process", fail)
        [note] = wait_until(lambda: agent.uploads.all()[0].notes)
    assert ("tried again" in note, len(kept(site))) == (True, 1)
    assert import_all(site, agent)[0].state == "done"
