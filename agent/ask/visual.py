"""Finds events by how something looks: by a description that the model checks, or by likeness."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

from sqlmodel import Session, col, select

from agent.ask.counts import matching_events
from agent.ask.matches import MAX_CITED
from agent.ask.result import MAX_SHOWN, QueryResult, not_watched
from agent.ask.scope import QueryScope
from agent.ask.wording import say_count, say_moment
from agent.context import AppContext
from agent.db.events import event_row
from agent.db.filters import EventFilter, read_ids
from agent.db.tables import CameraRow, EventRow, ImageRow, TrackRow
from agent.errors import NotFound
from agent.inference.requests import InferenceClient
from agent.language.vocabulary import EVENTS
from agent.media.clips import load_masked_event
from agent.query.question import Intent
from agent.schemas import Evidence
from agent.search.engine import (
    MAX_RESULTS,
    MIN_SIMILARITY,
    QueryImages,
    SearchHit,
    main_track,
    search_phrase,
    search_similar,
    search_text,
)
from agent.search.service import EvidenceStatus, load_evidence
from agent.vision.scene import median_background
from agent.vision.vqa import CONFIRMED_SCORE, UNSURE_SCORE, YesNoScorer, frames_near
from camera.snapshots import take_snapshot
from camera.types import DetectedEvent, Label, Snapshot, family
from common.text import format_duration
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_MISSES = 4
"""Checking stops after this many rejections in a row, because later candidates are less likely."""
MAX_EXAMPLES = 3
"""How many events a search for similar ones can start from."""
MAX_UNCHECKED = 3
"""How many candidates are shown if the model fails."""
_LENGTHS = {"most": "The longest", "least": "The shortest", "mean": "On average they"}


def find_by_description(ctx: AppContext, scorer: YesNoScorer, scope: QueryScope) -> QueryResult:
    """Finds candidates for the question's condition, and has the model check them."""
    question, event_filter = scope.question, scope.filter
    if question.labels and not question.negate_condition:
        # Include similar labels, which the detector confuses. The model checks each candidate anyway.
        similar = {other for label in event_filter.labels for other in (*family(label), Label.UNKNOWN)}
        event_filter = replace(event_filter, labels=frozenset(similar - set(question.except_labels)))
    with ctx.database.read() as session:
        total = len(read_ids(session, event_filter.matches().subquery().c.event_id))
    if not (total or scope.coverage.any_analysed):
        return not_watched(scope)
    hits = _candidates(ctx, scorer, scope, event_filter) if total else []
    scores, notes = _score_hits(ctx, scorer, scope, hits, event_filter.labels)
    sure = [hit for hit, score in scores.items() if score is not None and score >= CONFIRMED_SCORE]
    others = [
        hit for hit, score in scores.items() if score is None or -UNSURE_SCORE < score < CONFIRMED_SCORE
    ]
    confirmed, possible = _to_evidence(ctx, sure, "confirmed"), _to_evidence(ctx, others, "possible")
    checked = sum(score is not None for score in scores.values())
    headline, details = _result_text(scope, confirmed, possible, is_thorough=checked == total), []
    if checked:
        which = "latest" if question.negate_condition else "likeliest"
        some = "" if checked == total else f"the {checked} {which} of "
        details.append(f"The model checked the pictures of {some}{say_count(EVENTS, total)}.")
    if not (question.labels or confirmed):
        notes.append("I have pictures only of times when something moved.")
    result = QueryResult(headline, len(confirmed), details=details, notes=notes)
    return _apply_intent(ctx, scope, result, confirmed, possible)


def _candidates(
    ctx: AppContext, scorer: YesNoScorer, scope: QueryScope, event_filter: EventFilter
) -> list[SearchHit]:
    """Search finds what is in a picture. For what must be missing, the latest events are checked."""
    if not scope.question.negate_condition:
        phrase = search_phrase(scope.question.condition)
        return search_text(ctx.database, scorer.inference, phrase, event_filter, MAX_SHOWN).hits
    with ctx.database.read() as session:
        return [SearchHit(*each) for each in matching_events(session, event_filter, MAX_SHOWN).items()]


