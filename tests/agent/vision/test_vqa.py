"""Yes/no about one frame: what a question claims, what stands out in a scene, and how evidence is weighed."""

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
    ("question", "kinds", "is_plain", "least", "most"),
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
def test_claims(question, kinds, is_plain, least, most):
    claim = parse_visual_question(question)
    assert ([kind.many for kind in claim.kinds], claim.is_count_only) == (kinds.split(), is_plain)
    assert (claim.min_count, claim.max_count) == (least, most)


def frame(*lefts, light=1.0):
    """A textured yard with a fixed blue bench, and a small red thing at each of `lefts`."""
    rgb = np.random.default_rng(0).integers(90, 110, (240, 320, 3)).astype(np.float32)
    rgb[20:90, 20:160] = (20, 20, 220)
    for left in lefts:
        rgb[150:170, left : left + 12] = (220, 20, 20)
    return (rgb * light).astype(np.uint8)


CROWD = [frame(20 * n) for n in range(1, 12)]


class Sees:
    sure_score = 0.9

    def __init__(self, *boxes):
        self.boxes = boxes

    def detect(self, rgb):
        return [Detection(Label.PERSON, 0.99, box) for box in self.boxes] * (len(rgb) == 240)


class Model:
    """It leans by `lean`, and sees red or blue only where that fills a fiftieth of the picture."""

    def __init__(self, lean):
        self.lean = lean

    def submit(self, request):
        channel = 2 if "bench" in request.questions[0].text else 0
        is_seen = (decode_jpeg(request.images[0])[..., channel] > 170).mean() > 0.02
        yes = 1 / (1 + math.exp(-self.lean - (4 if is_seen else 0)))
        return [Choice("", {"yes": yes, "no": 1 - yes}, 1)]


def answer(question, rgb, *boxes, lean=-1.0):
    scene = Scene(rgb, lambda: CROWD, lambda: Sees(*boxes))
    return answer_question(scene, question, YesNoScorer(Model(lean), Priority.INTERACTIVE)).answer


def test_what_changed_is_found_in_a_scene_that_is_never_empty_and_in_other_light():
    [thing] = Scene(frame(280, light=0.7), lambda: CROWD, Sees).objects
    assert thing.box.iou(Box(280 / 320, 150 / 240, 292 / 320, 170 / 240)) > 0.5
    assert Scene(frame(light=0.7), lambda: CROWD, Sees).objects == []


@pytest.mark.parametrize("lean", [-3, 0, 0.7])
def test_a_lean_is_taken_off_and_a_permanent_thing_is_not(lean):
    assert answer("Is there a bench?", frame(), lean=lean) is True
    assert answer("Is there a fire?", frame(), lean=lean) is False


def test_what_the_detector_and_the_whole_frame_both_miss_is_seen_in_a_crop():
    assert (answer("Is there a fox?", frame(280)), answer("Is there a fox?", frame())) == (True, False)


def test_the_detector_counts():
    two = frame(40, 280), Box(0.12, 0.6, 0.17, 0.72), Box(0.87, 0.6, 0.92, 0.72)
    assert [answer(f"Is there more than {n} person?", *two) for n in ("one", "2")] == [True, False]
    assert (answer("Is the yard empty?", *two), answer("Is the yard empty?", frame())) == (False, True)


def test_nobody_wears_anything_where_nobody_is():
    assert answer("Is the person on the bench?", frame()) is not True


def test_a_near_tie_is_unsure():
    assert answer("Is there a fire?", frame(), lean=1.2) is None
