"""The recorder against a real RTSP server."""

import threading
from functools import partial
from itertools import islice, pairwise

import av
import numpy as np
import pytest

from camera.config import CameraConfig
from camera.recording.connection import RecorderOptions
from camera.recording.feed import FeedPacket, StreamStart, read_feed
from camera.recording.segments import segment_paths
from camera.sources import open_stream
from camera.video import Frame
from tests.camera.recording.fakes import frames_of, recorded_numbers, recording, segments_in, wait_for
from tests.camera.recording.media import loudness, with_tone
from tests.camera.video.media import B_FRAMES, number_of, write_video
from tests.support.rtsp_server import RtspServer

PASSWORD = "p@ss #/%+?"


@pytest.fixture
def server(tmp_path, program):
    program("mediamtx"), program("ffmpeg")
    with RtspServer(tmp_path / "server", password=PASSWORD) as server:
        yield server


def camera(server, name, **settings):
    login = {"user": server.user, "password": PASSWORD}
    return CameraConfig(name=name, url=server.url(name), **login | settings)


def latest(reports, camera):
    return next((report for report in reversed(reports) if report.camera == camera.key), None)


def is_online(reports, camera):
    return bool(latest(reports, camera)) and latest(reports, camera).is_online


def read_from_feed(feed, key, num_packets):
    """The stream's start, and the times of its frames by number, decoded from the feed alone."""
    stop = threading.Event()
    deadline = threading.Timer(40, stop.set)
    deadline.start()
    items = (item for item in read_feed(feed, key, stop) if isinstance(item, StreamStart | FeedPacket))
    start, *packets = islice(items, num_packets + 1)
    deadline.cancel()
    decoder, times = av.CodecContext.create(start.codec, "r"), {}
    decoder.extradata = start.extradata
    for packet in packets:
        coded = av.Packet(packet.data)
        coded.pts = round(packet.at_s * 1000)
        times |= {number_of(Frame(0, frame)): frame.pts / 1000 for frame in decoder.decode(coded)}
    return start, times


def test_each_codec_is_recorded_and_a_wrong_password_is_named(server, data, feed, tmp_path, caplog):
    server.publish("h264", write_video(tmp_path / "a.mp4", range(600), x264=B_FRAMES))
    server.publish("h265", write_video(tmp_path / "b.mp4", range(200), codec="libx265"))
    server.publish("g711", with_tone(tmp_path / "c.mov", "pcm_mulaw"))
    cameras = [camera(server, "h264"), camera(server, "h265"), camera(server, "g711", audio=True)]
    locked = camera(server, "h264", password="not it").model_copy(update={"name": "locked"})
    with recording(data, feed, [*cameras, locked], segment_s=2, batch_s=RecorderOptions().batch_s) as reports:
        _, times = read_from_feed(feed, cameras[0].key, 20)
        wait_for(lambda: all(len(list(segment_paths(data, each.key))) >= 3 for each in cameras))
    assert "wrong user name or password" in latest(reports, locked).error
    assert "not it" not in caplog.text + repr(reports)
    segments = {each.name: [one for one in segments_in(data) if one.key == each.key][:2] for each in cameras}
    assert all(abs(second.start_s - first.end_s) < 0.35 for first, second in segments.values())
    numbers = recorded_numbers(segments["h264"])
    assert len(numbers) >= 40 and all(later == earlier + 1 for earlier, later in pairwise(numbers))
    assert segments["h265"][0].codec == "hevc" and len(recorded_numbers(segments["h265"])) >= 30
    assert np.median(loudness(segments["g711"][1].path)) > 0.2
    recorded = {
        number_of(frame): segment.start_s + frame.at_s - frames[0].at_s
        for segment in segments_in(data)
        if segment.camera_name == "h264"
        for frames in [frames_of(segment.path)]
        for frame in frames
    }
    assert len(times) > 15 and all(abs(recorded[number] - at_s) < 0.01 for number, at_s in times.items())


def test_a_freeze_and_a_restart_are_reported_and_recording_resumes(server, data, feed, tmp_path):
    server.publish("porch", write_video(tmp_path / "a.mp4", gop=3))
    porch = camera(server, "porch")
    with_short_timeout = partial(open_stream, timeout_s=2.5)
    with recording(data, feed, [porch], open_stream=with_short_timeout, retry_s=(0.1,)) as reports:
        for fail, recover in ((server.freeze, server.thaw), (server.stop, server.start)):
            wait_for(lambda: is_online(reports, porch))
            fail()
            wait_for(lambda: not is_online(reports, porch))
            recover()
        wait_for(lambda: is_online(reports, porch))
    assert any("sent no picture" in (report.error or "") for report in reports)
    segments = segments_in(data)
    assert len(segments) >= 3 and all(recorded_numbers([segment]) for segment in segments)
    assert segments[1].start_s - segments[0].end_s > 1


def test_the_substream_is_analysed_and_the_main_stream_is_its_fallback(server, data, feed, tmp_path):
    server.publish("porch", write_video(tmp_path / "main.mp4", size=(320, 192), gop=3))
    porch = camera(server, "porch", substream_url=server.url("small"))
    with recording(data, feed, [porch], retry_s=(0.1,)) as reports:
        assert read_from_feed(feed, porch.key, 1)[0].width == 320
        wait_for(lambda: is_online(reports, porch) and "substream failed" in (reports[-1].error or ""))
        server.publish("small", write_video(tmp_path / "small.mp4", gop=3))
        wait_for(lambda: reports[-1].error is None)
        assert read_from_feed(feed, porch.key, 1)[0].width == 160
    assert {segment.width for segment in segments_in(data)} == {320}
