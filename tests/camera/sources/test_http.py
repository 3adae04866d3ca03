"""MJPEG, snapshot, FLV and MPEG-TS cameras."""

import logging
import subprocess
from itertools import islice

import pytest

from camera.config import CameraConfig
from camera.sources import SourceError, http, open_stream
from camera.sources.jpeg import JpegSplitter
from tests.camera.sources.mocks import PASSWORD, http_camera, jpeg, leaks
from tests.camera.video.media import write_video
from tests.support.rtsp_server import free_port


@pytest.fixture
def web(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(http, "SNAPSHOT_STEP_S", 0.05)
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with http_camera() as server:
        yield server
    assert not leaks("".join(record.getMessage() for record in caplog.get_records("call")))


def camera(url, password=PASSWORD):
    return CameraConfig(name="gate", url=url, user="admin", password=password)


def shades(config, count=3):
    with open_stream(config) as stream:
        assert (stream.video.codec.name, stream.video.width, stream.has_timestamps) == ("mjpeg", 64, False)
        frames = [frame for packet in islice(stream.packets(), count) for frame in packet.decode()]
        return [int(frame.to_ndarray(format="rgb24")[0, 0, 0]) for frame in frames]


@pytest.mark.parametrize("path", ["stream.jpg", "no_first_boundary", "moved"])
def test_every_frame_of_a_stream_arrives_in_order(web, path):
    assert shades(camera(f"{web.url}/open/{path}")) == [2, 3, 4]


def test_a_snapshot_is_asked_for_again_whatever_its_name(web):
    assert shades(camera(f"{web.url}/open/snapshot.mjpg")) == [128] * 3
    assert web.logins == [""] * 5


@pytest.mark.parametrize("path", ["basic/snapshot", "digest/snapshot", "query/snapshot?pwd={password}&n=1"])
def test_each_kind_of_login_takes_an_awkward_password(web, path):
    assert shades(camera(f"{web.url}/{path}"), 1) == [128]
    assert any(login.startswith("Basic") for login in web.logins) == path.startswith("basic")
    with pytest.raises(SourceError, match="wrong user name or password"):
        shades(camera(f"{web.url}/{path}", PASSWORD + "x"))


@pytest.mark.parametrize(
    ("path", "kind", "words"),
    [
        ("nothing", "path", "wrong path"),
        ("elsewhere", "path", "another host"),
        ("busy", "unreachable", "503"),
        ("page", "unsupported", "not with JPEG"),
        ("wide", "unsupported", "limit is 8192"),
        ("endless", "unsupported", "32 MB"),
        ("short", "ended", "ended"),
        ("freezes", "silent", "no picture"),
        ("sends_junk", "silent", "no picture"),
    ],
)
def test_each_failure_is_named_and_carries_no_password(web, path, kind, words):
    config = camera(f"{web.url}/query/{path}?pwd={{password}}")
    timeout_s = 0.5 if kind == "silent" else 20
    with (
        pytest.raises(SourceError, match=words) as caught,
        open_stream(config, timeout_s=timeout_s) as stream,
    ):
        list(stream.packets())
    assert (caught.value.kind, caught.value.__context__) == (kind, None)
    assert not leaks(repr(caught.value))


@pytest.mark.parametrize(
    ("container", "path", "kind"),
    [
        ("flv", "video", "ended"),
        ("mpegts", "video", "ended"),
        ("flv", "video_freezes", "silent"),
        ("flv", "video_sends_junk", "silent"),
    ],
)
def test_h264_arrives_with_its_own_times_until_it_stops(web, tmp_path, container, path, kind):
    web.video = write_video(tmp_path / "video", range(30), format=container).read_bytes()
    config, times = camera(f"{web.url}/query/{path}?app=bcs&pwd={{password}}"), []
    with (
        pytest.raises(SourceError) as caught,
        open_stream(config, timeout_s=1 if kind == "silent" else 20) as stream,
    ):
        assert (stream.video.codec.name, stream.video.width, stream.has_timestamps) == ("h264", 160, True)
        times.extend(float(packet.pts * packet.time_base) for packet in stream.packets())
    assert [round(at_s - times[0], 3) for at_s in times[:29]] == [number / 10 for number in range(29)]
    assert (caught.value.kind, caught.value.__context__) == (kind, None)


@pytest.mark.parametrize("audio", [False, True])
def test_the_sound_in_flv_comes_only_when_asked_for(web, program, audio):
    source = ["-f", "lavfi", "-i", "testsrc=s=64x48:r=10:d=2", "-f", "lavfi", "-i", "sine=r=16000:d=2"]
    codecs = ["-c:v", "libx264", "-pix_fmt", "yuv420p", "-c:a", "aac"]
    web.video = subprocess.check_output(
        [program("ffmpeg"), "-v", "error", *source, *codecs, "-f", "flv", "-"]
    )
    with open_stream(camera(f"{web.url}/open/video").model_copy(update={"audio": audio})) as stream:
        kinds = {packet.stream.type for packet in islice(stream.packets(), 15)}
    assert kinds == ({"video", "audio"} if audio else {"video"})


def test_a_closed_port_is_unreachable():
    with pytest.raises(SourceError, match=r"unreachable \(connection refused\)"):
        shades(camera(f"http://127.0.0.1:{free_port()}/"))


@pytest.mark.parametrize("chunk_bytes", [1, 7, 100_000])
def test_frames_are_found_past_thumbnails_junk_and_one_cut_short(chunk_bytes):
    whole = [jpeg(10, exif=b"Exif\0\0" + jpeg(size=(8, 8))), jpeg(20, progressive=True), jpeg(30)]
    data = b"junk\xff" + whole[0] + b"\r\n--x\r\n" + jpeg()[:-6] + whole[1] + b"\xff\xd8\xff\xd9" + whole[2]
    splitter = JpegSplitter()
    chunks = (data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes))
    found = [image for chunk in chunks for image in splitter.feed(chunk)]
    assert [image.data for image in found] == whole
    assert {(image.width, image.height) for image in found} == {(64, 48)}
