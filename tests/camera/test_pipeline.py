import io

import cv2
import numpy as np
import pytest
from PIL import Image

from camera.types import Label
from tests.camera.scenes import (
    BLUE,
    GREEN,
    HEIGHT,
    RED,
    WIDTH,
    YELLOW,
    ScenePlayer,
    at,
    draw,
    labels,
    pixels_of,
)

Y, X = np.mgrid[:HEIGHT, :WIDTH]


def walker(canvas, t):
    draw(canvas, RED, at(t, (2, -20), (8, WIDTH)), 70)


def car(canvas, x, colour=BLUE):
    draw(canvas, colour, x, 90, 70, 36)


@pytest.mark.parametrize("fps", [4, 10, 30])
def test_a_walker_is_one_track_and_the_event_ends_two_seconds_later(fps):
    (event,) = ScenePlayer().play(walker, 12, fps)
    (track,) = event.tracks
    assert track.label == Label.PERSON
    assert (track.start_s, track.end_s) == (pytest.approx(2.2, abs=0.5), pytest.approx(7.8, abs=0.5))
    assert (event.start_s, event.end_s) == (track.start_s, track.end_s + 2)
    assert track.path[0].box.right < 0.2 and track.path[-1].box.left > 0.8


def test_the_snapshot_and_the_best_crop_show_the_walker():
    (event,) = ScenePlayer().play(walker, 10)
    snapshot, crop = (
        np.asarray(Image.open(io.BytesIO(image.jpeg)))
        for image in (event.frames[0], event.tracks[0].crops[0])
    )
    assert snapshot.shape == (HEIGHT, WIDTH, 3)
    assert pixels_of(snapshot, RED).sum() > 700
    assert pixels_of(crop, RED).mean() > 0.15


def test_an_event_is_reported_before_the_video_ends():
    player = ScenePlayer()
    player.play(walker, 20)
    assert len(player.reported_at) == 1


def test_a_quiet_scene_costs_one_detection():
    player = ScenePlayer()
    assert player.play(lambda canvas, t: None, 10) == []
    assert (player.detector.num_calls, player.classifier.num_calls) == (1, 0)


def test_lookalikes_who_come_in_turn_are_separate():
    def script(canvas, t):
        draw(canvas, RED, at(t % 9, (1, -20), (3, 100), (4, 100), (6, -20)), 70)

    assert labels(ScenePlayer().play(script, 18)) == [[Label.PERSON], [Label.PERSON]]


def test_someone_who_stands_still_stays_one_track():
    def script(canvas, t):
        draw(canvas, RED, at(t, (1, -20), (4, 150), (40, 150), (43, WIDTH)), 70)

    (event,) = ScenePlayer().play(script, 45, fps=5)
    (track,) = event.tracks
    assert track.end_s - track.start_s > 40


def test_someone_who_is_there_from_the_start_and_only_fidgets_is_a_track():
    def script(canvas, t):
        draw(canvas, RED, 140, 30, 50, 120)
        draw(canvas, (120, 10, 10), 156 + 8 * np.sin(3 * max(t, 4)), 70, 14, 14)

    (event,) = ScenePlayer().play(script, 9)
    assert (labels([event]), event.start_s) == ([[Label.PERSON]], 0)


def test_someone_who_passes_behind_a_wall_stays_one_track():
    def script(canvas, t):
        draw(canvas, RED, at(t, (1, -20), (12, WIDTH)), 70)
        draw(canvas, (90, 90, 90), 110, 0, 110, HEIGHT)

    assert labels(ScenePlayer().play(script, 14)) == [[Label.PERSON]]


def test_people_who_cross_keep_their_identities():
    def script(canvas, t):
        draw(canvas, RED, at(t, (1, -20), (9, WIDTH)), 70)
        draw(canvas, GREEN, at(t, (1, WIDTH), (9, -20)), 74)

    (event,) = ScenePlayer().play(script, 10)
    crossings = sorted(track.path[-1].box.left - track.path[0].box.left for track in event.tracks)
    assert crossings == pytest.approx([-0.95, 0.95], abs=0.15)


def test_a_parked_car_is_no_track_even_when_someone_walks_past_it():
    def script(canvas, t):
        car(canvas, 130)
        walker(canvas, t)

    assert labels(ScenePlayer().play(script, 10)) == [[Label.PERSON]]


@pytest.mark.parametrize("statue_x", [30, 150])
def test_a_statue_is_no_track_even_when_someone_walks_in_front_of_it(statue_x):
    def script(canvas, t):
        draw(canvas, GREEN, statue_x, 40, 36, 90)
        walker(canvas, t)

    (event,) = ScenePlayer().play(script, 12)
    assert (labels([event]), event.start_s) == ([[Label.PERSON]], pytest.approx(2.2, abs=0.5))


def test_a_car_that_parks_gives_one_arrival_and_one_departure():
    def script(canvas, t):
        car(canvas, at(t, (1, -70), (4, 130), (40, 130), (43, WIDTH)))

    arrival, departure = ScenePlayer().play(script, 45, fps=5)
    assert labels([arrival, departure]) == [[Label.CAR], [Label.CAR]]
    assert arrival.tracks[0].end_s == pytest.approx(4, abs=1)
    assert departure.start_s == pytest.approx(40, abs=1)


