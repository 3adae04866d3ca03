import os
from datetime import UTC, datetime
from pathlib import PurePath
from zoneinfo import ZoneInfo

import pytest

from camera.video import StartHints, StartTime, find_start
from camera.video.path_times import read_path_time
from tests.camera.video.media import TEN_SECONDS, write_video

CHICAGO = ZoneInfo("America/Chicago")


def start_in_name(name, zone):
    found = read_path_time(PurePath(f"{name}.mp4"))
    if found and found.clock:
        return datetime.combine(found.days["ymd"], found.clock.at, found.clock.zone or zone)
    return None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("VID_20240314_150926", "2024-03-14 15:09:26-05:00"),
        ("VID_20240314_150926123", "2024-03-14 15:09:26-05:00"),
        ("ch01_20240114150926", "2024-01-14 15:09:26-06:00"),
        ("NVR_ch2_main_20240314150926_20240314160000", "2024-03-14 15:09:26-05:00"),
        ("RecM01_20240314_150926_151002_6D28808", "2024-03-14 15:09:26-05:00"),
        ("2024_0314_150926_001F", "2024-03-14 15:09:26-05:00"),
        ("porch-2024-03-14_15-09-26", "2024-03-14 15:09:26-05:00"),
        ("porch 2024-03-14 15:09:26.5", "2024-03-14 15:09:26-05:00"),
        ("2024-03-14-15h09m26s", "2024-03-14 15:09:26-05:00"),
        ("2024-03-14 1509-1600", "2024-03-14 15:09:00-05:00"),
        ("Recording 2024-03-14 at 3.09.26\N{NARROW NO-BREAK SPACE}PM", "2024-03-14 15:09:26-05:00"),
        ("2024-03-14 12.09.26 am", "2024-03-14 00:09:26-05:00"),
        ("20240314T150926Z", "2024-03-14 15:09:26+00:00"),
        ("20240314_150926_zone2", "2024-03-14 15:09:26-05:00"),
        ("2024-03-14T15:09:26+05:30", "2024-03-14 15:09:26+05:30"),
        ("20240314T150926-0800", "2024-03-14 15:09:26-08:00"),
        ("20999999999999_20240314_150926", "2024-03-14 15:09:26-05:00"),
    ],
)
def test_recorders_spellings(name, expected):
    assert start_in_name(name, CHICAGO) == datetime.fromisoformat(expected)


@pytest.mark.parametrize(
    "name", ["porch", "2024-03-14", "20240230_120000", "20000101_000012", "9920240314150926", "20240314_0001"]
)
def test_other_digits_are_not_a_time(name):
    assert start_in_name(name, CHICAGO) is None


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("2023-05-06T07:08:09Z", StartTime(datetime(2023, 5, 6, 7, 8, 9, tzinfo=UTC), "metadata")),
        ("1970-01-01T00:00:07Z", StartTime(datetime(2024, 3, 14, 20, 9, 26, tzinfo=UTC), "name")),
        ("2000-01-01T00:03:00Z", StartTime(datetime(2024, 3, 14, 20, 9, 26, tzinfo=UTC), "name")),
        ("2024-03-14T20:09:26Z", StartTime(datetime(2024, 3, 14, 20, 9, 26, tzinfo=UTC), "metadata")),
        ("2024-03-14T15:09:26Z", StartTime(datetime(2024, 3, 14, 20, 9, 26, tzinfo=UTC), "metadata")),
        ("2024-03-14T15:10:26Z", StartTime(datetime(2024, 3, 14, 20, 9, 26, tzinfo=UTC), "name")),
        ("2024-04-01T12:00:00Z", StartTime(datetime(2024, 3, 14, 20, 9, 26, tzinfo=UTC), "name")),
    ],
)
def test_a_tag_overrules_the_name_only_if_it_is_much_earlier(tmp_path, tag, expected):
    path = write_video(
        tmp_path / "20240314_150926.mp4",
        range(2),
        prepare=lambda output, _: output.metadata.update(creation_time=tag),
    )
    assert find_start(path, CHICAGO) == expected


@pytest.mark.parametrize("name", ["plain.mp4", "jump_back.ts", "raw.264"])
def test_otherwise_it_began_one_length_before_it_was_last_written(tmp_path, name):
    path = TEN_SECONDS[name](tmp_path / name)
    os.utime(path, (1_700_000_010, 1_700_000_010))
    assert find_start(path, CHICAGO) == StartTime(datetime.fromtimestamp(1_700_000_000, UTC), "modified")


def tagged(path, tag):
    return write_video(path, range(2), prepare=lambda output, _: output.metadata.update(creation_time=tag))


def test_a_tag_in_local_time_is_revealed_by_the_modification_time_or_by_another_file(tmp_path):
    path, local = (
        tagged(tmp_path / "IMG_0001.mov", "2024-03-14T15:09:26Z"),
        datetime(2024, 3, 14, 15, 9, 26, tzinfo=CHICAGO),
    )
    assert find_start(path, CHICAGO).at == local.replace(tzinfo=UTC)
    example = tagged(tmp_path / "20240315_100000.mov", "2024-03-15T10:00:00Z")
    assert find_start(path, CHICAGO, StartHints(local_tag_example=example)).at == local
    os.utime(path, (0, local.timestamp() + 1))
    assert find_start(path, CHICAGO).at == local


def test_a_tag_settles_a_date_that_reads_two_ways(tmp_path):
    path = tagged(tmp_path / "06-07-2025 08.15.30.mp4", "2025-07-06T13:16:00Z")
    assert find_start(path, CHICAGO).at == datetime(2025, 7, 6, 8, 15, 30, tzinfo=CHICAGO)


def test_a_name_in_utc_is_not_moved_by_a_tag_that_marks_the_end(tmp_path):
    path = tagged(tmp_path / "PXL_20240314_150926123.mp4", "2024-03-14T15:09:41Z")
    assert find_start(path, CHICAGO) == StartTime(datetime(2024, 3, 14, 15, 9, 26, tzinfo=UTC), "name")


@pytest.mark.parametrize(
    ("tag", "modified", "hour"),
    [
        ("", "2024-12-01T00:00Z", 6),
        ("", "2024-11-03T06:31Z", 6),
        ("", "2024-11-03T07:31Z", 7),
        ("2024-11-03T07:30:05Z", "2024-12-01T00:00Z", 7),
        ("2024-11-03T06:30:05Z", "2024-11-03T07:31Z", 6),
    ],
)
def test_the_tag_or_the_modification_time_settles_the_hour_that_repeats(tmp_path, tag, modified, hour):
    path = tagged(tmp_path / "20241103_013000.mp4", tag or "1970-01-01T00:00:00Z")
    os.utime(path, (0, datetime.fromisoformat(modified).timestamp()))
    assert find_start(path, CHICAGO).at == datetime(2024, 11, 3, hour, 30, tzinfo=UTC)
