"""What webcams share, run on FFmpeg's synthetic device."""

from dataclasses import replace
from itertools import islice

import av
import pytest
from av.container import Flags

from camera.config import CameraConfig
from camera.sources import SourceError, open_stream
from camera.sources.webcam import WebcamDevice, find_device, open_webcam, stable_name


@pytest.fixture
def mac(monkeypatch):
    """The cameras of a Mac with two screens, listed as PyAV lists them from FFmpeg's log."""
    cameras = []

    def devices(_):
        names = [*cameras, "Capture screen 0", "Capture screen 1"]
        video = [av.DeviceInfo(str(index), name, False, ["video"]) for index, name in enumerate(names)]
        return [*video, av.DeviceInfo("0", "Microphone", False, ["audio"])]

    monkeypatch.setattr(av, "enumerate_input_devices", devices)
    return cameras


def test_on_linux_a_number_is_a_device_and_is_stored_by_its_stable_path(tmp_path, monkeypatch):
    assert [find_device(name, "linux").target for name in ("0", "/dev/v4l/by-id/x")] == [
        "/dev/video0",
        "/dev/v4l/by-id/x",
    ]
    (link := tmp_path / "usb-Logitech-video-index0").symlink_to("/dev/video71")
    monkeypatch.setattr("camera.sources.webcam._LINUX_NAMES", (tmp_path,))
    assert [stable_name(name, "linux") for name in ("71", "/dev/video71", "72")] == [
        str(link),
        str(link),
        "72",
    ]


@pytest.mark.parametrize(
    ("cameras", "name"),
    [([], "0"), (["FaceTime"], "1"), ([], "Capture screen 0"), ([], "1080P Cam"), ([], "Micro")],
)
def test_on_a_mac_a_screen_is_never_opened(mac, cameras, name):
    mac += cameras
    with pytest.raises(SourceError, match="the cameras are: FaceTime" if cameras else "no camera connected"):
        find_device(name, "darwin")


@pytest.mark.parametrize(
    ("typed", "stored", "target"),
    [
        ("0", "FaceTime HD Camera", "FaceTime HD Camera"),
        ("Face", "FaceTime HD Camera", "FaceTime HD Camera"),
        ("1", "4K Webcam", "1"),
        ("2", "USB Camera 2", "USB Camera 2"),
        ("3", "USB Camera", "3"),
        ("4", "4", "4"),
        ("5", "Cam", "5"),
    ],
)
def test_on_a_mac_the_name_is_stored_and_ffmpeg_cannot_mistake_it(mac, typed, stored, target):
    mac += ["FaceTime HD Camera", "4K Webcam", "USB Camera 2", "USB Camera", "USB Camera", "Cam: HD"]
    assert stable_name(typed, "darwin") == stored
    assert {find_device(name, "darwin").target for name in (typed, stored)} == {f"{target}:none"}


def test_an_index_that_has_become_a_screens_gives_no_frame(mac):
    mac.append("4K Webcam")
    device = replace(
        find_device("4K Webcam", "darwin"), demuxer="lavfi", target="testsrc=s=64x48", modes=({},)
    )
    mac.clear()
    with pytest.raises(SourceError, match="plugged in or out"), open_webcam(device, "webcam:4K Webcam", 5):
        pass


def test_a_refused_mode_gives_way_to_the_next_and_reads_do_not_block():
    device = WebcamDevice("lavfi", "testsrc=s=64x48:r=30", ({"graph": "no_such_mode"}, {}), "")
    with open_webcam(device, "webcam:0", 5) as stream:
        assert stream.video.container.flags & Flags.non_block.value
        assert (stream.has_timestamps, stream.step_s) == (False, pytest.approx(1 / 30))
        assert [frame.width for packet in islice(stream.packets(), 3) for frame in packet.decode()] == [
            64
        ] * 3


def test_a_missing_webcam_is_unreachable_with_advice(tmp_path):
    config = CameraConfig(name="desk", url=f"webcam:{tmp_path}/video0")
    with pytest.raises(SourceError, match="check that it is there") as caught, open_stream(config):
        pass
    assert caught.value.kind == "unreachable"
