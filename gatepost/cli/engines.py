"""The `engine`, `worker` and `bench` commands."""

from __future__ import annotations

import getpass
import os
import re
import socket
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table
from typer import Argument, Option

from common.text import format_datetime
from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.cli.models import Bits, Kv, read_choice
from gatepost.cli.serve import DEFAULT_HOST, Certificate, Host, Key, Names, Port, Tls, announce
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from agent.inference.engines import EngineRegistry
    from agent.inference.schemas import EngineList, EngineState
    from gatepost.ops.bench.results import BenchReport


Name = Annotated[str, Argument(metavar="NAME")]
MAX_KEY_CHARS = 4096

DEFAULT_API_PORT = 8421

app = typer.Typer(help="Use an engine on another machine, or share this machine's.", rich_markup_mode=None)

Models = Annotated[
    list[str] | None,
    Option(metavar="M", help="For the built-in engine: auto (the default), none, or a model. Repeatable."),
]
Engines = Annotated[list[str] | None, Option(metavar="NAME", help="One from engine list. Repeatable.")]


@app.command()
def add(
    name: Name,
    url: Annotated[str, Argument(metavar="URL", help="Such as http://127.0.0.1:8080/v1.")],
    model: Annotated[str, Option("--model", help="The model's name on that server.")],
    has_key: Annotated[bool, Option("--ask-key", help="Read its key from a prompt, or from stdin.")] = False,
    variable: Annotated[
        str | None,
        Option("--key-env", metavar="VARIABLE", help="Read its key from this variable at each use."),
    ] = None,
    pictures: Annotated[
        bool, Option("--send-pictures", help="Let pictures leave this machine for it.")
    ] = False,
    cap: Annotated[
        int | None,
        Option(
            "--daily-cap",
            min=0,
            max=10**9,
            help="Requests a day; 0 is no cap. The default for another machine is 1000.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Add an OpenAI-compatible server, or replace the one of that name."""
    from agent.inference.engines import NewEngine

    if has_key and variable:
        raise CommandError("Give --ask-key or --key-env, not both")
    engines = _open_registry()
    added = engines.put(
        NewEngine(name, url, model, _read_key() if has_key else None, variable, pictures, cap)
    )
    if variable and not os.environ.get(variable):
        terminal.warn("That variable is not set here. Set it wherever gatepost runs.")
    terminal.show_result(as_json, added, *_describe_engine(added))
    if not as_json:
        terminal.note(f"To try it: gatepost engine test {added.name}")


@app.command("list")
def list_engines(as_json: Json = False) -> None:
    """Show the engines, how each has done today, and which does each task."""
    found = _open_registry().all()
    lines = [line for each in found.engines for line in (*_describe_engine(each), "")]
    terminal.show_result(as_json, found, *lines, *_describe_routes(found))


@app.command()
def use(
    name: Annotated[str, Argument(metavar="NAME", help="An engine, or local for the built-in one.")],
    tasks: Annotated[
        list[str] | None, Argument(metavar="[TASK]...", help="describe, check, ask or review. Default: all.")
    ] = None,
    no_fallback: Annotated[
        bool, Option("--no-fallback", help="Never fall back to the built-in engine.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Assign tasks to an engine. It needs no restart."""
    from agent.inference.schemas import TASKS, TaskRoute

    if unknown := [task for task in tasks or () if task not in TASKS]:
        raise CommandError(f"{unknown[0]!r} is not a task; they are {', '.join(TASKS)}")
    engines, route = _open_registry(), TaskRoute(engine=name, fallback=not no_fallback)
    found = engines.assign({task: route for task in TASKS if task in (tasks or TASKS)})
    for outflow in engines.external_hosts():
        terminal.note(f"{'Pictures and text' if outflow.pictures else 'Text'} will go to {outflow.host}.")
    terminal.show_result(as_json, found, *_describe_routes(found))


@app.command()
def test(name: Name, as_json: Json = False) -> None:
    """Test an engine with text, a yes/no question, JSON and an image."""
    from agent.inference.engines import try_engine

    result = try_engine(_open_registry(), name)
    lines = [f"{s.name}: {'ok' if s.ok else 'failed'} in {s.seconds:.1f} s: {s.detail}" for s in result.steps]
    terminal.show_result(as_json, result, *lines)
    if failed := [step.name for step in result.steps if not step.ok]:
        raise CommandError(f"Engine {name} failed on: {', '.join(failed)}", FAILED)


@app.command()
def remove(name: Name, as_json: Json = False) -> None:
    """Remove an engine and its key. Its tasks go back to the built-in engine."""
    engines = _open_registry()
    engines.remove(name)
    terminal.show_result(as_json, engines.all(), f"Removed {name}.")


def _open_registry() -> EngineRegistry:
    from gatepost.remotes import engine_registry

    return engine_registry(common.start())


def _read_key() -> str:
    try:
        key = getpass.getpass("Key: ") if sys.stdin.isatty() else sys.stdin.readline(MAX_KEY_CHARS + 2)
    except (EOFError, UnicodeDecodeError):
        raise CommandError("The key could not be read") from None
    if not key.strip():
        raise CommandError("No key was given")
    return key


def _describe_engine(engine: EngineState) -> Iterator[str]:
    sent = "pictures may go to it" if engine.may_see_pictures else "it gets no pictures"
    place = "on this machine" if engine.on_this_machine else f"off this machine, and {sent}"
    stored_key = "key stored" if engine.has_key else "no key"
    key = f"key in {engine.key_variable}" if engine.key_variable else stored_key
    cap = f" of {engine.daily_cap:,}" if engine.daily_cap else ""
    yield f"{engine.name}: {engine.model} at {engine.url}"
    yield f"  {place}; {key}"
    yield (
        f"  today: {engine.requests_today:,}{cap} requests, {engine.failures_today:,} failures, "
        f"{engine.fallbacks_today:,} fallbacks"
    )
    yield from (f"  {quirk}" for quirk in engine.quirks)
    if engine.failed_at:
        yield f"  last failure, {format_datetime(engine.failed_at)}: {engine.last_fault}"


def _describe_routes(found: EngineList) -> list[str]:
    from agent.inference.schemas import LOCAL

    endings = {True: f", or {LOCAL} if that fails", False: ", with no fallback"}
    return [
        f"{task}: {route.engine}{endings[route.fallback] if route.engine != LOCAL else ''}"
        for task, route in found.tasks.items()
    ]


@app.command()
def serve(
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_API_PORT,
    name: Names = None,
    tls: Tls = False,
    tls_cert: Certificate = None,
    tls_key: Key = None,
    as_json: Json = False,
) -> None:
    """Share the model, with an OpenAI-compatible API and no cameras."""
    from gatepost.server.http import serve_engine
    from gatepost.server.listener import BindOptions, StartupInfo

    def on_ready(startup: StartupInfo) -> None:
        if as_json:
            terminal.show_json({"url": startup.url, "fingerprint": startup.fingerprint})
        else:
            announce(startup, "The API")

    serve_engine(common.start(), BindOptions(host, port, tuple(name or ()), tls, tls_cert, tls_key), on_ready)


def worker(
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Its name on the System page.")] = None,
    as_json: Json = False,
) -> None:
    """Run the models for another Gatepost, through the broker that GATEPOST_BROKER_URL names."""
    from gatepost.settings import WorkerSettings

    settings = common.start()
    if settings.broker_url is None:
        raise CommandError("set GATEPOST_BROKER_URL, as in redis://:PASSWORD@HOST:6379/0")
    if name is not None and not re.fullmatch(r"[\w.-]{1,60}", name):
        raise CommandError("--name takes up to 60 letters, digits, dots and hyphens")
    from gatepost.cluster.worker import run_worker

    worker_name = f"{name or os.getpid()}@{socket.gethostname()}"

    def on_ready() -> None:
        terminal.show_result(as_json, {"name": worker_name}, f"{worker_name} is ready for work.")

    run_worker(
        WorkerSettings.model_construct(**dict(settings)),
        settings.broker_url.get_secret_value(),
        worker_name,
        on_ready,
    )


def bench(
    model: Models = None,
    engine: Engines = None,
    bits: Bits = None,
    kv: Kv = None,
    footage: Annotated[
        Path | None, Option(metavar="DIR", help="Labelled clips, for scene questions.")
    ] = None,
    rounds: Annotated[int, Option(min=1, max=100, metavar="N", help="Timed rounds, after a warm-up.")] = 5,
    no_tasks: Annotated[bool, Option("--no-tasks", help="Measure only the speed.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Where the report goes.")] = Path(),
    as_json: Json = False,
) -> None:
    """Compare engines and models on this machine, and write a report."""
    from gatepost.ops.bench.measure import BenchConfig
    from gatepost.ops.bench.runner import TRUTH_FILE_NAME, read_scenes, run_benchmark

    settings = common.start()
    choices = [
        read_choice(None if name == "auto" else name, bits, None, kv, None)
        for name in dict.fromkeys(model or ["auto"])
        if name != "none"
    ]
    if not (choices or engine):
        raise CommandError("there is nothing to compare: name a --model or an --engine")
    if not (out.is_dir() and os.access(out, os.W_OK)):
        raise CommandError(f"--out: {out} is not a folder that you can write to")
    if footage is None and settings.footage and (settings.footage / TRUTH_FILE_NAME).is_file():
        footage = settings.footage
    scenes = read_scenes(footage) if footage and not no_tasks else []
    report = run_benchmark(
        settings, choices, engine or [], BenchConfig(rounds, not no_tasks, scenes, terminal.note)
    )
    page = _write_report(report, out)
    if as_json:
        terminal.show_json(report)
    else:
        _show_report(report)
    terminal.note(f"Wrote {page}, and a JSON file beside it. They hold no picture, address or key.")
    raise typer.Exit(FAILED if any(each.fault for each in report.entries) else 0)


def _show_report(report: BenchReport) -> None:
    from gatepost.ops.bench.runner import cost_rows, task_rows

    table = Table(Column(), *(Column(terminal.line(each.name)) for each in report.entries), box=None)
    for row in (*cost_rows(report), *task_rows(report)):
        table.add_row(row.title, *(cell.text if cell else "-" for cell in row.cells))
    terminal.show_text(report.hardware)
    terminal.show(table)
    for entry in report.entries:
        for note in filter(None, (*entry.notes, entry.fault)):
            terminal.show_line(f"{entry.name}: {note}")


def _write_report(report: BenchReport, folder: Path) -> Path:
    """Writes the report as HTML and JSON, under a name that no earlier report has."""
    from gatepost.ops.bench.runner import render_html

    pages = (folder / f"gatepost-bench-{report.day}{f'-{n}' if n > 1 else ''}.html" for n in count(1))
    page = next(each for each in pages if not (each.exists() or each.with_suffix(".json").exists()))
    page.with_suffix(".json").write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    page.write_text(render_html(report), encoding="utf-8")
    return page
