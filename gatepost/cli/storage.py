"""The `storage`, `backup`, `restore` and `copy-store` commands."""

from __future__ import annotations

from contextlib import closing
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from agent.retention.schemas import StorageReport


# MERGED
# The commands that keep an installation: its settings, its service and its backups.


app = typer.Typer(help="What footage takes, what was removed, and what waits.", rich_markup_mode=None)

# MERGED
# `storage status`, `removals` and `approve`.


@app.command()
def status(as_json: Json = False) -> None:
    """Show how long footage fits, and any deletion that waits."""
    from agent.retention.report import format_problem

    report = _read_report()
    if as_json:
        terminal.show_json(report.model_dump(mode="json"))
        return
    for name, value in report.facts().items():
        terminal.show(terminal.line(f"{name}: {value}"))
    for problem in report.problems:
        terminal.show()
        terminal.show(terminal.line(format_problem(problem)))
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
    from gatepost.instance import find_server
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import ApproveDeletionRequest

    settings = common.start()
    request = ApproveDeletionRequest(waiting_id=waiting_id and inputs.read_text("--id", waiting_id))
    with connect(settings, write=True) as service:
        approved = service.call(request)
    if as_json:
        terminal.show_json(approved.model_dump(mode="json"))
        return
    when = "within a minute" if find_server(settings.data) else "when serve next runs"
    terminal.show(terminal.line(f"{' '.join(approved.causes)} {approved.summary}"))
    terminal.show(f"Approved. The deletion begins {when}.")


def _read_report() -> StorageReport:
    """A running `serve` may have other variables than this shell, so its last round gives the limits."""
    from gatepost.app import App
    from gatepost.instance import find_server

    settings = common.start()
    with closing(App(settings)) as service:
        return service.agent.storage_report(None if find_server(settings.data) else settings.retention)


# MERGED
# `backup`, `restore` and `copy-store`.


def backup(
    file: Annotated[
        Path, Argument(metavar="FILE", readable=False, help="The zip to write, or a folder for it.")
    ] = Path(),
    no_pictures: Annotated[bool, Option("--no-pictures", help="Leave out the events' files.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file of that name.")] = False,
    as_json: Json = False,
) -> None:
    """Write the store, the settings and the events' pictures to one file."""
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
    made = create_backup(settings, file, with_pictures=not no_pictures)
    if as_json:
        terminal.show_json(asdict(made))
        return
    contents = f"{', '.join(made.parts)} and {made.event_files:,} files of events"
    terminal.show(terminal.line(f"Wrote {made.file} ({made.bytes / 1e6:,.1f} MB), with {contents}."))
    terminal.show("It holds passwords and is not encrypted, so keep it private.")


def restore(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A backup, or a bare database.")],
    replace: Annotated[bool, Option("--replace", help="Move the present store and settings aside.")] = False,
    as_json: Json = False,
) -> None:
    """Put a backup into the data folder."""
    from gatepost.ops import backup as restoring

    done = restoring.restore_backup(common.start(), file.absolute(), replace=replace)
    if done.lacks_pictures:  # A re-index would forget them.
        terminal.warn("the events' pictures are not here: put media/ in place, then run gatepost reindex")
    else:
        _catch_up()
    if as_json:
        terminal.show_json(asdict(done))
        return
    terminal.show(
        terminal.line(f"Restored {', '.join(done.parts)} and {done.event_files:,} files of events.")
    )
    if done.replaced:
        terminal.show(terminal.line(f"What was there is in {done.replaced}"))
        terminal.show("Passwords, tokens, cameras and masks that it holds are as they were then. Check them.")


def _catch_up() -> None:
    """The footage may have moved on since the backup was made."""
    from agent.errors import StoreError
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import ReindexRequest

    try:
        with connect(common.start(), write=True) as service:
            done = service.call(ReindexRequest())
    except StoreError as error:
        terminal.warn(str(error))
        return
    for warning in done.warnings:
        terminal.warn(warning)
    if done.events_without_files:
        terminal.warn(f"{done.events_without_files:,} events have neither a picture nor a clip here")
    if done.events_restored:
        terminal.note(
            f"{done.events_restored:,} events that the backup lacked were taken in from their files."
        )


def copy_store(
    source: Annotated[
        Path | None,
        Option("--from", metavar="FILE", readable=False, help="A backup, in place of the folder's store."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy the SQLite store into an empty PostgreSQL database, and verify it."""
    from contextlib import closing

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
    terminal.show(terminal.line(f"Copied {total} to {server.name}, and verified each."))
    terminal.show(terminal.line(f"{file} is unchanged, and is not used while GATEPOST_DATABASE_URL is set."))
