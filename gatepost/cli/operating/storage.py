"""`storage status`, `removals` and `approve`."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json

if TYPE_CHECKING:
    from agent.retention.report import StorageReport

app = typer.Typer(help="What footage takes, what was removed, and what waits.", rich_markup_mode=None)


@app.command()
def status(as_json: Json = False) -> None:
    """Show how long footage fits, and any deletion that waits."""
    from agent.retention.messages import as_line

    report = _read_report()
    if as_json:
        terminal.show_json(report.model_dump(mode="json"))
        return
    for name, value in report.facts().items():
        terminal.show(terminal.line(f"{name}: {value}"))
    for problem in report.problems:
        terminal.show()
        terminal.show(terminal.line(as_line(problem)))
    if report.waiting and report.waiting.approved:
        terminal.show("The deletion is approved, and goes ahead in the next round of serve.")
    elif report.waiting:
        terminal.show(f"To let it go ahead now: gatepost storage approve --id {report.waiting.id}")


@app.command()
def removals(as_json: Json = False) -> None:
    """List what retention has removed lately and why, newest first."""
    found = _read_report().removals
    if as_json:
        terminal.show_json({"removals": [each.model_dump(mode="json") for each in found]})
        return
    for each in found:
        span = f"{each.footage_start:%Y-%m-%d %H:%M} to {each.footage_end:%Y-%m-%d %H:%M}"
        terminal.show_text(f"{each.last_at:%Y-%m-%d %H:%M}  {each.summary} The footage was from {span}.")
    if not found:
        terminal.show("Retention has removed nothing yet.")


@app.command()
def approve(
    waiting_id: Annotated[
        str | None, Option("--id", metavar="ID", help="Approve only the deletion with this id.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Let the waiting deletion go ahead. It cannot be undone."""
    from gatepost.cli import inputs
    from gatepost.connect import connect
    from gatepost.control.address import find_listener
    from gatepost.requests.storage import ApproveDeletionRequest

    settings = common.start()
    request = ApproveDeletionRequest(waiting_id=waiting_id and inputs.read_text("--id", waiting_id))
    with connect(settings, write=True) as service:
        approved = service.call(request)
    if as_json:
        terminal.show_json(approved.model_dump(mode="json"))
        return
    when = "within a minute" if find_listener(settings.data) else "when serve next runs"
    terminal.show(terminal.line(f"{' '.join(approved.causes)} {approved.summary}"))
    terminal.show(f"Approved. The deletion begins {when}.")


def _read_report() -> StorageReport:
    """A running `serve` keeps the limits that it started with. Otherwise the settings apply."""
    from gatepost.control.address import find_listener
    from gatepost.local import LocalService

    settings = common.start()
    with closing(LocalService(settings)) as service:
        return service.agent.storage_report(None if find_listener(settings.data) else settings.retention)
