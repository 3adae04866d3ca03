"""Copies a whole database between SQLite and PostgreSQL, and verifies the copy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any
from typing import cast as typing_cast

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Float,
    Integer,
    MetaData,
    Table,
    Text,
    cast,
    select,
    text,
    type_coerce,
)

from agent.db import backend
from agent.db.backend import DatabaseBackend, FolderLock, is_postgres, without_nul
from agent.db.filters import EVENT_TEXT, add_texts
from agent.db.postgres.backend import PgConnection, PostgresBackend
from agent.db.sqlite import SqliteBackend
from agent.db.tables import VECTOR, PgVector, Row, UtcMicroseconds, to_wire
from agent.errors import StoreError

BATCH_ROWS = 250

Rows = list[tuple[Any, ...]]
OnTable = Callable[[str], None]

# In a binary COPY, JSON looks like text, and a vector's wire form passes as bytes.
_WIRE_TYPES = {"BIGINT": "int8", "INTEGER": "int4", "BYTEA": "bytea", "VECTOR": "bytea", "VARCHAR": "text"}

# MERGED
# Copies a whole store between SQLite and PostgreSQL, and reads it back to prove the copy.


def copy_to_postgres(file: Path, server: PostgresBackend, on_table: OnTable) -> dict[str, int]:
    """All or nothing, into an empty database. `file` is only read. Returns each table's number of rows."""
    source = SqliteBackend(file)
    with ExitStack() as held:
        if (revision := source.revision()) is None:
            raise StoreError(f"there is no store to copy in {source.name}")
        held.callback(FolderLock(server.folder).release)
        if revision != backend.known_revisions()[-1]:
            raise StoreError(
                f"{source.name} is in an older format: use gatepost restore, which brings it up to date"
            )
        source.check_integrity()
        with server.creating() as target, source.reading() as original:
            return _copy(original, target, Row.metadata.sorted_tables, on_table)


def copy_to_sqlite(source: DatabaseBackend, file: Path) -> None:
    """Of one moment, and in the source's own format, which may be an older one. `file` must not exist."""
    with source.reading() as original:
        if (revision := backend.read_revision(original, source.name)) is None:
            raise StoreError(f"there is no store to copy in {source.name}")
        with SqliteBackend(file).creating(revision) as target:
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
    first = select(*map(_as_stored, table.c)).order_by(key).limit(BATCH_ROWS)
    place, query = list(table.c.keys()).index(key.name), first
    while rows := connection.execute(query).all():
        yield [tuple(without_nul(each) if isinstance(each, str) else each for each in row) for row in rows]
        query = first.where(key > rows[-1][place])


def _as_stored(column: Column[Any]) -> Any:
    if isinstance(column.type, JSON):
        return cast(column, Text)
    return type_coerce(column, BigInteger) if isinstance(column.type, UtcMicroseconds) else column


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


# MERGED
# Filling PostgreSQL's tables in bulk, and its counters of ids.


def load_rows(connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
    """The values are as SQLite holds them, in the order of the table's columns."""
    dialect, link = connection.dialect, typing_cast(PgConnection, connection.connection.driver_connection)
    names = ", ".join(dialect.identifier_preparer.quote(each.name) for each in table.c)
    vectors = [n for n, each in enumerate(table.c) if isinstance(each.type.dialect_impl(dialect), PgVector)]
    statement = f"COPY {table.name} ({names}) FROM STDIN (FORMAT BINARY)"
    with link.cursor() as cursor, cursor.copy(statement.encode()) as copy:
        copy.set_types([_wire_type(connection, each) for each in table.c])
        for row in map(list, rows):
            for place in vectors:
                row[place] = to_wire(row[place])
            copy.write_row(row)


def last_id(connection: Connection, table: Table) -> int:
    """The highest that was ever given out, or 0."""
    read = text("SELECT pg_sequence_last_value(CAST(pg_get_serial_sequence(:name, 'id') AS regclass))")
    return connection.execute(read, {"name": table.name}).scalar() or 0


def set_last_id(connection: Connection, table: Table, last: int) -> None:
    write = text("SELECT setval(pg_get_serial_sequence(:name, 'id'), :value, :is_used)")
    connection.execute(write, {"name": table.name, "value": max(last, 1), "is_used": last > 0})


def _wire_type(connection: Connection, column: Column[Any]) -> str:
    for kind, name in ((JSON, "text"), (Boolean, "bool"), (Float, "float8")):
        if isinstance(column.type, kind):
            return name
    return _WIRE_TYPES[column.type.compile(connection.dialect)]
