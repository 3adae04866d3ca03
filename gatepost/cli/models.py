"""The `generate`, `choose`, `models` and `plan` commands."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.table import Table
from typer import Argument, Option

from common.text import MB, format_count, format_size
from gatepost.cli import common, inputs, terminal
from gatepost.cli.common import Json
from gatepost.cli.settings import save_setting
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from agent.schemas import Progress
    from gatepost.planning.model_choice import ModelChoice
    from gatepost.planning.plan import Plan, PlanInputs
    from gatepost.settings import Settings
    from vlm_engine import ExpertUse
    from vlm_engine.planning.planner import ModelPlan


MIN_COVERAGE = 0.2

Model = Annotated[str | None, Option(metavar="M", help="A model's hub name, or its folder.")]
Bits = Annotated[int | None, Option(metavar="N", help="4 or 8, for a model that is not quantized.")]
Images = Annotated[list[Path] | None, Option(metavar="F", help="A picture to go with it. May be repeated.")]
Kv = Annotated[str | None, Option(metavar="SPEC", help="Compress the cache: off, auto, or bits as in k4v4.")]
ExpertCache = Annotated[
    int | None,
    Option(min=1, max=10**7, metavar="N", help="Stream the experts, and cache this many MB of them."),
]
Platform = Literal["mac", "linux"]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]

AUTO, NONE = "auto", "none"

app = typer.Typer(help="List, download, remove and choose models.", rich_markup_mode=None)


def generate(
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The prompt, or - to read it from stdin.")],
    model: Model = None,
    image: Images = None,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The longest reply, in tokens.")] = 128,
    system: System = None,
    schema: Annotated[Path | None, Option(metavar="F", help="A JSON schema that the reply must fit.")] = None,
    bits: Bits = None,
    kv: Kv = None,
    draft: Annotated[str | None, Option(metavar="M", help="A draft model, for speculative decoding.")] = None,
    expert_cache_mb: ExpertCache = None,
    trace: Annotated[
        Path | None, Option(metavar="F", help="Write a Perfetto trace of the streaming.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the vision-language model on a prompt."""
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import GenerateRequest

    settings = common.start()
    request = GenerateRequest(
        prompt=inputs.read_prompt(prompt),
        max_tokens=max_tokens,
        images=_read_images(image or []),
        system=system and inputs.read_text("--system", system),
        json_schema=inputs.read_schema(schema) if schema else None,
        choice=read_choice(model, bits, draft, kv, expert_cache_mb),
        wants_trace=trace is not None,
    )
    if trace and (trace.is_dir() or not os.access(trace if trace.exists() else trace.parent, os.W_OK)):
        raise CommandError(f"--trace: cannot write {trace}")
    printer = _StreamPrinter()
    with connect(settings) as client:
        generated = client.call(request, printer if sys.stdout.isatty() and not as_json else None)
    if as_json:
        terminal.show_json(generated.model_dump(mode="json", exclude={"trace"}))
    else:
        printer.finish(generated.text)
        if generated.experts and generated.experts.tokens:
            terminal.note(f"Experts: {_format_expert_stats(generated.experts)}")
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
    from agent.validation import validate_text
    from gatepost.rpc.messages import ChooseRequest

    settings = common.start()
    request = ChooseRequest(
        questions=tuple(
            validate_text(inputs.read_text("A question", each), "question") for each in questions
        ),
        options=tuple(inputs.read_text("--option", each) for each in option or []),
        images=_read_images(image or []),
        system=system and inputs.read_text("--system", system),
        choice=read_choice(model, bits, None, kv, expert_cache_mb),
    )
    result = common.call(request, settings, write=False)
    for each in result.answers:
        if each.coverage < MIN_COVERAGE:
            terminal.warn(f"The model prefers an answer that is not among the options, for: {each.question}")
    lines = [
        f"{each.question} {each.answer} ({each.probabilities[each.answer]:.0%})" for each in result.answers
    ]
    terminal.show_result(as_json, result, *lines)


