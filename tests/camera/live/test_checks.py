"""Covered and frozen cameras, through a real encoder, with keyframes only and with every frame decoded."""

import cv2
import numpy as np
import pytest

from camera.live.checks import COVERED_S, FROZEN_S
from camera.recording.feed import FeedPacket
from tests.camera.live.test_processor import EPOCH, Harness, encode
from tests.camera.scenes import HEIGHT, WIDTH

ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
BLACK = np.zeros((HEIGHT, WIDTH))


def room():
    image = BLACK + 150
    image[120:], image[30:120, 40:90], image[40:90, 180:260] = 90, 50, 230
    return image


def gravel():
    return 120 + 20 * np.random.default_rng(0).normal(size=BLACK.shape)


def filmed(image, noise, seconds, **options):
    """`noise` is in grey levels, or gives them for each time. A clock runs, and there is a caption."""
    random = np.random.default_rng(1)

    def script(_, at_s):
        levels = image + random.normal(0, noise(at_s) if callable(noise) else noise, image.shape)
        gray = levels.clip(0, 255).astype(np.uint8)
        cv2.putText(gray, f"2026-03-02 08:00:{at_s:02.0f}", (6, 14), 0, 0.35, 255)
        cv2.putText(gray, "Porch", (270, 170), 0, 0.4, 255)
        return np.dstack([gray] * 3)

    return encode(script, seconds, fps=1, **options)


def in_both_modes(packets):
    return [Harness(may_decode_all).feed(packets) for may_decode_all in (False, True)]


@pytest.mark.parametrize(
    ("cover", "noise"),
    [
        pytest.param(BLACK, 0, id="black"),
        pytest.param(BLACK + 128, 12, id="grey with noise"),
        pytest.param(60 + 15 * np.sin(COLUMNS / 15 + np.sin(ROWS / 30)), 2, id="cloth"),
        pytest.param(240 - np.hypot(COLUMNS - 150, ROWS - 90), 1, id="infrared reflected by paint"),
    ],
)
def test_a_camera_that_is_covered_from_the_start_is_noticed(cover, noise):
    for harness in in_both_modes(filmed(cover, noise, COVERED_S + 3)):
        assert (harness.changes("state"), harness.coverage()[-1].state) == (["clear", "covered"], "covered")
        assert next(report for report in harness.coverage() if report.state == "covered").since_s <= EPOCH + 1


@pytest.mark.parametrize(
    ("scene", "noise", "options"),
    [
        pytest.param(0.1 * room(), 1.5, {}, id="night"),
        pytest.param(170 + 0.15 * cv2.GaussianBlur(room(), (0, 0), 1), 1, {}, id="fog"),
        pytest.param(gravel(), 1, {}, id="nothing but gravel"),
        pytest.param(
            np.where(np.hypot(COLUMNS - 90, ROWS - 110) < 40, room(), -50), 2, {}, id="one lit spot"
        ),
        pytest.param(room(), 2, {"qp": 40}, id="heavily compressed"),
        pytest.param(room(), 0, {"gop_s": 60}, id="no change between rare keyframes"),
    ],
)
def test_a_live_still_scene_is_neither_covered_nor_frozen(scene, noise, options):
    for harness in in_both_modes(filmed(scene, noise, FROZEN_S + 6, **options)):
        assert harness.changes("state") == ["clear"]


def test_an_image_that_freezes_under_a_running_clock_is_noticed_and_so_is_its_recovery():
    for harness in in_both_modes(filmed(room(), lambda at_s: 0 if 6 <= at_s < 44 else 2, 54)):
        assert harness.changes("state") == ["clear", "frozen", "clear"]
        frozen = next(report for report in harness.coverage() if report.state == "frozen")
        assert frozen.since_s - EPOCH == pytest.approx(6, abs=2)


def test_a_short_clip_played_in_a_loop_is_not_frozen():
    clip = filmed(room(), 2, 4)
    loop = [FeedPacket(p.data, p.at_s + 4 * n, p.is_keyframe) for n in range(12) for p in clip]
    assert Harness(may_decode_all=False).feed(loop).changes("state") == ["clear"]
