"""Cameras and starts from the paths that recorders write."""

import os
from datetime import UTC, datetime
from pathlib import PurePosixPath
from zoneinfo import ZoneInfo

import pytest

from agent.ingest.path_hints import find_hints, hints_on_disk
from camera.video import VideoError, find_start
from tests.camera.video.media import write_video

CHICAGO = ZoneInfo("America/Chicago")
AT = "06-07 08:15:30"
COPIED_S = datetime(2026, 3, 2, tzinfo=UTC).timestamp()


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("content") / "a.mp4", range(2)).read_bytes()


@pytest.fixture
def card(tmp_path, content):
    def write(*names, modified_s=COPIED_S):
        paths = [tmp_path / name for name in names]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            os.utime(path, (modified_s, modified_s))
        return paths

    return write


def read(paths, date_order=None):
    """Returns the camera and the local start of the first file."""
    hints = hints_on_disk(paths, date_order)[paths[0]]
    start = find_start(paths[0], CHICAGO, hints.start)
    return hints.camera, f"{start.at.astimezone(CHICAGO):%Y-%m-%d %H:%M:%S}".removeprefix("2025-")


@pytest.mark.parametrize(
    ("name", "camera", "start"),
    [
        ("Gate/20250607/081530.mp4", "Gate", AT),
        ("Gate/2025-06-07/08-15-30.mp4", "Gate", AT),
        ("Gate/2025/06/07/08/15/30.mp4", "Gate", AT),
        ("Gate/202506/07/081530_0060.mp4", "Gate", AT),
        ("Gate/2025-06/07/08h15m30s.mp4", "Gate", AT),
        ("Gate/250607/081530.mp4", "Gate", AT),
        ("Gate/2025/0607/081530.mp4", "Gate", AT),
        ("Gate/2025/June/07/081530.mp4", "Gate", AT),
        ("2025-06-07/Cam1-00-081530-081600.mp4", "Cam1", AT),
        ("x/Gate - Sat Jun 07 2025 08_15_30.mp4", "Gate", AT),
        ("Gate/20250607_091530-0400.mp4", "Gate", AT),
        ("Gate/2025-06-07-08-15-30-0130.mp4", "Gate", AT),
        ("Gate/FCECDA123456_0_rotating_1749302130123.mp4", "Gate", AT),
        ("Gate/20250607/151020-151100.mp4", "Gate", "06-07 15:10:20"),
        ("Gate/2025-06-07/08.15.20-08.16.00.mp4", "Gate", "06-07 08:15:20"),
        ("Gate/record/20250607/08/15.mp4", "Gate", "06-07 08:15:00"),
        ("Gate/20250607/0815.mp4", "Gate", "06-07 08:15:00"),
        ("Gate/2025-06-07/001/dav/08/08.15.30-08.15.50[M][0@0][0].mp4", "Gate", AT),
        ("Gate/idea0/2025-06-07/001/08.15.30-08.16.00[R][@1a][0].h264", "Gate", AT),
        ("Gate/record/2025Y06M07D08H/E115M30S30.mp4", "Gate", AT),
        ("Gate/MIJIA_RECORD_VIDEO/2025060721/15M30S_1749302130.mp4", "Gate", AT),
        ("Gate/xiaomi_camera_videos/607ea4c1d2e3/00_20250607081530_20250607091530.mp4", "Gate", AT),
        ("Gate/1749302130-1749302150.mp4", "Gate", AT),
        ("Gate/1749302130123.mp4", "Gate", AT),
        ("Gate/DCIM/2025/06/07/1749302130_0060/0000.mp4", "Gate", AT),
        ("Gate/20250607_081530_tp00012.mp4", "Gate", AT),
        ("Gate/Camera00/event/202506/20250607/20250607081530.mp4", "Gate", AT),
        ("Gate/Mp4Record/2025-06-07/RecM02_DST20250607_081530_081600_6D28808_1B00A2C.mp4", "Gate", AT),
        ("Gate/RecS0A_20250607_081530_081600_0_33A1C8000000_ABCDEF.mp4", "Gate", AT),
        ("Gate/record/20250607/20250607_080000/MDalarm_20250607_081530.avi", "Gate", AT),
        ("Gate/20250607/record000/P250607_081530_081532.265", "Gate", AT),
        ("Gate/A231126_181503_181517.265", "Gate", "2023-11-26 18:15:03"),
        ("Gate/DCIM/Movie/RO/2025_0607_081530_001F.MP4", "Gate", AT),
        ("Gate/Normal/NO20250607-081530-000012F.MP4", "Gate", AT),
        ("Gate/cont_rec/REC_2025_06_07_08_15_30_F.MP4", "Gate", AT),
        ("Gate/RingVideo_20250607_081530.mp4", "Gate", AT),
        ("Gate/2025年06月07日08时15分30秒.mp4", "Gate", AT),
        ("Gate/250607081530.mp4", "Gate", AT),
        ("Gate/06272025_081530.mp4", "Gate", "06-27 08:15:30"),
        ("recordings/2025-06-07/13/front_door/15.30.mp4", "front_door", AT),
        ("clips/front_door-1749302130.123456-ab3xyz.mp4", "front_door", AT),
        ("blink/25-06/25-06-17/08-15-30_FrontDoor_001.mp4", "FrontDoor", "06-17 08:15:30"),
        ("ftp/2025/06/07/Front Door_00_20250607081530.mp4", "Front Door", AT),
        ("New/Drive.20250607_131530Z.mp4", "Drive", AT),
        ("20250607AM/Shed-20250607-081530-1749302130123-1.mp4", "Shed", AT),
        ("x/Side Gate - 6-27-2025, 8.15.30pm.mp4", "Side Gate", "06-27 20:15:30"),
        ("x/Side Gate - 2025-06-07 - 09.15.30-0400.mp4", "Side Gate", AT),
        ("x/Main Gate 6-27-2025, 09.15.30 EDT - 6-27-2025, 09.16.00 EDT.mp4", "Main Gate", "06-27 08:15:30"),
        ("x/Main Gate 27.06.2025, 15.15.30 GMT+2.mp4", "Main Gate", "06-27 08:15:30"),
        ("x/Roof_Rear_2025-06-07T05_15_30-0800.mp4", "Roof_Rear", AT),
        ("Gate/2025-06-07T13_15_30+00_00.mp4", "Gate", AT),
        ("x/Barn Jun 7, 2025 at 8.15.30 AM.mp4", "Barn", AT),
        ("x/Barn 07Jun2025 081530.mp4", "Barn", AT),
        ("x/08-15-30 2025-06-07 Barn.mp4", "Barn", AT),
        ("x/192.168.1.64_01_20250607081530123.mp4", "192.168.1.64_01", AT),
        ("x/NVR_ch2_main_20250607081530_20250607090000.dav", "NVR_ch2", AT),
        ("x/NVR_ch2_extra1_20250607081530_20250607090000.dav", "NVR_ch2", AT),
        ("x/Barn_Sub_Stream_20250607_081530.mp4", "Barn", AT),
        ("x/Gate Main 20250607_081530.mp4", "Gate Main", AT),
        ("Phone/PXL_20250607_131530123.mp4", "Phone", AT),
        ("x/玄関_20250607_081530.mp4", "玄関", AT),
        ("Camera 2/2025-06-07/08-15-30.mp4", "Camera 2", AT),
    ],
)
def test_a_path_gives_the_camera_and_the_start(card, name, camera, start):
    assert read(card(name)) == (camera, start)


