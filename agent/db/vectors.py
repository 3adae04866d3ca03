"""Stores image embeddings, and finds those nearest to a query in bounded memory."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ARRAY, BigInteger, ColumnElement, Float, cast, literal
from sqlalchemy.types import NullType
from sqlmodel import Session, col, delete, func, select, update

from agent.db.backend import is_postgres
from agent.db.filters import Ids
from agent.db.tables import EmbeddingRow, ImageRow, IndexBlockRow, PgVector

VECTOR_TYPE = np.dtype("<f4")
SCAN_ROWS = 2048
CANDIDATES_PER_EVENT = 6
"""How many images get an exact cosine, for each event that a search asks for."""

Floats = NDArray[np.float32]

BLOCK_VECTORS = 1024
"""The embeddings in one block of the binary index, from which a search on SQLite picks its candidates.

A block holds the mean of its vectors. For each vector it holds the signs of its rotated difference from that
mean, and one scale, as in RaBitQ: a 32nd of the size. Nothing is trained, so a block is stale only if it
loses a vector.
"""
MAX_BLOCKS_PER_UPDATE = 8
"""Limits how long one transaction can keep a new event waiting."""
_QUERY_BITS = 3


@dataclass(frozen=True, slots=True, order=True)
class Similarity:
    """How similar one image is to a query."""

    cosine: float
    event_id: int
    image_id: int
    track_id: int | None


def put_vectors(session: Session, image_ids: Sequence[int], model: str, vectors: NDArray[np.float32]) -> None:
    """Stores the images' embeddings, replacing any by the same model."""
    earlier = col(EmbeddingRow.picture_id).in_(image_ids) & (col(EmbeddingRow.model) == model)
    session.exec(delete(EmbeddingRow).where(earlier))
    session.add_all(
        EmbeddingRow(picture_id=image_id, model=model, vector=vector.astype(VECTOR_TYPE).tobytes())
        for image_id, vector in zip(image_ids, vectors, strict=True)
    )


def has_vectors(session: Session) -> bool:
    return session.exec(select(EmbeddingRow.id).limit(1)).first() is not None


def most_similar(
    session: Session, model: str, query: NDArray[np.float32], allowed: Ids | None, num_events: int
) -> list[Similarity]:
    """Returns the most similar images of the `allowed` events, the best first.

    On SQLite the binary index picks the candidates, and may miss a few. Every cosine is exact.
    """
    size, key = CANDIDATES_PER_EVENT * num_events, col(EmbeddingRow.id)
    if allowed is not None and len(allowed) <= num_events:
        return sorted(event_similarities(session, model, query, allowed.tolist()), reverse=True)
    if is_postgres(session):
        return _search_pgvector(session, model, query, None if allowed is None else allowed.tolist(), size)
    found = list(_scan(session, model, query, key.in_(_shortlist(session, model, query, allowed, size))))
    for each in _scan(session, model, query, key > _last_indexed_id(session, model), allowed):
        found.append(each)
        if len(found) > 3 * size:
            found = sorted(found, reverse=True)[:size]
    return sorted(found, reverse=True)[:size]


def event_similarities(
    session: Session, model: str, query: NDArray[np.float32], event_ids: Collection[int]
) -> Iterator[Similarity]:
    """Returns the similarity of every image of these events."""
    if is_postgres(session):
        return iter(_search_pgvector(session, model, query, list(event_ids), None))
    return _scan(session, model, query, col(ImageRow.event_id).in_(event_ids))


def _scan(
    session: Session,
    model: str,
    query: NDArray[np.float32],
    among: ColumnElement[bool],
    allowed: Ids | None = None,
) -> Iterator[Similarity]:
    rows = session.connection().execute(
        select(EmbeddingRow.vector, ImageRow.event_id, ImageRow.id, ImageRow.track_id)
        .join(ImageRow)
        .where(EmbeddingRow.model == model, among)
        .execution_options(yield_per=SCAN_ROWS)
    )
    for chunk in rows.partitions():
        vectors = np.frombuffer(b"".join(row[0] for row in chunk), VECTOR_TYPE).reshape(len(chunk), -1)
        passes = np.full(len(chunk), True) if allowed is None else np.isin([row[1] for row in chunk], allowed)
        for cosine, row, is_allowed in zip((vectors @ query).tolist(), chunk, passes, strict=True):
            if is_allowed:
                yield Similarity(cosine, *row[1:])


