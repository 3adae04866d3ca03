import ctypes
import threading
from fractions import Fraction
from itertools import groupby, pairwise
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

from camera.config import CameraConfig, CameraRegistry
from camera.layout import Area, Layout
from camera.live import service
from camera.live.backlog import ClipBacklog
from camera.live.processor import CameraProcessor
from camera.live.scheduler import LiveDecoder, SharedModels
from camera.live.service import PerceptionService
from camera.recording.feed import FeedPacket, StreamStart
from camera.types import AnalysisReport, EventReport, Label
from tests.camera.scenes import HEIGHT, RED, WIDTH, ColourClassifier, ColourDetector, at, draw, film
from tests.support.waiting import wait_until

EPOCH = 1_772_438_400.0
START = StreamStart("h264", b"", WIDTH, HEIGHT, 1.0)


def encode(script, seconds, *, fps=10, gop_s=2, b_frames=0, qp=20):
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = WIDTH, HEIGHT, "yuv420p", Fraction(1, fps)
    codec.options = {"preset": "ultrafast", "qp": str(qp), "g": str(gop_s * fps), "bf": str(b_frames)}
    packets = []
    for at_s, rgb in film(script, seconds, fps):
        frame = av.VideoFrame.from_ndarray(rgb, format="rgb24")
        frame.pts = round(at_s * fps)
        packets += codec.encode(frame)
    return [FeedPacket(bytes(p), EPOCH + p.pts / fps, p.is_keyframe) for p in packets + codec.encode(None)]


def visit(begins_s):
    return lambda canvas, t: draw(canvas, RED, at(t - begins_s, (0, -20), (6, WIDTH)), 70)


def quiet(canvas, t):
    return None


class Harness:
    def __init__(self, may_decode_all=True, is_loaded=True, backlog=None, clock=lambda: 0.0):
        self.backlog = backlog or ClipBacklog()
        self.models = SharedModels(lambda: ColourDetector({RED: Label.PERSON}), ColourClassifier({}))
        if is_loaded:
            self.models.load(threading.Event())
        self.reports, self.now_s = [], 0.0
        self.processor = CameraProcessor(
            "porch",
            Layout(),
            self.models,
            self.backlog,
            lambda r: self.reports.append((self.now_s, r)),
            clock,
        )
        self.processor.may_decode_all = may_decode_all
        self.processor.start(START)

    def feed(self, packets, behind_s=0.0):
        for packet in packets:
            self.now_s = packet.at_s - EPOCH
            self.processor.process(packet, behind_s)
        return self

    def events(self):
        return [(when, r) for when, r in self.reports if isinstance(r, EventReport)]

    def coverage(self):
        return [r for _, r in self.reports if isinstance(r, AnalysisReport)]

    def changes(self, field):
        return [value for value, _ in groupby(getattr(report, field) for report in self.coverage())]


@pytest.mark.parametrize("b_frames", [0, 2])
def test_an_event_opens_while_the_visitor_is_there_and_closes_once(b_frames):
    events = Harness().feed(encode(visit(3), 16, b_frames=b_frames)).events()
    (opened_s, first), (_, last) = events[0], events[-1]
    assert opened_s < 4.5 and not first.is_final and first.event.frames
    assert [report.is_final for _, report in events].count(True) == 1 and last.is_final
    assert last.event.start_s - EPOCH == pytest.approx(3.2, abs=0.4)


def test_analysis_reports_cover_the_time_without_a_break():
    coverage = Harness(may_decode_all=False).feed(encode(visit(9), 24)).coverage()
    assert all(a.until_s == b.since_s for a, b in pairwise(coverage))
    assert (coverage[0].since_s, coverage[-1].until_s) == (EPOCH, pytest.approx(EPOCH + 23, abs=1))


def test_an_idle_camera_over_budget_decodes_only_keyframes_and_says_so(monkeypatch):
    packets, decoded, send = encode(quiet, 20), [], LiveDecoder._send
    monkeypatch.setattr(LiveDecoder, "_send", lambda self, p: decoded.append(p) or send(self, p))
    harness = Harness(may_decode_all=False).feed(packets)
    assert [p.at_s - EPOCH for p in decoded if p] == list(range(0, 20, 2))
    assert harness.coverage()[-1].decoding == "keyframes"


@pytest.mark.parametrize("b_frames", [0, 2])
def test_on_going_active_the_buffered_gop_gives_the_event_its_true_start(b_frames):
    harness = Harness(may_decode_all=False).feed(encode(visit(10.3), 28, b_frames=b_frames))
    (track,) = harness.events()[-1][1].event.tracks
    assert track.start_s - EPOCH == pytest.approx(10.5, abs=0.4)
    assert harness.changes("decoding")[-3:] == ["keyframes", "all", "keyframes"]


def test_what_a_camera_costs_is_remembered_across_a_reconnection():
    harness = Harness().feed(encode(quiet, 8, fps=2))
    measured = harness.processor.demand().cost
    harness.processor.start(START)
    assert harness.processor.demand().cost == measured != LiveDecoder(START).cost


def test_a_camera_with_rare_keyframes_is_never_idle_during_a_visit():
    harness = Harness(may_decode_all=False).feed(encode(visit(14), 26, fps=5, gop_s=60))
    assert harness.events()[-1][1].event.start_s - EPOCH == pytest.approx(14.3, abs=0.5)


def test_a_break_in_the_stream_closes_the_event_and_is_not_reported_as_analysed():
    packets = encode(visit(3), 20)
    harness = Harness().feed(packets[:60] + packets[140:])
    assert harness.events()[-1][1].is_final
    assert not any(report.since_s < EPOCH + 10 < report.until_s for report in harness.coverage())


