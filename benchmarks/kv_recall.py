"""Whether a compressed cache changes answers: single facts in a long log, and questions about real frames."""

import argparse
import itertools
import json
import random
import sys
from pathlib import Path

import av
from PIL.Image import Image

from benchmarks.hardware import report
from gatepost.settings import load_settings
from vlm_engine import DEFAULT_MODEL, Engine, Options

NEEDLES = 100
LOG_TOKENS = 7700
MAX_RECALL_LOST = 2
"""In percentage points."""
MAX_ANSWERS_CHANGED = 2
PLACES = ("north", "south", "east", "west", "upper", "lower", "inner", "outer", "old", "new")
THINGS = ("shed", "locker", "cellar", "cabinet", "barn", "safe", "workshop", "attic", "kennel", "pantry")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--kv", default="auto", help="the setting to judge")
    options, folder = parser.parse_args(), load_settings().footage
    if folder is None or not (folder / "truth.json").is_file():
        sys.exit("Set GATEPOST_FOOTAGE to a folder of clips with a truth.json")
    plain, packed, forced = (Engine(options.model, Options(kv=kv)) for kv in ("off", options.kv, "k4v4"))
    asked, rows = frames_and_questions(folder), {"model": options.model}
    expected, changed = answers(plain, asked), {}
    for engine in (forced, packed):
        pairs = list(zip(expected, answers(engine, asked), strict=True))
        changed[engine] = sum((a > 0.5) != (b > 0.5) for a, b in pairs)
        rows[f"frames, {engine.status.kv}"] = (
            f"{changed[engine]} of {len(pairs)} answers change; "
            f"a probability moves by at most {max(abs(a - b) for a, b in pairs):.3f}"
        )
    recalls = {engine: recall(engine) for engine in (plain, packed)}
    for engine, (found, tokens) in recalls.items():
        rows[f"needles, {engine.status.kv}"] = f"{found} of {NEEDLES}, in {tokens} tokens"
    lost = 100 * (recalls[plain][0] - recalls[packed][0]) / NEEDLES
    target = f"recall within {MAX_RECALL_LOST} points, and {MAX_ANSWERS_CHANGED} answers changed by k4v4"
    return report(rows, target, met=lost <= MAX_RECALL_LOST and changed[forced] <= MAX_ANSWERS_CHANGED)


def frames_and_questions(folder: Path) -> list[tuple[Image, str]]:
    asked = []
    for clip in json.loads((folder / "truth.json").read_text()):
        for question in clip["questions"]:
            with av.open(str(folder / clip["file"])) as video:
                frame = next(each for each in video.decode(video=0) if each.time >= question["at"])
                asked.append((frame.to_image(), question["text"]))
    return asked


def answers(engine: Engine, asked: list[tuple[Image, str]]) -> list[float]:
    """Asks each as a second question, so that its image comes from the prefix cache, fully compressed."""
    beliefs = []
    for image, question in asked:
        engine.generate("Describe it.", [image], 1)
        beliefs.append(engine.choose([question], [image])[0].probabilities["yes"])
    return beliefs


def recall(engine: Engine) -> tuple[int, int]:
    """How many codes it finds, of those spread through a day's log, and the length of that prompt."""
    tokenizer = engine._get_runner().model.prompt_encoder.tokenizer
    from vlm_engine.backends.calibration import synthetic_log

    rng = random.Random(1)
    names = [" ".join(pair) for pair in itertools.product(PLACES, THINGS)]
    codes = dict(zip(rng.sample(names, NEEDLES), rng.sample(range(1000, 10_000), NEEDLES), strict=True))
    lines, filler = (
        [f"The code for the {name} is {code}." for name, code in codes.items()],
        synthetic_log(2000, 1),
    )
    while len(tokenizer.encode("\n".join(lines))) < LOG_TOKENS:
        lines.insert(rng.randrange(len(lines) + 1), filler.pop(rng.randrange(len(filler))))
    log = "\n".join(lines)
    prompts = [f"{log}\n\nWhat is the code for the {name}?" for name in codes]
    replies = engine.generate_each(prompts, (), 16)
    found = sum(str(code) in reply.text for code, reply in zip(codes.values(), replies, strict=True))
    return found, replies[0].prompt_tokens


if __name__ == "__main__":
    sys.exit(main())
