"""`models list`, `pull`, `remove`, `use` and `status`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated

import typer
from rich.table import Table
from typer import Argument, Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

MB, GB = 10**6, 10**9
AUTO, NONE = "auto", "none"

app = typer.Typer(help="List, download, remove and choose models.", rich_markup_mode=None)


@app.command("list")
def list_models(as_json: Json = False) -> None:
    """Show the catalogue and what is on this machine."""
    from gatepost.sizing.inventory import take_inventory

    items = take_inventory(common.start())
    if as_json:
        terminal.show_json({"models": [asdict(item) for item in items]})
        return
    rows = Table("", "Model", "For", "Download", "On disk", "Run by us", "Here", box=None, pad_edge=False)
    for item in items:
        sizes = (f"{size / GB:.1f} GB" if size else "" for size in (item.download_bytes, item.disk_bytes))
        cells = ("*" * item.in_use, item.model, item.role, *sizes, "yes" if item.has_run else "no", item.note)
        rows.add_row(*map(terminal.line, cells))
    terminal.show(rows)
    terminal.show("* is in use. To choose another: gatepost models use NAME")


@app.command()
def pull(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Default: all that the plan needs.")] = None,
    as_json: Json = False,
) -> None:
    """Download a model if it fits, or mend a damaged one. An interrupted download resumes."""
    from gatepost.sizing.inventory import needed_models, pull_model

    settings = common.start()
    with _as_bad_input():
        models = [_read(name)] if name else needed_models(settings)
        folders = {model: pull_model(settings, model) for model in models}
    if as_json:
        terminal.show_json({"models": [{"model": m, "folder": str(at)} for m, at in folders.items()]})
        return
    for model in folders:
        terminal.show(terminal.line(f"{model} is on this machine."))


@app.command()
def remove(name: Annotated[str, Argument(metavar="NAME")], as_json: Json = False) -> None:
    """Delete a model's download, and what was built from it. A folder of your own is left alone."""
    from gatepost.sizing.plan import owners_large_model, owners_model
    from vlm_engine.hub import holdings
    from vlm_engine.upkeep import selftest

    settings, model = common.start(), _read(name)
    if not holdings.holding(model).num_bytes:
        raise CommandError(f"Nothing of {model} is kept here. See: gatepost models list")
    freed = holdings.remove(model).num_bytes
    selftest.forget(model)
    if model == owners_model(settings):
        terminal.warn(f"It is still the chosen model, and will come back when needed. See: models use {AUTO}")
    if model == owners_large_model(settings):
        terminal.warn(f"It is still the large model, and will come back. See: models use {NONE} --large")
    if as_json:
        terminal.show_json({"model": model, "freed_bytes": freed})
    else:
        terminal.show(terminal.line(f"Removed {model}, which freed {freed / GB:.1f} GB."))


@app.command()
def use(
    name: Annotated[str, Argument(metavar="NAME", help=f"Or {AUTO}, to leave it to the planner.")],
    large: Annotated[
        bool, Option("--large", help=f"As a second model, for questions. The name {NONE} takes it away.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Choose the model that describes events. It is downloaded and tested first."""
    from gatepost.sizing.choice import choose_model
    from gatepost.sizing.inventory import try_out

    settings = common.start()
    model = None if name == AUTO or (large and name == NONE) else _read(name)
    if model:
        with _as_bad_input():
            try_out(settings, model, is_large=large)
    choose_model(settings.data, model, is_large=large)
    if overriding := settings.large_model if large else settings.model:
        terminal.warn(f"GATEPOST_{'LARGE_' * large}MODEL is set, so {overriding} is used until you unset it.")
    if as_json:
        terminal.show_json({"model": model})
    elif large:
        terminal.show(terminal.line(f"Questions go to {model or 'the usual model'}."))
    else:
        terminal.show(terminal.line(f"Using {model}." if model else "The planner chooses the model."))


@app.command()
def status(as_json: Json = False) -> None:
    """Show the models that serve has loaded, and their caches."""
    from gatepost.cli.models.running import describe_use
    from gatepost.connect import connect
    from gatepost.requests.models import ModelStatusRequest

    with connect(common.start()) as service:
        found = service.call(ModelStatusRequest())
    if as_json:
        terminal.show_json(found.model_dump(mode="json"))
        return
    if not found.models:
        terminal.show("No model is loaded. gatepost serve loads one when it is first needed.")
    for each in found.models:
        terminal.show(terminal.line(each.model, "bold"))
        if each.backend is None:
            terminal.show("Unloaded until it is next needed")
            continue
        terminal.show(f"On {each.backend}, kv {each.kv}, {each.prefix_cache_bytes / MB:,.0f} MB of prompts")
        if each.experts:
            how = "past" if each.bypasses_page_cache else "through"
            terminal.show(f"{each.expert_cache_bytes / MB:,.0f} MB of experts, read {how} the page cache")
            terminal.show(f"Since it was loaded, {describe_use(each.experts)}")


def _read(name: str) -> str:
    from gatepost.cli import inputs

    return inputs.read_model(name, "The model's name") or name


@contextmanager
def _as_bad_input() -> Iterator[None]:
    from vlm_engine import ModelError

    try:
        yield
    except ModelError as error:
        raise CommandError(str(error)) from error
