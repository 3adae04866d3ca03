"""Runs a search against the store."""

import heapq
import logging
from collections.abc import Sequence, Set
from datetime import datetime, tzinfo

from sqlmodel import Session, col, func, select

from agent.jobs.executor import Embeddings, Executor, Priority
from agent.jobs.queue import backlog
from agent.results import Match, Matches
from agent.search.ranking import TermHits, fuse, word_scores
from agent.search.terms import search_terms
from agent.store import text_index
from agent.store.database import Database
from agent.store.events import snapshot
from agent.store.tables import CameraRow, EventRow, JobKind, PictureRow, TrackRow
from agent.store.vectors import Likeness, best_of_each_event, has_vectors
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MIN_CANDIDATES = 200
MAX_RESULTS = 1000


def search(database: Database, executor: Executor, zone: tzinfo, text: str, limit: int) -> Matches:
    limit = min(limit, MAX_RESULTS)
    num_candidates = max(limit, MIN_CANDIDATES)
    query, warnings = _embed(database, executor, text)
    terms = search_terms(text)
    words = [word for term in terms for word in term]
    with database.read() as session:
        num_events = session.exec(select(func.count()).select_from(EventRow)).one()
        worded = (
            set(text_index.best_with_any(session, words, num_candidates)) if words and num_events else set()
        )
        likeness = {} if query is None else _most_alike(session, query, num_candidates, worded)
        if query is not None and not likeness:
            warnings.append(
                f"only descriptions and labels were searched: no picture was indexed with {query.model}"
            )
        hits = _term_hits(session, terms, worded | set(likeness)) if worded else []
        order = fuse(
            {event_id: best.cosine for event_id, best in likeness.items()}, word_scores(hits, num_events)
        )
        results = [
            _match(session, event_id, likeness.get(event_id), words, zone) for event_id in order[:limit]
        ]
    return Matches(results=results, warnings=warnings)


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


def _most_alike(session: Session, query: Embeddings, limit: int, wanted: Set[int]) -> dict[int, Likeness]:
    """The `limit` events that look most like the query, and the `wanted` ones however they look."""
    kept: dict[int, Likeness] = {}
    best: list[Likeness] = []
    for likeness in best_of_each_event(session, query.model, query.vectors[0]):
        if likeness.event_id in wanted:
            kept[likeness.event_id] = likeness
        (heapq.heappush if len(best) < limit else heapq.heappushpop)(best, likeness)
    return kept | {likeness.event_id: likeness for likeness in best}


def _term_hits(session: Session, terms: Sequence[Sequence[str]], candidates: Set[int]) -> list[TermHits]:
    return [
        TermHits(
            text_index.count_with_any(session, term), text_index.those_with_any(session, term, candidates)
        )
        for term in terms
    ]


def _match(
    session: Session, event_id: int, likeness: Likeness | None, words: Sequence[str], zone: tzinfo
) -> Match:
    event = session.get_one(EventRow, event_id)
    at = (
        session.get_one(PictureRow, likeness.picture_id).taken_at
        if likeness
        else _moment_by_words(session, event, words)
    )
    camera = session.get_one(CameraRow, event.camera_id).name
    return Match(event_id=event_id, camera=camera, at=at.astimezone(zone), description=event.description)


def _moment_by_words(session: Session, event: EventRow, words: Sequence[str]) -> datetime:
    """The clearest view of a track that the search names, or else the snapshot."""
    crops = (
        select(PictureRow)
        .join(TrackRow)
        .where(PictureRow.event_id == event.id, col(TrackRow.label).in_(words))
    )
    picture = session.exec(crops.order_by(col(PictureRow.rank), col(PictureRow.id))).first() or snapshot(
        session, event.id
    )
    return picture.taken_at if picture else event.start_at
