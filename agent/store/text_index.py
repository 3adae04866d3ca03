"""Full-text search on descriptions and labels, which each database does in its own way."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import BigInteger, Column, ColumnElement, Connection, MetaData, String, Table, column
from sqlmodel import Session, delete, insert

from agent.store.backend import is_postgres
from agent.store.sieve import Ids, read_ids

EVENT_TEXT = Table(
    "event_text",
    MetaData(),
    Column("rowid", BigInteger, primary_key=True),
    Column("description", String),
    Column("labels", String),
)
EVENT_ID = EVENT_TEXT.c.rowid


def index_event(session: Session, event_id: int, description: str, labels: Iterable[str]) -> None:
    unindex_event(session, event_id)
    add_texts(session.connection(), [(event_id, description, " ".join(sorted(set(labels))))])


def add_texts(connection: Connection, rows: Sequence[Sequence[Any]]) -> None:
    """Each is an event's id, its description and its labels."""
    if is_postgres(connection):
        from agent.store.postgres import text

        text.add_texts(connection, rows)
    else:
        connection.execute(insert(EVENT_TEXT), [dict(zip(EVENT_TEXT.c.keys(), r, strict=True)) for r in rows])


def unindex_event(session: Session, event_id: int) -> None:
    session.exec(delete(EVENT_TEXT).where(EVENT_TEXT.c.rowid == event_id))


def drop_deleted_words(session: Session) -> None:
    """Rewrites SQLite's index, which otherwise only marks the words of a deleted text as gone."""
    if not is_postgres(session):
        session.connection().exec_driver_sql("INSERT INTO event_text(event_text) VALUES ('optimize')")


def with_any(session: Session, words: Sequence[str]) -> Ids:
    if is_postgres(session):
        from agent.store.postgres import text

        return read_ids(session, EVENT_ID, text.has_any(words))
    return read_ids(session, EVENT_ID, _has_any(words))


def _has_any(words: Sequence[str]) -> ColumnElement[bool]:
    # Within double quotes, FTS5 reads nothing as an operator.
    quoted = ('"' + word.replace('"', '""') + '"' for word in words)
    return column("event_text").match(" OR ".join(quoted))
