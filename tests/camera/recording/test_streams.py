"""Every kind of stream becomes playable segments with the right times."""

import stat
from itertools import pairwise

import av
import numpy as np
import pytest

from camera.config import CameraRegistry
from camera.layout import Area, Layout
from camera.recording.recorder import CameraRecorder
from tests.camera.recording.fakes import NOON, PORCH, frames_of, recorded_numbers, wait_for
from tests.camera.recording.media import LEFT, RIGHT, loudness, with_tone
from tests.camera.video.media import TEN_SECONDS, number_of, with_damaged_packets, write_video

KINDS = {
    name: TEN_SECONDS[name]
    for name in (
        *("plain.mp4", "reordered.mp4", "reordered.ts", "reordered.mkv", "long_gop.mp4", "raw.264"),
        *("mpeg4.avi", "jump_back.ts", "jump_forward.ts", "restart.ts", "resolution_change.ts"),
    )
} | {
    "mjpeg.mkv": lambda path: write_video(path, codec="mjpeg", pix_fmt="yuvj422p", size=(161, 97)),
    "webcam.nut": lambda path: write_video(path, codec="rawvideo", pix_fmt="yuyv422"),
}


@pytest.mark.parametrize("name", KINDS)
def test_every_frame_is_recorded_at_its_time(record, tmp_path, name):
    video = KINDS[name](tmp_path / name)
    segments = record(video, has_timestamps=name != "mjpeg.mkv")
    assert recorded_numbers(segments) == list(range(100))
    for segment in segments:
        frames = frames_of(segment.path)
        times = [segment.start_s - NOON + frame.at_s - frames[0].at_s for frame in frames]
        assert times == pytest.approx([number_of(frame) / 10 for frame in frames], abs=0.25)
    assert segments[-1].end_s - segments[0].start_s == pytest.approx(10, abs=0.15)
    assert all(abs(later.start_s - earlier.end_s) < 0.5 for earlier, later in pairwise(segments))


def test_segments_are_private_and_describe_themselves(record, tmp_path, data):
    segments = record(write_video(tmp_path / "a.mp4"))
    assert [segment.start_s - NOON for segment in segments] == [0, 3, 6, 9]
    first = segments[0]
    assert first.path == data / "media/recordings" / PORCH.key / "2026-03-02/20260302T120000.000Z.mp4"
    assert (first.key, first.camera_name, first.end_s) == (PORCH.key, "Porch é", NOON + 3)
    assert (first.width, first.height, first.codec, first.is_masked) == (160, 96, "h264", False)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (data / "media").rglob("*"))


def test_h265_is_tagged_hvc1(record, tmp_path):
    [segment] = record(write_video(tmp_path / "a.mp4", range(20), codec="libx265"))
    with av.open(str(segment.path)) as container:
        assert container.streams.video[0].codec_context.codec_tag == "hvc1"
    assert recorded_numbers([segment]) == list(range(20))


def test_a_new_resolution_starts_a_segment(record, tmp_path):
    segments = record(TEN_SECONDS["resolution_change.ts"](tmp_path / "a.ts"))
    assert [(round(each.start_s - NOON), each.width) for each in segments] == [
        *((0, 160), (3, 160), (5, 320), (8, 320))
    ]


def test_a_variable_frame_rate_keeps_its_spacing(record, tmp_path):
    ticks = [*range(20), *range(20, 80, 6), *range(80, 110)]
    segments = record(write_video(tmp_path / "a.mp4", ticks), arrival=lambda n: ticks[n] / 10)
    times = [each.start_s - NOON + frame.at_s for each in segments for frame in frames_of(each.path)]
    assert times == pytest.approx([tick / 10 for tick in ticks], abs=0.01)


def test_a_damaged_packet_does_not_stop_the_recording(record, tmp_path):
    segments = record(with_damaged_packets(write_video(tmp_path / "a.mp4"), [28, 29]))
    assert recorded_numbers(segments) == [*range(28), *range(30, 100)]


def test_a_clock_set_back_overwrites_nothing(record, tmp_path):
    video = write_video(tmp_path / "a.mp4", range(60))
    segments = record(video, arrival=lambda n: n / 10 if n < 30 else n / 10 - 2.9 - 0.1 * (n > 30))
    assert sorted(recorded_numbers(segments)) == list(range(60))
    before = {segment.path: segment.path.read_bytes() for segment in segments}
    assert len(record(video)) == len(before) + 2
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(("codec", "name"), [("pcm_mulaw", "g711.mov"), ("aac", "adts.ts")])
def test_sound_becomes_aac_only_when_asked_for(record, tmp_path, codec, name):
    video = with_tone(tmp_path / name, codec)
    with av.open(str(record(video)[0].path)) as container:
        assert not container.streams.audio
    segments = record(video, PORCH.model_copy(update={"audio": True}), start_s=NOON + 60)[4:]
    assert recorded_numbers(segments) == list(range(100))
    levels = np.concatenate([loudness(segment.path) for segment in segments])
    assert len(levels) == pytest.approx(10 * 16_000 / 1024, rel=0.08)
    assert np.median(levels) > 0.2


def test_damaged_sound_never_stops_the_video(record, tmp_path):
    video = with_tone(tmp_path / "a.mkv", "aac", is_damaged=lambda at_s: 2 < at_s < 7)
    segments = record(video, PORCH.model_copy(update={"audio": True}))
    assert recorded_numbers(segments) == list(range(100))
    assert np.median(loudness(segments[-1].path)) > 0.2


def test_masks_are_in_the_recording_and_a_change_applies_to_the_next_frame(
    record, tmp_path, data, monkeypatch
):
    def masked(area: Area):
        return PORCH.model_copy(update={"mask_recording": True, "layout": Layout(privacy=(area,))})

    def move_the_mask(number):
        if number == 45:
            CameraRegistry(data).put(masked(RIGHT))
            wait_for(lambda: masked(RIGHT) in followed)

    followed, update = [], CameraRecorder.update
    monkeypatch.setattr(CameraRecorder, "update", lambda self, new: (update(self, new), followed.append(new)))
    segments = record(write_video(tmp_path / "a.mp4"), masked(LEFT), before=move_the_mask)
    assert all(segment.is_masked for segment in segments)
    assert recorded_numbers(segments) == list(range(100))
    for number, frame in enumerate(frame for segment in segments for frame in frames_of(segment.path)):
        hidden, shown = (frame.rgb()[50:, :78], frame.rgb()[50:, 82:])[:: 1 if number < 45 else -1]
        assert hidden.mean() < 2 and hidden.max() < 24 and shown.mean() > 100
