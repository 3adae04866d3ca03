"""The `serve`, `demo`, `doctor` and `service` commands."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from typer import Argument, Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from gatepost.ops.doctor import CheckResult
    from gatepost.ops.service import ServiceManager
    from gatepost.server.listener import StartupInfo


DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8420
DASHBOARD = "The dashboard"
_CHECK_STYLES = {"ok": "green", "note": "yellow", "fault": "bold red"}

Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="The port; 0 picks a free one.")]
Host = Annotated[str, Option(metavar="H", help="0.0.0.0 lets other machines in.")]
Names = Annotated[
    list[str] | None, Option("--name", metavar="NAME", help="A host name to answer to. May be repeated.")
]
Tls = Annotated[bool, Option("--tls", help="Use HTTPS, with a certificate made for this machine.")]
Certificate = Annotated[Path | None, Option(metavar="FILE", help="Use HTTPS, with your own PEM file.")]
Key = Annotated[Path | None, Option(metavar="FILE", help="Its key, if that is in another file.")]

service_app = typer.Typer(help="Have the system keep serve running.", rich_markup_mode=None)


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
    from gatepost.server import main
    from gatepost.server.listener import BindOptions

    bind = BindOptions(host, port, tuple(name or ()), tls, tls_cert, tls_key)
    main.serve(common.start(), bind, terminal.show_json if as_json else announce)


def demo(
    video: Annotated[
        Path | None, Argument(metavar="VIDEO", help="A video to use instead of the sample.")
    ] = None,
    port: Port = 0,
) -> None:
    """Analyse a sample, ask about it, and open the dashboard."""
    from gatepost.cli.analysis import run_demo, temporary_data_folder
    from gatepost.server import main
    from gatepost.server.listener import BindOptions

    with temporary_data_folder(common.start()) as settings:
        if status := run_demo(settings, video):
            raise typer.Exit(status)
        if sys.stdin.isatty() and sys.stdout.isatty():
            main.serve(settings, BindOptions(DEFAULT_HOST, port), announce)


def doctor(as_json: Json = False) -> None:
    """Check this installation, and say how to fix what is wrong."""
    from gatepost.ops.doctor import run_checks

    checks = run_checks(common.start())
    healthy = all(check.status != "fault" for check in checks)
    if as_json:
        terminal.show_json({"ok": healthy, "checks": checks})
    else:
        _show_checks(checks)
    raise typer.Exit(0 if healthy else FAILED)


def _show_checks(checks: Sequence[CheckResult]) -> None:
    rows = Table.grid(padding=(0, 2))
    for check in checks:
        rows.add_row(
            terminal.line(check.status, _CHECK_STYLES[check.status]),
            terminal.line(check.name),
            terminal.line(check.detail),
        )
        if check.remedy:
            rows.add_row("", "", terminal.line(check.remedy, "bold"))
    terminal.show(terminal.fold_last_column(rows))


def announce(startup: StartupInfo, what: str = DASHBOARD) -> None:
    """Prints the address, the certificate fingerprints and any set-up link of a server that has started."""
    lines = [f"{what} is at {startup.url} (Ctrl-C stops it)."]
    if startup.fingerprint:
        lines.append(f"Its certificate's SHA-256 is {startup.fingerprint}")
    if startup.ca_fingerprint:
        lines.append(f"Its certificate authority's SHA-256 is {startup.ca_fingerprint}")
        if what == DASHBOARD:
            lines.append(f"To have a device trust it, open {startup.url}/certificate on that device.")
    if startup.setup_url:
        lines += ["Open this one-time link to create the admin:", startup.setup_url]
    terminal.show_text("\n".join(lines))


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
    from gatepost.server.listener import BindOptions

    settings, manager = common.start(), service.service_manager()
    bind = BindOptions(host, port, tuple(name or ()), tls, tls_cert, tls_key)
    if only_print:
        text = manager.render(service.service_spec(settings, bind))
        if as_json:
            terminal.show_json({"file": str(manager.file), "text": text})
        else:
            terminal.show_partial(text)
        return
    url, notes = service.install_service(manager, settings, bind)
    document = {"file": str(manager.file), "url": url, "notes": notes}
    terminal.show_result(as_json, document, f"Wrote {manager.file}", f"The dashboard is at {url}", *notes)


@service_app.command()
def status(as_json: Json = False) -> None:
    """Say whether the service is installed and running, and where its logs are."""
    from gatepost.ops.service import service_manager
    from gatepost.server.main import LOG_FOLDER_NAME, LOG_NAME
    from gatepost.settings.store import data_folder

    manager, data = service_manager(), data_folder()
    is_installed = manager.serves(data)
    is_running, log = is_installed and manager.is_running(), data / LOG_FOLDER_NAME / LOG_NAME
    if as_json:
        files = {"file": str(manager.file), "log": str(log)}
        terminal.show_json({"installed": is_installed, "running": is_running, **files})
    elif is_installed:
        terminal.show_text(f"The service is {'running' if is_running else 'not running'}: {manager.file}")
        terminal.show_text(f"Its log: {log}\nWhat it printed: {manager.console(data)}")
    else:
        other = f" {manager.file} is for another data folder." if manager.file.exists() else ""
        terminal.show_line(f"No service is installed for {data}.{other}")


@service_app.command("start")
def start_service(as_json: Json = False) -> None:
    """Start the service."""
    from gatepost.ops import service

    settings, manager = common.start(), _installed_manager()
    if not manager.is_running():
        service.require_no_server(settings)
    service.start_service(manager, settings)
    status(as_json)


@service_app.command()
def stop(as_json: Json = False) -> None:
    """Stop the service, until you start it or the machine restarts."""
    _installed_manager().stop()
    status(as_json)


@service_app.command()
def restart(as_json: Json = False) -> None:
    """Restart the service, as after an upgrade."""
    common.start()  # A mistake in the settings must not stop a service that works.
    _installed_manager().stop()
    start_service(as_json)


@service_app.command()
def uninstall(as_json: Json = False) -> None:
    """Stop and remove the service. The data folder stays."""
    from gatepost.ops.service import service_manager

    if (manager := service_manager()).file.exists():
        manager.stop()
        manager.disable()
        manager.file.unlink()
    status(as_json)


def _installed_manager() -> ServiceManager:
    from gatepost.ops.service import service_manager
    from gatepost.settings.store import data_folder

    if not (manager := service_manager()).serves(data := data_folder()):
        raise CommandError(f"no service is installed for {data}; run: gatepost service install")
    return manager