def _format_expert_stats(use: ExpertUse) -> str:
    return (
        f"{use.hit_rate:.0%} were cached, {use.bytes_per_token / MB:,.1f} MB were read for each token, "
        f"and waiting for the disk took {use.stalled_s:,.1f} s"
    )


def read_choice(
    model: str | None, bits: int | None, draft: str | None, kv: str | None, expert_cache_mb: int | None
) -> ModelChoice:
    """Validates the options that choose a model and its configuration."""
    from gatepost.planning.model_choice import ModelChoice
    from vlm_engine import ModelError
    from vlm_engine.config import WEIGHT_BITS, normalize_kv

    if bits not in (None, *WEIGHT_BITS):
        raise CommandError(f"--bits must be 4 or 8, not {bits}")
    try:
        kv = None if kv is None else normalize_kv(kv)
    except ModelError as error:
        raise CommandError(f"--{error}") from error
    return ModelChoice(
        kv=kv,
        model=inputs.read_model(model),
        bits=bits,
        draft=inputs.read_model(draft, "--draft"),
        expert_cache_mb=expert_cache_mb,
    )


def _read_images(paths: list[Path]) -> tuple[bytes, ...]:
    from vlm_engine.types import MAX_IMAGES

    if len(paths) > MAX_IMAGES:
        raise CommandError(f"--image may be given {MAX_IMAGES} times, not {len(paths)}")
    return tuple(map(inputs.read_image, paths))


class _StreamPrinter:
    """Shows an answer as it grows."""

    def __init__(self) -> None:
        self._shown = ""

    def __call__(self, progress: Progress) -> None:
        terminal.show_partial(progress.text[len(self._shown) :])
        self._shown = progress.text

    def finish(self, text: str) -> None:
        terminal.show_text(text[len(self._shown) :] if text.startswith(self._shown) else f"\n{text}")


@app.command("list")
def list_catalog(as_json: Json = False) -> None:
    """Show the catalogue and what is on this machine."""
    from gatepost.planning.inventory import list_models

    items = list_models(common.start())
    if as_json:
        terminal.show_json({"models": items})
        return
    rows = Table("", "Model", "For", "Download", "On disk", "Run by us", "Here", box=None, pad_edge=False)
    for item in items:
        sizes = (format_size(size) if size else "" for size in (item.download_bytes, item.disk_bytes))
        cells = (
            "*" if item.in_use else "",
            item.model,
            item.role,
            *sizes,
            "yes" if item.has_run else "no",
            item.note,
        )
        rows.add_row(*map(terminal.line, cells))
    terminal.show(rows)
    terminal.show("* is in use. To choose another: gatepost models use NAME")


@app.command()
def pull(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Default: all that the plan needs.")] = None,
    as_json: Json = False,
) -> None:
    """Download a model if it fits, or repair a damaged one. An interrupted download resumes."""
    from gatepost.planning.inventory import needed_models, pull_model

    settings = common.start()
    with _as_bad_input():
        models = [_read_model_name(name)] if name else needed_models(settings)
        folders = {model: pull_model(settings, model) for model in models}
    listed = [{"model": model, "folder": str(folder)} for model, folder in folders.items()]
    terminal.show_result(as_json, {"models": listed}, *(f"{model} is on this machine." for model in folders))


@app.command()
def remove(name: Annotated[str, Argument(metavar="NAME")], as_json: Json = False) -> None:
    """Delete a model's download, and what was built from it. A folder of your own is left alone."""
    from vlm_engine import selftest
    from vlm_engine.hub.models import disk_usage, remove_model

    settings, model = common.start(), _read_model_name(name)
    if not disk_usage(model).num_bytes:
        raise CommandError(f"{model} is not on this machine. See: gatepost models list")
    freed = remove_model(model).num_bytes
    selftest.forget(model)
    if model == settings.model:
        terminal.warn(
            f"It is still the chosen model, and is downloaded again when needed. See: models use {AUTO}"
        )
    if model == settings.large_model:
        terminal.warn(f"It is still the large model, and is downloaded again. See: models use {NONE} --large")
    terminal.show_result(
        as_json, {"model": model, "freed_bytes": freed}, f"Removed {model}, which freed {format_size(freed)}."
    )


