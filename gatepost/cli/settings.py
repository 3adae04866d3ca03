"""`settings list`, `set` and `unset`."""

from __future__ import annotations

import getpass
import sys
from typing import Annotated

import typer
from typer import Argument

from gatepost.cli import terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

app = typer.Typer(help="Show and change the settings.", rich_markup_mode=None)

Name = Annotated[str, Argument(metavar="NAME", help="Such as keep_days.")]
MAX_VALUE_CHARS = 4096


@app.command("list")
def list_settings(as_json: Json = False) -> None:
    """Show each setting, and where its value comes from."""
    from rich.table import Table

    from gatepost.settings.file import SettingsFile
    from gatepost.settings.store import from_environment, load_settings

    terminal.start_logging("warning")
    settings = load_settings()
    file = SettingsFile(settings.data)
    sources = dict.fromkeys(file.entries(), "file") | dict.fromkeys(from_environment(), "environment")
    values = settings.model_dump(mode="json")  # Which hides the secrets.
    if as_json:
        listed = {
            name: {"value": value, "source": sources.get(name, "default")} for name, value in values.items()
        }
        terminal.show_json({"file": str(file.path), "settings": listed})
        return
    rows = Table.grid(padding=(0, 2))
    for name, value in settings:
        shown = "none" if value in (None, ()) else _in_words(value)
        rows.add_row(
            terminal.line(name), terminal.line(sources.get(name, "default"), "dim"), terminal.line(shown)
        )
    rows.columns[-1].overflow = "fold"
    terminal.show(rows)
    terminal.show(terminal.line(f"The file is {file.path}", "dim"))


@app.command("set")
def change(
    name: Name,
    value: Annotated[list[str], Argument(metavar="VALUE", help="Or - to be asked for it.")],
    as_json: Json = False,
) -> None:
    """Write a setting in the settings file."""
    from gatepost.settings.file import known_name
    from gatepost.settings.store import validation_error, with_absolute_path

    name, typed = known_name(name), " ".join(value).strip()
    if typed == "-":
        typed = (
            getpass.getpass(f"{name}: ") if sys.stdin.isatty() else sys.stdin.readline(MAX_VALUE_CHARS)
        ).strip()
    if not typed:
        raise CommandError(f"give a value, or run: gatepost settings unset {name}")
    if cause := validation_error(name, typed := with_absolute_path(name, typed)):
        raise CommandError(f"{name}: {cause}")
    _write(name, typed, as_json)


@app.command()
def unset(name: Name, as_json: Json = False) -> None:
    """Take a setting out of the settings file."""
    from gatepost.settings.file import SettingsFile, known_name, normalize_name
    from gatepost.settings.store import data_folder

    is_there = normalize_name(name) and SettingsFile(data_folder()).mentions(normalize_name(name))
    _write(normalize_name(name) if is_there else known_name(name), None, as_json)


def _write(name: str, value: str | None, as_json: bool) -> None:
    """It works on a file that has a fault, so that it can mend one."""
    from gatepost.instance import find_server
    from gatepost.settings.file import SettingsFile
    from gatepost.settings.store import data_folder, from_environment, variable_name

    file = SettingsFile(data := data_folder())
    file.change({name: value})
    if name in from_environment():
        terminal.warn(f"{variable_name(name)} is set in this shell, and goes before the file")
    if find_server(data):
        terminal.note("It applies once serve is restarted.")
    if as_json:
        terminal.show_json({"file": str(file.path), "name": name})
    else:
        terminal.show(terminal.line(f"{'Set' if value else 'Unset'} {name} in {file.path}"))


def _in_words(value: object) -> str:
    from pydantic import ByteSize

    match value:
        case ByteSize():
            return value.human_readable(decimal=True)
        case float():
            return f"{value:g}"
        case tuple():
            return ", ".join(value)
    return str(value)
