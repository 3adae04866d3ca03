"""Stand-ins for the models. `python -m tests.gatepost.fakes` is the command line with these in place."""

import io
import os
import sys
import time
import weakref
from pathlib import Path

import av
import numpy as np
from PIL import Image

from agent.inference.requests import Embeddings
from camera.types import Box, DetectedEvent, Label, Snapshot, TrackedObject, TrackPoint
from gatepost.planning.pool import ModelPool
from tests.camera.scenes import RED, ColourClassifier, ColourDetector
from vlm_engine import Choice, Generation, Status, Stream, scheduler

COLOURS = {"red": (220, 20, 20), "green": (20, 220, 20), "blue": (20, 20, 220)}
BLACK = (0, 0, 0)
FPS = 5


def write_video(path, *colours, seconds=3):
    """Darkness, with one spell of each colour. Each spell is an event to `ColourWatcher`."""
    spells = [BLACK]
    for colour in colours:
        spells += [COLOURS[colour], BLACK]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=FPS, options={"g": str(FPS), "preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = 160, 90, "yuv420p"
        for spell in spells:
            picture = Image.new("RGB", (160, 90), spell)
            for _ in range(seconds * FPS):
                container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return path


class ColourWatcher:
    """Takes each bright spell for a person. It dawdles while the file named by FAKE_SLOW exists."""

    def __init__(self, layout=None):
        self.spell = []

    def process(self, frame):
        if Path(os.environ.get("FAKE_SLOW", "/absent")).exists():
            time.sleep(0.5)
        if frame.rgb().max() < 100:
            return self.finish()
        jpeg = io.BytesIO()
        image = Image.fromarray(frame.rgb())
        image.paste("white", (0, 0, 24, 24))  # Or it would pass for infrared.
        image.save(jpeg, "JPEG")
        self.spell.append(Snapshot(frame.at_s, jpeg.getvalue()))
        return []

    def finish(self):
        spell, self.spell = self.spell, []
        if not spell:
            return []
        start, end, best = spell[0].at_s, spell[-1].at_s, (spell[len(spell) // 2],)
        path = tuple(TrackPoint(picture.at_s, Box(0.1, 0.1, 0.9, 0.9)) for picture in spell)
        return [DetectedEvent(start, end, (TrackedObject(Label.PERSON, 0.9, start, end, path, best),), best)]


class ColourInference:
    """Embeds a picture as its colour, and a text as the colours that it names."""

    def embed_pictures(self, pictures, priority):
        return _embeddings([_colour_of(picture) for picture in pictures])

    def embed_text(self, text, priority):
        return _embeddings([[0.01 + (name in text) for name in COLOURS]])

    def generate(self, prompt, pictures, max_tokens, priority):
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
        if pictures:
            text = f"A {list(COLOURS)[np.argmax(_colour_of(pictures[0]))]} coat."
        return Generation(text, [os.getpid()], len(prompt), 1.0, 1.0, 0.1, max_tokens)

    def generate_each(self, prompts, pictures, max_tokens, priority):
        return [self.generate(prompt, pictures, max_tokens, priority) for prompt in prompts]

    def choose(self, questions, pictures, priority):
        colour = _colour_of(pictures[0])
        seen = list(COLOURS)[np.argmax(colour)] if np.ptp(colour) > 50 else "nothing"
        beliefs = (0.98 if seen in question.text else 0.05 for question in questions)
        return [Choice("", {"yes": belief, "no": 1 - belief}, 1.0) for belief in beliefs]

    def fill_in(self, prompt, schema, max_tokens, priority):
        return None


class EchoEngine:
    """Says its prompt, or the colour of its picture. Told to go on, it does until it is cancelled."""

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
            return ColourInference().generate(
                prompt, [image.fp.getvalue() for image in images], max_tokens, priority
            )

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

    def needed(self):
        return os.environ.get("FAKE_NEEDED", "").split()

    def load_all(self):
        return "echo"

    def problems(self):
        return []

    def holders(self):
        return []

    def new_pipeline(self, own_detector, layout):
        self._load_detector()
        watcher = ColourWatcher()
        watcher.models = self  # As the real one holds its detector.
        return watcher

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


def _colour_of(picture):
    return np.asarray(Image.open(io.BytesIO(picture)).convert("RGB")).mean(axis=(0, 1)) + 1


def _embeddings(rows):
    vectors = np.array(rows, np.float32)
    return Embeddings("colours", vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


if __name__ == "__main__":
    import gatepost.models
    from gatepost.cli import main
    from tests.gatepost import fakes  # By its full name, under which the children of `serve` can find it.

    gatepost.models.ModelRegistry = fakes.FakeModels
    sys.exit(main())