@app.command()
def use(
    name: Annotated[str, Argument(metavar="NAME", help=f"Or {AUTO}, to let the planner choose.")],
    large: Annotated[
        bool, Option("--large", help=f"Choose the large model, for questions. {NONE} removes it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Choose the model that describes events. It is downloaded and tested first."""
    from gatepost.planning.inventory import download_and_test

    settings = common.start()
    model = None if name == AUTO or (large and name == NONE) else _read_model_name(name)
    if model:
        with _as_bad_input():
            download_and_test(settings, model, is_large=large)
    save_setting("large_model" if large else "model", model)
    if as_json:
        terminal.show_json({"model": model})
    elif large:
        terminal.show_line(f"Questions go to {model or 'the main model'}.")
    else:
        terminal.show_line(f"Using {model}." if model else "The planner chooses the model.")


@app.command()
def status(as_json: Json = False) -> None:
    """Show the models that serve has loaded, and their caches."""
    from gatepost.rpc.messages import ModelStatusRequest

    found = common.call(ModelStatusRequest(), write=False)
    if as_json:
        terminal.show_json(found)
        return
    if not found.models:
        terminal.show("No model is loaded. gatepost serve loads one when it is first needed.")
    for each in found.models:
        terminal.show_line(each.model, "bold")
        if each.backend is None:
            terminal.show("Unloaded until it is next needed")
            continue
        terminal.show(f"On {each.backend}, kv {each.kv}, {each.prefix_cache_bytes / MB:,.0f} MB of prompts")
        if each.experts:
            how = "bypassing" if each.bypasses_page_cache else "through"
            terminal.show(f"{each.expert_cache_bytes / MB:,.0f} MB of experts, read {how} the page cache")
            terminal.show(f"Since it was loaded, {_format_expert_stats(each.experts)}")


def _read_model_name(name: str) -> str:
    return inputs.read_model(name, "The model's name") or name


@contextmanager
def _as_bad_input() -> Iterator[None]:
    from vlm_engine import ModelError

    try:
        yield
    except ModelError as error:
        raise CommandError(str(error)) from error


def plan(
    memory: Annotated[str | None, Option(metavar="SIZE", help="Plan for this much, such as 16GB.")] = None,
    model: Model = None,
    large_model: Annotated[str | None, Option(metavar="M", help="A second model, for questions.")] = None,
    bits: Bits = None,
    kv: Kv = None,
    expert_cache_mb: ExpertCache = None,
    cameras: Annotated[
        int | None, Option(min=0, max=1000, metavar="N", help="Plan for this many cameras.")
    ] = None,
    platform: Annotated[Platform | None, Option(help="Plan for another kind of machine.")] = None,
    as_json: Json = False,
) -> None:
    """Show which model suits this machine, and where the memory goes."""
    from gatepost.planning.plan import configured_choice, plan_for

    settings = common.start()
    plan_inputs = _plan_inputs(settings, memory, cameras, platform)
    overrides = read_choice(model, bits, None, kv, expert_cache_mb).model_dump(exclude_none=True)
    choice = configured_choice(settings).model_copy(update=overrides)
    large = inputs.read_model(large_model, "--large-model") or settings.large_model
    with _as_bad_input():
        memory_plan = plan_for(plan_inputs, choice, large)
    if as_json:
        terminal.show_json(_plan_as_json(memory_plan))
    else:
        _show_plan(memory_plan)


def _plan_inputs(
    settings: Settings, memory: str | None, cameras: int | None, platform: Platform | None
) -> PlanInputs:
    """Returns the inputs for this machine, changed as the options say."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    from gatepost.planning.plan import read_plan_inputs
    from gatepost.settings import MIN_SIZE_BYTES

    plan_inputs = read_plan_inputs(settings)
    if platform:
        host = plan_inputs.host
        plan_inputs = replace(plan_inputs, host=host.as_mac() if platform == "mac" else host.as_linux())
    if memory is not None:
        try:
            size = int(TypeAdapter(ByteSize).validate_python(memory))
        except (ValidationError, OverflowError):
            size = 0
        if size < MIN_SIZE_BYTES:
            raise CommandError(f"--memory: {memory!r} is not a size such as 6GB")
        plan_inputs = plan_inputs.with_memory(size)
    return plan_inputs if cameras is None else replace(plan_inputs, num_cameras=cameras)


def _memory_parts(memory_plan: Plan) -> dict[str, int]:
    budget = asdict(memory_plan.inputs.budget)
    del budget["usable"]
    return budget | asdict(memory_plan.main.footprint) | {"large_model": memory_plan.large_bytes}


def _plan_as_json(memory_plan: Plan) -> dict[str, object]:
    from gatepost.planning.plan import explain_plan

    return {
        **_model_plan_as_json(memory_plan.main),
        "peak_mb": round(memory_plan.peak_bytes / MB),
        "budget_mb": round(memory_plan.inputs.budget.usable / MB),
        "memory_mb": round(memory_plan.inputs.host.memory_bytes / MB),
        "cameras": memory_plan.inputs.num_cameras,
        "parts_mb": {name: round(size / MB) for name, size in _memory_parts(memory_plan).items()},
        "large": memory_plan.large and _model_plan_as_json(memory_plan.large),
        "fallbacks": [each.entry.model for each in memory_plan.fallbacks],
        "offered": [_model_plan_as_json(each) for each in memory_plan.offered],
        "reasons": explain_plan(memory_plan),
    }


def _model_plan_as_json(model_plan: ModelPlan) -> dict[str, object]:
    return {
        "model": model_plan.entry.model,
        "download_mb": round(model_plan.entry.download_bytes / MB),
        "kv": model_plan.options.kv,
        "stream_experts": bool(model_plan.config.expert_cache),
        "expert_cache_mb": round(model_plan.footprint.expert_cache / MB)
        if model_plan.config.expert_cache
        else None,
        "path": model_plan.config.path.name.lower(),
        "weight_bits": model_plan.config.bits,
        "picture_side": model_plan.config.image_side if model_plan.entry.has_vision else None,
        "context_tokens": model_plan.config.context_tokens,
        "frame_s": round(model_plan.frame_s, 1),
    }


def _show_model_plan(model_plan: ModelPlan) -> None:
    config = model_plan.config
    width = f"{config.bits}-bit" if config.bits else "unquantized"
    images = f", pictures of up to {config.image_side}² pixels" if model_plan.entry.has_vision else ""
    terminal.show_line(model_plan.entry.model, "bold")
    terminal.show(
        f"{width} weights on {config.path.value}{images}, a context of {config.context_tokens:,} tokens"
    )
    size = format_size(model_plan.entry.download_bytes)
    terminal.show(f"Roughly {model_plan.frame_s:,.0f} s a frame. Its files take {size}.\n")


def _show_plan(memory_plan: Plan) -> None:
    from gatepost.planning.plan import explain_plan

    for model_plan in filter(None, (memory_plan.main, memory_plan.large)):
        _show_model_plan(model_plan)
    names = {
        "cameras": format_count(memory_plan.inputs.num_cameras, "camera"),
        "kv": "KV cache",
        "working": "working memory",
    }
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right")
    for name, size in _memory_parts(memory_plan).items():
        if size:
            place = "" if name in asdict(memory_plan.inputs.budget) else "engine: "
            table.add_row(place + names.get(name, name.replace("_", " ")), f"{size / MB:,.0f} MB")
    table.add_row("peak", f"{memory_plan.peak_bytes / MB:,.0f} MB", style="bold")
    table.add_row("budget", f"{memory_plan.inputs.budget.usable / MB:,.0f} MB")
    terminal.show(table)
    terminal.show()
    for reason in explain_plan(memory_plan):
        terminal.show_line(reason)
    if memory_plan.offered:
        terminal.show("\nLarger models that suit this machine. To download and use one:")
    for entry in (each.entry for each in memory_plan.offered):
        terminal.show_line(f"  gatepost models use {entry.name}  # {format_size(entry.download_bytes)}")
