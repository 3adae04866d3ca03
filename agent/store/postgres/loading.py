"""Filling PostgreSQL's tables in bulk, and its counters of ids."""

from collections.abc import Sequence
from typing import Any, cast

from sqlalchemy import JSON, Boolean, Column, Connection, Float, Table, text

from agent.store.postgres.address import Link
from agent.store.vector_column import PgVector, to_wire

# In a binary COPY, JSON looks like text, and a vector's wire form passes as bytes.
_WIRE_TYPES = {"BIGINT": "int8", "INTEGER": "int4", "BYTEA": "bytea", "VECTOR": "bytea", "VARCHAR": "text"}


def load_rows(connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
    """The values are as SQLite holds them, in the order of the table's columns."""
    dialect, link = connection.dialect, cast(Link, connection.connection.driver_connection)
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
