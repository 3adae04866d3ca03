"""The `serve`, `demo` and `service` commands."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from gatepost.ops.service import ServiceManager
    from gatepost.server.listener import StartupInfo


DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8420
DASHBOARD = "The dashboard"

Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="The port; 0 picks a free one.")]
Host = Annotated[str, Option(metavar="H", help="0.0.0.0 lets other machines in.")]
Names = Annotated[
    list[str] | None, Option("--name", metavar="NAME", help="A host name to answer to. It can be repeated.")
]
Tls = Annotated[bool, Option("--tls", help="Use HTTPS, with a certificate made for this machine.")]
Certificate = Annotated[Path | None, Option(metavar="FILE", help="Use HTTPS, with your own PEM file.")]
Key = Annotated[Path | None, Option(metavar="FILE", help="Its key, if that is in another.")]

service_app = typer.Typer(help="Have the system keep serve running.", rich_markup_mode=None)

# MERGED
# `serve` and `demo`.


def serve(
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    name: Names = None,
    tls: Tls = False,
    tls_cert: Certificate = None,
    tls_key: Key = None,
    as_json: Json = False,
) -> None:
    """Record and watch the cameras, and run the dashboard."""
    from dataclasses import asdict

    from gatepost.server import main
    from gatepost.server.listener import BindOptions

    listening = BindOptions(host, port, tuple(name or ()), tls, tls_cert, tls_key)
    main.serve(
        common.start(), listening, (lambda at: terminal.show_json(asdict(at))) if as_json else announce
    )


def demo(
    video: Annotated[Path | None, Argument(metavar="VIDEO", help="Use this, not the sample.")] = None,
    port: Port = 0,
) -> None:
    """Analyse a sample, ask about it, and open the dashboard."""
    import sys

    from gatepost.cli.analysis import run_demo, temporary_data_folder
    from gatepost.server import main
    from gatepost.server.listener import BindOptions

    with temporary_data_folder(common.start()) as settings:
        if status := run_demo(settings, video):
            raise typer.Exit(status)
        if sys.stdin.isatty() and sys.stdout.isatty():
            main.serve(settings, BindOptions(DEFAULT_HOST, port), announce)


def announce(opening: StartupInfo, what: str = DASHBOARD) -> None:
    lines = [f"{what} is at {opening.url} (Ctrl-C stops it)."]
    if opening.fingerprint:
        lines.append(f"Its certificate's SHA-256 is {opening.fingerprint}")
    if opening.ca_fingerprint:
        lines.append(f"Its certificate authority's SHA-256 is {opening.ca_fingerprint}")
        if what == DASHBOARD:
            lines.append(f"To have a device trust it, open {opening.url}/certificate on that device.")
    if opening.setup_url:
        lines += ["Open this one-time link to create the admin:", opening.setup_url]
    terminal.show_text("\n".join(lines))


# MERGED
# `service install`, `status`, `start`, `stop`, `restart` and `uninstall`.


@service_app.command()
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
    from gatepost.ops import service
    from gatepost.ops.service import service_manager
    from gatepost.server.listener import BindOptions

    settings, starter = common.start(), service_manager()
    listening = BindOptions(host, port, tuple(name or ()), tls, tls_cert, tls_key)
    if only_print:
        text = starter.render(service.service_spec(settings, listening))
        if as_json:
            terminal.show_json({"file": str(starter.file), "text": text})
        else:
            terminal.show_partial(text)
        return
    url, notes = service.install_service(starter, settings, listening)
    if as_json:
        terminal.show_json({"file": str(starter.file), "url": url, "notes": notes})
    else:
        terminal.show_text("\n".join([f"Wrote {starter.file}", f"The dashboard is at {url}", *notes]))


@service_app.command()
def status(as_json: Json = False) -> None:
    """Say whether it is installed and running, and where its logs are."""
    from gatepost.ops.service import service_manager
    from gatepost.server.main import LOG_FOLDER_NAME, LOG_NAME
    from gatepost.settings.store import data_folder

    starter, data = service_manager(), data_folder()
    is_installed = starter.serves(data)
    is_running, log = is_installed and starter.is_running(), data / LOG_FOLDER_NAME / LOG_NAME
    if as_json:
        files = {"file": str(starter.file), "log": str(log)}
        terminal.show_json({"installed": is_installed, "running": is_running, **files})
    elif is_installed:
        terminal.show_text(f"The service is {'running' if is_running else 'not running'}: {starter.file}")
        terminal.show_text(f"Its log: {log}\nWhat it printed: {starter.console(data)}")
    else:
        other = f" {starter.file} is for another data folder." if starter.file.exists() else ""
        terminal.show(terminal.line(f"No service is installed for {data}.{other}"))


@service_app.command("start")
def start_service(as_json: Json = False) -> None:
    """Start it."""
    from gatepost.ops import service

    settings, starter = common.start(), _installed()
    if not starter.is_running():
        service.require_no_server(settings)
    service.start_service(starter, settings)
    status(as_json)


@service_app.command()
def stop(as_json: Json = False) -> None:
    """Stop it, until it is started or the machine is."""
    _installed().stop()
    status(as_json)


@service_app.command()
def restart(as_json: Json = False) -> None:
    """Stop it and start it, as after an upgrade."""
    common.start()  # A mistake in the settings must not stop a service that works.
    _installed().stop()
    start_service(as_json)


@service_app.command()
def uninstall(as_json: Json = False) -> None:
    """Stop it and remove it. The data folder stays."""
    from gatepost.ops.service import service_manager

    if (starter := service_manager()).file.exists():
        starter.stop()
        starter.disable()
        starter.file.unlink()
    status(as_json)


def _installed() -> ServiceManager:
    from gatepost.ops.service import service_manager
    from gatepost.settings.store import data_folder

    if not (starter := service_manager()).serves(data := data_folder()):
        raise CommandError(f"no service is installed for {data}; run: gatepost service install")
    return starter
