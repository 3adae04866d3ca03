"""Copies a whole database between SQLite and PostgreSQL, and verifies the copy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any, cast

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


def copy_to_postgres(file: Path, server: PostgresBackend, on_table: OnTable) -> dict[str, int]:
    """Copies a SQLite file into an empty database, in one transaction. Returns each table's row count."""
    source = SqliteBackend(file)
    with ExitStack() as held:
        if (revision := source.revision()) is None:
            raise StoreError(f"there is no store to copy in {source.name}")
        held.callback(FolderLock(server.folder).release)
        if revision != backend.latest_revision():
            raise StoreError(
                f"{source.name} is in an older format: use gatepost restore, which brings it up to date"
            )
        source.check_integrity()
        with server.creating() as target, source.reading() as original:
            return _copy(original, target, Row.metadata.sorted_tables, on_table)


def copy_to_sqlite(source: DatabaseBackend, file: Path) -> None:
    """Copies a consistent state to a new SQLite file, at the source's own revision, even an older one."""
    with source.reading() as original:
        if (revision := backend.read_revision(original, source.name)) is None:
            raise StoreError(f"there is no store to copy in {source.name}")
        with SqliteBackend(file).creating(revision) as target:
            _copy(original, target, _tables_of(original, target), lambda _: None)


def _tables_of(server: Connection, file: Connection) -> list[Table]:
    """Reflects the tables from the two databases, because the code describes only the newest revision."""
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
    # Only SQLite has the binary index, and `serve` rebuilds it from the embeddings.
    copied_tables = [table for table in tables if table.name != "sketches"]
    for table in reversed(copied_tables):
        target.execute(table.delete())  # The migrations have inserted a database id and the default rules.
    counts = {}
    for table in (*copied_tables, EVENT_TEXT):
        on_table(table.name)
        for rows in _batches(source, table):
            _insert(target, table, rows)
        if is_postgres(target):
            target.exec_driver_sql(f"ANALYZE {table.name}")
        counts[table.name] = _verify(source, target, table)
    for table in copied_tables:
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
    """Yields the rows in order of id, with their values as SQLite stores them."""
    [key] = table.primary_key
    first = select(*map(_as_stored, table.c)).order_by(key).limit(BATCH_ROWS)
    position, query = list(table.c.keys()).index(key.name), first
    while rows := connection.execute(query).all():
        yield [tuple(without_nul(each) if isinstance(each, str) else each for each in row) for row in rows]
        query = first.where(key > rows[-1][position])


def _as_stored(column: Column[Any]) -> Any:
    if isinstance(column.type, JSON):
        return column.cast(Text)
    return type_coerce(column, BigInteger) if isinstance(column.type, UtcMicroseconds) else column


def _insert(connection: Connection, table: Table, rows: Rows) -> None:
    if table is EVENT_TEXT:
        add_texts(connection, rows)
    elif is_postgres(connection):
        _copy_rows(connection, table, rows)
    else:
        names, marks = ", ".join(f'"{each.name}"' for each in table.c), ", ".join("?" * len(table.c))
        connection.exec_driver_sql(f"INSERT INTO {table.name} ({names}) VALUES ({marks})", rows)


def _last_id(connection: Connection, table: Table) -> int:
    """Returns the highest id ever used. Its row may have been deleted, but the id must not be reused."""
    if is_postgres(connection):
        read = text("SELECT pg_sequence_last_value(CAST(pg_get_serial_sequence(:name, 'id') AS regclass))")
    else:
        read = text("SELECT seq FROM sqlite_sequence WHERE name = :name")
    return connection.execute(read, {"name": table.name}).scalar() or 0


def _set_last_id(connection: Connection, table: Table, last: int) -> None:
    if is_postgres(connection):
        write = text("SELECT setval(pg_get_serial_sequence(:name, 'id'), :value, :is_used)")
        connection.execute(write, {"name": table.name, "value": max(last, 1), "is_used": last > 0})
    else:
        values = {"name": table.name, "last": last}
        connection.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
        connection.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :last)"), values)


def _copy_rows(connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
    """Inserts rows with a binary COPY. The values are as SQLite stores them, in column order."""
    dialect, pg = connection.dialect, cast(PgConnection, connection.connection.driver_connection)
    names = ", ".join(dialect.identifier_preparer.quote(each.name) for each in table.c)
    vectors = [n for n, each in enumerate(table.c) if isinstance(each.type.dialect_impl(dialect), PgVector)]
    statement = f"COPY {table.name} ({names}) FROM STDIN (FORMAT BINARY)"
    with pg.cursor() as cursor, cursor.copy(statement.encode()) as copy:
        copy.set_types([_wire_type(connection, each) for each in table.c])
        for row in map(list, rows):
            for position in vectors:
                row[position] = to_wire(row[position])
            copy.write_row(row)


def _wire_type(connection: Connection, column: Column[Any]) -> str:
    for kind, name in ((JSON, "text"), (Boolean, "bool"), (Float, "float8")):
        if isinstance(column.type, kind):
            return name
    return _WIRE_TYPES[column.type.compile(connection.dialect)]
