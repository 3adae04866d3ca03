"""Finds and ranks events by text, or by similarity to an image."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
from numpy.typing import NDArray
from sqlmodel import Session, col, func, select

from agent.context import AppContext
from agent.db import filters
from agent.db.database import Database
from agent.db.events import backlog, snapshot_row
from agent.db.filters import EventFilter, Ids
from agent.db.tables import EventRow, ImageRow, JobKind, TrackRow
from agent.db.vectors import Similarity, event_similarities, has_vectors, most_similar
from agent.errors import NotFound
from agent.inference.requests import Embeddings, InferenceClient, Priority
from agent.language.vocabulary import KIND_OF_WORD, split_words
from agent.media.clips import load_masked_event
from camera.types import DetectedEvent, Label, TrackedObject, family
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_TERMS = 32
_STOP_WORDS = frozenset(
    """a an and any are as at be been by did do does find for from had has have he her his i in into is it
    its me my of on or our she show some that the their there they this to was were what when where which
    who with""".split()  # noqa: SIM905
)

MIN_CANDIDATES = 200
MAX_RESULTS = 1000

MAX_QUERY_IMAGES = 4
MIN_SIMILARITY = 0.88
"""The least cosine of two crops at which one is worth offering as the other. It proves nothing."""

# MERGED
# The words of a search that are worth looking up.


def search_terms(text: str) -> list[tuple[str, ...]]:
    """Each term lists the words that satisfy it: one that was typed, and the labels that it stands for."""
    terms = []
    for word in dict.fromkeys(split_words(text)):
        if word not in _STOP_WORDS:
            labels = sorted(KIND_OF_WORD[word].labels) if word in KIND_OF_WORD else []
            terms.append((word, *(label.value for label in labels)))
    return terms[:MAX_TERMS]


# MERGED
# How the evidence of pictures and of words becomes one order.


@dataclass(frozen=True, slots=True)
class TermHits:
    num_events: int
    """How many events in the whole store have the term."""
    ids: Ids
    """Those of them that pass the search's filters."""


def word_scores(terms: Sequence[TermHits], num_events: int) -> tuple[Ids, NDArray[np.float64]]:
    """Events, and the share of the search that each event's text matches, with rare words counting for more.

    A word that no event has counts most, so "person in a red coat" is hardly matched by "person" alone.
    """
    weights = [math.log(1 + (num_events - term.num_events + 0.5) / (term.num_events + 0.5)) for term in terms]
    ids, places = np.unique(
        np.concatenate([np.empty(0, np.int64), *(t.ids for t in terms)]), return_inverse=True
    )
    each = np.repeat(weights, [len(term.ids) for term in terms]) if terms else np.empty(0)
    return ids, np.bincount(places, each, len(ids)) / (sum(weights) or 1)


def fuse(cosines: Mapping[int, float], words: Mapping[int, float]) -> list[int]:
    """Event ids, best first, with pictures and words weighing the same; the later stored wins a tie.

    Cosines only rank, so they are stretched to run from 0 to 1. An event whose pictures are not
    embedded yet is taken at its words.
    """
    low, high = min(cosines.values(), default=0.0), max(cosines.values(), default=0.0)

    def score(event_id: int) -> tuple[float, int]:
        by_words = words.get(event_id, 0.0)
        by_pictures = (
            (cosines[event_id] - low) / (high - low) if event_id in cosines and high > low else by_words
        )
        return by_pictures + by_words, event_id

    return sorted({*cosines, *words}, key=score, reverse=True)


# MERGED
# Runs a search against the store.


@dataclass(frozen=True, slots=True)
class SearchHit:
    event_id: int
    at: datetime
    """Of the picture that matched best."""
    crop_id: int | None = None
    """The crop that matched best, which may be that picture."""


@dataclass(frozen=True, slots=True)
class SearchResult:
    hits: list[SearchHit]
    warnings: list[str]


def search_text(
    database: Database, inference: InferenceClient, text: str, sieve: EventFilter, limit: int
) -> SearchResult:
    limit = min(limit, MAX_RESULTS)
    num_candidates, terms = max(limit, MIN_CANDIDATES), search_terms(text)
    query, warnings = _embed(database, inference, text)
    with database.read() as session:
        allowed = sieve.matching_ids(session)
        num_events = session.exec(select(func.count()).select_from(EventRow)).one()
        hits = [_term_hits(session, term, allowed) for term in terms] if num_events else []
        ids, shares = word_scores(hits, num_events)
        worded = ids[np.lexsort((ids, shares))[-num_candidates:]].tolist()
        likeness = _best_images(session, query, allowed, worded, num_candidates) if query else {}
        if query and not likeness and (allowed is None or len(allowed)):
            warnings.append(
                f"only descriptions and labels were searched: no picture was indexed with {query.model}"
            )
        kept = np.isin(ids, [*worded, *likeness])
        by_words = dict(zip(ids[kept].tolist(), shares[kept].tolist(), strict=True))
        order = fuse({event_id: best.cosine for event_id, best in likeness.items()}, by_words)
        words = [word for term in terms for word in term]
        pictures = event_similarities(session, query.model, query.vectors[0], order[:limit]) if query else ()
        crops = {each.event_id: each.image_id for each in sorted(pictures) if each.track_id}
        moments = {each: _match_time(session, each, likeness.get(each), words) for each in order[:limit]}
        return SearchResult([SearchHit(each, at, crops.get(each)) for each, at in moments.items()], warnings)