def _search_pgvector(
    session: Session,
    model: str,
    query: NDArray[np.float32],
    event_ids: Sequence[int] | None,
    limit: int | None,
) -> list[Similarity]:
    """Compares the images of these events, or of all, inside PostgreSQL. Returns the best first.

    The scan is exact. An approximate index picks its candidates before the filter is applied, and so would
    miss the matches of one camera or one night.
    """
    query_vector = cast(literal(query.astype("<f4").tobytes(), PgVector()), PgVector())
    # The vectors are of unit length, and this operator gives minus their inner product.
    distance = col(EmbeddingRow.vector).op("<#>", return_type=Float)(query_vector).label("distance")
    rows = (
        select(distance, ImageRow.event_id, ImageRow.id, ImageRow.track_id)
        .select_from(EmbeddingRow)
        .join(ImageRow)
        .where(EmbeddingRow.model == model, *([] if event_ids is None else [_is_among(event_ids)]))
        .order_by(distance, col(ImageRow.event_id).desc(), col(ImageRow.id).desc())
        .limit(limit)
    )
    return [Similarity(-negated, event, image, track) for negated, event, image, track in session.exec(rows)]


def _is_among(event_ids: Sequence[int]) -> ColumnElement[bool]:
    """Passes the ids as one array, because a statement takes at most 65,535 parameters."""
    array: ColumnElement[Any] = literal(f"{{{','.join(map(str, event_ids))}}}", NullType())
    return col(ImageRow.event_id).in_(select(func.unnest(cast(array, ARRAY(BigInteger)))))


def update_index(session: Session) -> bool:
    """Indexes new embeddings, and rebuilds stale blocks. Returns True if there is more to do."""
    if is_postgres(session):
        return False  # pgvector scans the embeddings themselves.
    stale = session.exec(
        select(IndexBlockRow).where(col(IndexBlockRow.is_stale)).limit(MAX_BLOCKS_PER_UPDATE)
    ).all()
    for row in stale:
        session.delete(row)
        _add_block(session, row.model, col(EmbeddingRow.id).between(row.first_id, row.last_id), 1)
    model = session.exec(select(EmbeddingRow.model).order_by(col(EmbeddingRow.id).desc()).limit(1)).first()
    for _ in range(MAX_BLOCKS_PER_UPDATE):
        if not (
            model
            and _add_block(
                session, model, col(EmbeddingRow.id) > _last_indexed_id(session, model), BLOCK_VECTORS
            )
        ):
            return len(stale) == MAX_BLOCKS_PER_UPDATE
    return True


def mark_stale(session: Session, event_id: int) -> None:
    """Marks the blocks that may hold this event's embeddings, so that they are rebuilt."""
    holds = (col(IndexBlockRow.least_event_id) <= event_id) & (
        col(IndexBlockRow.greatest_event_id) >= event_id
    )
    session.exec(update(IndexBlockRow).where(holds, ~col(IndexBlockRow.is_stale)).values(is_stale=True))


def _last_indexed_id(session: Session, model: str) -> int:
    """Returns the id of the last embedding that is in a block."""
    return (
        session.exec(select(func.max(IndexBlockRow.last_id)).where(IndexBlockRow.model == model)).one() or 0
    )


def _shortlist(session: Session, model: str, query: Floats, allowed: Ids | None, size: int) -> list[int]:
    """Returns the ids of the `allowed` events' embeddings with the highest estimated similarity."""
    ids, scores, min_score = [np.empty(0, np.int64)], [np.empty(0, np.float32)], -np.inf
    for found, estimates in _estimates(session, model, query, allowed):
        ids.append(found[is_good := estimates > min_score])
        scores.append(estimates[is_good])
        if sum(map(len, ids)) > 2 * size:
            ids, scores = _best(ids, scores, size)
            min_score = scores[0].min()
    best: list[int] = _best(ids, scores, size)[0][0].tolist()
    return best


def _best(ids: list[Ids], scores: list[Floats], size: int) -> tuple[list[Ids], list[Floats]]:
    order = np.argsort(-(joined := np.concatenate(scores)))[:size]
    return [np.concatenate(ids)[order]], [joined[order]]


