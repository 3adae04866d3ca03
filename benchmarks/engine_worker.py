"""The engine's side of a comparison. It runs in a process of its own, so that its peak memory is its own."""

import io
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from benchmarks.hardware import peak_rss_mb
from vlm_engine import Engine, Options

PROMPT = "Describe this picture in detail."
FRAME_TOKENS = 32
PROMPT_TOKENS = 256
STORY_TOKENS = 64
QUESTIONS = [
    "Is there a person?",
    "Is there a car?",
    "Is a door open?",
    "Is it dark?",
    "Is anyone carrying a parcel?",
    "Is there an animal?",
    "Is there a motorcycle?",
    "Is anything on fire?",
    "Is the floor wet?",
    "Is someone lying on the ground?",
]


@dataclass(frozen=True)
class Frame:
    total_s: float
    prompt_tokens: int
    text: str


@dataclass(frozen=True)
class Round:
    backend: str
    frame: Frame
    prefill_tps: float
    decode_tps: float
    one_question_s: float
    ten_questions_s: float
    peak_rss_mb: float


def prepare(bits: int) -> None:
    Engine(options=Options(weight_bits=bits)).load()


def measure_round(image: bytes, bits: int) -> Round:
    engine = Engine(options=Options(weight_bits=bits, prefix_cache_bytes=0))  # Nothing is remembered.

    def opened() -> list[Image.Image]:
        return [Image.open(io.BytesIO(image))]

    engine.generate(PROMPT, opened(), 1)  # Warm-up.
    started = time.perf_counter()
    described = engine.generate(PROMPT, opened(), FRAME_TOKENS)
    frame = Frame(time.perf_counter() - started, described.prompt_tokens, described.text)
    template = engine.generate("a", (), 1).prompt_tokens - 1
    read = engine.generate(" ".join("a" * (PROMPT_TOKENS - template)), (), 1)
    story = engine.generate("Write a long story about a garden.", (), STORY_TOKENS + 1)
    counts = (len(described.tokens), read.prompt_tokens, len(story.tokens) - 1)
    if counts != (FRAME_TOKENS, PROMPT_TOKENS, STORY_TOKENS):
        sys.exit(f"The engine's token counts were {counts}, so its times are not comparable")
    one_s, ten_s = (_timed(lambda n=n: engine.choose(QUESTIONS[:n], opened())) for n in (1, 10))
    return Round(engine.backend, frame, read.prefill_tps, story.decode_tps, one_s, ten_s, peak_rss_mb())


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
