"""Times an engine. Every prompt and picture is new, so that no cache of any engine can serve it."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median, median_low

from PIL import Image, ImageDraw

from gatepost.bench.results import Speed, Spread
from vlm_engine import Generation, Responder

STORY_TOKENS, FRAME_TOKENS = 64, 32
FRAME_SIZE = 768, 432
LOG_LINES = 20
LEAST_TIMED_TOKENS = 8


@dataclass(frozen=True)
class _Round:
    story: Generation
    log: Generation
    frame: Generation | None


def measure_speed(engine: Responder, rounds: int, sees: bool, on_round: Callable[[int], None]) -> Speed:
    """Round 0 is a warm-up, and is not counted."""
    chance, done = random.Random(), []
    for number in range(rounds + 1):
        on_round(number)
        done.append(_run_round(engine, chance, sees))
    stories, logs = [each.story for each in done[1:]], [each.log for each in done[1:]]
    frames = [each.frame for each in done[1:] if each.frame]
    first_token_s = _spread(each.first_token_s for each in stories)
    assert first_token_s
    return Speed(
        first_token_s=first_token_s,
        prefill_tps=_spread(
            (g.prompt_tokens - g.cached_tokens) / g.first_token_s for g in logs if g.prompt_tokens
        ),
        decode_tps=_spread(each.decode_tps for each in stories if each.written_tokens >= LEAST_TIMED_TOKENS),
        frame_s=_spread(each.total_s for each in frames),
        frame_prompt_tokens=median_low(each.prompt_tokens for each in frames) if frames else None,
        frame_written_tokens=median_low(each.written_tokens for each in frames) if frames else None,
    )


def draw_frame(chance: random.Random) -> Image.Image:
    """A row of houses. It is drawn, so that no footage is needed or sent anywhere."""
    pen = ImageDraw.Draw(frame := Image.new("RGB", FRAME_SIZE, "lightskyblue"))
    pen.rectangle((0, 300, *FRAME_SIZE), "forestgreen")
    for left in range(chance.randrange(20, 60), 700, 240):
        pen.rectangle((left, 170, left + 170, 330), tuple(chance.randrange(120, 256) for _ in range(3)))
        pen.polygon([(left - 15, 170), (left + 85, 90), (left + 185, 170)], "firebrick")
        pen.rectangle((left + 25, 250, left + 65, 330), "saddlebrown")
        pen.rectangle((left + 95, 210, left + 145, 260), "white")
    return frame


def _run_round(engine: Responder, chance: random.Random, sees: bool) -> _Round:
    story = f"{chance.randrange(10**5, 10**6)}. Write a very long story about a night watchman."
    lines = (
        f"{chance.randrange(1000, 10**4)}: a {chance.choice(('car', 'person', 'dog'))} passed the gate."
        for _ in range(LOG_LINES)
    )
    log = "\n".join([*lines, "Sum up this log."])
    looking = "Describe this picture in great detail."
    return _Round(
        engine.generate(story, (), STORY_TOKENS),
        engine.generate(log, (), 1),
        engine.generate(looking, [draw_frame(chance)], FRAME_TOKENS) if sees else None,
    )


def _spread(values: Iterable[float]) -> Spread | None:
    found = sorted(values)
    return Spread(median=median(found), least=found[0], most=found[-1]) if found else None
