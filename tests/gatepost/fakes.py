"""Stand-ins for the models. `python -m tests.gatepost.fakes` is the command line with these in place."""

import io
import os
import sys
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image

from agent.inference.handlers import LocalInference, run_on_vlm
from agent.inference.requests import VlmRequest
from camera.types import Box, DetectedEvent, Label, Snapshot, TrackedObject, TrackPoint
from gatepost.planning.pool import ModelPool
from tests.camera.scenes import RED, ColourClassifier, ColourDetector
from vlm_engine import Choice, Generation, Status, Stream, scheduler
from vlm_engine.images import LazyImages

COLOURS = {"red": (220, 20, 20), "green": (20, 220, 20), "blue": (20, 20, 220)}
BLACK = (0, 0, 0)
FPS = 5


def write_video(path, *colours, seconds=3):
    """Darkness, with one period of each colour. Each period is an event to `ColourWatcher`."""
    periods = [BLACK]
    for colour in colours:
        periods += [COLOURS[colour], BLACK]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=FPS, options={"g": str(FPS), "preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = 160, 90, "yuv420p"
        for period in periods:
            image = Image.new("RGB", (160, 90), period)
            for _ in range(seconds * FPS):
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


class ColourWatcher:
    """Reports each bright period as a person. It is slow while the file named by FAKE_SLOW exists."""

    def __init__(self, layout=None):
        self.period = []

    def process(self, frame):
        if Path(os.environ.get("FAKE_SLOW", "/absent")).exists():
            time.sleep(0.5)
        if frame.rgb().max() < 100:
            return self.finish()
        jpeg = io.BytesIO()
        image = Image.fromarray(frame.rgb())
        image.paste("white", (0, 0, 24, 24))  # Or it would pass for infrared.
        image.save(jpeg, "JPEG")
        self.period.append(Snapshot(frame.at_s, jpeg.getvalue()))
        return []

    def finish(self):
        period, self.period = self.period, []
        if not period:
            return []
        start, end, best = period[0].at_s, period[-1].at_s, (period[len(period) // 2],)
        path = tuple(TrackPoint(image.at_s, Box(0.1, 0.1, 0.9, 0.9)) for image in period)
        return [DetectedEvent(start, end, (TrackedObject(Label.PERSON, 0.9, start, end, path, best),), best)]


class ColourEmbedder:
    """Embeds an image as its colour, and a text as the colours that it names."""

    model = "colours"

    def prepare(self, for_texts):
        pass

    def embed_images(self, images):
        return _unit_vectors([_mean_colour(image) for image in images])

    def embed_texts(self, texts):
        return _unit_vectors([[0.01 + (name in text) for name in COLOURS] for text in texts])


class ColourVlm:
    """Repeats its prompt, or names the colour of its image. Its one token is its process's id."""

    def __init__(self, images):
        self.images = images

    def has_parameters(self, at_least):
        return False

    def generate(self, prompt, max_tokens, schema=None):
        if Path(slow := os.environ.get("FAKE_SLOW_ANSWERS", "/absent")).exists():
            Path(f"{slow}.{os.getpid()}").touch()
            while Path(slow).exists():
                time.sleep(0.05)
        if "FAKE_SLOW_ANSWERS" in os.environ:
            with Path(f"{slow}-answered").open("a") as answered:
                print(prompt, file=answered)
        if prompt == os.environ.get("FAKE_POISON"):
            os._exit(9)
        text = prompt
        if self.images:
            text = f"A {list(COLOURS)[np.argmax(_mean_colour(self.images[0]))]} coat."
        return Generation(text, [os.getpid()], len(prompt), 1.0, 1.0, 0.1, max_tokens)

    def generate_each(self, prompts, max_tokens):
        return [self.generate(prompt, max_tokens) for prompt in prompts]

    def choose(self, questions):
        colour = _mean_colour(self.images[0])
        seen = list(COLOURS)[np.argmax(colour)] if np.ptp(colour) > 50 else "nothing"
        chances = (0.98 if seen in question.text else 0.05 for question in questions)
        return [Choice("", {"yes": yes, "no": 1 - yes}, 1.0) for yes in chances]


class ColourInference(LocalInference):
    """The real handlers, on fake models."""

    def __init__(self):
        super().__init__(
            lambda request: ColourVlm(LazyImages(request.images)),
            ColourEmbedder(),
            lambda: ColourDetector({RED: Label.PERSON}),
            lambda: ColourClassifier({}),
            lambda *_: [],
        )


@dataclass(frozen=True)
class Shout(VlmRequest[tuple[str, list[int]]]):
    """A kind of request that the product does not have. This class and its handler are all that it needs."""

    words: str


@run_on_vlm.register
def _shout(request: Shout, vlm):
    generation = vlm.generate(request.words, 8)
    return generation.text.upper(), generation.tokens


class EchoEngine:
    """Streams what `ColourVlm` says. For the prompt "go on" it runs until it is cancelled."""

    model = "echo"
    status = Status(model, "none", 0, "off")

    def load(self, priority):
        pass

    def stream(self, prompt, images, max_tokens, *, system, schema, trace, priority):
        def steps(put):
            try:
                while prompt == "go on":
                    Path(os.environ["FAKE_SLOW"] + ".writing").touch()
                    put("and on ")
                    yield time.sleep(0.05)
            finally:
                if prompt == "go on":
                    Path(os.environ["FAKE_SLOW"] + ".writing").unlink()
            return ColourVlm(images).generate(prompt, max_tokens)

        return Stream(lambda put: scheduler.submit(steps(put), priority))

    def choose(self, questions, images, *, system, priority):
        return [Choice("no", {"yes": 0.25, "no": 0.75}, 1.0) for _ in questions]


class EchoVlm(ModelPool):
    def engine(self, priority=0):
        self.current = EchoEngine()
        return self.current


class FakeModels:
    def __init__(self, settings):
        self.inference = ColourInference()
        self.vlm = EchoVlm(settings)

    def update_disk_reserve(self):
        pass

    def needed(self):
        return os.environ.get("FAKE_NEEDED", "").split()

    def load_all(self):
        return "echo"

    def problems(self):
        return []

    def evictables(self):
        return []

    def new_pipeline(self, own_detector, layout):
        self._load_detector()
        pipeline = ColourWatcher()
        pipeline.models = self  # As the real one holds its detector.
        return pipeline

    def detector(self, own):
        self._load_detector()
        return ColourDetector({RED: Label.PERSON})

    def _load_detector(self):
        """Like the real one, it lasts as long as this object. FAKE_HOLDERS lists the processes with one."""
        if "FAKE_BROKEN_DETECTOR" in os.environ:
            raise OSError("it is broken")
        if folder := os.environ.get("FAKE_HOLDERS"):
            (mark := Path(folder, str(os.getpid()))).touch()
            weakref.finalize(self, mark.unlink, missing_ok=True)

    def crop_classifier(self):
        return ColourClassifier({})


def _mean_colour(image):
    return np.asarray(image.convert("RGB")).mean(axis=(0, 1)) + 1


def _unit_vectors(rows):
    vectors = np.array(rows, np.float32).reshape(-1, len(COLOURS))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    import gatepost.models
    from gatepost.cli import main
    from tests.gatepost import fakes  # By its full name, under which the children of `serve` can find it.

    gatepost.models.ModelRegistry = fakes.FakeModels
    sys.exit(main())
