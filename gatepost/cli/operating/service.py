"""`service install`, `status`, `start`, `stop`, `restart` and `uninstall`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.cli.serving import DEFAULT_HOST, DEFAULT_PORT, Certificate, Host, Key, Names, Port, Tls
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from gatepost.autostart import Starter

app = typer.Typer(help="Have the system keep serve running.", rich_markup_mode=None)


@app.command()
def install(
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    name: Names = None,
    tls: Tls = False,
    tls_cert: Certificate = None,
    tls_key: Key = None,
    only_print: Annotated[bool, Option("--print", help="Show the file, and change nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Start serve now, after a crash, and whenever the machine starts."""
    from gatepost.autostart import installing, this_machines
    from gatepost.serving.door import Listening

    settings, starter = common.start(), this_machines()
    listening = Listening(host, port, tuple(name or ()), tls, tls_cert, tls_key)
    if only_print:
        text = starter.render(installing.job_for(settings, listening))
        if as_json:
            terminal.show_json({"file": str(starter.file), "text": text})
        else:
            terminal.show_piece(text)
        return
    url, notes = installing.install(starter, settings, listening)
    if as_json:
        terminal.show_json({"file": str(starter.file), "url": url, "notes": notes})
    else:
        terminal.show_text("\n".join([f"Wrote {starter.file}", f"The dashboard is at {url}", *notes]))


@app.command()
def status(as_json: Json = False) -> None:
    """Say whether it is installed and running, and where its logs are."""
    from gatepost.autostart import this_machines
    from gatepost.serving.logbook import FOLDER_NAME, LOG_NAME
    from gatepost.settings.loading import data_folder

    starter, data = this_machines(), data_folder()
    is_installed = starter.serves(data)
    is_running, log = is_installed and starter.is_running(), data / FOLDER_NAME / LOG_NAME
    if as_json:
        files = {"file": str(starter.file), "log": str(log)}
        terminal.show_json({"installed": is_installed, "running": is_running, **files})
    elif is_installed:
        terminal.show_text(f"The service is {'running' if is_running else 'not running'}: {starter.file}")
        terminal.show_text(f"Its log: {log}\nWhat it printed: {starter.console(data)}")
    else:
        other = f" {starter.file} is for another data folder." if starter.file.exists() else ""
        terminal.show(terminal.line(f"No service is installed for {data}.{other}"))


@app.command()
def start(as_json: Json = False) -> None:
    """Start it."""
    from gatepost.autostart import installing

    settings, starter = common.start(), _installed()
    if not starter.is_running():
        installing.refuse_other_serve(settings)
    installing.start(starter, settings)
    status(as_json)


@app.command()
def stop(as_json: Json = False) -> None:
    """Stop it, until it is started or the machine is."""
    _installed().stop()
    status(as_json)


@app.command()
def restart(as_json: Json = False) -> None:
    """Stop it and start it, as after a change of settings."""
    common.start()  # A mistake in the settings must not stop a service that works.
    _installed().stop()
    start(as_json)


@app.command()
def uninstall(as_json: Json = False) -> None:
    """Stop it and remove it. The data folder stays."""
    from gatepost.autostart import this_machines

    if (starter := this_machines()).file.exists():
        starter.stop()
        starter.disable()
        starter.file.unlink()
    status(as_json)


def _installed() -> Starter:
    from gatepost.autostart import this_machines
    from gatepost.settings.loading import data_folder

    if not (starter := this_machines()).serves(data := data_folder()):
        raise CommandError(f"no service is installed for {data}; run: gatepost service install")
    return starter
