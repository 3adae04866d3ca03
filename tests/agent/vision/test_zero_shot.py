import pytest

from agent.vision.zero_shot import ZeroShotClassifier
from camera.detection import OnnxDetector
from camera.pipeline import CameraPipeline
from camera.types import ANIMALS, Label
from camera.video import VideoFile
from vlm_engine.embeddings import Embedder
from vlm_engine.graphs.detr import detr_onnx

pytestmark = pytest.mark.real_models


@pytest.fixture(scope="module")
def opinion():
    return ZeroShotClassifier(Embedder())


@pytest.fixture(scope="module")
def watch(footage, opinion):
    detector = OnnxDetector(detr_onnx())

    def tracked(name):
        watcher = CameraPipeline(detector, opinion)
        with VideoFile(footage / name) as video:
            activities = [activity for frame in video.frames() for activity in watcher.process(frame)]
        return [[track.label for track in activity.tracks] for activity in activities + watcher.finish()]

    return tracked


def test_cars_from_overhead_are_counted(watch):
    assert watch("overhead-four-cars.mp4") == [[Label.CAR], [Label.CAR, Label.CAR], [Label.CAR]]


def test_a_faint_animal_at_night_is_found(watch):
    [[label]] = watch("night-ir-wild-cat.mp4")
    assert label in ANIMALS


@pytest.mark.parametrize("name", ["negative-tree-in-wind.avi", "negative-hallway-lighting-change.mp4"])
def test_wind_and_light_make_no_event(watch, name):
    assert watch(name) == []


def test_only_what_has_come_counts(footage, opinion):
    with VideoFile(footage / "overhead-four-cars.mp4") as video:
        road = next(video.frames()).rgb()
    with VideoFile(footage / "overhead-four-cars.mp4") as video:
        car = next(frame for frame in video.frames() if frame.at_s > 6.2).rgb()
    assert opinion.classify(car, road)[Label.CAR] > 0.8
    assert sum(opinion.classify(car, car).values()) < 0.2
