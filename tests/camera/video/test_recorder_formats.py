"""The containers of cheap cameras and recorders, built as real files of each are."""

import struct
from datetime import UTC, datetime

import av
import pytest

from camera.video import VideoFile, cut_clip, find_start
from tests.camera.video.media import number_of, write_video

CODECS = {"h264": "libx264", "hevc": "libx265"}
RECORDED_AT = datetime(2025, 6, 7, 8, 15, 30, tzinfo=UTC)
PACKED_TIME = 25 << 26 | 6 << 22 | 7 << 17 | 8 << 12 | 15 << 6 | 30


def access_units(tmp_path, codec):
    def no_reordering(_, stream):
        stream.options = {**stream.options, "tune": "zerolatency"}

    path = write_video(tmp_path / "bare", range(30), codec=CODECS[codec], format=codec, prepare=no_reordering)
    with av.open(str(path), format=codec) as container:
        return [(bytes(packet), packet.is_keyframe) for packet in container.demux() if packet.size]


def hxvs(units, codec):
    """Each NAL unit has a record of its own, and an index of fixed size ends the file."""
    body = (b"HXVS" if codec == "h264" else b"HXVT") + struct.pack("<3I", 160, 96, 0)
    for number, (data, is_key) in enumerate(units):
        ms = 220_934_624 + number * 200
        for unit in data.split(b"\0\0\0\1")[1:]:
            body += b"HXVF" + struct.pack("<3I", len(unit) + 4, ms, 1 if is_key else 2) + b"\0\0\0\1" + unit
        body += b"HXAF" + struct.pack("<3I", 164, ms, 0) + b"\0\1\x50\0" + b"\xd5" * 160
    return body + b"HXFI" + struct.pack("<5I", 200_000, 5800, 0, 16, 0) + b"\x3c" * 800 + bytes(199_192)


def xm(units, codec):
    """Its sound holds bytes that look like the start of a frame."""
    body = b""
    for data, is_key in units:
        key = b"\xfc" + struct.pack("<4BI", 2 if codec == "h264" else 0x13, 5, 20, 12, PACKED_TIME)
        body += b"\0\0\1" + (key if is_key else b"\xfd") + struct.pack("<I", len(data)) + data
        body += b"\0\0\1\xfa\x0e\2" + struct.pack("<H", 160) + b"\0\0\1\x41" * 40
    return body


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("container", [hxvs, xm])
def test_frames_are_timed_by_the_container_and_not_by_the_codec(tmp_path, container, codec):
    path = tmp_path / "export.264"
    path.write_bytes(container(access_units(tmp_path, codec), codec))
    with VideoFile(path) as video:
        assert [(round(frame.at_s * 5), number_of(frame)) for frame in video.frames()] == [
            (n, n) for n in range(30)
        ]
        assert (video.seconds, video.warnings) == (pytest.approx(6, abs=0.11), [])
        assert number_of(next(video.frames_near(4.9))) in (24, 25, 26)
    cut_clip(path, 2, 4, tmp_path / "clip.mp4")
    with VideoFile(tmp_path / "clip.mp4") as clip:
        assert [number_of(frame) for frame in clip.frames()] == list(range(10, 20))


@pytest.mark.parametrize("container", [hxvs, xm])
def test_reading_goes_on_after_damage(tmp_path, container):
    units = access_units(tmp_path, "h264")
    content, path = container(units, "h264"), tmp_path / "export.264"
    since, until = (content.index(units[number][0]) for number in (12, 18))
    path.write_bytes(content[:since] + b"\xee" * (until - since + 3) + content[until + 3 :])
    with VideoFile(path) as video:
        assert [number_of(frame) for frame in video.frames()][-10:] == list(range(20, 30))
        assert "damaged" in video.warnings[0]


def test_the_recorders_own_time_is_the_start(tmp_path):
    path = tmp_path / "export_20260101_000000.h264"
    path.write_bytes(xm(access_units(tmp_path, "h264"), "h264"))
    assert find_start(path, UTC).at == RECORDED_AT


@pytest.mark.parametrize(("stored", "shown"), [((960, 1080), (1920, 1080)), ((720, 1280), (720, 1280))])
def test_half_width_video_is_widened_and_so_is_its_clip(tmp_path, stored, shown):
    path = write_video(tmp_path / "a.mp4", range(2), size=stored)
    cut_clip(path, 0, 1, tmp_path / "clip.mp4")
    with VideoFile(path) as video, av.open(str(tmp_path / "clip.mp4")) as clip:
        assert (
            (video.width, video.height)
            == (clip.streams.video[0].width, clip.streams.video[0].height)
            == shown
        )
