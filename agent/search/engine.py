"""Finds and ranks events by text, or by similarity to an image."""

import logging
import math
import re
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
from agent.inference.requests import Embeddings, EmbedImages, EmbedText, InferenceClient, Priority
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
_OPENING = re.compile(
    r"^(?:(?:is|are|was|were|does|do|did|has|have|can you see)\s+(?:there\s+)?)?(?:(?:an?|the|any|some)\s+)?",
    re.IGNORECASE,
)

MIN_CANDIDATES = 200
MAX_RESULTS = 1000

MAX_QUERY_IMAGES = 4
MIN_SIMILARITY = 0.88
"""The lowest cosine at which two crops are offered as a possible match. It is not proof."""


def search_phrase(condition: str) -> str:
    """Turns "Is there a white van?" into "white van"."""
    return _OPENING.sub("", condition).rstrip("?. ") or condition


def _search_terms(text: str) -> list[tuple[str, ...]]:
    """Splits text into terms. Each has a typed word, and the labels that the word stands for."""
    terms = []
    for word in dict.fromkeys(split_words(text)):
        if word not in _STOP_WORDS:
            labels = sorted(KIND_OF_WORD[word].labels) if word in KIND_OF_WORD else []
            terms.append((word, *(label.value for label in labels)))
    return terms[:MAX_TERMS]


@dataclass(frozen=True, slots=True)
class TermHits:
    """The events whose text has one search term."""

    num_events: int
    """How many events in the whole database have the term."""
    ids: Ids
    """Those that also pass the search's filters."""


def word_scores(terms: Sequence[TermHits], num_events: int) -> tuple[Ids, NDArray[np.float64]]:
    """Returns event ids, and the IDF-weighted share of the terms that each event's text matches.

    A word that no event has weighs most, so "person" alone hardly matches "person in a red coat".
    """
    weights = [math.log(1 + (num_events - term.num_events + 0.5) / (term.num_events + 0.5)) for term in terms]
    ids, indices = np.unique(
        np.concatenate([np.empty(0, np.int64), *(t.ids for t in terms)]), return_inverse=True
    )
    each = np.repeat(weights, [len(term.ids) for term in terms]) if terms else np.empty(0)
    return ids, np.bincount(indices, each, len(ids)) / (sum(weights) or 1)


def fuse(cosines: Mapping[int, float], words: Mapping[int, float]) -> list[int]:
    """Ranks event ids by image and text scores, equally weighted. The newer event wins a tie.

    Cosines are rescaled to the range 0 to 1. An event with no embedding yet uses its text score twice.
    """
    low, high = min(cosines.values(), default=0.0), max(cosines.values(), default=0.0)

    def score(event_id: int) -> tuple[float, int]:
        by_words = words.get(event_id, 0.0)
        by_images = (
            (cosines[event_id] - low) / (high - low) if event_id in cosines and high > low else by_words
        )
        return by_images + by_words, event_id

    return sorted({*cosines, *words}, key=score, reverse=True)


@dataclass(frozen=True, slots=True)
class SearchHit:
    event_id: int
    at: datetime
    """The time of the image that matched best."""
    crop_id: int | None = None
    """The crop that matched best, which may be that image."""


@dataclass(frozen=True, slots=True)
class SearchResult:
    hits: list[SearchHit]
    warnings: list[str]


def search_text(
    database: Database, inference: InferenceClient, text: str, event_filter: EventFilter, limit: int
) -> SearchResult:
    """Finds the events that best match a text, by their images and their descriptions."""
    limit = min(limit, MAX_RESULTS)
    num_candidates, terms = max(limit, MIN_CANDIDATES), _search_terms(text)
    query, warnings = _embed(database, inference, text)
    with database.read() as session:
        allowed = event_filter.matching_ids(session)
        num_events = session.exec(select(func.count()).select_from(EventRow)).one()
        hits = [_term_hits(session, term, allowed) for term in terms] if num_events else []
        ids, shares = word_scores(hits, num_events)
        text_ids = ids[np.lexsort((ids, shares))[-num_candidates:]].tolist()
        similarity = _best_images(session, query, allowed, text_ids, num_candidates) if query else {}
        if query and not similarity and (allowed is None or len(allowed)):
            warnings.append(
                f"only descriptions and labels were searched: no picture was indexed with {query.model}"
            )
        kept = np.isin(ids, [*text_ids, *similarity])
        by_words = dict(zip(ids[kept].tolist(), shares[kept].tolist(), strict=True))
        order = fuse({event_id: best.cosine for event_id, best in similarity.items()}, by_words)
        words = [word for term in terms for word in term]
        images = event_similarities(session, query.model, query.vectors[0], order[:limit]) if query else ()
        crops = {each.event_id: each.image_id for each in sorted(images) if each.track_id}
        moments = {each: _match_time(session, each, similarity.get(each), words) for each in order[:limit]}
        return SearchResult([SearchHit(each, at, crops.get(each)) for each, at in moments.items()], warnings)


