"""Full-text search on descriptions and labels: the only queries that are particular to SQLite."""

from collections.abc import Iterable, Sequence

from sqlalchemy import ColumnElement, column, delete, insert, table
from sqlmodel import Session

from agent.store.sieve import Ids, read_ids

EVENT_TEXT = table("event_text", column("rowid"), column("description"), column("labels"))
EVENT_ID = EVENT_TEXT.c.rowid


def index_event(session: Session, event_id: int, description: str, labels: Iterable[str]) -> None:
    unindex_event(session, event_id)
    row = {"rowid": event_id, "description": description, "labels": " ".join(sorted(set(labels)))}
    session.exec(insert(EVENT_TEXT).values(row))


def unindex_event(session: Session, event_id: int) -> None:
    session.exec(delete(EVENT_TEXT).where(EVENT_TEXT.c.rowid == event_id))


def with_any(session: Session, words: Sequence[str]) -> Ids:
    return read_ids(session, EVENT_ID, _has_any(words))


def _has_any(words: Sequence[str]) -> ColumnElement[bool]:
    # Within double quotes, FTS5 reads nothing as an operator.
    quoted = ('"' + word.replace('"', '""') + '"' for word in words)
    return column("event_text").match(" OR ".join(quoted))
