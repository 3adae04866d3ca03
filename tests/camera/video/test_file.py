import os
from pathlib import Path

import av
import psutil
import pytest
from PIL import Image

from camera.video import VideoError, VideoFile
from tests.camera.video.media import (
    EARLY,
    LATE,
    TEN_SECONDS,
    add_silence,
    halved,
    joined,
    number_of,
    numbered_image,
    with_damaged_packets,
    write_video,
)


def read(path):
    with VideoFile(path) as video:
        return video, [(number_of(frame), frame.at_s) for frame in video.frames()]


def test_tags_need_not_be_utf8(tmp_path):
    path = write_video(tmp_path / "a.mp4", prepare=lambda output, _: output.metadata.update(title="cafeX"))
    assert b"cafeX" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafeX", b"caf\xe9\xff"))
    video, frames = read(path)
    assert (len(frames) > 1, video.warnings) == (True, [])


def test_every_frame_comes_at_its_time(ten_seconds):
    video, frames = read(ten_seconds)
    assert [number for number, _ in frames] == list(range(100))
    assert [at_s for _, at_s in frames] == pytest.approx([n / 10 for n in range(100)], abs=0.001)
    assert video.seconds == pytest.approx(10, abs=0.01)
    assert video.expected_seconds == pytest.approx(10, abs=0.35)
    jumps = ten_seconds.name.startswith(("jump", "restart"))
    assert [warning.split(",")[0] for warning in video.warnings] == ["timestamps jump"] * jumps


@pytest.mark.parametrize(("start_s", "first"), [(0.05, 0), (3.0, 30), (6.95, 69), (9.95, 99), (10.5, 100)])
def test_reading_can_start_anywhere(ten_seconds, start_s, first):
    with VideoFile(ten_seconds) as video:
        frames = [(number_of(frame), round(frame.at_s, 3)) for frame in video.frames(start_s)]
    assert frames == [(n, n / 10) for n in range(first, 100)]


def test_a_recorder_that_pauses_keeps_real_time(tmp_path):
    ticks = [0, 10, 20, 100, 101, 102, 6000, 6001]
    _, frames = read(write_video(tmp_path / "vfr.mp4", range(8), ticks=ticks))
    assert [at_s for _, at_s in frames] == pytest.approx([tick / 10 for tick in ticks])


def test_frames_follow_a_change_of_resolution(tmp_path):
    with VideoFile(joined(tmp_path / "a.ts", EARLY, LATE | {"size": (320, 240)})) as video:
        assert (video.width, video.height) == (160, 96)
        assert [frame.gray(80).shape for frame in video.frames()] == [(48, 80)] * 50 + [(60, 80)] * 50


@pytest.mark.parametrize(
    ("name", "muxer"),
    [
        ("faststart.mp4", {"movflags": "faststart"}),
        ("fragmented.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", {}),
        ("a.avi", {}),
    ],
)
def test_a_file_cut_short_gives_its_first_half_and_a_warning(tmp_path, name, muxer):
    video, frames = read(halved(write_video(tmp_path / name, muxer=muxer)))
    assert 40 <= len(frames) <= 55
    assert video.seconds == pytest.approx(len(frames) / 10)
    assert len(video.warnings) == 1
    assert "cut short" in video.warnings[0]


def test_reading_goes_on_past_damage(tmp_path):
    video, frames = read(with_damaged_packets(write_video(tmp_path / "a.mp4"), range(43, 47)))
    assert frames[-50:] == [(n, n / 10) for n in range(50, 100)]
    assert video.warnings == ["damaged, first at 4.3 s: some frames are missing or spoilt"]


@pytest.mark.parametrize("format", ["mjpeg", "mpjpeg"])
def test_a_run_of_jpegs_says_that_its_times_are_assumed(tmp_path, format):
    path = write_video(tmp_path / "a.mjpg", range(20), codec="mjpeg", pix_fmt="yuvj420p", format=format)
    video, frames = read(path)
    assert len(frames) == 20
    assert video.warnings == ["no timestamps: times assume 25 frames a second"]