def _embed(database: Database, inference: InferenceClient, text: str) -> tuple[Embeddings | None, list[str]]:
    """Embeds the text, and returns any warnings. The model is not loaded if no image is indexed."""
    with database.read() as session:
        jobs, is_indexed = backlog(session, [JobKind.EMBED]), has_vectors(session)
    warnings = []
    if num_unindexed := jobs.pending + jobs.failed:
        warnings.append(f"events that can be found only by their words so far: {num_unindexed:,}")
    try:
        request = EmbedText(text, priority=Priority.INTERACTIVE)
        return inference.submit(request) if is_indexed else None, warnings
    except ModelError as error:
        log.warning("Searching by text alone: %s", error)
        return None, [f"only descriptions and labels were searched: {error}"]


def _best_images(
    session: Session, query: Embeddings, allowed: Ids | None, wanted: Sequence[int], limit: int
) -> dict[int, Similarity]:
    """Returns the best image of each of the `limit` most similar events, and of each `wanted` event."""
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
    session: Session, event_id: int, similarity: Similarity | None, words: Sequence[str]
) -> datetime:
    """Returns the time of the best image, or else of a crop of a named label, or else of the snapshot."""
    if similarity:
        return session.get_one(ImageRow, similarity.image_id).taken_at
    crops = (
        select(ImageRow).join(TrackRow).where(ImageRow.event_id == event_id, col(TrackRow.label).in_(words))
    )
    crop = session.exec(crops.order_by(col(ImageRow.rank), col(ImageRow.id))).first()
    image = crop or snapshot_row(session, event_id)
    return image.taken_at if image else session.get_one(EventRow, event_id).start_at


@dataclass(frozen=True, slots=True)
class QueryImages:
    """The images to search with."""

    images: Sequence[bytes]
    label: Label | None = None
    """If set, only crops with this label or a similar one are compared."""
    event_id: int | None = None
    """The event that they are from, which is left out of the results."""


def main_track(detected: DetectedEvent, labels: Collection[Label] = ()) -> TrackedObject | None:
    """Returns the track that was largest for longest."""
    tracks = [each for each in detected.tracks if each.crops and (not labels or each.label in labels)]
    return max(tracks, key=lambda track: sum(point.box.size for point in track.path), default=None)


def images_of_event(ctx: AppContext, event_id: int, labels: Collection[Label] = ()) -> QueryImages:
    """Returns the crops of an event's main track, or else its best frame."""
    with ctx.database.read() as session:
        detected = load_masked_event(ctx, session, event_id)
    if track := main_track(detected, labels) or main_track(detected):
        return QueryImages([crop.jpeg for crop in track.crops[:2]], track.label, event_id)
    if not detected.frames:
        raise NotFound(f"event {event_id} has no pictures")
    return QueryImages([detected.frames[0].jpeg], event_id=event_id)


def search_similar(
    ctx: AppContext,
    inference: InferenceClient,
    query_images: QueryImages,
    event_filter: EventFilter,
    limit: int,
    min_similarity: float = -1,
) -> list[SearchHit]:
    """Finds the events that look most like the images, most similar first."""
    request = EmbedImages(query_images.images[:MAX_QUERY_IMAGES], priority=Priority.INTERACTIVE)
    embeddings, limit = inference.submit(request), min(limit, MAX_RESULTS)
    labels = family(query_images.label) if query_images.label else frozenset()
    with ctx.database.read() as session:
        allowed = replace(event_filter, labels=labels or event_filter.labels).matching_ids(session)
        found: list[Similarity] = []
        for vector in np.asarray(embeddings.vectors):
            found += most_similar(session, embeddings.model, vector, allowed, max(limit + 1, MIN_CANDIDATES))
        if labels:
            tracks = col(TrackRow.id).in_({each.track_id for each in found}), col(TrackRow.label).in_(labels)
            track_ids = set(session.exec(select(TrackRow.id).where(*tracks)))
            found = [each for each in found if each.track_id in track_ids]
        best = {each.event_id: each for each in sorted(found) if each.cosine >= min_similarity}
        best.pop(query_images.event_id or 0, None)
        chosen = sorted(best.values(), reverse=True)[:limit]
        return [
            SearchHit(each.event_id, session.get_one(ImageRow, each.image_id).taken_at) for each in chosen
        ]