def find_similar(
    ctx: AppContext,
    inference: InferenceClient,
    scope: QueryScope,
    examples: Sequence[QueryImages],
    target: str,
) -> QueryResult:
    """Finds events that look like any example. They are only "possible", since two white vans look alike."""
    hits = _look_alikes(ctx, inference, scope, examples, MAX_SHOWN)[:MAX_SHOWN]
    if not (possible := _to_evidence(ctx, hits, "possible")):
        if not scope.coverage.any_analysed:
            return not_watched(scope, None)
        headline = f"I found nothing that looks like {target}{scope.phrase}."
        return QueryResult(headline, details=["From another side or in other light, I could miss it."])
    headline = (
        f"Possibly. Something looks like {target}{_in_events(scope, possible, len(possible) < MAX_SHOWN)}."
    )
    result = QueryResult(headline, details=["That is judged by appearance alone, so it may be another."])
    return _apply_intent(ctx, scope, result, [], possible)


def find_unlike(
    ctx: AppContext,
    inference: InferenceClient,
    scope: QueryScope,
    examples: Sequence[QueryImages],
    target: str,
) -> QueryResult:
    """Finds the matching events in which nothing looks like an example. They too are only "possible"."""
    alike = {hit.event_id for hit in _look_alikes(ctx, inference, scope, examples, MAX_RESULTS)}
    with ctx.database.read() as session:
        found = matching_events(
            session, scope.filter, MAX_CITED, latest_first=scope.question.intent is not Intent.FIRST
        )
    if not (found or scope.coverage.any_analysed):
        return not_watched(scope, None)
    others = [SearchHit(key, at) for key, at in found.items() if key not in alike]
    details = [
        f"I left out each event in which something looks like {target}. That is judged by appearance alone."
    ]
    if not (possible := _to_evidence(ctx, others[:MAX_SHOWN], "possible")):
        return QueryResult(f"I found no {scope.plural} other than {target}{scope.phrase}.", details=details)
    where = _in_events(scope, possible, len(others) <= MAX_SHOWN)
    headline = f"Possibly. I found {scope.plural} other than {target}{where}."
    return _apply_intent(ctx, scope, QueryResult(headline, details=details), [], possible)


def _look_alikes(
    ctx: AppContext,
    inference: InferenceClient,
    scope: QueryScope,
    examples: Sequence[QueryImages],
    limit: int,
) -> list[SearchHit]:
    hits = (search_similar(ctx, inference, each, scope.filter, limit, MIN_SIMILARITY) for each in examples)
    return list({hit.event_id: hit for found in hits for hit in found}.values())


def _to_evidence(ctx: AppContext, hits: Sequence[SearchHit], status: EvidenceStatus) -> list[Evidence]:
    moments = {hit.event_id: hit.at for hit in sorted(hits, key=lambda hit: hit.at)}
    with ctx.database.read() as session:
        return load_evidence(session, moments, status, ctx.zone)


def _score_hits(
    ctx: AppContext,
    scorer: YesNoScorer,
    scope: QueryScope,
    hits: Sequence[SearchHit],
    labels: frozenset[Label],
) -> tuple[dict[SearchHit, float | None], list[str]]:
    """Returns the hits' scores, with None for those that the model could not check, and any notes."""
    condition, is_negated = scope.question.condition, scope.question.negate_condition
    scores = dict[SearchHit, float | None]()
    misses = 0
    try:
        for hit in hits:
            if (score := _score_hit(ctx, scorer, hit, condition, labels)) is not None:
                scores[hit] = -score if is_negated else score
                misses = misses + 1 if score <= -UNSURE_SCORE and not is_negated else 0
            if misses == MAX_MISSES:
                break
    except ModelError as error:
        log.warning("The model could not check search results: %s", error)
        scores |= dict.fromkeys([hit for hit in hits if hit not in scores][:MAX_UNCHECKED])
        return scores, [f"The model could not check these, so they are only the nearest: {error}"]
    return scores, []


def _score_hit(
    ctx: AppContext, scorer: YesNoScorer, hit: SearchHit, question: str, labels: Collection[Label]
) -> float | None:
    """Has the model score the images of a search hit. Returns None if they no longer exist."""
    try:
        with ctx.database.read() as session:
            event, detected = event_row(session, hit.event_id), load_masked_event(ctx, session, hit.event_id)
            camera = session.get_one(CameraRow, event.camera_id).name
            crop = _matching_crop(session, hit, detected, labels)
    except (NotFound, OSError) as error:
        log.warning("Event %d cannot be checked again: %s", hit.event_id, error)
        return None
    at_s = (hit.at - event.start_at).total_seconds()
    frame = min(detected.frames, key=lambda each: abs(each.at_s - at_s), default=None)
    if not (frame or crop):
        return None

    def background() -> bytes | None:
        rgb = median_background(frames_near(ctx, camera, hit.at)) if labels else None
        return None if rgb is None else take_snapshot(rgb, 0).jpeg

    return scorer.score_views(
        question, frame.jpeg if frame else None, [crop.jpeg] if crop else [], background
    )