def test_a_car_parked_through_headlights_passers_by_and_a_restart_arrives_and_leaves_once():
    def night(canvas, t):
        car(canvas, at(t, (1, -70), (4, 130), (62, 130), (65, WIDTH)))
        if 8 < t % 30 < 15:
            beam(canvas, t % 30 - 8)
        walker(canvas, t % 30 - 16)

    before = ScenePlayer().play(night, 33, fps=5)
    after = ScenePlayer().play(lambda canvas, t: night(canvas, t + 33), 34, fps=5)
    cars = [track for event in before + after for track in event.tracks if track.label == Label.CAR]
    assert [(round(track.start_s), round(track.end_s)) for track in cars] == [(1, 4), (29, 32)]


def test_what_the_detector_misses_is_labelled_by_the_crop_classifier():
    player = ScenePlayer(detected={}, classified={BLUE: Label.CAR})
    events = player.play(lambda canvas, t: car(canvas, at(t, (1, -70), (5, WIDTH))), 7)
    assert labels(events) == [[Label.CAR]]
    assert player.classifier.num_calls <= 3


def test_a_moving_object_that_the_classifier_rejects_is_no_event():
    player = ScenePlayer(detected={}, classified={BLUE: Label.CAR})
    assert player.play(lambda canvas, t: car(canvas, at(t, (1, -70), (5, WIDTH)), YELLOW), 7) == []
    assert player.classifier.num_calls > 0


def test_a_moving_object_with_conflicting_classifications_is_unknown():
    player = ScenePlayer(detected={})
    player.classifier.classify = lambda crop, before: dict.fromkeys(
        [Label.PERSON, Label.CAR, Label.BICYCLE, Label.DOG], 0.15
    )
    events = player.play(lambda canvas, t: car(canvas, at(t, (1, -70), (7, WIDTH))), 8)
    assert labels(events) == [[Label.UNKNOWN]]


def lights_on(canvas, t):
    canvas *= 1.0 if t < 3 else 0.45


def beam(canvas, t):
    canvas *= 1 + 0.5 * np.exp(-((((X - 60 * t) / 30) ** 2 + ((Y - 100) / 25) ** 2) ** 2))[..., None]


def shadow(canvas, t):
    canvas *= 1 - 0.5 * np.exp(-((((X - 60 * t) / 40) ** 2 + ((Y - 100) / 20) ** 2) ** 3))[..., None]


def shaking(canvas, t):
    matrix = np.float32([[1, 0, 3 * np.sin(9 * t) + 2 * t], [0, 1, 2 * np.sin(7 * t)]])
    return cv2.warpAffine(canvas, matrix, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)


def swaying(canvas, t):
    draw(canvas, (60, 60, 60), 60 + 5 * np.sin(5 * t), 10, 50, 50)


def specks(canvas, t):
    for x, y in np.random.default_rng(round(t * 10)).integers(0, 170, (30, 2)):
        canvas[y : y + 2, x : x + 2] = 255


def new_resolution(canvas, t):
    return cv2.resize(canvas, (240, 180)) if t > 3 else None


@pytest.mark.parametrize("nuisance", [lights_on, beam, shadow, shaking, swaying, specks, new_resolution])
def test_nuisances_make_no_event_even_with_a_classifier_that_always_sees_a_person(nuisance):
    def script(canvas, t):
        car(canvas, 130)
        draw(canvas, RED, 240, 70)
        return nuisance(canvas, t)

    player = ScenePlayer()
    player.classifier.classify = lambda crop, before: {Label.PERSON: 1.0}
    assert player.play(script, 7) == []


@pytest.mark.slow
def test_constant_motion_with_no_object_costs_few_model_calls_and_hides_nobody():
    def script(canvas, t):
        for lane in range(6):
            draw(canvas, YELLOW, (t * 90 + lane * 57) % 340 - 20, 5 + lane % 2 * 135, 20, 20)
        walker(canvas, t - 28)
        if t == 30:  # The walker is about to enter.
            assert (player.reported_at, player.pipeline.open_event()) == ([], None)
            calls.extend([player.detector.num_calls, player.classifier.num_calls])

    player, calls = ScenePlayer(), []
    assert labels(player.play(script, 38)) == [[Label.PERSON]]
    detector_calls, classifier_calls = calls
    assert detector_calls < 60 and classifier_calls < 30


def test_people_are_seen_right_after_the_image_flashes_and_changes():
    def script(canvas, t):
        if t > 1:
            canvas[:] = 255 if t < 1.4 else 260 - canvas
        walker(canvas, t)

    assert labels(ScenePlayer().play(script, 10)) == [[Label.PERSON]]


def test_endless_activity_is_reported_in_parts_that_neither_overlap_nor_leave_gaps(monkeypatch):
    monkeypatch.setattr("camera.events.MAX_EVENT_S", 5.0)
    parts = ScenePlayer().play(lambda canvas, t: draw(canvas, RED, 150 + 100 * np.sin(t), 70), 14)
    assert labels(parts) == [[Label.PERSON]] * 3
    assert [part.start_s for part in parts[1:]] == [part.end_s for part in parts[:-1]]
