import av
import numpy as np
import pytest

from camera.video import Clip, ClipCutter, VideoError, VideoFile, clips, cut_clip
from camera.video.container import VideoContainer
from tests.camera.video.media import TEN_SECONDS, number_of, with_damaged_packets, write_video


def shown(path):
    """Each frame's number and time, once the file is seen to be what browsers play."""
    data = path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(str(path)) as container:
        (stream,) = container.streams
        assert (stream.codec_tag, stream.pix_fmt, stream.start_time) == ("avc1", "yuv420p", 0)
        frames = list(container.decode(stream))
        assert frames[0].key_frame
        assert {(frame.width, frame.height, frame.rotation) for frame in frames} == {
            (stream.width, stream.height, 0)
        }
    with VideoFile(path) as video:
        numbered = [(number_of(frame), frame.at_s) for frame in video.frames()]
        assert video.warnings == []
        return numbered, video.seconds


def assert_covers(path, clip):
    frames, seconds = shown(path)
    numbers = range(int(clip.start_s * 10 + 1e-6), int(np.ceil(clip.end_s * 10 - 1e-6)))
    assert [number for number, _ in frames] == list(numbers)
    assert [clip.start_s + at_s for _, at_s in frames[1:]] == pytest.approx(
        [n / 10 for n in numbers[1:]], abs=0.002
    )
    assert seconds == pytest.approx(clip.end_s - clip.start_s, abs=0.002)


def payloads(path):
    with av.open(str(path)) as container:
        return {bytes(packet) for packet in container.demux(video=0) if packet.size}


@pytest.mark.parametrize(("start_s", "end_s"), [(-2, 1.5), (3.45, 6.25), (8.0, 60)])
def test_a_clip_plays_and_is_on_the_clock_of_the_frames(ten_seconds, tmp_path, start_s, end_s):
    clip = cut_clip(ten_seconds, start_s, end_s, tmp_path / "new folder" / "12:30.mp4")
    assert max(start_s - 5, 0) <= clip.start_s <= max(start_s, 0)
    assert min(end_s, 10) <= clip.end_s <= min(end_s + 0.5, 10)
    assert_covers(tmp_path / "new folder" / "12:30.mp4", clip)


@pytest.mark.parametrize(
    "name", ["plain.mp4", "reordered.mp4", "reordered.mkv", "fragmented.mp4", "g711.mov"]
)
def test_undamaged_h264_is_copied_from_the_keyframe_before(tmp_path, name):
    source = TEN_SECONDS[name](tmp_path / name)
    assert cut_clip(source, 3.45, 6.25, tmp_path / "clip.mp4").start_s == 3
    assert payloads(tmp_path / "clip.mp4") < payloads(source)


def test_a_distant_keyframe_does_not_lengthen_the_clip(tmp_path):
    assert cut_clip(write_video(tmp_path / "a.mp4", gop=600), 8, 9, tmp_path / "clip.mp4") == Clip(8, 9)


def test_a_span_across_a_pause_holds_the_frame(tmp_path):
    source = write_video(tmp_path / "a.mp4", range(4), ticks=[0, 600, 601, 1200])
    assert cut_clip(source, 58, 62, tmp_path / "clip.mp4") == Clip(58, 62)
    assert shown(tmp_path / "clip.mp4") == ([(0, 0), (1, 2), (2, 2.1)], 4)


def test_a_phone_clip_is_upright(tmp_path):
    source = write_video(tmp_path / "a.mp4", prepare=lambda _, stream: stream.set_display_rotation(90))
    cut_clip(source, 2, 3, tmp_path / "clip.mp4")
    shown(tmp_path / "clip.mp4")
    with VideoFile(source) as video, VideoFile(tmp_path / "clip.mp4") as clip:
        assert np.abs(next(video.frames(2)).gray(12).astype(int) - next(clip.frames()).gray(12)).max() < 8


def test_damage_is_not_copied_into_a_clip(tmp_path, caplog):
    cut_clip(with_damaged_packets(write_video(tmp_path / "a.mp4"), [43, 44]), 3, 6, tmp_path / "clip.mp4")
    frames, seconds = shown(tmp_path / "clip.mp4")
    assert (frames[0], frames[-1], seconds) == ((30, 0), (59, 2.9), 3)
    assert "Re-encoding" in caplog.text


@pytest.mark.parametrize("name", ["long.ts", "long.mp4", "long.avi"])
def test_many_overlapping_clips_do_not_reread_the_file_for_each(tmp_path, monkeypatch, name):
    source = write_video(tmp_path / name, range(1000))
    packets_read = 0
    packets = VideoContainer.packets

    def counted(self, on_failure=None):
        nonlocal packets_read
        for packet in packets(self, on_failure):
            packets_read += self.path == source
            yield packet

    monkeypatch.setattr(VideoContainer, "packets", counted)
    with ClipCutter(source) as cutter:
        for start_s in range(0, 95, 4):
            clip = cutter.cut(start_s, start_s + 5, tmp_path / "clip.mp4")
        assert packets_read < 3500
        assert_covers(tmp_path / "clip.mp4", clip)
        assert_covers(tmp_path / "clip.mp4", cutter.cut(1, 2, tmp_path / "clip.mp4"))


def test_a_failure_leaves_the_old_clip_and_no_temporary_files(tmp_path, monkeypatch):
    source, target = write_video(tmp_path / "a.ts"), tmp_path / "clip.mp4"
    target.write_text("old")

    def fill_the_disk(_, draft, _privacy):
        draft.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(clips, "encode_mp4", fill_the_disk)
    with pytest.raises(VideoError, match=r"clip\.mp4: .*No space left"):
        cut_clip(source, 1, 2, target)
    assert target.read_text() == "old"
    assert set(tmp_path.iterdir()) == {source, target}


def test_a_span_with_no_video_in_it_is_refused(ten_seconds, tmp_path):
    with pytest.raises(VideoError, match=r"ends before 11\.0 s"):
        cut_clip(ten_seconds, 11, 12, tmp_path / "clip.mp4")
    with pytest.raises(ValueError, match="no video between"):
        cut_clip(ten_seconds, 5, 4, tmp_path / "clip.mp4")
    assert not list(tmp_path.iterdir())


def test_a_clip_never_replaces_its_source(tmp_path):
    source = write_video(tmp_path / "a.mp4")
    before = source.read_bytes()
    with pytest.raises(VideoError, match="cannot replace"):
        cut_clip(source, 1, 2, source)
    assert source.read_bytes() == before


def test_the_last_frame_keeps_its_length_after_an_earlier_cut(tmp_path):
    with ClipCutter(write_video(tmp_path / "a.ts")) as cutter:
        cutter.cut(9, 9.85, tmp_path / "clip.mp4")
        cutter.cut(1, 2, tmp_path / "clip.mp4")
        assert cutter.cut(9.85, 11, tmp_path / "clip.mp4") == Clip(9.85, 10)
