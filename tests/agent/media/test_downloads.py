"""Exports that are made to be downloaded."""

import hashlib
import json
import zipfile
from pathlib import Path

import pytest

from agent.db.media_folder import MediaFolder
from agent.errors import BadInput, NotFound
from agent.media.cache import ClipCache
from camera.config import CameraRegistry
from tests.agent.live import LEFT_HALF, PORCH, at, decode_frames, left_is_black

pytestmark = pytest.mark.only_on("sqlite")  # These are about files, not queries.


def cached(site):
    return list((site.data / "cache").glob("*"))


def test_one_event_is_downloaded_as_a_single_video(site, agent, video):
    agent.analyze(video, describe=False)
    download = agent.downloads.export_events([1, 1], records=False)
    path = agent.downloads.path(download.id)
    assert download.name == "porch 2026-03-02 08.00.03 event 1.mp4"
    assert (len(decode_frames(path)) > 8, cached(site)) == (True, [path])


def test_deleting_another_event_does_not_cancel_a_file_that_is_being_made(site, agent, monkeypatch):
    cache = ClipCache(MediaFolder(site.data))

    def write_record_late(path, content):
        with path.open("wb") as file:
            cache.remove_if(lambda _: False)
            file.write(content)

    monkeypatch.setattr(Path, "write_bytes", write_record_late)
    assert cache.get("key", ".mp4", lambda path: path.write_text("video"), []).read_text() == "video"


def test_a_zip_has_correct_records_and_no_path_whatever_the_camera_is_called(site, agent, video):
    agent.analyze(video, camera="../..\\up: ü", describe=False)
    download = agent.downloads.export_events([1, 2], records=False)
    with zipfile.ZipFile(path := agent.downloads.path(download.id)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert (download.name, len(files), cached(site)) == ("2 events.zip", 4, [path])
    assert all(name.startswith("up ü 2026") for name in files)
    for export in download.exports:
        record = json.loads(files[export.record_file])
        assert record["sha256"] == hashlib.sha256(files[record["file"]]).hexdigest()
        assert str(site.data).encode() not in files[export.record_file]


def test_a_span_is_downloaded_with_the_privacy_masks(rig, agent, site):
    rig.record(0)
    rig.run(0, 20)
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": LEFT_HALF}))
    download = agent.downloads.export_span("porch", at(4), at(12), records=False)
    assert left_is_black(agent.downloads.path(download.id))
    assert agent.downloads.export_span("porch", at(4), at(12), records=True).name.endswith(".zip")


def test_a_failed_or_oversized_export_leaves_nothing(site, agent, video):
    agent.analyze(video, describe=False)
    with pytest.raises(NotFound):
        agent.downloads.export_events([1, 99], records=True)
    for ids in ([], range(1, 52)):
        with pytest.raises(BadInput, match="from 1 to 50"):
            agent.downloads.export_events(ids, records=False)
    with pytest.raises(BadInput, match="at most an hour"):
        agent.downloads.export_span("porch", at(0), at(3601), records=False)
    assert cached(site) == []


@pytest.mark.parametrize("parcel_id", ["0" * 32 + ".zip", "../gatepost.db", "\udcff"])
def test_an_id_is_never_a_path(agent, parcel_id):
    with pytest.raises(NotFound, match="make it again"):
        agent.downloads.path(parcel_id)
