"""The demo's choice of sample, against a mock of the download on loopback."""

import hashlib
import json
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from camera.video import VideoFile
from gatepost.cli.analysis import temporary_data_folder
from gatepost.ops import demo
from gatepost.ops.demo import SIX_VISITORS, choose_demo_video
from gatepost.settings import load_settings

CONTENT = b"the published clip"


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The clip's description, and the file that the mock serves for it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(demo, "write_synthetic_video", lambda target: target)
    served = tmp_path / "site" / "clip.mp4"
    served.parent.mkdir()
    served.write_bytes(CONTENT)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/clip.mp4"
        yield replace(SIX_VISITORS, url=url, sha256=hashlib.sha256(CONTENT).hexdigest(), size=18), served
        server.shutdown()


def test_the_demo_keeps_out_of_the_owners_database(monkeypatch):
    monkeypatch.setenv("GATEPOST_DATABASE_URL", "postgresql://127.0.0.1:9/own")
    with temporary_data_folder(load_settings()) as settings:
        assert settings.database_url is None


def test_a_named_video_comes_first_then_the_footage_folder(published, tmp_path):
    clip, _ = published
    (tmp_path / clip.name).touch()
    assert choose_demo_video(tmp_path / "mine.mp4", tmp_path, tmp_path / "kept", clip).path.name == "mine.mp4"
    sample = choose_demo_video(None, tmp_path, tmp_path / "kept", clip)
    assert (sample.path, "CC BY 4.0" in sample.credit) == (tmp_path / clip.name, True)


def test_a_download_is_credited_cached_and_repaired(published, tmp_path):
    clip, served = published
    sample = choose_demo_video(None, tmp_path, tmp_path / "kept", clip)
    assert (sample.path.read_bytes(), "CC BY 4.0" in sample.credit) == (CONTENT, True)
    sample.path.write_bytes(CONTENT[:5])
    assert choose_demo_video(None, None, tmp_path / "kept", clip).path.read_bytes() == CONTENT
    served.unlink()
    assert choose_demo_video(None, None, tmp_path / "kept", clip) == sample


@pytest.mark.parametrize(
    ("content", "cause"), [(b"other", "SHA-256"), (CONTENT * 2, "longer"), (None, "404")]
)
def test_a_failed_download_leaves_nothing_and_a_synthetic_video_is_used(
    published, tmp_path, caplog, content, cause
):
    clip, served = published
    served.write_bytes(content) if content else served.unlink()
    assert "synthetic" in choose_demo_video(None, None, tmp_path / "kept", clip).credit
    assert cause in caplog.text
    assert list((tmp_path / "kept").iterdir()) == []


def test_the_download_is_the_labelled_clip(footage):
    truth = next(
        c for c in json.loads((footage / "truth.json").read_text()) if c["file"] == SIX_VISITORS.name
    )
    assert SIX_VISITORS.url.endswith(f"/{truth['source']}/{truth['commit']}/{truth['source_path']}")
    assert SIX_VISITORS.sha256 == truth["sha256"]
    assert SIX_VISITORS.size == (footage / SIX_VISITORS.name).stat().st_size


def test_figures_cross_a_still_yard_in_the_synthetic_video(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "FPS", 2)
    with VideoFile(demo.write_synthetic_video(tmp_path / "staged.mp4")) as scene:
        frames = [frame.gray(64).astype(int) for frame in scene.frames()]
    marks = "".join("x" if (abs(frame - frames[0]) > 30).mean() > 0.01 else " " for frame in frames)
    assert len(marks.split()) == len(demo.FIGURES)


def test_the_demo_leaves_the_owners_data_alone_and_exits(run, video, data):
    done = run("demo", video)
    assert done.status == 0
    assert "red coat" in done.out
    assert "2 people" in done.out.partition("How many people")[2]
    assert not data.exists()
    assert run("demo", video.with_name("absent.mp4")).status == 2
