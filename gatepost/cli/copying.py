"""The command that moves a store from SQLite to PostgreSQL."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError


def copy_store(
    source: Annotated[
        Path | None,
        Option("--from", metavar="FILE", readable=False, help="A backup, in place of the folder's store."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy the SQLite store into an empty PostgreSQL database, and verify it."""
    from contextlib import closing

    from agent.errors import FolderBusy
    from agent.store.database import DATABASE_NAME, postgres_at

    settings = common.start()
    if not settings.database_url:
        raise CommandError("set GATEPOST_DATABASE_URL to the empty PostgreSQL database to copy into")
    file = (source or settings.data / DATABASE_NAME).absolute()
    with closing(postgres_at(settings.database_url.get_secret_value(), settings.data)) as server:
        from agent.store.postgres.copying import copy_to_postgres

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