@pytest.mark.parametrize(
    "cameras",
    [
        {"Barn/Unheard_20250607_081530.mp4": "Barn", "Pond/Unheard_20250607_081530.mp4": "Pond"},
        {"Monday/porch_20250602_081530.mp4": "porch", "Tuesday/porch_20250603_081530.mp4": "porch"},
        {
            "Home/ch1_20250607081530.mp4": "Home ch1",
            "Home/ch2_20250607081530.mp4": "Home ch2",
            "Shop/ch1_20250608081530.mp4": "Shop ch1",
            "Shop/ch2_20250608081530.mp4": "Shop ch2",
        },
        {"x/porch0001.mp4": "porch", "x/porch_002.mp4": "porch", "x/cam_002.mp4": "cam_002"},
        {"Wood/DCIM/100_BTCF/MOVA0012.AVI": "Wood"},
        {
            f"Home/{serial}_2025060708153{n}.mp4": f"Home {serial}"
            for n, serial in enumerate(["T8410P2021234567", "T8113N6321987654"] * 2)
        },
        {"Van/20250607_081530_NF.mp4": "Van F", "Van/20250607_081530_NR.mp4": "Van R"},
        {f"Van/20250607_081530_N{end}.mp4": f"Van {end[0]}" for end in ("F", "FS", "R", "RS")},
        {"Shop/01_20250607081530.mp4": "Shop 01", "Shop/02_20250607081530.mp4": "Shop 02"},
        {"Shop/01-20250607081530.mp4": "Shop", "Shop/02-20250607091530.mp4": "Shop"},
        {"Shop/2025-06-07/001/08.15.30.dav": "Shop 001", "Shop/2025-06-07/002/09.15.30.dav": "Shop 002"},
        {
            "Home/607ea4c1d2e3/1749302130.mp4": "Home 607ea4c1d2e3",
            "Home/78df72a0b1c2/1749309999.mp4": "Home 78df72a0b1c2",
        },
    ],
)
def test_the_other_files_distinguish_cameras(cameras):
    hints = find_hints([PurePosixPath("/", name) for name in cameras])
    assert [each.camera for each in hints.values()] == list(cameras.values())


