"""What webcams share, run on FFmpeg's synthetic device."""

from itertools import islice

import pytest
from av.container import Flags

from camera.live.config import CameraConfig
from camera.sources import SourceError, open_stream
from camera.sources.webcam import Device, find_device, open_webcam


def test_a_name_becomes_each_platforms_own():
    found = [
        find_device(*asked) for asked in (("0", "linux"), ("/dev/v4l/by-id/x", "linux"), ("0", "darwin"))
    ]
    assert [(device.demuxer, device.target) for device in found] == [
        ("v4l2", "/dev/video0"),
        ("v4l2", "/dev/v4l/by-id/x"),
        ("avfoundation", "0:none"),
    ]


def test_a_refused_mode_gives_way_to_the_next_and_reads_do_not_block():
    device = Device("lavfi", "testsrc=s=64x48:r=30", ({"graph": "no_such_mode"}, {}), "")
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
