"""Embeddings of pictures: storing them, and comparing them all with a query in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from sqlmodel import Session, col, delete, select

from agent.store.tables import EmbeddingRow, PictureRow

VECTOR_TYPE = np.dtype("<f4")
SCAN_ROWS = 2048


@dataclass(frozen=True, slots=True, order=True)
class Likeness:
    cosine: float
    event_id: int
    picture_id: int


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


def best_of_each_event(session: Session, model: str, query: NDArray[np.float32]) -> Iterator[Likeness]:
    """For every event that `model` has embedded, its picture that is most like `query`."""
    for _, pictures in groupby(_scan(session, model, query), key=lambda row: row[1]):
        yield Likeness(*max(pictures))


def _scan(session: Session, model: str, query: NDArray[np.float32]) -> Iterator[tuple[float, int, int]]:
    rows = session.connection().execute(
        select(PictureRow.event_id, PictureRow.id, EmbeddingRow.vector)
        .join(EmbeddingRow)
        .where(EmbeddingRow.model == model)
        .order_by(col(PictureRow.event_id))
        .execution_options(yield_per=SCAN_ROWS)
    )
    for chunk in rows.partitions():
        event_ids, picture_ids, blobs = zip(*chunk, strict=True)
        vectors = np.frombuffer(b"".join(blobs), VECTOR_TYPE).reshape(len(chunk), -1)
        yield from zip((vectors @ query).tolist(), event_ids, picture_ids, strict=True)