def test_a_copy_in_another_folder_is_not_another_camera(card):
    assert read(card("All/porch_20250607_081530.mp4", "Saved/porch_20250607_081530.mp4")) == ("porch", AT)


def test_an_ambiguous_date_is_refused_with_the_cause_and_the_fix(card):
    paths = card("Gate/06-07-2025 08.15.30.mp4")
    with pytest.raises(VideoError, match=r"06-07-2025.*7 June 2025 or 6 July 2025.*--date-order dmy or mdy"):
        read(paths)
    assert [read(paths, order)[1] for order in ("mdy", "dmy")] == [AT, "07-06 08:15:30"]


@pytest.mark.parametrize(
    ("names", "start"),
    [
        (["Gate/06-07-2025 08.15.30.mp4", "Gate/06-27-2025 08.15.30.mp4"], AT),
        (["Gate/06-07-2025 08.15.30.mp4", "Gate/27-06-2025 08.15.30.mp4"], "07-06 08:15:30"),
        (["Gate/06-07-2025/081530.mp4", "Gate/06-27-2025/081530.mp4"], AT),
        ([f"Gate/06-0{day}-2025 08.15.30.mp4" for day in (7, 8, 9)], AT),
        (["Gate/2025-07/06-07-2025 08.15.30.mp4"], "07-06 08:15:30"),
    ],
)
def test_the_names_beside_a_single_file_resolve_its_date(card, names, start):
    assert read(card(*names)[:1]) == ("Gate", start)


def test_the_date_order_of_a_folder_overrides_that_of_the_whole_import(card):
    names = ["Gate/06-07-2025 08.15.30.mp4", "Shed/27-06-2025 08.15.30.mp4"]
    assert read(card(*names))[1] == "07-06 08:15:30"
    assert read(card(*names, "Gate/06-27-2025 08.15.30.mp4"))[1] == AT


@pytest.mark.parametrize(("day", "start"), [("06-07", AT), ("06-20", AT), ("07-06", "07-06 08:15:30")])
def test_the_modification_time_resolves_an_ambiguous_date(card, day, start):
    modified_s = datetime.fromisoformat(f"2025-{day}T14:00Z").timestamp()
    assert read(card("Gate/06-07-2025 08.15.30.mp4", modified_s=modified_s))[1] == start


@pytest.mark.parametrize(
    ("names", "source", "start"),
    [
        (["Gate/20250607/000011.mp4", "Gate/20250607/000012.mp4"], "date", "2025-06-07"),
        (["Gate/20250607/IMG_1234.mp4"], "date", "2025-06-07"),
        (["backup 2025-06-07/IMG_1234.mp4"], "modified", "2026-03-01"),
        (["Gate/08.15.20-08.16.00[M].mp4"], "modified", "2026-03-01"),
        (["Gate/7512345678901234567.mp4"], "modified", "2026-03-01"),
    ],
)
def test_a_serial_number_is_not_a_time(card, names, source, start):
    [path, *_] = card(*names)
    found = find_start(path, CHICAGO, hints_on_disk([path])[path].start)
    assert (found.source, str(found.at.astimezone(CHICAGO).date())) == (source, start)
