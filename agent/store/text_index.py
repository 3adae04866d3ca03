"""Full-text search on descriptions and labels: the only queries that are particular to SQLite."""

from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import ColumnElement, column, delete, func, insert, select, table
from sqlmodel import Session

EVENT_TEXT = table("event_text", column("rowid"), column("description"), column("labels"), column("rank"))
EVENT_ID = EVENT_TEXT.c.rowid


def index_event(session: Session, event_id: int, description: str, labels: Iterable[str]) -> None:
    unindex_event(session, event_id)
    row = {"rowid": event_id, "description": description, "labels": " ".join(sorted(set(labels)))}
    session.exec(insert(EVENT_TEXT).values(row))


def unindex_event(session: Session, event_id: int) -> None:
    session.exec(delete(EVENT_TEXT).where(EVENT_TEXT.c.rowid == event_id))


def best_with_any(session: Session, words: Sequence[str], limit: int) -> list[int]:
    query = select(EVENT_ID).where(_has_any(words)).order_by(EVENT_TEXT.c.rank, EVENT_ID.desc()).limit(limit)
    return list(session.scalars(query))


def count_with_any(session: Session, words: Sequence[str]) -> int:
    return session.scalar(select(func.count()).select_from(EVENT_TEXT).where(_has_any(words))) or 0


def those_with_any(session: Session, words: Sequence[str], event_ids: Collection[int]) -> set[int]:
    return set(session.scalars(select(EVENT_ID).where(_has_any(words), EVENT_ID.in_(event_ids))))


def _has_any(words: Sequence[str]) -> ColumnElement[bool]:
    # Within double quotes, FTS5 reads nothing as an operator.
    quoted = ('"' + word.replace('"', '""') + '"' for word in words)
    return column("event_text").match(" OR ".join(quoted))
