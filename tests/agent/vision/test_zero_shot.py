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
def classifier():
    return ZeroShotClassifier(Embedder())


@pytest.fixture(scope="module")
def track_labels(footage, classifier):
    detector = OnnxDetector(detr_onnx())

    def tracked(name):
        pipeline = CameraPipeline(detector, classifier)
        with VideoFile(footage / name) as video:
            events = [event for frame in video.frames() for event in pipeline.process(frame)]
        return [[track.label for track in event.tracks] for event in events + pipeline.finish()]

    return tracked


def test_cars_from_overhead_are_counted(track_labels):
    assert track_labels("overhead-four-cars.mp4") == [[Label.CAR], [Label.CAR, Label.CAR], [Label.CAR]]


def test_a_faint_animal_at_night_is_found(track_labels):
    [[label]] = track_labels("night-ir-wild-cat.mp4")
    assert label in ANIMALS


@pytest.mark.parametrize("name", ["negative-tree-in-wind.avi", "negative-hallway-lighting-change.mp4"])
def test_wind_and_light_make_no_event(track_labels, name):
    assert track_labels(name) == []


def test_an_object_counts_only_if_it_was_not_there_before(footage, classifier):
    with VideoFile(footage / "overhead-four-cars.mp4") as video:
        road = next(video.frames()).rgb()
    with VideoFile(footage / "overhead-four-cars.mp4") as video:
        car = next(frame for frame in video.frames() if frame.at_s > 6.2).rgb()
    assert classifier.classify(car, road)[Label.CAR] > 0.8
    assert sum(classifier.classify(car, car).values()) < 0.2
