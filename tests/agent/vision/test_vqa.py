"""Yes/no about one frame: parsing the question, finding objects, and scoring the answer."""

import math

import numpy as np
import pytest

from agent.inference.requests import Priority
from agent.language.visual_questions import parse_visual_question
from agent.vision.scene import Scene
from agent.vision.vqa import YesNoScorer, answer_question, decode_jpeg
from camera.detection import Detection
from camera.types import Box, Label
from vlm_engine import Choice

MANY = math.inf


@pytest.mark.parametrize(
    ("question", "kinds", "is_count_only", "min_count", "max_count"),
    [
        ("Is anybody there?", "people", True, 1, MANY),
        ("can you see a cat or a dog in the picture", "cats dogs", True, 1, MANY),
        ("Are there at least 3 cars?", "cars", True, 3, MANY),
        ("Is there only one person?", "people", True, 1, 1),
        ("Is there a single car?", "cars", True, 1, 1),
        ("Are there fewer than 3 cars?", "cars", True, 0, 2),
        ("Is the road clear of dogs?", "dogs", True, 0, 0),
        ("Is nobody in the room?", "people", True, 0, 0),
        ("Is the driveway empty?", "people vehicles", True, 0, 0),
        ("Is he wearing a hat?", "people", False, 1, MANY),
        ("Is the car white?", "cars", False, 1, MANY),
        ("Are two women talking?", "people", False, 2, MANY),
        ("Is this a car park?", "", False, 1, MANY),
        ("Is the bin empty?", "", False, 1, MANY),
        ("Is there a man with no shirt?", "", False, 1, MANY),
    ],
)
def test_a_question_is_parsed_into_kinds_and_a_count(question, kinds, is_count_only, min_count, max_count):
    parsed = parse_visual_question(question)
    assert ([kind.many for kind in parsed.kinds], parsed.is_count_only) == (kinds.split(), is_count_only)
    assert (parsed.min_count, parsed.max_count) == (min_count, max_count)


def frame(*lefts, light=1.0):
    """A textured yard with a fixed blue bench, and a small red object at each of `lefts`."""
    rgb = np.random.default_rng(0).integers(90, 110, (240, 320, 3)).astype(np.float32)
    rgb[20:90, 20:160] = (20, 20, 220)
    for left in lefts:
        rgb[150:170, left : left + 12] = (220, 20, 20)
    return (rgb * light).astype(np.uint8)


BUSY_FRAMES = [frame(20 * n) for n in range(1, 12)]


class FixedDetector:
    sure_score = 0.9

    def __init__(self, *boxes):
        self.boxes = boxes

    def detect(self, rgb):
        return [Detection(Label.PERSON, 0.99, box) for box in self.boxes] * (len(rgb) == 240)


class Model:
    """It is biased by `bias`, and sees red or blue only where that fills a fiftieth of the picture."""

    def __init__(self, bias):
        self.bias = bias

    def submit(self, request):
        channel = 2 if "bench" in request.questions[0].text else 0
        is_seen = (decode_jpeg(request.images[0])[..., channel] > 170).mean() > 0.02
        yes = 1 / (1 + math.exp(-self.bias - (4 if is_seen else 0)))
        return [Choice("", {"yes": yes, "no": 1 - yes}, 1)]


def answer(question, rgb, *boxes, bias=-1.0):
    scene = Scene(rgb, lambda: BUSY_FRAMES, lambda: FixedDetector(*boxes))
    return answer_question(scene, question, YesNoScorer(Model(bias), Priority.INTERACTIVE)).answer


def test_what_changed_is_found_in_a_scene_that_is_never_empty_and_in_other_light():
    [thing] = Scene(frame(280, light=0.7), lambda: BUSY_FRAMES, FixedDetector).objects
    assert thing.box.iou(Box(280 / 320, 150 / 240, 292 / 320, 170 / 240)) > 0.5
    assert Scene(frame(light=0.7), lambda: BUSY_FRAMES, FixedDetector).objects == []


@pytest.mark.parametrize("bias", [-3, 0, 0.7])
def test_the_bias_is_subtracted_and_a_permanent_object_is_still_seen(bias):
    assert answer("Is there a bench?", frame(), bias=bias) is True
    assert answer("Is there a fire?", frame(), bias=bias) is False


def test_what_the_detector_and_the_whole_frame_both_miss_is_seen_in_a_crop():
    assert (answer("Is there a fox?", frame(280)), answer("Is there a fox?", frame())) == (True, False)


def test_the_detector_counts():
    two = frame(40, 280), Box(0.12, 0.6, 0.17, 0.72), Box(0.87, 0.6, 0.92, 0.72)
    assert [answer(f"Is there more than {n} person?", *two) for n in ("one", "2")] == [True, False]
    assert (answer("Is the yard empty?", *two), answer("Is the yard empty?", frame())) == (False, True)


def test_a_question_about_a_person_is_not_answered_yes_when_none_is_detected():
    assert answer("Is the person on the bench?", frame()) is not True


def test_a_near_tie_is_unsure():
    assert answer("Is there a fire?", frame(), bias=1.2) is None
