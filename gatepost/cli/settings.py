"""The `settings` commands."""

from __future__ import annotations

import getpass
import re
import sys
from typing import Annotated

import typer
from rich.table import Table
from typer import Argument

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

MAX_VALUE_CHARS = 4096

app = typer.Typer(help="Show and change the settings.", rich_markup_mode=None)

Name = Annotated[str, Argument(metavar="NAME", help="Such as keep_days.")]


@app.command("list")
def list_settings(as_json: Json = False) -> None:
    """Show each setting, where its value comes from, and whether a change needs a restart."""
    from gatepost.settings.fields import SPECS, format_value
    from gatepost.settings.file import FILE_NAME
    from gatepost.settings.store import SettingsStore

    settings = common.start()
    store, path = SettingsStore(settings), settings.data / FILE_NAME
    if as_json:
        listed = {
            name: {"value": value, "source": store.source(name), "needs_restart": SPECS[name].needs_restart}
            for name, value in settings.model_dump(mode="json").items()  # The dump hides secrets.
        }
        terminal.show_json({"file": str(path), "settings": listed})
        return
    rows = Table.grid(padding=(0, 2))
    for name, value in settings:
        rows.add_row(
            terminal.line(f"{name} *" if SPECS[name].needs_restart else name),
            terminal.line(store.source(name), "dim"),
            terminal.line(format_value(value)),
        )
    rows.columns[-1].overflow = "fold"
    terminal.show(rows)
    terminal.show_line("* A change needs a restart of gatepost serve. The others do not.", "dim")
    terminal.show_line(f"The file is {path}", "dim")


# A value may begin with a minus sign, as a southern latitude does.
@app.command("set", context_settings={"ignore_unknown_options": True})
def set_setting(
    name: Name,
    value: Annotated[list[str], Argument(metavar="VALUE", help="Or - to be asked for it.")],
    as_json: Json = False,
) -> None:
    """Write a setting in the settings file."""
    from gatepost.settings.file import known_name
    from gatepost.settings.store import with_absolute_path

    if options := [word for word in (name, *value) if re.match(r"--?[a-zA-Z]", word)]:
        raise CommandError(f"No such option: {options[0]}")
    name, text = known_name(name), " ".join(value).strip()
    if text == "-":
        text = getpass.getpass(f"{name}: ") if sys.stdin.isatty() else sys.stdin.readline(MAX_VALUE_CHARS)
    if not text.strip():
        raise CommandError(f"give a value, or run: gatepost settings unset {name}")
    _save(name, with_absolute_path(name, text.strip()), as_json)


@app.command()
def unset(name: Name, as_json: Json = False) -> None:
    """Remove a setting from the settings file, which restores its default."""
    from gatepost.settings.file import SettingsFile, known_name, normalize_name
    from gatepost.settings.store import data_folder

    # A misspelt name that is in the file can be removed too.
    normalized = normalize_name(name)
    is_in_file = normalized and SettingsFile(data_folder()).mentions(normalized)
    _save(normalized if is_in_file else known_name(name), None, as_json)


def save_setting(name: str, value: str | None) -> bool:
    """Saves one setting and says when it applies. Returns whether it needs a restart."""
    from gatepost.instance import find_server
    from gatepost.settings.fields import SPECS
    from gatepost.settings.store import data_folder, from_environment, save_settings, variable_name

    terminal.start_logging("warning")
    save_settings(data := data_folder(), {name: value})
    needs_restart = name in SPECS and SPECS[name].needs_restart
    if name in from_environment():
        terminal.warn(
            f"{variable_name(name)} is set in this shell, and overrides the file until you unset it."
        )
    if name in SPECS and find_server(data):
        when = "after a restart" if needs_restart else "now, with no restart"
        terminal.note(f"gatepost serve uses it {when}, unless it was started with {variable_name(name)} set.")
    return needs_restart


def _save(name: str, value: str | None, as_json: bool) -> None:
    from gatepost.settings.fields import describe_reading
    from gatepost.settings.file import FILE_NAME
    from gatepost.settings.store import data_folder

    needs_restart, path = save_setting(name, value), data_folder() / FILE_NAME
    terminal.show_result(
        as_json,
        {"file": str(path), "name": name, "needs_restart": needs_restart},
        f"{'Set' if value else 'Unset'} {name} in {path}",
        *filter(None, [describe_reading(name, value)]),
    )
