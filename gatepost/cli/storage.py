"""The `storage`, `backup`, `restore` and `copy-store` commands."""

from __future__ import annotations

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from common.text import format_datetime, format_size
from gatepost.cli import common, inputs, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from agent.retention.schemas import StorageReport


app = typer.Typer(
    help="Show the space used and what was deleted, and approve a deletion.", rich_markup_mode=None
)


@app.command()
def status(as_json: Json = False) -> None:
    """Show how many days of footage fit, and any deletion that is waiting."""
    from agent.retention.report import format_problem

    report = _read_report()
    if as_json:
        terminal.show_json(report)
        return
    for name, value in report.facts().items():
        terminal.show_line(f"{name}: {value}")
    for problem in report.problems:
        terminal.show()
        terminal.show_line(format_problem(problem))
    if report.waiting and report.waiting.approved:
        terminal.show("The deletion is approved, and goes ahead in the next round of serve.")
    elif report.waiting:
        terminal.show(f"To let it go ahead now: gatepost storage approve --id {report.waiting.id}")


@app.command()
def removals(as_json: Json = False) -> None:
    """List what retention has removed recently and why, newest first."""
    found = _read_report().removals
    lines = [
        f"{format_datetime(each.last_at)}  {each.summary} The footage was from "
        f"{format_datetime(each.footage_start)} to {format_datetime(each.footage_end)}."
        for each in found
    ]
    terminal.show_result(as_json, {"removals": found}, *lines or ["Retention has removed nothing yet."])


@app.command()
def approve(
    waiting_id: Annotated[
        str | None, Option("--id", metavar="ID", help="Approve only the deletion with this id.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Let the waiting deletion go ahead. It cannot be undone."""
    from gatepost.instance import find_server
    from gatepost.rpc.messages import ApproveDeletionRequest

    settings = common.start()
    request = ApproveDeletionRequest(waiting_id=waiting_id and inputs.read_text("--id", waiting_id))
    approved = common.call(request, settings)
    when = "within a minute" if find_server(settings.data) else "when serve next runs"
    summary = f"{' '.join(approved.causes)} {approved.summary}"
    terminal.show_result(as_json, approved, summary, f"Approved. The deletion begins {when}.")


def _read_report() -> StorageReport:
    """Reads the storage report. If `serve` is running its limits apply, since it may have other variables."""
    from gatepost.instance import find_server

    settings = common.start()
    with common.read_only_agent(settings) as agent:
        return agent.storage_report(None if find_server(settings.data) else settings.retention)


def backup(
    file: Annotated[
        Path, Argument(metavar="FILE", readable=False, help="The zip to write, or a folder for it.")
    ] = Path(),
    no_pictures: Annotated[bool, Option("--no-pictures", help="Leave out the events' files.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file of that name.")] = False,
    as_json: Json = False,
) -> None:
    """Write the database, the settings and the events' pictures to one file."""
    from gatepost.ops.backup import create_backup

    settings, file = common.start(), file.absolute()
    if file.is_dir():
        file /= f"gatepost-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.zip"
    if not file.parent.is_dir():
        raise CommandError(f"{file.parent} is not a folder")
    if file.exists() and not overwrite:
        raise CommandError(f"{file} exists; --overwrite replaces it")
    if file.exists() and file.resolve().parent == settings.data and file.suffix != ".zip":
        raise CommandError(f"{file} is part of the data folder; choose another name")
    result = create_backup(settings, file, with_images=not no_pictures)
    if as_json:
        terminal.show_json(result)
        return
    contents = f"{', '.join(result.parts)} and {result.event_files:,} files of events"
    terminal.show_line(f"Wrote {result.file} ({format_size(result.bytes)}), with {contents}.")
    terminal.show("It holds passwords and is not encrypted, so keep it private.")


def restore(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A backup, or a bare database.")],
    replace: Annotated[
        bool, Option("--replace", help="Move the current database and settings aside.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Put a backup into the data folder."""
    from gatepost.ops import backup as backups

    result = backups.restore_backup(common.start(), file.absolute(), replace=replace)
    if result.lacks_pictures:  # A re-index would delete their rows.
        terminal.warn("the events' pictures are not here: put media/ in place, then run gatepost reindex")
    else:
        _reindex_after_restore()
    if as_json:
        terminal.show_json(result)
        return
    terminal.show_line(f"Restored {', '.join(result.parts)} and {result.event_files:,} files of events.")
    if result.replaced:
        terminal.show_line(f"What was there is in {result.replaced}")
        terminal.show("Passwords, tokens, cameras and masks are now as they were in the backup. Check them.")


def _reindex_after_restore() -> None:
    """Re-indexes, since the footage may have changed since the backup was made."""
    from agent.errors import StoreError
    from gatepost.rpc.messages import ReindexRequest

    try:
        result = common.call(ReindexRequest())
    except StoreError as error:
        terminal.warn(str(error))
        return
    for warning in result.warnings:
        terminal.warn(warning)
    if result.events_without_files:
        terminal.warn(f"{result.events_without_files:,} events have neither a picture nor a clip here")
    if result.events_restored:
        terminal.note(
            f"{result.events_restored:,} events that the backup lacked were recovered from their files."
        )


def copy_store(
    source: Annotated[
        Path | None,
        Option(
            "--from", metavar="FILE", readable=False, help="A backup, instead of the data folder's database."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy the SQLite database into an empty PostgreSQL database, and verify it."""
    from agent.db.database import DATABASE_NAME, open_postgres
    from agent.errors import FolderBusy

    settings = common.start()
    if not settings.database:
        raise CommandError("set GATEPOST_DATABASE_URL to the empty PostgreSQL database to copy into")
    file = (source or settings.data / DATABASE_NAME).absolute()
    with closing(open_postgres(settings.database, settings.data)) as server:
        from agent.db.postgres.transfer import copy_to_postgres

        try:
            counts = copy_to_postgres(file, server, lambda name: terminal.note(f"Copying {name}"))
        except FolderBusy as error:
            raise CommandError(f"{error}: stop gatepost serve, and any import, first") from error
    if as_json:
        terminal.show_json({"source": str(file), "target": server.name, "rows": counts})
        return
    total = f"{sum(counts.values()):,} rows, with {counts['events']:,} events,"
    terminal.show_line(f"Copied {total} to {server.name}, and verified each.")
    terminal.show_line(f"{file} is unchanged, and is not used while GATEPOST_DATABASE_URL is set.")
