from fractions import Fraction

import numpy as np
import pytest
from av.video.reformatter import ColorRange

from camera.video import VideoFile
from tests.camera.scenes import rgb_frame
from tests.camera.video.media import write_video

LEVELS = [0, 64, 192, 255]


def first_frame(path):
    with VideoFile(path) as video:
        return next(video.frames())


def bands(_, width, height):
    return np.tile(np.repeat(np.uint8(LEVELS), width // 4)[:, None], (height, 1, 3))


def lit_top_left(_, width, height):
    rgb = np.zeros((height, width, 3), np.uint8)
    rgb[: height // 2, : width // 2] = 255
    return rgb


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "levels"),
    [
        ("libx264", "yuv420p", ColorRange.MPEG),
        ("libx264", "yuv420p", ColorRange.JPEG),
        ("libx264", "yuv420p10le", ColorRange.MPEG),
        ("libx264", "yuv420p10le", ColorRange.JPEG),
        ("ffv1", "yuv422p", ColorRange.UNSPECIFIED),
        ("ffv1", "yuv420p", ColorRange.JPEG),
        ("ffv1", "gray", ColorRange.UNSPECIFIED),
        ("ffv1", "bgr0", ColorRange.UNSPECIFIED),
        ("mjpeg", "yuvj422p", ColorRange.JPEG),
    ],
)
def test_black_is_0_and_white_is_255_however_they_were_stored(tmp_path, codec, pix_fmt, levels):
    def prepare(_, stream):
        stream.codec_context.color_range = levels

    path = write_video(
        tmp_path / "a.mkv",
        range(2),
        draw=bands,
        size=(200, 100),
        codec=codec,
        pix_fmt=pix_fmt,
        prepare=prepare,
    )
    frame = first_frame(path)
    assert frame.gray(4).tolist() == [pytest.approx(LEVELS, abs=3)] * 2
    assert frame.rgb()[50, 25::50, 1].tolist() == pytest.approx(LEVELS, abs=3)


@pytest.mark.parametrize(
    ("degrees", "size", "lit"),
    [(90, (96, 160), (1, 0)), (180, (160, 96), (1, 1)), (-90, (96, 160), (0, 1))],
)
def test_phone_video_is_turned_once(tmp_path, degrees, size, lit):
    path = write_video(
        tmp_path / "a.mp4",
        range(2),
        draw=lit_top_left,
        prepare=lambda _, stream: stream.set_display_rotation(degrees),
    )
    frame = first_frame(path)
    assert (frame.width, frame.height) == size
    for pixels in (frame.rgb()[..., 0], frame.gray(frame.width)):
        assert pixels.shape == size[::-1]
        quarters = pixels.reshape(2, size[1] // 2, 2, size[0] // 2).mean(axis=(1, 3))
        assert np.argwhere(quarters > 128).tolist() == [list(lit)]


def test_wide_pixels_are_made_square(tmp_path):
    def prepare(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    frame = first_frame(write_video(tmp_path / "a.mp4", range(2), prepare=prepare))
    assert (frame.width, frame.height) == (320, 96)
    assert frame.rgb().shape == (96, 320, 3)
    assert frame.gray(80).shape == (24, 80)


def test_a_frame_made_from_rgb_keeps_its_pixels():
    rgb = np.random.default_rng(0).integers(0, 256, (31, 45, 3), np.uint8)
    frame = rgb_frame(2.5, rgb)
    assert (frame.at_s, frame.width, frame.height) == (2.5, 45, 31)
    assert np.array_equal(frame.rgb(), rgb)
    assert frame.rgb() is frame.rgb()
    assert np.abs(frame.gray(45) - rgb @ [0.299, 0.587, 0.114]).max() < 1
