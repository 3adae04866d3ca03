"""Clips, snapshots and exports, and the privacy masks on them."""

import hashlib
import io
import json

import numpy as np
import pytest
from PIL import Image

from agent.errors import BadInput, NotFound, StoreError
from camera.config import CameraRegistry
from tests.agent.fakes import make_video
from tests.agent.live import LEFT_HALF, PORCH, at, decode_frames, left_is_black, visit

pytestmark = pytest.mark.only_on("sqlite")  # These are about files, not queries.

MASKED = PORCH.model_copy(update={"layout": LEFT_HALF})


def test_a_live_clip_begins_where_the_event_says_and_is_made_once(rig, agent):
    rig.record(0, 20)
    rig.report(visit(19, 25))
    clip, path = agent.event(1).clip, agent.clip_path(1)
    assert (clip.start, clip.end, len(decode_frames(path))) == (at(12), at(30), 2 * 18)
    made = path.stat()
    assert (agent.clip_path(1).stat().st_ino, path.stat().st_mtime_ns) == (made.st_ino, made.st_mtime_ns)


def test_a_clip_grows_with_its_footage(rig, agent):
    rig.record(0)
    rig.report(visit(13, 19))
    assert len(decode_frames(agent.clip_path(1))) == 2 * 12
    rig.record(20)
    assert len(decode_frames(agent.clip_path(1))) == 2 * 16


def test_the_cache_is_bounded(site, rig, agent, monkeypatch):
    rig.record(0)
    size = agent.span_path("porch", at(0), at(10)).stat().st_size
    monkeypatch.setattr("agent.media.cache.MAX_BYTES", 2.5 * size)
    monkeypatch.setattr("agent.media.cache.IN_USE_S", -1)
    for start_s in range(1, 6):
        assert agent.span_path("porch", at(start_s), at(start_s + 10)).is_file()
    assert len(list(site.data.glob("cache/*"))) == 2


def test_a_new_mask_applies_to_earlier_clips_and_snapshots(site, rig, agent, tmp_path):
    def all_shown():
        exports = [agent.export_event(n, tmp_path / f"{n}.mp4", overwrite=True).file for n in (1, 2)]
        span = agent.span_path("porch", at(0), at(9))
        return [*exports, span, *(get(n) for get in (agent.clip_path, agent.snapshot_path) for n in (1, 2))]

    rig.record(0)
    rig.report(visit(6, 10))
    agent.analyze(make_video(tmp_path / "old.mp4", shade=200), camera="porch", describe=False)
    assert not any(map(left_is_black, all_shown()))
    CameraRegistry(site.data).put(MASKED)
    assert all(map(left_is_black, all_shown()))
    rig.report()
    CameraRegistry(site.data).remove("porch")
    assert all(map(left_is_black, all_shown()))
    CameraRegistry(site.data).path.write_text("{")
    with pytest.raises(StoreError, match="damaged"):
        agent.clip_path(1)


def test_jobs_that_were_queued_before_a_mask_see_nothing_under_it(site, rig, agent, monkeypatch):
    seen, embed, generate = [], site.models.embed_pictures, site.models.generate
    monkeypatch.setattr(site.models, "embed_pictures", lambda p, *rest: seen.extend(p) or embed(p, *rest))
    monkeypatch.setattr(site.models, "generate", lambda q, p, *rest: seen.extend(p) or generate(q, p, *rest))
    rig.report(visit(6, 10, frames=("red", "red", "red")))
    CameraRegistry(site.data).put(MASKED)
    while agent._jobs.run_next():
        pass
    assert site.models.count("embed_pictures") and site.models.count("generate")
    for image in seen:
        pixels = np.asarray(Image.open(io.BytesIO(image)))
        assert pixels[:, :8].max() < 25 < pixels[:, -4:].max()


def test_an_import_uses_the_layout_of_its_camera(site, rig, agent, tmp_path):
    CameraRegistry(site.data).put(MASKED)
    agent.analyze(make_video(tmp_path / "porch.mp4", shade=200), describe=False)
    assert site.layout == LEFT_HALF
    assert agent.clip_path(1).is_relative_to(site.data / "media")
    assert left_is_black(agent.clip_path(1))


def test_an_export_has_its_hash_times_and_gaps_beside_it(site, rig, tmp_path):
    rig.record(0, 40)
    with site.open(write=False) as reader:
        done = reader.export("porch", at(9), at(90), tmp_path / "out.mp4")
    assert json.loads((tmp_path / "out.mp4.json").read_text()) == done.model_dump(mode="json")
    assert done.sha256 == hashlib.sha256((tmp_path / "out.mp4").read_bytes()).hexdigest()
    assert (done.camera, done.start, done.end) == ("Porch", at(8), at(60))
    assert [(gap.start, gap.end) for gap in done.gaps] == [(at(20), at(40)), (at(60), at(90))]


@pytest.mark.parametrize("name", ["taken.mp4", "noted.mp4", "absent/a.mp4", "a.avi", ".", "data/media/a.mp4"])
def test_an_export_overwrites_nothing(rig, agent, tmp_path, name):
    rig.record(0)
    for taken in ("taken.mp4", "noted.mp4.json"):
        (tmp_path / taken).write_text("mine")
    before = set(tmp_path.iterdir())
    with pytest.raises(BadInput):
        agent.export("porch", at(0), at(5), tmp_path / name)
    assert (set(tmp_path.iterdir()), (tmp_path / "taken.mp4").read_text()) == (before, "mine")


@pytest.mark.parametrize(
    ("camera", "start_s", "end_s", "error"),
    [
        ("porch", 30, 40, NotFound),
        ("shed", 0, 5, NotFound),
        ("porch", 5, 5, BadInput),
        ("porch", 0, 9999, BadInput),
    ],
)
def test_a_span_that_cannot_be_played_is_refused(rig, agent, camera, start_s, end_s, error):
    rig.record(0)
    with pytest.raises(error):
        agent.span_path(camera, at(start_s), at(end_s))
