"""Runs a search against the store."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from sqlmodel import Session, col, func, select

from agent.jobs.executor import Embeddings, Executor, Priority
from agent.jobs.queue import backlog
from agent.search.ranking import TermHits, fuse, word_scores
from agent.search.terms import search_terms
from agent.store import text_index
from agent.store.database import Database
from agent.store.events import snapshot
from agent.store.sieve import Ids, Sieve
from agent.store.tables import EventRow, JobKind, PictureRow, TrackRow
from agent.store.vectors import Likeness, has_vectors, most_alike, of_events
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MIN_CANDIDATES = 200
MAX_RESULTS = 1000


@dataclass(frozen=True, slots=True)
class Hit:
    event_id: int
    at: datetime
    """Of the picture that matched best."""
    crop_id: int | None = None
    """The crop that matched best, which may be that picture."""


@dataclass(frozen=True, slots=True)
class Found:
    hits: list[Hit]
    warnings: list[str]


def search(database: Database, executor: Executor, text: str, sieve: Sieve, limit: int) -> Found:
    limit = min(limit, MAX_RESULTS)
    num_candidates, terms = max(limit, MIN_CANDIDATES), search_terms(text)
    query, warnings = _embed(database, executor, text)
    with database.read() as session:
        allowed = sieve.passing_ids(session)
        num_events = session.exec(select(func.count()).select_from(EventRow)).one()
        hits = [_term_hits(session, term, allowed) for term in terms] if num_events else []
        ids, shares = word_scores(hits, num_events)
        worded = ids[np.lexsort((ids, shares))[-num_candidates:]].tolist()
        likeness = _best_pictures(session, query, allowed, worded, num_candidates) if query else {}
        if query and not likeness and (allowed is None or len(allowed)):
            warnings.append(
                f"only descriptions and labels were searched: no picture was indexed with {query.model}"
            )
        kept = np.isin(ids, [*worded, *likeness])
        by_words = dict(zip(ids[kept].tolist(), shares[kept].tolist(), strict=True))
        order = fuse({event_id: best.cosine for event_id, best in likeness.items()}, by_words)
        words = [word for term in terms for word in term]
        pictures = of_events(session, query.model, query.vectors[0], order[:limit]) if query else ()
        crops = {each.event_id: each.picture_id for each in sorted(pictures) if each.track_id}
        moments = {each: _moment(session, each, likeness.get(each), words) for each in order[:limit]}
        return Found([Hit(each, at, crops.get(each)) for each, at in moments.items()], warnings)


def _embed(database: Database, executor: Executor, text: str) -> tuple[Embeddings | None, list[str]]:
    """The model is not loaded unless there is a picture to compare with."""
    with database.read() as session:
        owed, worthwhile = backlog(session, [JobKind.EMBED]), has_vectors(session)
    warnings = []
    if num_owed := owed.pending + owed.failed:
        warnings.append(f"events that can be found only by their words so far: {num_owed:,}")
    try:
        return executor.embed_text(text, Priority.PERSON_WAITING) if worthwhile else None, warnings
    except ModelError as error:
        log.warning("Searching by words alone: %s", error)
        return None, [f"only descriptions and labels were searched: {error}"]


def _best_pictures(
    session: Session, query: Embeddings, allowed: Ids | None, wanted: Sequence[int], limit: int
) -> dict[int, Likeness]:
    """Of the `limit` events that look most like the query, and of the `wanted` ones however they look."""
    best: dict[int, Likeness] = {}
    for each in most_alike(session, query.model, query.vectors[0], allowed, limit):
        if len(best) < limit:
            best.setdefault(each.event_id, each)
    others = of_events(session, query.model, query.vectors[0], [each for each in wanted if each not in best])
    return best | {each.event_id: each for each in sorted(others)}


def _term_hits(session: Session, words: Sequence[str], allowed: Ids | None) -> TermHits:
    ids = text_index.with_any(session, words)
    return TermHits(len(ids), ids if allowed is None else ids[np.isin(ids, allowed)])


def _moment(session: Session, event_id: int, likeness: Likeness | None, words: Sequence[str]) -> datetime:
    """With no likeness, it is the clearest view of a track that the search names, or else the snapshot."""
    if likeness:
        return session.get_one(PictureRow, likeness.picture_id).taken_at
    crops = (
        select(PictureRow)
        .join(TrackRow)
        .where(PictureRow.event_id == event_id, col(TrackRow.label).in_(words))
    )
    crop = session.exec(crops.order_by(col(PictureRow.rank), col(PictureRow.id))).first()
    picture = crop or snapshot(session, event_id)
    return picture.taken_at if picture else session.get_one(EventRow, event_id).start_at