def sound(format, codec):
    def write(path):
        with av.open(str(path), "w", format=format) as container:
            add_silence(container, codec, seconds=1)

    return write


def still(format):
    return lambda path: Image.fromarray(numbered_image(1)).save(path, format)


def playlist(text):
    def write(path):
        write_video(path.with_name("other.ts"), range(5))
        path.write_text(text)

    return write


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("missing.mp4", lambda path: None, "no such file"),
        ("loop.mp4", lambda path: path.symlink_to(path), "cannot be read"),
        ("folder.mp4", Path.mkdir, "folder"),
        ("pipe.mp4", os.mkfifo, "not a regular file"),
        ("empty.h264", Path.touch, "empty"),
        ("cut.mp4", lambda path: halved(write_video(path)), "cut short"),
        ("text.mp4", lambda path: path.write_text("Buy milk\n" * 99), "not a video"),
        ("text.h264", lambda path: path.write_text("Buy milk\n" * 99), "not a video"),
        ("text.mp3", lambda path: path.write_text("Buy milk\n" * 99), "not a video"),
        ("notes.txt", lambda path: path.write_text("Buy milk\n" * 999), "not a video"),
        ("zeros.ts", lambda path: path.write_bytes(bytes(50_000)), "not a video"),
        ("sound.mp4", sound("mp4", "aac"), "audio only"),
        ("sound.wav", sound("wav", "pcm_s16le"), "audio only"),
        ("photo.jpg", still("JPEG"), "picture, not a video"),
        ("photo.mjpg", still("JPEG"), "picture, not a video"),
        ("photo.mp4", still("PNG"), "picture, not a video"),
        ("one_frame.mp4", lambda path: write_video(path, range(1)), "picture, not a video"),
        ("concat.mp4", playlist("ffconcat version 1.0\nfile other.ts\n"), "playlist"),
        (
            "hls.m3u8",
            playlist("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
            "playlist",
        ),
        ("wide.mp4", lambda path: write_video(path, range(2), size=(8208, 16)), "8208 x 16.*8192 x 8192"),
        (
            "vast.y4m",
            lambda path: path.write_bytes(b"YUV4MPEG2 W9000 H9000 F10:1 C420\nFRAME\n"),
            "8192 x 8192",
        ),
    ],
)
def test_what_is_not_video_is_refused_by_name_and_cause(tmp_path, name, make, cause):
    make(tmp_path / name)
    with pytest.raises(VideoError, match=f"{name}: .*{cause}") as refusal:
        VideoFile(tmp_path / name)
    assert "\n" not in str(refusal.value)


def test_the_size_limit_also_holds_later_in_a_file(tmp_path):
    path = joined(
        tmp_path / "a.ts", {"numbers": range(100)}, {"numbers": range(100, 103), "size": (8208, 16)}
    )
    with pytest.raises(VideoError, match="8192 x 8192"):
        read(path)


def test_a_line_break_in_a_name_does_not_break_the_message(tmp_path):
    with pytest.raises(VideoError, match=r"two\\nlines.mp4: no such file"):
        VideoFile(tmp_path / "two\nlines.mp4")


@pytest.mark.parametrize(
    "name",
    ["front door 12:30.mp4", "玄関 ворота.mp4", "http:a.mp4", "concat:a|b", "pipe:0", "-", "%03d?x#.mp4"],
)
def test_an_odd_name_is_only_ever_a_file(tmp_path, monkeypatch, name):
    write_video(tmp_path / "a.mp4", range(5)).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert len(read(Path(name))[1]) == 5


def test_leaving_early_closes_the_file(tmp_path):
    path = TEN_SECONDS["plain.mp4"](tmp_path / "a.mp4").resolve()

    def is_open():
        return str(path) in {file.path for file in psutil.Process().open_files()}

    with VideoFile(path) as video:
        frames = video.frames()
        next(frames)
        assert is_open()
    assert not is_open()