def _embed(database: Database, inference: InferenceClient, text: str) -> tuple[Embeddings | None, list[str]]:
    """The model is not loaded unless there is a picture to compare with."""
    with database.read() as session:
        owed, worthwhile = backlog(session, [JobKind.EMBED]), has_vectors(session)
    warnings = []
    if num_owed := owed.pending + owed.failed:
        warnings.append(f"events that can be found only by their words so far: {num_owed:,}")
    try:
        return inference.embed_text(text, Priority.INTERACTIVE) if worthwhile else None, warnings
    except ModelError as error:
        log.warning("Searching by words alone: %s", error)
        return None, [f"only descriptions and labels were searched: {error}"]


def _best_images(
    session: Session, query: Embeddings, allowed: Ids | None, wanted: Sequence[int], limit: int
) -> dict[int, Similarity]:
    """Of the `limit` events that look most like the query, and of the `wanted` ones however they look."""
    best: dict[int, Similarity] = {}
    for each in most_similar(session, query.model, query.vectors[0], allowed, limit):
        if len(best) < limit:
            best.setdefault(each.event_id, each)
    others = event_similarities(
        session, query.model, query.vectors[0], [each for each in wanted if each not in best]
    )
    return best | {each.event_id: each for each in sorted(others)}


def _term_hits(session: Session, words: Sequence[str], allowed: Ids | None) -> TermHits:
    ids = filters.match_any_word(session, words)
    return TermHits(len(ids), ids if allowed is None else ids[np.isin(ids, allowed)])


def _match_time(
    session: Session, event_id: int, likeness: Similarity | None, words: Sequence[str]
) -> datetime:
    """With no likeness, it is the clearest view of a track that the search names, or else the snapshot."""
    if likeness:
        return session.get_one(ImageRow, likeness.image_id).taken_at
    crops = (
        select(ImageRow).join(TrackRow).where(ImageRow.event_id == event_id, col(TrackRow.label).in_(words))
    )
    crop = session.exec(crops.order_by(col(ImageRow.rank), col(ImageRow.id))).first()
    picture = crop or snapshot_row(session, event_id)
    return picture.taken_at if picture else session.get_one(EventRow, event_id).start_at


# MERGED
# Finds what looks like a picture, an event's subject or a named thing.


@dataclass(frozen=True, slots=True)
class QueryImages:
    images: Sequence[bytes]
    label: Label | None = None
    """With one, only crops of its family are compared."""


def main_track(activity: DetectedEvent, labels: Collection[Label] = ()) -> TrackedObject | None:
    """The one that was largest for longest."""
    tracks = [each for each in activity.tracks if each.crops and (not labels or each.label in labels)]
    return max(tracks, key=lambda track: sum(seen.box.size for seen in track.path), default=None)


def images_of_event(ctx: AppContext, event_id: int, labels: Collection[Label] = ()) -> QueryImages:
    with ctx.database.read() as session:
        activity = load_masked_event(ctx, session, event_id)
    if track := main_track(activity, labels) or main_track(activity):
        return QueryImages([crop.jpeg for crop in track.crops[:2]], track.label)
    if not activity.frames:
        raise NotFound(f"event {event_id} has no pictures")
    return QueryImages([activity.frames[0].jpeg])


def search_similar(
    ctx: AppContext,
    inference: InferenceClient,
    sample: QueryImages,
    sieve: EventFilter,
    limit: int,
    least: float = -1,
) -> list[SearchHit]:
    """One for each event, the most alike first."""
    made, limit = (
        inference.embed_pictures(sample.images[:MAX_QUERY_IMAGES], Priority.INTERACTIVE),
        min(limit, MAX_RESULTS),
    )
    labels = family(sample.label) if sample.label else frozenset()
    with ctx.database.read() as session:
        allowed = replace(sieve, labels=labels or sieve.labels).matching_ids(session)
        found: list[Similarity] = []
        for vector in np.asarray(made.vectors):
            found += most_similar(session, made.model, vector, allowed, max(limit, MIN_CANDIDATES))
        if labels:
            tracks = col(TrackRow.id).in_({each.track_id for each in found}), col(TrackRow.label).in_(labels)
            kin = set(session.exec(select(TrackRow.id).where(*tracks)))
            found = [each for each in found if each.track_id in kin]
        best = {each.event_id: each for each in sorted(found) if each.cosine >= least}
        chosen = sorted(best.values(), reverse=True)[:limit]
        return [
            SearchHit(each.event_id, session.get_one(ImageRow, each.image_id).taken_at) for each in chosen
        ]
