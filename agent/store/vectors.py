"""Embeddings of pictures: storing them, and finding those most like a query in bounded memory."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement
from sqlmodel import Session, col, delete, select

from agent.store.backend import is_postgres
from agent.store.sieve import Ids
from agent.store.sketches import shortlist, sketched_until
from agent.store.tables import EmbeddingRow, PictureRow

VECTOR_TYPE = np.dtype("<f4")
SCAN_ROWS = 2048
SHORTLISTED = 6
"""Pictures that are read whole, for each event that is wanted."""


@dataclass(frozen=True, slots=True, order=True)
class Likeness:
    cosine: float
    event_id: int
    picture_id: int
    track_id: int | None


def put_vectors(
    session: Session, picture_ids: Sequence[int], model: str, vectors: NDArray[np.float32]
) -> None:
    earlier = col(EmbeddingRow.picture_id).in_(picture_ids) & (col(EmbeddingRow.model) == model)
    session.exec(delete(EmbeddingRow).where(earlier))
    session.add_all(
        EmbeddingRow(picture_id=picture_id, model=model, vector=vector.astype(VECTOR_TYPE).tobytes())
        for picture_id, vector in zip(picture_ids, vectors, strict=True)
    )


def has_vectors(session: Session) -> bool:
    return session.exec(select(EmbeddingRow.id).limit(1)).first() is not None


def most_alike(
    session: Session, model: str, query: NDArray[np.float32], allowed: Ids | None, num_events: int
) -> list[Likeness]:
    """Pictures of `allowed` events, the best first. A few sketches may err, but every cosine is exact."""
    size, key = SHORTLISTED * num_events, col(EmbeddingRow.id)
    if allowed is not None and len(allowed) <= num_events:
        return sorted(of_events(session, model, query, allowed.tolist()), reverse=True)
    if is_postgres(session):
        return _in_pgvector(session, model, query, None if allowed is None else allowed.tolist(), size)
    found = list(_scan(session, model, query, key.in_(shortlist(session, model, query, allowed, size))))
    for each in _scan(session, model, query, key > sketched_until(session, model), allowed):
        found.append(each)
        if len(found) > 3 * size:
            found = sorted(found, reverse=True)[:size]
    return sorted(found, reverse=True)[:size]


def of_events(
    session: Session, model: str, query: NDArray[np.float32], event_ids: Collection[int]
) -> Iterator[Likeness]:
    if is_postgres(session):
        return iter(_in_pgvector(session, model, query, list(event_ids), None))
    return _scan(session, model, query, col(PictureRow.event_id).in_(event_ids))


def _in_pgvector(
    session: Session, model: str, query: NDArray[np.float32], event_ids: list[int] | None, limit: int | None
) -> list[Likeness]:
    from agent.store.postgres.nearest import nearest

    return [Likeness(*row) for row in nearest(session, model, query, event_ids, limit)]


def _scan(
    session: Session,
    model: str,
    query: NDArray[np.float32],
    among: ColumnElement[bool],
    allowed: Ids | None = None,
) -> Iterator[Likeness]:
    rows = session.connection().execute(
        select(EmbeddingRow.vector, PictureRow.event_id, PictureRow.id, PictureRow.track_id)
        .join(PictureRow)
        .where(EmbeddingRow.model == model, among)
        .execution_options(yield_per=SCAN_ROWS)
    )
    for chunk in rows.partitions():
        vectors = np.frombuffer(b"".join(row[0] for row in chunk), VECTOR_TYPE).reshape(len(chunk), -1)
        passes = np.full(len(chunk), True) if allowed is None else np.isin([row[1] for row in chunk], allowed)
        for cosine, row, is_allowed in zip((vectors @ query).tolist(), chunk, passes, strict=True):
            if is_allowed:
                yield Likeness(cosine, *row[1:])
