import fcntl
import math

import pytest

from camera.recording.segments import (
    SegmentError,
    read_segment,
    remove_empty_segments,
    segment_path,
    segment_paths,
    start_of,
)
from tests.camera.recording.fakes import NOON
from tests.camera.video.media import write_video

FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}


def test_paths_come_in_time_order_across_cameras_and_days(data):
    starts = [("b", NOON - 86_400), ("a", NOON - 0.001), ("b", NOON), ("a", NOON + 43_200.5)]
    paths = [segment_path(data, key, start_s) for key, start_s in starts]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.with_name("notes.txt").touch()
    assert list(segment_paths(data)) == paths
    assert [start_of(path) for path in paths] == [start_s for _, start_s in starts]
    assert list(segment_paths(data, "a")) == paths[1::2]
    assert list(segment_paths(data, since_s=NOON)) == paths[2:]
    assert list(segment_paths(data, "c")) == []


def test_only_files_that_never_held_a_frame_are_removed(record, data, tmp_path):
    [segment] = record(write_video(tmp_path / "a.mp4", range(3), size=(32, 32)))
    whole = segment.path.read_bytes()
    header = whole[: whole.index(b"moof") - 4]
    contents = [b"", bytes(900), header, whole[:-20], b"someone's notes", b""]
    paths = [segment_path(data, segment.key, NOON + 10 + number) for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    remove_empty_segments(data, before_s=0)
    assert list(segment_paths(data)) == [segment.path, *paths]
    with paths[-1].open() as being_written:
        fcntl.flock(being_written, fcntl.LOCK_EX)
        remove_empty_segments(data, before_s=math.inf)
    assert list(segment_paths(data)) == [segment.path, *paths[3:]]


def test_a_file_cut_anywhere_keeps_what_came_before(record, tmp_path):
    [segment] = record(write_video(tmp_path / "a.mp4", range(15), size=(32, 32)))
    content, lengths = segment.path.read_bytes(), []
    for size in (*range(0, len(content), 29), len(content)):
        segment.path.write_bytes(content[:size])
        try:
            lengths.append(round(read_segment(segment.path).end_s - NOON, 3))
        except SegmentError:
            lengths.append(0)
    assert lengths == sorted(lengths)
    assert (lengths[0], lengths[-1]) == (0, 1.5) and len(set(lengths)) > 5


def test_other_files_are_refused_by_name(tmp_path):
    for path, cause in [
        (write_video(tmp_path / "holiday.mp4", range(2)), "not named like a segment"),
        (write_video(tmp_path / "20260302T120000.000Z.mp4", muxer=FRAGMENTED), "not a recording"),
        (tmp_path / "20261302T120000.000Z.mp4", "not a time"),
        (tmp_path / "20260302T130000.000Z.mp4", "no such file"),
    ]:
        with pytest.raises(SegmentError, match=f"{path.name}: .*{cause}"):
            read_segment(path)
