"""Tries an engine on each kind of request that the tasks make. It sends nothing from any camera."""

import time
from collections.abc import Callable

from PIL import Image

from agent.engines.book import Engines
from agent.results import Result
from vlm_engine import ModelError, Question
from vlm_engine.remote import Limits, RemoteEngine

LIMITS = Limits(whole_s=120, retries=0)
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}


class Step(Result):
    name: str
    ok: bool
    detail: str
    seconds: float


class Trial(Result):
    ok: bool
    steps: list[Step]
    quirks: list[str]


def try_engine(engines: Engines, name: str) -> Trial:
    """What was known of its server is learned again, since that may have been upgraded."""
    remote = engines.open(name, LIMITS)
    engines.ledger.start_afresh(name.lower())
    steps = [_step("text", lambda: remote.generate("Say hello in one word.", (), 16).text)]
    if steps[0].ok:
        steps.append(_step("yes or no", lambda: _yes_or_no(remote)))
        prompt = "What colour is grass? Answer as JSON."
        steps.append(_step("JSON", lambda: remote.generate(prompt, (), 48, schema=_SCHEMA).text))
        if remote.may_see_pictures:
            steps.append(_step("picture", lambda: _colour(remote)))
    return Trial(ok=all(step.ok for step in steps), steps=steps, quirks=engines.get(name).quirks)


def _step(name: str, ask: Callable[[], str]) -> Step:
    began_s = time.monotonic()
    try:
        is_ok, detail = True, " ".join(ask().split())[:200]
    except ModelError as error:
        is_ok, detail = False, str(error)
    return Step(name=name, ok=is_ok, detail=detail, seconds=round(time.monotonic() - began_s, 2))


def _yes_or_no(remote: RemoteEngine) -> str:
    choice = remote.decide(Question("Is a dog an animal?"))
    return f"{choice.answer} ({choice.probability:.0%})" if choice.is_graded else choice.answer


def _colour(remote: RemoteEngine) -> str:
    red = Image.new("RGB", (256, 256), (220, 20, 20))
    said = remote.generate("What color is this picture? Answer in one word.", [red], 16).text
    if "red" not in said.lower():  # Some servers drop a picture that their model cannot take.
        raise ModelError(f"It was shown a red square, and said: {said[:200]}")
    return said
