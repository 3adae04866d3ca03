"""`engine add`, `list`, `use`, `test` and `remove`."""

from __future__ import annotations

import getpass
import os
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from agent.engines.book import Engines
    from agent.engines.entries import EngineList, EngineState

Name = Annotated[str, Argument(metavar="NAME")]
LONGEST_KEY = 4096


def add(
    name: Name,
    url: Annotated[str, Argument(metavar="URL", help="Such as http://127.0.0.1:8080/v1.")],
    model: Annotated[str, Option("--model", help="As the server names it.")],
    has_key: Annotated[bool, Option("--ask-key", help="Read its key from a prompt, or from stdin.")] = False,
    variable: Annotated[
        str | None, Option("--key-env", metavar="VARIABLE", help="Read its key from this at each use.")
    ] = None,
    pictures: Annotated[
        bool, Option("--send-pictures", help="Let pictures leave this machine for it.")
    ] = False,
    cap: Annotated[
        int | None,
        Option("--daily-cap", min=0, max=10**9, help="Requests a day; 0 is no cap. Off this machine: 1000."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Add an OpenAI-compatible server, or replace the one of that name."""
    from agent.engines.book import NewEngine

    if has_key and variable:
        raise CommandError("Give --ask-key or --key-env, not both")
    engines = _engines()
    added = engines.put(
        NewEngine(name, url, model, _read_key() if has_key else None, variable, pictures, cap)
    )
    if variable and not os.environ.get(variable):
        terminal.warn("That variable is not set here. It must be, wherever gatepost runs.")
    if as_json:
        terminal.show_json(added.model_dump(mode="json"))
        return
    _show(_lines(added))
    terminal.note(f"To try it: gatepost engine test {added.name}")


def show(as_json: Json = False) -> None:
    """Show the engines, how each has done today, and which does each task."""
    found = _engines().all()
    if as_json:
        terminal.show_json(found.model_dump(mode="json"))
    else:
        _show([*(line for each in found.engines for line in (*_lines(each), "")), *_routes(found)])


def use(
    name: Annotated[str, Argument(metavar="NAME", help="An engine, or local for the built-in one.")],
    tasks: Annotated[
        list[str] | None, Argument(metavar="[TASK]...", help="describe, check, ask or review. Default: all.")
    ] = None,
    alone: Annotated[bool, Option("--no-fallback", help="The built-in engine never steps in.")] = False,
    as_json: Json = False,
) -> None:
    """Give tasks to an engine. A running serve follows at once."""
    from agent.engines.entries import TASKS, Route

    if unknown := [task for task in tasks or () if task not in TASKS]:
        raise CommandError(f"{unknown[0]!r} is not a task; they are {', '.join(TASKS)}")
    engines, route = _engines(), Route(engine=name, fallback=not alone)
    found = engines.assign({task: route for task in TASKS if task in (tasks or TASKS)})
    for outflow in engines.outflows():
        terminal.note(f"{'Pictures and text' if outflow.pictures else 'Text'} will go to {outflow.host}.")
    if as_json:
        terminal.show_json(found.model_dump(mode="json"))
    else:
        _show(_routes(found))


def test(name: Name, as_json: Json = False) -> None:
    """Try an engine on text, a yes or no, JSON and a red square."""
    from agent.engines.trial import try_engine

    trial = try_engine(_engines(), name)
    if as_json:
        terminal.show_json(trial.model_dump(mode="json"))
    else:
        _show(
            [f"{s.name}: {'ok' if s.ok else 'failed'} in {s.seconds:.1f} s: {s.detail}" for s in trial.steps]
        )
    if failed := [step.name for step in trial.steps if not step.ok]:
        raise CommandError(f"Engine {name} failed on: {', '.join(failed)}", FAILED)


def remove(name: Name, as_json: Json = False) -> None:
    """Forget an engine and its key. Its tasks go back to the built-in engine."""
    engines = _engines()
    engines.remove(name)
    if as_json:
        terminal.show_json(engines.all().model_dump(mode="json"))
    else:
        _show([f"Removed {name}."])


def _engines() -> Engines:
    from gatepost.remotes import engines_of

    return engines_of(common.start())


def _read_key() -> str:
    try:
        key = getpass.getpass("Key: ") if sys.stdin.isatty() else sys.stdin.readline(LONGEST_KEY + 2)
    except (EOFError, UnicodeDecodeError):
        raise CommandError("The key could not be read") from None
    if not key.strip():
        raise CommandError("No key was given")
    return key


def _lines(engine: EngineState) -> list[str]:
    sent = "pictures may go to it" if engine.may_see_pictures else "it gets no pictures"
    place = "on this machine" if engine.on_this_machine else f"off this machine, and {sent}"
    key = (
        f"key in {engine.key_variable}"
        if engine.key_variable
        else "key stored"
        if engine.has_key
        else "no key"
    )
    cap = f" of {engine.daily_cap:,}" if engine.daily_cap else ""
    return [
        f"{engine.name}: {engine.model} at {engine.url}",
        f"  {place}; {key}",
        f"  today: {engine.requests_today:,}{cap} requests, {engine.failures_today:,} failures, "
        f"{engine.fallbacks_today:,} fallbacks",
        *(f"  {quirk}" for quirk in engine.quirks),
        *(
            [f"  last failure, {engine.failed_at:%Y-%m-%d %H:%M}: {engine.last_fault}"]
            if engine.failed_at
            else []
        ),
    ]


def _routes(found: EngineList) -> list[str]:
    from agent.engines.entries import LOCAL

    endings = {True: f", or {LOCAL} if that fails", False: ", with no fallback"}
    return [
        f"{task}: {route.engine}{endings[route.fallback] if route.engine != LOCAL else ''}"
        for task, route in found.tasks.items()
    ]


def _show(lines: list[str]) -> None:
    terminal.show_text("\n".join(lines))
