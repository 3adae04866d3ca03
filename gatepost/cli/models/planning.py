"""`plan`: how the memory is divided, and why."""

from __future__ import annotations

from dataclasses import asdict, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.cli.models.running import Bits, ExpertCache, Kv, Model, read_choice
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from gatepost.settings import Settings
    from gatepost.sizing.plan import Plan, Site
    from vlm_engine.planning.fitting import Fit

MB, GB = 10**6, 10**9


class Platform(StrEnum):
    MAC = "mac"
    LINUX = "linux"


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
    from gatepost.cli import inputs
    from gatepost.sizing.candidates import plan_for
    from gatepost.sizing.plan import owners_choice, owners_large_model
    from vlm_engine import ModelError

    settings = common.start()
    site = _imagine(settings, memory, cameras, platform)
    asked = read_choice(model, bits, None, kv, expert_cache_mb).model_dump(exclude_none=True)
    choice = owners_choice(settings).model_copy(update=asked)
    large = inputs.read_model(large_model, "--large-model") or owners_large_model(settings)
    try:
        made = plan_for(site, choice, large)
    except ModelError as error:
        raise CommandError(str(error)) from error
    if as_json:
        terminal.show_json(_as_json(made))
    else:
        _show(made)


def _imagine(settings: Settings, memory: str | None, cameras: int | None, platform: Platform | None) -> Site:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    from gatepost.settings import LEAST_SIZE
    from gatepost.sizing.plan import read_site

    site = read_site(settings)
    if platform:
        site = replace(site, host=site.host.as_mac() if platform is Platform.MAC else site.host.as_linux())
    if memory is not None:
        try:
            size = int(TypeAdapter(ByteSize).validate_python(memory))
        except (ValidationError, OverflowError):
            size = 0
        if size < LEAST_SIZE:
            raise CommandError(f"--memory: {memory!r} is not a size such as 6GB")
        site = site.with_memory(size)
    return site if cameras is None else replace(site, num_cameras=cameras)


def _parts(made: Plan) -> dict[str, int]:
    budget = asdict(made.site.budget)
    del budget["usable"]
    return budget | asdict(made.fit.footprint) | {"large_model": made.large_bytes}


def _as_json(made: Plan) -> dict[str, object]:
    from gatepost.sizing.reasons import reasons_for

    return {
        **_fit_as_json(made.fit),
        "peak_mb": round(made.peak_bytes / MB),
        "budget_mb": round(made.site.budget.usable / MB),
        "memory_mb": round(made.site.host.memory_bytes / MB),
        "cameras": made.site.num_cameras,
        "parts_mb": {name: round(size / MB) for name, size in _parts(made).items()},
        "large": made.large and _fit_as_json(made.large),
        "fallbacks": [each.entry.model for each in made.fallbacks],
        "offered": [_fit_as_json(each) for each in made.offered],
        "reasons": reasons_for(made),
    }


def _fit_as_json(fit: Fit) -> dict[str, object]:
    return {
        "model": fit.entry.model,
        "download_mb": round(fit.entry.download_bytes / MB),
        "kv": fit.options.kv,
        "stream_experts": bool(fit.setup.expert_cache),
        "expert_cache_mb": round(fit.footprint.expert_cache / MB) if fit.setup.expert_cache else None,
        "path": fit.setup.path.name.lower(),
        "weight_bits": fit.setup.bits,
        "picture_side": fit.setup.picture_side if fit.entry.sees else None,
        "context_tokens": fit.setup.context_tokens,
        "frame_s": round(fit.frame_s, 1),
    }


def _show_fit(fit: Fit) -> None:
    setup = fit.setup
    width = f"{setup.bits}-bit" if setup.bits else "unquantized"
    pictures = f", pictures of up to {setup.picture_side}² pixels" if fit.entry.sees else ""
    terminal.show(terminal.line(fit.entry.model, "bold"))
    terminal.show(
        f"{width} weights on {setup.path.value}{pictures}, a context of {setup.context_tokens:,} tokens"
    )
    terminal.show(f"Roughly {fit.frame_s:,.0f} s a frame. Its files take {_download_size(fit)}.\n")


def _download_size(fit: Fit) -> str:
    return f"{fit.entry.download_bytes / GB:.1f} GB"


def _show(made: Plan) -> None:
    from gatepost.sizing.reasons import reasons_for

    for fit in filter(None, (made.fit, made.large)):
        _show_fit(fit)
    names = {"cameras": f"{made.site.num_cameras} cameras", "kv": "KV cache", "working": "working memory"}
    sums = Table.grid(padding=(0, 2))
    sums.add_column()
    sums.add_column(justify="right")
    for name, size in _parts(made).items():
        if size:
            place = "" if name in asdict(made.site.budget) else "engine: "
            sums.add_row(place + names.get(name, name.replace("_", " ")), f"{size / MB:,.0f} MB")
    sums.add_row("peak", f"{made.peak_bytes / MB:,.0f} MB", style="bold")
    sums.add_row("budget", f"{made.site.budget.usable / MB:,.0f} MB")
    terminal.show(sums)
    terminal.show()
    for reason in reasons_for(made):
        terminal.show(terminal.line(reason))
    if made.offered:
        terminal.show("\nLarger models that suit this machine. To download and use one:")
    for fit in made.offered:
        terminal.show(terminal.line(f"  gatepost models use {fit.entry.name}  # {_download_size(fit)}"))