def _matching_crop(
    session: Session, hit: SearchHit, detected: DetectedEvent, labels: Collection[Label]
) -> Snapshot | None:
    """Returns the crop that the search matched, if it has a wanted label, or else the main track's."""
    if row := hit.crop_id and session.get(ImageRow, hit.crop_id):
        ids = session.exec(
            select(TrackRow.id).where(TrackRow.event_id == hit.event_id).order_by(col(TrackRow.id))
        ).all()
        if (track := detected.tracks[ids.index(row.track_id or 0)]).label in labels or not labels:
            return track.crops[min(row.rank, len(track.crops) - 1)]
    return main.crops[0] if (main := main_track(detected, labels)) else None


def _in_events(scope: QueryScope, found: Sequence[Evidence], is_all: bool) -> str:
    """Such as " at Porch, today at 08:15", or " in 3 events today"."""
    if len(found) == 1 and is_all:
        moment = say_moment(found[0].at, scope.context.now, scope.zone)
        return f"{scope.conditions} at {found[0].camera}, {moment}"
    return f" in {'' if is_all else 'at least '}{say_count(EVENTS, len(found))}{scope.phrase}"


def _result_text(
    scope: QueryScope, confirmed: Sequence[Evidence], possible: Sequence[Evidence], *, is_thorough: bool
) -> str:
    """Words the result. `is_thorough` means that the model checked every event in the scope."""
    question = scope.question
    what, is_yes_or_no = f'"{search_phrase(question.condition)}"', question.intent is Intent.WHETHER
    if question.negate_condition:
        what = f'{scope.plural} for which "{question.condition}" is answered no'
    if confirmed:
        more = f" It is possible in {len(possible)} more." if possible else ""
        text = f"I found {what}{_in_events(scope, confirmed, is_thorough)}.{more}"
        if is_yes_or_no and len(confirmed) < question.min_total:
            return f"{'No' if is_thorough and not possible else 'Not that I found'}. {text}"
        return f"Yes, {text}" if is_yes_or_no else text
    if possible:
        text = f"I could not confirm {what}, but it is possible{_in_events(scope, possible, True)}."
        return f"Possibly. {text}" if is_yes_or_no else text
    text = f"I found no match for {what}{scope.phrase}{scope.hedge}."
    if not is_yes_or_no:
        return text
    return (
        f"No, {text}"
        if is_thorough and question.labels and not scope.unwatched
        else f"Not that I found. There is {text.removeprefix('I found ')}"
    )


def _apply_intent(
    ctx: AppContext,
    scope: QueryScope,
    result: QueryResult,
    confirmed: list[Evidence],
    possible: list[Evidence],
) -> QueryResult:
    """Adds the events to a result: the first, the last, or all of them and their duration."""
    question, shown, text, seconds = scope.question, confirmed + possible, result.headline, None
    intent, best = question.intent, confirmed or possible
    if best and intent in (Intent.FIRST, Intent.LAST):
        shown = best[: question.limit] if intent is Intent.FIRST else best[-question.limit :]
        moment = say_moment(best[0 if intent is Intent.FIRST else -1].at, scope.context.now, scope.zone)
        text += "" if moment in text else f" Of those, the {intent} was {moment}."
    elif best and intent is Intent.HOW_LONG:
        with ctx.database.read() as session:
            rows = select(EventRow.start_at, EventRow.end_at).where(
                col(EventRow.id).in_(each.event_id for each in best)
            )
            lengths = [(end - start).total_seconds() for start, end in session.exec(rows)] or [0]
        seconds = {"most": max(lengths), "least": min(lengths), "mean": fmean(lengths)}.get(
            question.pick or "", sum(lengths)
        )
        which = _LENGTHS.get(question.pick or "", "In all they") if len(best) > 1 else "It"
        text += f" {which} lasted {format_duration(seconds)}."
    event_ids = [each.event_id for each in sorted(shown, key=lambda each: each.at)]
    return replace(result, headline=text, shown=shown, event_ids=event_ids, seconds=seconds)
