"""Squeezed frames get their true shape in the feed, live video, segments and exports."""

import io
import threading
from contextlib import contextmanager
from itertools import cycle

import av
import pytest

from camera.ffmpeg import substream_pixel_aspect
from camera.layout import Area
from camera.recording import writer
from camera.recording.export import export_span
from camera.recording.feed import StreamStart, read_feed
from camera.sources import CameraStream
from camera.sources.certificates import PinStore
from camera.sources.probe import probe_camera
from tests.camera.recording.fakes import NOON, PORCH, recording
from tests.camera.recording.test_restream import feed_of
from tests.camera.sources.mocks import http_camera
from tests.camera.video.media import write_video

WIDE = 16 / 9
MASK = (Area(name="corner", corners=((0, 0), (0.1, 0), (0.1, 0.1))),)


def shape_of(source):
    with av.open(source) as container:
        video = container.streams.video[0]
        return video.width * (video.sample_aspect_ratio or 1) / video.height


@pytest.mark.parametrize(
    ("size", "main_shape", "shape"),
    [
        ((640, 480), WIDE, WIDE),
        ((704, 576), WIDE, WIDE),
        ((640, 360), 4 / 3, 4 / 3),
        ((896, 512), WIDE, 1.75),
        ((640, 480), None, 4 / 3),
    ],
)
def test_a_substream_takes_the_main_streams_shape(size, main_shape, shape):
    assert size[0] * substream_pixel_aspect(*size, 1.0, main_shape) / size[1] == pytest.approx(shape)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_half_width_video_is_recorded_and_exported_wide(record, tmp_path, codec):
    segments = record(write_video(tmp_path / "a.mp4", range(3), size=(960, 1080), codec=codec))
    assert [shape_of(str(segment.path)) for segment in segments] == [pytest.approx(WIDE)]
    for privacy in ((), MASK):
        export_span(segments, NOON, NOON + 1, target := tmp_path / "out.mp4", privacy=privacy)
        assert shape_of(str(target)) == pytest.approx(WIDE)


def test_a_four_by_three_substream_is_fed_and_shown_wide(data, feed, tmp_path, monkeypatch):
    videos = [
        write_video(tmp_path / f"{n}.flv", range(10), size=size)
        for n, size in enumerate([(320, 180), (160, 120)])
    ]
    camera, stop = PORCH.model_copy(update={"substream_url": PORCH.url}), threading.Event()

    @contextmanager
    def play(_, *, substream, pins):
        with av.open(str(videos[substream])) as container:
            kept = [packet for packet in container.demux() if packet.size]

            def packets():
                for packet in cycle(kept):
                    stop.wait(0.02)
                    copy = av.Packet(bytes(packet))
                    copy.stream, copy.is_keyframe = packet.stream, packet.is_keyframe
                    yield copy

            yield CameraStream(container.streams.video[0], None, packets, False, 0.1)

    with recording(data, feed, [camera], open_stream=play):
        start = next(item for item in read_feed(feed, camera.key, stop) if isinstance(item, StreamStart))
    assert (start.width, start.width * start.pixel_aspect / start.height) == (160, pytest.approx(WIDE))
    monkeypatch.setattr(writer, "read_feed", lambda *_: iter([start, *feed_of(videos[1])[1:]]))
    assert shape_of(io.BytesIO(b"".join(writer.restream(feed, camera.key)))) == pytest.approx(WIDE)


def test_a_probe_shows_both_streams_in_their_true_shape(tmp_path):
    with http_camera() as main, http_camera() as sub:
        main.video = write_video(tmp_path / "main.flv", range(3), size=(960, 1080), gop=1).read_bytes()
        sub.video = write_video(tmp_path / "sub.flv", range(3), size=(352, 288), gop=1).read_bytes()
        urls = {"url": f"{main.url}/open/video", "substream_url": f"{sub.url}/open/video"}
        result = probe_camera([PORCH.model_copy(update=urls)], PinStore(), watch_s=20)
    sizes = [(found.frame.width, found.frame.height) for found in (result.main, result.substream)]
    assert sizes == [(1920, 1080), (512, 288)]