def _estimates(
    session: Session, model: str, query: Floats, allowed: Ids | None
) -> Iterator[tuple[Ids, Floats]]:
    ranges = select(IndexBlockRow.id, IndexBlockRow.least_event_id, IndexBlockRow.greatest_event_id)
    block_ids = [
        key
        for key, min_id, max_id in session.exec(ranges.where(IndexBlockRow.model == model))
        if allowed is None or allowed.searchsorted(min_id) < allowed.searchsorted(max_id, "right")
    ]
    if not block_ids:
        return
    planes, weights = _planes(query)
    blocks = select(IndexBlockRow.count, IndexBlockRow.content).where(col(IndexBlockRow.id).in_(block_ids))
    for count, content in session.connection().execute(blocks.execution_options(yield_per=4)):
        block = np.frombuffer(content, _block_dtype(count, len(query)))[0]
        differing = np.bitwise_count(block["signs"] ^ planes).sum(axis=1, dtype=np.uint16)
        agreement = weights @ (np.float32(64 * planes.shape[1]) - 2 * differing)
        ids, estimates = block["ids"], block["mean"] @ query + block["scales"] * agreement
        if allowed is not None:
            events = block["event_ids"]
            passes = allowed[allowed.searchsorted(events).clip(max=len(allowed) - 1)] == events
            ids, estimates = ids[passes], estimates[passes]
        yield ids, estimates


def _planes(query: Floats) -> tuple[NDArray[np.uint64], Floats]:
    """Approximates the query as a weighted sum of sign vectors, so that a popcount gives dot products."""
    residual, planes, weights = _rotated(query[None]), [], []
    for _ in range(_QUERY_BITS):
        planes.append(_signs(residual))
        weights.append(np.abs(residual).mean())
        residual = residual - np.where(residual > 0, weights[-1], -weights[-1])
    return np.stack(planes), np.array(weights, np.float32)


def _add_block(session: Session, model: str, among: Any, min_count: int) -> bool:
    """Adds a block of the embeddings that `among` selects. Returns False if there are too few."""
    chosen = (among, col(EmbeddingRow.model) == model)
    if session.exec(select(EmbeddingRow.id).where(*chosen).offset(min_count - 1).limit(1)).first() is None:
        return False
    rows = select(EmbeddingRow.id, ImageRow.event_id, EmbeddingRow.vector).join(ImageRow).where(*chosen)
    ids, event_ids, blobs = zip(
        *session.exec(rows.order_by(col(EmbeddingRow.id)).limit(BLOCK_VECTORS)), strict=True
    )
    vectors = np.frombuffer(b"".join(blobs), "<f4").reshape(len(ids), -1)
    residuals = _rotated(vectors - (mean := vectors.mean(axis=0)))
    scales = np.square(residuals).sum(axis=1) / np.abs(residuals).sum(axis=1).clip(1e-9)
    content = np.array(
        (ids, event_ids, _signs(residuals), scales, mean), _block_dtype(*vectors.shape)
    ).tobytes()
    session.add(
        IndexBlockRow(
            model=model,
            first_id=ids[0],
            last_id=ids[-1],
            least_event_id=min(event_ids),
            greatest_event_id=max(event_ids),
            count=len(ids),
            content=content,
        )
    )
    return True


def _block_dtype(count: int, width: int) -> np.dtype[Any]:
    columns = [("ids", "<i8", (count,)), ("event_ids", "<i8", (count,))]
    return np.dtype(
        [
            *columns,
            ("signs", "<u8", (-(-width // 64), count)),
            ("scales", "<f4", (count,)),
            ("mean", "<f4", (width,)),
        ]
    )


def _rotated(rows: Floats) -> Floats:
    """Applies a fixed rotation (sign flips, then a Hartley transform), which evens out large components."""
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 64)))
    flips = np.frombuffer(hashlib.shake_128(b"gatepost sketches").digest(rows.shape[1]), np.uint8) & 1
    spectrum = np.fft.fft(np.where(flips, -rows, rows), norm="ortho")
    return np.asarray(spectrum.real - spectrum.imag, np.float32)


def _signs(rows: Floats) -> NDArray[np.uint64]:
    """Packs the rows' signs into an array of shape [words, rows]."""
    return np.packbits(rows > 0, axis=1).view("<u8").T
