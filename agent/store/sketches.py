"""A 32nd of the embeddings, from which a search picks the few that are worth reading whole.

A block holds the mean of its vectors, and for each vector the signs of its rotated difference from that mean,
with one scale (as in RaBitQ). Nothing is trained, so a block never goes out of date but by losing a vector.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlmodel import Session, col, func, select, update

from agent.store.backend import is_postgres
from agent.store.sieve import Ids
from agent.store.tables import EmbeddingRow, PictureRow, SketchRow

Floats = NDArray[np.float32]

BLOCK = 1024
MOST_AT_ONCE = 8
"""Blocks in one transaction, which a new event may be waiting for."""
_QUERY_BITS = 3


def tidy_sketches(session: Session) -> bool:
    """Sketches what has piled up, and forgets what was removed. True if there is more to do."""
    if is_postgres(session):
        return False  # There, pgvector reads the embeddings themselves.
    stale = session.exec(select(SketchRow).where(col(SketchRow.is_stale)).limit(MOST_AT_ONCE)).all()
    for row in stale:
        session.delete(row)
        _add_block(session, row.model, col(EmbeddingRow.id).between(row.first_id, row.last_id), 1)
    model = session.exec(select(EmbeddingRow.model).order_by(col(EmbeddingRow.id).desc()).limit(1)).first()
    for _ in range(MOST_AT_ONCE):
        if not (
            model and _add_block(session, model, col(EmbeddingRow.id) > sketched_until(session, model), BLOCK)
        ):
            return len(stale) == MOST_AT_ONCE
    return True


def mark_stale(session: Session, event_id: int) -> None:
    holds = (col(SketchRow.least_event_id) <= event_id) & (col(SketchRow.greatest_event_id) >= event_id)
    session.exec(update(SketchRow).where(holds, ~col(SketchRow.is_stale)).values(is_stale=True))


def sketched_until(session: Session, model: str) -> int:
    """The id after which no embedding is in a block."""
    return session.exec(select(func.max(SketchRow.last_id)).where(SketchRow.model == model)).one() or 0


def shortlist(session: Session, model: str, query: Floats, allowed: Ids | None, size: int) -> list[int]:
    """The ids of the embeddings that seem most like the query, of `allowed` events."""
    ids, scores, least = [np.empty(0, np.int64)], [np.empty(0, np.float32)], -np.inf
    for found, estimates in _estimates(session, model, query, allowed):
        ids.append(found[is_good := estimates > least])
        scores.append(estimates[is_good])
        if sum(map(len, ids)) > 2 * size:
            ids, scores = _best(ids, scores, size)
            least = scores[0].min()
    best: list[int] = _best(ids, scores, size)[0][0].tolist()
    return best


def _best(ids: list[Ids], scores: list[Floats], size: int) -> tuple[list[Ids], list[Floats]]:
    order = np.argsort(-(joined := np.concatenate(scores)))[:size]
    return [np.concatenate(ids)[order]], [joined[order]]


def _estimates(
    session: Session, model: str, query: Floats, allowed: Ids | None
) -> Iterator[tuple[Ids, Floats]]:
    ranges = select(SketchRow.id, SketchRow.least_event_id, SketchRow.greatest_event_id)
    wanted = [
        key
        for key, least, greatest in session.exec(ranges.where(SketchRow.model == model))
        if allowed is None or allowed.searchsorted(least) < allowed.searchsorted(greatest, "right")
    ]
    if not wanted:
        return
    planes, weights = _planes(query)
    blocks = select(SketchRow.count, SketchRow.content).where(col(SketchRow.id).in_(wanted))
    for count, content in session.connection().execute(blocks.execution_options(yield_per=4)):
        block = np.frombuffer(content, _layout(count, len(query)))[0]
        differing = np.bitwise_count(block["signs"] ^ planes).sum(axis=1, dtype=np.uint16)
        agreement = weights @ (np.float32(64 * planes.shape[1]) - 2 * differing)
        ids, estimates = block["ids"], block["mean"] @ query + block["scales"] * agreement
        if allowed is not None:
            events = block["event_ids"]
            passes = allowed[allowed.searchsorted(events).clip(max=len(allowed) - 1)] == events
            ids, estimates = ids[passes], estimates[passes]
        yield ids, estimates


def _planes(query: Floats) -> tuple[NDArray[np.uint64], Floats]:
    """The query as a weighted sum of rows of signs, so that counting bits gives its products."""
    left, planes, weights = _rotated(query[None]), [], []
    for _ in range(_QUERY_BITS):
        planes.append(_signs(left))
        weights.append(np.abs(left).mean())
        left = left - np.where(left > 0, weights[-1], -weights[-1])
    return np.stack(planes), np.array(weights, np.float32)


def _add_block(session: Session, model: str, among: Any, least: int) -> bool:
    chosen = (among, col(EmbeddingRow.model) == model)
    if session.exec(select(EmbeddingRow.id).where(*chosen).offset(least - 1).limit(1)).first() is None:
        return False
    rows = select(EmbeddingRow.id, PictureRow.event_id, EmbeddingRow.vector).join(PictureRow).where(*chosen)
    ids, event_ids, blobs = zip(*session.exec(rows.order_by(col(EmbeddingRow.id)).limit(BLOCK)), strict=True)
    vectors = np.frombuffer(b"".join(blobs), "<f4").reshape(len(ids), -1)
    rest = _rotated(vectors - (mean := vectors.mean(axis=0)))
    scales = np.square(rest).sum(axis=1) / np.abs(rest).sum(axis=1).clip(1e-9)
    content = np.array((ids, event_ids, _signs(rest), scales, mean), _layout(*vectors.shape)).tobytes()
    session.add(
        SketchRow(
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


def _layout(count: int, width: int) -> np.dtype[Any]:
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
    """A fixed rotation (flips, then a Hartley transform), which spreads the few large numbers over all."""
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 64)))
    flips = np.frombuffer(hashlib.shake_128(b"gatepost sketches").digest(rows.shape[1]), np.uint8) & 1
    spectrum = np.fft.fft(np.where(flips, -rows, rows), norm="ortho")
    return np.asarray(spectrum.real - spectrum.imag, np.float32)


def _signs(rows: Floats) -> NDArray[np.uint64]:
    """[words, rows]"""
    return np.packbits(rows > 0, axis=1).view("<u8").T
