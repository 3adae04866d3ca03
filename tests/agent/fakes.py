"""Fake models and a fake pipeline, and small videos to go with them."""

import io
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image

from agent.ask.live import NO_LIVE_VISION
from agent.db.database import DATABASE_NAME, Database
from agent.inference.requests import (
    Choose,
    Embeddings,
    EmbedImages,
    EmbedText,
    FindNearestSentences,
    Generate,
    GenerateEach,
    GenerateJson,
)
from agent.service import Agent
from camera.types import Box, DetectedEvent, Label, Snapshot, TrackedObject, TrackPoint
from vlm_engine import Choice, Generation, ModelError

START = datetime(2026, 3, 2, 8, tzinfo=UTC)
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "grey": (90, 90, 90)}
REPLY = "A yellow raincoat."
CAPTION = "A person in a yellow raincoat was moving from left to right."


def jpeg(colour):
    out = io.BytesIO()
    image = Image.new("RGB", (32, 32), COLOURS[colour])
    image.paste((255, 200, 0), (24, 24, 32, 32))  # An all-grey image would be taken for infrared.
    image.save(out, "JPEG")
    return out.getvalue()


def make_event(start_s, end_s, *labels, frames=("grey",), crop="grey"):
    """Returns an event whose frames are a second apart, and whose crops are from half a second in."""
    path = (TrackPoint(start_s, Box(0.1, 0.2, 0.3, 0.8)), TrackPoint(end_s - 1, Box(0.5, 0.2, 0.7, 0.8)))
    crops = (Snapshot(start_s + 0.5, jpeg(crop)),)
    tracks = tuple(TrackedObject(Label(label), 0.9, start_s, end_s - 1, path, crops) for label in labels)
    images = tuple(Snapshot(start_s + n, jpeg(colour)) for n, colour in enumerate(frames))
    return DetectedEvent(start_s, end_s, tracks, images)


VISITS = (make_event(8, 12, "person"), make_event(20, 24, "person", "person"), make_event(35, 39, "person"))


def make_video(path, seconds=40, shade=0):
    """Writes a tiny video. A different `shade` gives it different content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=2, options={"g": "2", "sc_threshold": "0", "bf": "0"})
        stream.width, stream.height = 64, 48
        for number in range(seconds * 2):
            pixels = np.full((48, 64, 3), (shade, number % 256, 0), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def copy_empty_database(data):
    """Gives a data folder a migrated SQLite database. Copying one is far quicker than migrating."""
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    (data / DATABASE_NAME).touch(mode=0o600)
    (data / DATABASE_NAME).write_bytes(_empty_database())


@cache
def _empty_database():
    with TemporaryDirectory() as folder:
        Database(Path(folder), write=True).close()
        return Path(folder, DATABASE_NAME).read_bytes()


class ScriptedPipeline:
    """Reports each event of its script a second after the event has ended."""

    def __init__(self, script):
        self.left = list(script)

    def process(self, frame):
        return [self.left.pop(0)] if self.left and frame.at_s > self.left[0].end_s + 1 else []

    def finish(self):
        return self.left


class ColourModels:
    """An `InferenceClient` that embeds an image as its colour, and a text as the colour that it names."""

    def __init__(self):
        self.model = "colours"
        self.caption = REPLY
        self.broken = {}
        self.calls = []
        self.asked = []
        self.tool_calls = []

    def submit(self, request):
        priority = request.priority
        match request:
            case EmbedImages(images):
                return self.embed_pictures(images, priority)
            case EmbedText(text):
                return self.embed_text(text, priority)
            case FindNearestSentences():
                return []
            case Generate(prompt, max_tokens):
                return self.generate(prompt, request.images, max_tokens, priority)
            case GenerateEach(prompts, max_tokens):
                return [self.generate(prompt, request.images, max_tokens, priority) for prompt in prompts]
            case GenerateJson(prompt):
                return self.fill_in(prompt, priority)
            case Choose(questions):
                return self.choose(questions, request.images, priority)
        raise TypeError(request)

    def embed_pictures(self, images, priority):
        self._call("embed_pictures", priority)
        return self._unit([Image.open(io.BytesIO(image)).getpixel((9, 9)) for image in images])

    def embed_text(self, text, priority):
        self._call("embed_text", priority)
        return self._unit([next((rgb for name, rgb in COLOURS.items() if name in text), (1, 1, 1))])

    def generate(self, prompt, images, max_tokens, priority):
        self._call("generate", priority)
        return Generation(
            text=self.caption, tokens=[], prompt_tokens=1, prefill_tps=1, decode_tps=1, total_s=1, kv_bytes=0
        )

    def choose(self, questions, images, priority):
        """Answers yes if the question names the image's colour, but is unsure about green."""
        self._call("choose", priority)
        self.asked += [question.text for question in questions]
        pixel = Image.open(io.BytesIO(images[0])).getpixel((9, 9))
        seen = min(COLOURS, key=lambda name: np.abs(np.subtract(COLOURS[name], pixel)).sum())
        beliefs = [
            (0.3 if seen == "green" else 0.98) if seen in q.text and seen != "grey" else 0.05
            for q in questions
        ]
        return [
            Choice("", dict.fromkeys(q.options, 0.1) or {"yes": p, "no": 1 - p}, 1)
            for q, p in zip(questions, beliefs, strict=True)
        ]

    def fill_in(self, prompt, priority):
        self._call("fill_in", priority)
        self.asked.append(prompt)
        return self.tool_calls.pop(0) if self.tool_calls else None

    def fail(self, method, error=None):
        self.broken[method] = error or ModelError("the model is not downloaded")

    def count(self, method):
        return sum(name == method for name, _ in self.calls)

    def _call(self, method, priority):
        self.calls.append((method, priority))
        if method in self.broken:
            raise self.broken[method]

    def _unit(self, rows):
        vectors = np.array(rows, np.float32)
        return Embeddings(self.model, vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1))


class FakeSite:
    """A data folder, with fake models, a pipeline's script and a clock that a test can set."""

    def __init__(self, data, zone=UTC, url=None):
        self.data, self.zone, self.url = data, zone, url
        self.models = ColourModels()
        self.script = VISITS
        self.now = datetime(2026, 3, 2, 12, tzinfo=UTC)
        self.num_watched = 0
        self.live_vision = NO_LIVE_VISION

    def open(self, write=True):
        return Agent(
            self.data,
            lambda: self.zone,
            self.models,
            self._new_pipeline,
            write=write,
            clock=lambda: self.now,
            live_vision=self.live_vision,
            database_url=self.url,
        )

    def _new_pipeline(self, layout):
        self.layout = layout
        self.num_watched += 1
        return ScriptedPipeline(self.script)


def add_rule(agent, text):
    """Saves a sentence as it is read, and returns the id of the rule or schedule."""
    proposal = agent.rules.propose(text)
    assert proposal.form, proposal.reading.message
    return agent.rules.add(proposal.form, proposal.text).id
