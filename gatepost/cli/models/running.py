"""`generate` and `choose`: the model itself, on the owner's own words and pictures."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from agent.results import Progress
    from gatepost.requests.models import ExpertFigures, ModelChoice

LEAST_COVERAGE = 0.2

Model = Annotated[str | None, Option(metavar="M", help="A model's hub name, or its folder.")]
Bits = Annotated[int | None, Option(metavar="N", help="4 or 8, for a model that is not quantized.")]
Images = Annotated[list[Path] | None, Option(metavar="F", help="A picture to go with it. May be repeated.")]
Kv = Annotated[str | None, Option(metavar="SPEC", help="Compress the cache: off, auto, or bits as in k4v4.")]
ExpertCache = Annotated[
    int | None,
    Option(min=1, max=10**7, metavar="N", help="Stream the experts, and cache this many MB of them."),
]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]


def generate(
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The prompt, or - to read it from stdin.")],
    model: Model = None,
    image: Images = None,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The longest reply, in tokens.")] = 128,
    system: System = None,
    schema: Annotated[Path | None, Option(metavar="F", help="A JSON schema that the reply must fit.")] = None,
    bits: Bits = None,
    kv: Kv = None,
    draft: Annotated[str | None, Option(metavar="M", help="A drafter, for speculative decoding.")] = None,
    expert_cache_mb: ExpertCache = None,
    trace: Annotated[
        Path | None, Option(metavar="F", help="Write a Perfetto trace of the streaming.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the vision-language model on a prompt."""
    from gatepost.cli import inputs
    from gatepost.connect import connect
    from gatepost.requests.models import GenerateRequest

    settings = common.start()
    request = GenerateRequest(
        prompt=inputs.read_prompt(prompt),
        max_tokens=max_tokens,
        pictures=_read_pictures(image or []),
        system=system and inputs.read_text("--system", system),
        json_schema=inputs.read_schema(schema) if schema else None,
        choice=read_choice(model, bits, draft, kv, expert_cache_mb),
        wants_trace=trace is not None,
    )
    if trace and (trace.is_dir() or not os.access(trace if trace.exists() else trace.parent, os.W_OK)):
        raise CommandError(f"--trace: cannot write {trace}")
    typist = _Typist()
    with connect(settings) as service:
        generated = service.call(request, typist if sys.stdout.isatty() and not as_json else None)
    if as_json:
        terminal.show_json(generated.model_dump(mode="json", exclude={"trace"}))
    else:
        typist.finish(generated.text)
        if generated.experts and generated.experts.tokens:
            terminal.note(f"Experts: {describe_use(generated.experts)}")
    if trace and generated.trace:
        trace.write_text(generated.trace)
    if schema and generated.finish == "length":
        terminal.warn("The JSON is cut short. Raise --max-tokens, or bound the schema's strings and arrays.")


def choose(
    questions: Annotated[list[str], Argument(metavar="QUESTION", help="One or more closed questions.")],
    image: Images = None,
    option: Annotated[
        list[str] | None, Option(metavar="TEXT", help="An answer to choose from. Default: yes and no.")
    ] = None,
    model: Model = None,
    system: System = None,
    bits: Bits = None,
    kv: Kv = None,
    expert_cache_mb: ExpertCache = None,
    as_json: Json = False,
) -> None:
    """Answer yes/no or multiple-choice questions, looking at the pictures once."""
    from agent.limits import checked_text
    from gatepost.cli import inputs
    from gatepost.connect import connect
    from gatepost.requests.models import ChooseRequest

    settings = common.start()
    request = ChooseRequest(
        questions=tuple(checked_text(inputs.read_text("A question", each), "question") for each in questions),
        options=tuple(inputs.read_text("--option", each) for each in option or []),
        pictures=_read_pictures(image or []),
        system=system and inputs.read_text("--system", system),
        choice=read_choice(model, bits, None, kv, expert_cache_mb),
    )
    with connect(settings) as service:
        chosen = service.call(request)
    for each in chosen.answers:
        if each.coverage < LEAST_COVERAGE:
            terminal.warn(f"The model would rather give some other answer to: {each.question}")
    if as_json:
        terminal.show_json(chosen.model_dump(mode="json"))
        return
    for each in chosen.answers:
        terminal.show(terminal.line(f"{each.question} {each.answer} ({each.probabilities[each.answer]:.0%})"))


def describe_use(use: ExpertFigures) -> str:
    return (
        f"{use.hit_rate:.0%} were cached, {use.bytes_per_token / 10**6:,.1f} MB were read for each token, "
        f"and waiting for the disk took {use.stalled_s:,.1f} s"
    )


def read_choice(
    model: str | None, bits: int | None, draft: str | None, kv: str | None, expert_cache_mb: int | None
) -> ModelChoice:
    from gatepost.cli import inputs
    from gatepost.requests.models import ModelChoice
    from vlm_engine import ModelError
    from vlm_engine.options import WEIGHT_BITS, checked_kv

    if bits not in (None, *WEIGHT_BITS):
        raise CommandError(f"--bits must be 4 or 8, not {bits}")
    try:
        kv = None if kv is None else checked_kv(kv)
    except ModelError as error:
        raise CommandError(f"--{error}") from error
    return ModelChoice(
        kv=kv,
        model=inputs.read_model(model),
        bits=bits,
        draft=inputs.read_model(draft, "--draft"),
        expert_cache_mb=expert_cache_mb,
    )


def _read_pictures(paths: list[Path]) -> tuple[bytes, ...]:
    from gatepost.cli import inputs
    from vlm_engine.answering.limits import MAX_PICTURES

    if len(paths) > MAX_PICTURES:
        raise CommandError(f"--image may be given {MAX_PICTURES} times, not {len(paths)}")
    return tuple(map(inputs.read_picture, paths))


class _Typist:
    """Shows an answer as it grows."""

    def __init__(self) -> None:
        self._shown = ""

    def __call__(self, progress: Progress) -> None:
        terminal.show_piece(progress.text[len(self._shown) :])
        self._shown = progress.text

    def finish(self, text: str) -> None:
        terminal.show_text(text[len(self._shown) :] if text.startswith(self._shown) else f"\n{text}")
