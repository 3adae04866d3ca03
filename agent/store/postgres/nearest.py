"""Comparing embeddings inside PostgreSQL, with pgvector.

The scan is exact. An approximate index picks its candidates before a filter sees them, and so would miss the
matches of one camera or one night.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import BigInteger, ColumnElement, Float, cast, func, literal
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.types import NullType
from sqlmodel import Session, col, select

from agent.store.tables import EmbeddingRow, PictureRow
from agent.store.vector_column import PgVector


def nearest(
    session: Session,
    model: str,
    query: NDArray[np.float32],
    event_ids: Sequence[int] | None,
    limit: int | None,
) -> list[tuple[float, int, int, int | None]]:
    """The cosine, event, id and track of the pictures of those events, or of all; the best first."""
    wanted = cast(literal(query.astype("<f4").tobytes(), PgVector()), PgVector())
    # The vectors are of unit length, and this operator gives minus their inner product.
    distance = col(EmbeddingRow.vector).op("<#>", return_type=Float)(wanted).label("distance")
    rows = (
        select(distance, PictureRow.event_id, PictureRow.id, PictureRow.track_id)
        .select_from(EmbeddingRow)
        .join(PictureRow)
        .where(EmbeddingRow.model == model, *([] if event_ids is None else [_is_among(event_ids)]))
        .order_by(distance, col(PictureRow.event_id).desc(), col(PictureRow.id).desc())
        .limit(limit)
    )
    return [(-away, event, picture, track) for away, event, picture, track in session.exec(rows)]


def _is_among(event_ids: Sequence[int]) -> ColumnElement[bool]:
    """They go as one array, since a statement takes at most 65,535 parameters."""
    array: ColumnElement[Any] = literal(f"{{{','.join(map(str, event_ids))}}}", NullType())
    return col(PictureRow.event_id).in_(select(func.unnest(cast(array, ARRAY(BigInteger)))))
