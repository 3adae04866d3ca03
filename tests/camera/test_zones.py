import io

import cv2
import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from camera.layout import Area, Layout, Line
from camera.types import Box, Label, TrackPoint
from camera.zones import find_crossings, find_zone_visits
from tests.camera.scenes import BLUE, RED, WIDTH, ScenePlayer, at, draw, labels, rgb_frame

LEFT = Area(name="left", corners=((0, 0), (0.5, 0), (0.5, 1), (0, 1)))
LOW = Area(name="low", corners=((0, 0.6), (1, 0.6), (1, 1), (0, 1)))
GATE = Line(name="gate", start=(0.5, 0.9), end=(0.5, 0.4))


def path(*feet):
    """Five points a second, standing at those points."""
    return [TrackPoint(n / 5, Box(x - 0.05, y - 0.3, x + 0.05, y)) for n, (x, y) in enumerate(feet)]


def walker(canvas, t):
    draw(canvas, RED, at(t, (1, -20), (7, WIDTH)), 70)


@pytest.mark.parametrize(
    ("feet", "directions"),
    [
        ([(0.3, 0.6), (0.7, 0.6)], ["in"]),
        ([(0.7, 0.6), (0.3, 0.6), (0.7, 0.6)], ["out", "in"]),
        ([(0.3, 0.6), *[(0.505, 0.6), (0.495, 0.6)] * 5, (0.7, 0.6)], ["in"]),
        ([(0.3, 0.6), (0.505, 0.6), (0.3, 0.6)], []),
        ([(0.3, 0.6), (0.3, 0.35), (0.7, 0.35), (0.7, 0.6)], []),
        ([], []),
    ],
    ids=["across", "there and back", "loitering", "a toe over", "around the end", "no path"],
)
def test_crossings(feet, directions):
    assert [crossing.direction for crossing in find_crossings(path(*feet), [GATE])] == directions


def test_a_crossing_is_timed_between_track_points():
    (crossing,) = find_crossings(path((0.4, 0.6), (0.8, 0.6)), [GATE])
    assert crossing.at_s == pytest.approx(0.05)


def test_a_zone_visit_survives_a_flicker_but_not_an_absence():
    inside, outside = [(0.3, 1.0)] * 6, [(0.7, 1.0)]
    stays = find_zone_visits(path(*inside, *outside, *inside, *outside * 10, *inside), [LEFT])
    assert [(visit.start_s, visit.end_s) for visit in stays] == [(0.0, 2.4), (4.6, 5.6)]


@pytest.mark.parametrize(
    "corners", [((0, 0), (1, 1)), ((0, 0), (0.5, 0.5), (1, 1)), ((0, 0), (2, 0), (0, 1))]
)
def test_an_area_must_enclose_part_of_the_frame(corners):
    with pytest.raises(ValidationError):
        Area(name="bad", corners=corners)


@pytest.mark.parametrize("size", [(320, 180), (480, 360)])
def test_tracks_record_zones_and_crossings_at_any_resolution(size):
    def script(canvas, t):
        walker(canvas, t)
        return cv2.resize(canvas, size)

    (event,) = ScenePlayer(layout=Layout(zones=(LEFT,), lines=(GATE,))).play(script, 8)
    (visit,), (crossing,) = event.tracks[0].stays, event.tracks[0].crossings
    assert (visit.zone, visit.end_s - visit.start_s) == ("left", pytest.approx(2.7, abs=0.5))
    assert (crossing.line, crossing.direction, crossing.at_s) == ("gate", "in", pytest.approx(4, abs=0.3))


def test_what_stands_in_an_ignore_mask_is_not_tracked_though_it_shows_above_it():
    def script(canvas, t):
        walker(canvas, t)
        draw(canvas, BLUE, at(t, (1, WIDTH), (7, -70)), 5, 70, 36)

    assert labels(ScenePlayer(layout=Layout(ignore=(LOW,))).play(script, 8)) == [[Label.CAR]]


def test_a_privacy_mask_is_black_in_every_image_and_model_input():
    def script(canvas, t):
        walker(canvas, t)
        canvas[:, : WIDTH // 2] = BLUE

    def shows_the_secret(rgb):
        return bool(((rgb[..., 2] > 150) & (rgb[..., 0] < 60)).any())

    player = ScenePlayer(layout=Layout(privacy=(LEFT,)))
    inputs, detect = [], player.detector.detect
    player.detector.detect = lambda rgb: inputs.append(rgb) or detect(rgb)
    (event,) = player.play(script, 8)
    kept = [np.asarray(Image.open(io.BytesIO(p.jpeg))) for p in (*event.frames, *event.tracks[0].crops)]
    assert inputs and not any(map(shows_the_secret, inputs + kept))
    assert event.start_s > 3.5


def test_masking_a_frame_leaves_the_original_alone():
    frame = rgb_frame(0, np.full((20, 40, 3), 200, np.uint8))
    masked = frame.masked((LEFT, LOW))
    assert masked.rgb()[:, :20].max() == masked.rgb()[12:].max() == masked.gray(20)[:, :10].max() == 0
    assert masked.rgb()[:11, 22:].min() == frame.rgb().min() == 200