def test_a_short_break_is_not_reported_as_analysed():
    packets = encode(quiet, 16, fps=2)
    harness = Harness().feed(packets[:12])
    harness.processor.start(START)
    assert not any(
        report.since_s < EPOCH + 8 < report.until_s for report in harness.feed(packets[20:]).coverage()
    )


@pytest.mark.parametrize("back_s", [3, 3600])
def test_a_visit_is_seen_after_the_clock_is_set_back(back_s):
    packets = encode(visit(14), 26)
    harness = Harness(may_decode_all=False).feed(packets[:80])
    harness.processor.start(START)
    harness.feed(FeedPacket(p.data, p.at_s - back_s, p.is_keyframe) for p in packets[80:])
    assert harness.events()[-1][1].event.start_s - EPOCH == pytest.approx(14.2 - back_s, abs=0.4)
    assert all(report.since_s <= report.until_s for report in harness.coverage())


def test_a_covered_lens_is_reported_from_when_it_was_covered():
    def script(canvas, t):
        if 5 <= t < 20:
            canvas[:] = 25
        return cv2.putText(canvas.astype(np.uint8), f"{t:04.1f}", (4, 12), 0, 0.4, (255, 255, 255))

    harness = Harness().feed(encode(script, 24, fps=5))
    assert harness.changes("state") == ["clear", "covered", "clear"]
    covered = next(report for report in harness.coverage() if report.state == "covered")
    assert covered.since_s - EPOCH == pytest.approx(5, abs=1.1)
    assert harness.events() == []


def test_an_image_that_stops_changing_is_frozen_and_a_still_scene_is_not():
    stuck = Harness().feed(encode(lambda canvas, t: canvas if t > 40 else None, 76, fps=2))
    assert stuck.changes("state") == ["clear", "frozen"]
    assert next(r for r in stuck.coverage() if r.state == "frozen").since_s - EPOCH == pytest.approx(
        41, abs=2
    )


def test_a_dim_night_scene_is_not_taken_for_a_covered_lens():
    def script(canvas, t):
        canvas *= 1.0 if t < 4 else 0.3

    assert Harness().feed(encode(script, 20, fps=2)).changes("state") == ["clear"]


def test_time_without_a_detector_is_unanalysed_but_can_be_viewed():
    packets = encode(quiet, 12, fps=2)
    harness = Harness(is_loaded=False).feed(packets[:12])
    assert harness.processor.latest is not None and harness.changes("error") == ["the detector is loading"]
    harness.models.load(threading.Event())
    assert harness.feed(packets[12:]).changes("state") == ["unanalysed", "clear"]


def test_what_was_analysed_just_before_a_new_stream_is_reported():
    harness = Harness().feed(encode(quiet, 4, fps=2))
    harness.processor.start(START)
    assert harness.coverage()[-1].until_s == pytest.approx(EPOCH + 3, abs=0.01)


def test_undecodable_video_is_never_reported_as_analysed():
    rubbish = [FeedPacket(b"\0\0\0\1" + bytes([n]) * 99, EPOCH + n, n % 2 == 0) for n in range(40)]
    assert Harness().feed(rubbish).changes("error") == ["its video cannot be decoded"]


def test_perception_follows_the_camera_config_and_restarts_a_crashed_camera(tmp_path, monkeypatch):
    packets, reports, connections, stop = encode(quiet, 4, fps=2), [], [], threading.Event()

    def read_feed(feed, key, stop):
        connections.append(key)
        if len(connections) == 1:
            raise RuntimeError("a bug")
        yield from (START, *packets)
        stop.wait()

    def left_is_black():
        snapshot = perception.preview(camera.key)
        return snapshot and cv2.imdecode(np.frombuffer(snapshot.jpeg, np.uint8), 0)[:, :100].max() < 10

    monkeypatch.setattr(service, "read_feed", read_feed)
    monkeypatch.setattr(service, "POLL_S", 0.01)
    monkeypatch.setattr(service, "RESTART_S", 0.01)
    perception = PerceptionService(
        tmp_path, tmp_path / "feed", lambda: ColourDetector({}), ColourClassifier({}), reports.append
    )
    thread = threading.Thread(target=perception.run, args=(stop,))
    thread.start()
    try:
        CameraRegistry(tmp_path).put(camera := CameraConfig(name="Porch", url="rtsp://127.0.0.1/porch"))
        wait_until(lambda: perception.preview(camera.key))
        assert not left_is_black() and wait_until(lambda: reports)[0].camera == camera.key
        garden = Area(name="garden", corners=((0, 0), (0.5, 0), (0.5, 1), (0, 1)))
        CameraRegistry(tmp_path).put(camera.model_copy(update={"layout": Layout(privacy=(garden,))}))
        wait_until(left_is_black)
        CameraRegistry(tmp_path).remove("Porch")
        wait_until(lambda: perception.preview(camera.key) is None)
    finally:
        stop.set()
        thread.join()


def test_the_decoder_gets_the_zero_padding_that_ffmpeg_reads_past_the_end():
    decoder, sent, data = LiveDecoder(START), [], b"\xff" * 1000
    decoder._codec = SimpleNamespace(decode=lambda packet: sent.append(packet) or [])
    decoder.decode(FeedPacket(data, EPOCH, is_keyframe=True))
    assert sent[0].buffer_ptr != ctypes.cast(data, ctypes.c_void_p).value
    assert ctypes.string_at(sent[0].buffer_ptr, 1064) == data + bytes(64)
