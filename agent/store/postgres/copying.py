"""Copies a whole store between SQLite and PostgreSQL, and reads it back to prove the copy."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    Connection,
    Integer,
    MetaData,
    Table,
    Text,
    cast,
    select,
    text,
    type_coerce,
)

from agent.errors import StoreError
from agent.store import schema
from agent.store.backend import Backend, is_postgres, without_nul
from agent.store.lock import FolderLock
from agent.store.postgres.loading import last_id, load_rows, set_last_id
from agent.store.postgres.server import PostgresServer
from agent.store.sqlite import SqliteFile
from agent.store.tables import Instant, Row
from agent.store.text_index import EVENT_TEXT, add_texts
from agent.store.vector_column import VECTOR

ROWS_AT_ONCE = 250

Rows = list[tuple[Any, ...]]
OnTable = Callable[[str], None]


def copy_to_postgres(file: Path, server: PostgresServer, on_table: OnTable) -> dict[str, int]:
    """All or nothing, into an empty database. `file` is only read. Returns each table's number of rows."""
    source = SqliteFile(file)
    with ExitStack() as held:
        if (revision := source.revision()) is None:
            raise StoreError(f"there is no store to copy in {source.name}")
        held.callback(FolderLock(server.folder).release)
        if revision != schema.known_revisions()[-1]:
            raise StoreError(
                f"{source.name} is in an older format: use gatepost restore, which brings it up to date"
            )
        source.refuse_damage()
        with server.founding() as target, source.reading() as original:
            return _copy(original, target, Row.metadata.sorted_tables, on_table)


def copy_to_sqlite(source: Backend, file: Path) -> None:
    """Of one moment, and in the source's own format, which may be an older one. `file` must not exist."""
    with source.reading() as original:
        if (revision := schema.read_revision(original, source.name)) is None:
            raise StoreError(f"there is no store to copy in {source.name}")
        with SqliteFile(file).founding(revision) as target:
            _copy(original, target, _tables_of(original, target), lambda _: None)


def _tables_of(server: Connection, file: Connection) -> list[Table]:
    """As they are in these two databases, since the code describes only the newest format."""
    found = MetaData()
    found.reflect(file, only=lambda name, _: not name.startswith((EVENT_TEXT.name, "alembic_")))
    listing = "SELECT table_name, column_name FROM information_schema.columns WHERE udt_name = 'vector'"
    vectors = set(map(tuple, server.exec_driver_sql(listing)))
    for table in found.tables.values():
        for column in table.c:
            if (table.name, column.name) in vectors:
                column.type = VECTOR
            elif isinstance(column.type, Integer):
                column.type = BigInteger()
    return found.sorted_tables


def _copy(source: Connection, target: Connection, tables: list[Table], on_table: OnTable) -> dict[str, int]:
    # Only SQLite has sketches, and `serve` makes them again from the embeddings.
    counted = [table for table in tables if table.name != "sketches"]
    for table in reversed(counted):
        target.execute(table.delete())  # The migrations put in a store's id, and its first rules.
    counts = {}
    for table in (*counted, EVENT_TEXT):
        on_table(table.name)
        for rows in _batches(source, table):
            _insert(target, table, rows)
        if is_postgres(target):
            target.exec_driver_sql(f"ANALYZE {table.name}")
        counts[table.name] = _verify(source, target, table)
    for table in counted:
        _set_last_id(target, table, last := _last_id(source, table))
        if _last_id(target, table) != last:
            raise StoreError(f"the copy would give out other ids for {table.name}, so it was not kept")
    return counts


def _verify(source: Connection, target: Connection, table: Table) -> int:
    count = 0
    for original, copied in zip_longest(_batches(source, table), _batches(target, table)):
        if original != copied:
            raise StoreError(f"the copy of {table.name} differs after {count:,} rows, so it was not kept")
        count += len(original)
    return count


def _batches(connection: Connection, table: Table) -> Iterator[Rows]:
    """In the order of their ids, with the values that SQLite holds."""
    [key] = table.primary_key
    first = select(*map(_as_stored, table.c)).order_by(key).limit(ROWS_AT_ONCE)
    place, query = list(table.c.keys()).index(key.name), first
    while rows := connection.execute(query).all():
        yield [tuple(without_nul(each) if isinstance(each, str) else each for each in row) for row in rows]
        query = first.where(key > rows[-1][place])


def _as_stored(column: Column[Any]) -> Any:
    if isinstance(column.type, JSON):
        return cast(column, Text)
    return type_coerce(column, BigInteger) if isinstance(column.type, Instant) else column


def _insert(connection: Connection, table: Table, rows: Rows) -> None:
    if table is EVENT_TEXT:
        add_texts(connection, rows)
    elif is_postgres(connection):
        load_rows(connection, table, rows)
    else:
        names, marks = ", ".join(f'"{each.name}"' for each in table.c), ", ".join("?" * len(table.c))
        connection.exec_driver_sql(f"INSERT INTO {table.name} ({names}) VALUES ({marks})", rows)


def _last_id(connection: Connection, table: Table) -> int:
    """It may be that of a row that has been removed, and must not be given out again."""
    if is_postgres(connection):
        return last_id(connection, table)
    read = text("SELECT seq FROM sqlite_sequence WHERE name = :name")
    return connection.execute(read, {"name": table.name}).scalar() or 0


def _set_last_id(connection: Connection, table: Table, last: int) -> None:
    if is_postgres(connection):
        set_last_id(connection, table, last)
    else:
        values = {"name": table.name, "last": last}
        connection.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
        connection.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :last)"), values)
