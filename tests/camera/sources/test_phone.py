"""Frames that a phone uploads, and the stream that is made of them."""

import threading
from contextlib import contextmanager

import pytest

from camera.config import PHONE_URL, CameraConfig
from camera.sources import SourceError, open_stream
from camera.sources.jpeg import JpegSplitter, PhoneSources, open_jpeg_stream
from tests.camera.sources.mocks import jpeg


def shaded_jpeg(shade, size=(64, 48)):
    return next(JpegSplitter().feed(jpeg(shade, size)))


@contextmanager
def sending(phones, **shades):
    done = threading.Event()

    def send():
        while not done.wait(0.005):
            for key, shade in shades.items():
                phones.submit(key, shaded_jpeg(shade))

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield done
    finally:
        done.set()
        thread.join()


def shade_of(stream, packet):
    [frame] = stream.video.codec_context.decode(packet)
    return round(frame.to_ndarray(format="rgb24").mean(), -1)


def test_stills_become_keyframes_after_the_two_that_time_them():
    with open_jpeg_stream(map(shaded_jpeg, (10, 20, 30, 40)), "the phone", 1) as stream:
        packets = list(stream.packets())
        assert [(shade_of(stream, each), each.is_keyframe) for each in packets] == [(30, True), (40, True)]
        assert (stream.video.width, stream.has_timestamps, stream.step_s > 0) == (64, False, True)


def test_a_camera_gets_only_its_own_phones_frames_and_none_from_before():
    phones = PhoneSources()
    for _ in range(9):
        phones.submit("shed", shaded_jpeg(10))
    with sending(phones, shed=200, attic=50), phones.open("shed") as stream:
        packets = stream.packets()
        assert {shade_of(stream, next(packets)) for _ in range(5)} == {200}


def test_a_reader_that_falls_behind_holds_up_no_phone_and_a_silent_phone_is_an_error():
    phones, received = PhoneSources(), []
    with sending(phones, shed=200) as done, phones.open("shed", timeout_s=1) as stream:
        done.set()
        for _ in range(100):
            phones.submit("shed", shaded_jpeg(200))
        with pytest.raises(SourceError, match="the phone"):
            received.extend(stream.packets())
    assert 1 < len(received) < 10


def test_a_phone_cannot_be_connected_to():
    with pytest.raises(SourceError, match="is a phone"):
        open_stream(CameraConfig(name="Shed", url=PHONE_URL))
