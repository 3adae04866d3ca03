"""Answers that come from showing the model stored or live images."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import reduce

from sqlmodel import Session, col, select

from agent.ask.counts import answer_from_tracks, matching_events
from agent.ask.result import GAP_LABELS, MAX_SHOWN, QueryResult, QueryScope
from agent.context import AppContext
from agent.db.events import event_row
from agent.db.filters import read_ids
from agent.db.tables import CameraRow, EventRow, ImageRow, TrackRow
from agent.errors import NotFound
from agent.inference.requests import InferenceClient
from agent.language.intents import IT
from agent.language.query import Intent, Query
from agent.language.visual_questions import (
    VisualQuestion,
    parse_visual_question,
    presence_question,
    question_from_description,
)
from agent.language.vocabulary import EVENTS, format_counts, length, listed, moment
from agent.media.clips import load_masked_event
from agent.schemas import Answer, Evidence
from agent.search.engine import (
    MIN_SIMILARITY,
    QueryImages,
    SearchHit,
    main_track,
    search_similar,
    search_text,
)
from agent.search.service import EvidenceStatus, as_window, load_evidence
from agent.status import CoverageGap, camera_status
from agent.times import Span
from agent.vision.captioner import ACTION_PROMPT, CLOTHING_PROMPT, COLOUR_PROMPT, MAX_TOKENS, is_monochrome
from agent.vision.grounding import extract_action, extract_clothing, extract_colour
from agent.vision.scene import Scene, median_background
from agent.vision.vqa import (
    CONFIRMED_SCORE,
    UNSURE_SCORE,
    VisualQA,
    YesNoScorer,
    YesNoVerdict,
    decode_jpeg,
    frames_near,
)
from camera.detection import Detector, DetectorError
from camera.snapshots import crop_image, take_snapshot
from camera.types import FULL_FRAME, Box, DetectedEvent, Label, Snapshot, TrackedObject, family
from vlm_engine import Question
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_CHECKED = MAX_SHOWN
MAX_MISSES = 4
"""In a row. The candidates only get less likely."""
MAX_UNCHECKED = 3

MAX_EVENTS = 3
MAX_CROPS = 2
CARRIED_ITEMS = (
    "a box or parcel",
    "a bag",
    "a backpack",
    "a phone",
    "a bottle or cup",
    "an umbrella",
    "a tool or stick",
)
_TENSES = {"was": "is", "were": "is", "are": "is", "did": "does", "do": "does", "had": "has", "have": "has"}

MAX_CAMERAS = 6
NOW_TOLERANCE = timedelta(minutes=1)


def score_hit(
    ctx: AppContext, judge: YesNoScorer, hit: SearchHit, question: str, labels: Collection[Label]
) -> float | None:
    """The evidence in the pictures that matched. None if they are gone."""
    try:
        with ctx.database.read() as session:
            event, activity = event_row(session, hit.event_id), load_masked_event(ctx, session, hit.event_id)
            camera, crop = (
                session.get_one(CameraRow, event.camera_id).name,
                _crop(session, hit, activity, labels),
            )
    except (NotFound, OSError) as error:
        log.warning("Event %d cannot be looked at again: %s", hit.event_id, error)
        return None
    at_s = (hit.at - event.start_at).total_seconds()
    frame = min(activity.frames, key=lambda each: abs(each.at_s - at_s), default=None)
    if not (frame or crop):
        return None

    def usual() -> bytes | None:
        rgb = median_background(frames_near(ctx, camera, hit.at)) if labels else None
        return None if rgb is None else take_snapshot(rgb, 0).jpeg

    return judge.score_views(question, frame.jpeg if frame else None, [crop.jpeg] if crop else [], usual)


def _crop(
    session: Session, hit: SearchHit, activity: DetectedEvent, labels: Collection[Label]
) -> Snapshot | None:
    if row := hit.crop_id and session.get(ImageRow, hit.crop_id):
        ids = session.exec(
            select(TrackRow.id).where(TrackRow.event_id == hit.event_id).order_by(col(TrackRow.id))
        ).all()
        if (track := activity.tracks[ids.index(row.track_id or 0)]).label in labels or not labels:
            return track.crops[min(row.rank, len(track.crops) - 1)]
    return main.crops[0] if (main := main_track(activity, labels)) else None


# MERGED
# Answers about what is known only by its looks. Search finds candidates, and the model checks them.


def find_by_description(ctx: AppContext, judge: YesNoScorer, scope: QueryScope) -> QueryResult:
    subject = scope.query.subject
    # The detector confuses kin, and the model is about to look for itself.
    labels = frozenset(other for label in subject.labels for other in (*family(label), Label.UNKNOWN))
    sieve = replace(scope.filter, labels=labels)
    with ctx.database.read() as session:
        total = len(read_ids(session, sieve.matches().subquery().c.event_id))
    if not (total or scope.coverage.any_analysed):
        return QueryResult(f"I cannot say: there is no analysed footage{scope}.", 0)
    found = (
        search_text(ctx.database, judge.inference, subject.description, sieve, MAX_CHECKED) if total else None
    )
    weights, notes = _score_hits(ctx, judge, scope, found.hits if found else [], labels)
    sure = [hit for hit, weight in weights.items() if weight is not None and weight >= CONFIRMED_SCORE]
    others = [
        hit for hit, weight in weights.items() if weight is None or -UNSURE_SCORE < weight < CONFIRMED_SCORE
    ]
    confirmed, possible = _to_evidence(ctx, sure, "confirmed"), _to_evidence(ctx, others, "possible")
    checked = sum(weight is not None for weight in weights.values())
    text = _result_text(scope, len(confirmed), len(possible), is_thorough=checked == total)
    if checked:
        which = "the" if checked == total else f"the {checked} likeliest of"
        text += f" I looked again at {which} {EVENTS.format_count(total)}."
    if not (subject.kinds or confirmed):
        notes.append("I have pictures only of times when something moved.")
    if subject.role or subject.name:
        notes.append(f'I cannot tell whether any of these is "{subject.role or subject.name}".')
    return _apply_intent(ctx, scope, QueryResult(text, len(confirmed), notes=notes), confirmed, possible)


def find_similar(
    ctx: AppContext,
    inference: InferenceClient,
    scope: QueryScope,
    sample: QueryImages,
    of: str,
    besides: Sequence[int],
) -> QueryResult:
    """Never more than possible: two white vans look the same."""
    hits = search_similar(
        ctx,
        inference,
        sample,
        replace(scope.filter, labels=frozenset()),
        MAX_SHOWN + len(besides),
        MIN_SIMILARITY,
    )
    possible = _to_evidence(ctx, [hit for hit in hits if hit.event_id not in besides][:MAX_SHOWN], "possible")
    if not possible:
        if not scope.coverage.any_analysed:
            return QueryResult(f"I cannot say: there is no analysed footage{scope}.")
        return QueryResult(
            f"I found nothing that looks like {of}{scope}. From another side or in other light, I "
            "could miss it."
        )
    amount = (
        f"at least {EVENTS.format_count(len(possible))}"
        if len(possible) == MAX_SHOWN
        else EVENTS.format_count(len(possible))
    )
    text = (
        f"Possibly. Something looks like {of} in {amount}{scope}. That goes by looks alone, so it may be "
        "another."
    )
    return _apply_intent(ctx, scope, QueryResult(text), [], possible)


def _to_evidence(ctx: AppContext, hits: Sequence[SearchHit], status: EvidenceStatus) -> list[Evidence]:
    moments = {hit.event_id: hit.at for hit in sorted(hits, key=lambda hit: hit.at)}
    with ctx.database.read() as session:
        return load_evidence(session, moments, status, ctx.zone)


def _score_hits(
    ctx: AppContext,
    judge: YesNoScorer,
    scope: QueryScope,
    hits: Sequence[SearchHit],
    labels: frozenset[Label],
) -> tuple[dict[SearchHit, float | None], list[str]]:
    """None stands for one that the model could not check."""
    question, weights, misses = (
        question_from_description(scope.query.subject.description),
        dict[SearchHit, float | None](),
        0,
    )
    try:
        for hit in hits:
            if (weight := score_hit(ctx, judge, hit, question, labels)) is not None:
                weights[hit], misses = weight, misses + 1 if weight <= -UNSURE_SCORE else 0
            if misses == MAX_MISSES:
                break
    except ModelError as error:
        log.warning("Candidates go unchecked: %s", error)
        weights |= dict.fromkeys([hit for hit in hits if hit not in weights][:MAX_UNCHECKED])
        return weights, [f"The model could not check these, so they are only the nearest: {error}"]
    return weights, []


def _result_text(scope: QueryScope, confirmed: int, possible: int, *, is_thorough: bool) -> str:
    what, is_closed = f'"{scope.query.subject.description}"', scope.query.intent is Intent.WHETHER
    is_doubtful = scope.query.subject.role or scope.query.subject.name
    if confirmed:
        more = f", and it is possible in {possible} more" if possible else ""
        amount = f"{'at least ' * (not is_thorough)}{EVENTS.format_count(confirmed)}"
        return (
            f"{('Possibly. ' if is_doubtful else 'Yes. ') * is_closed}I found {what} "
            f"in {amount}{scope}{more}."
        )
    if possible:
        return (
            f"{'Possibly. ' * is_closed}I could not confirm {what}{scope}, but it is possible "
            f"in {EVENTS.format_count(possible)}."
        )
    lead = (
        "No. " if is_thorough and not scope.is_partial and scope.query.subject.kinds else "Not that I found. "
    )
    return f"{lead * is_closed}There is no match for {what} in the footage analysed{scope}."


def _apply_intent(
    ctx: AppContext,
    scope: QueryScope,
    finding: QueryResult,
    confirmed: list[Evidence],
    possible: list[Evidence],
) -> QueryResult:
    """To what the question wanted of them."""
    intent, shown, text, seconds = scope.query.intent, confirmed + possible, finding.text, None
    best = confirmed or possible
    if best and intent in (Intent.FIRST, Intent.LAST):
        shown = [best[0 if intent is Intent.FIRST else -1]]
        text += f" Of those, the {intent} was at {moment(shown[0].at, scope.zone)}."
    elif best and intent is Intent.HOW_LONG:
        with ctx.database.read() as session:
            rows = select(EventRow.start_at, EventRow.end_at).where(
                col(EventRow.id).in_(each.event_id for each in best)
            )
            total = sum((end - start for start, end in session.exec(rows)), timedelta())
        text, seconds = (
            f"{text} In all, {'they' if best[1:] else 'it'} lasted {length(total)}.",
            total.total_seconds(),
        )
    event_ids = [each.event_id for each in sorted(shown, key=lambda each: each.at)]
    return replace(finding, text=text, shown=shown, event_ids=event_ids, seconds=seconds)


# MERGED
# Answers what no description says, from another look at an event's pictures.


def inspect_events(ctx: AppContext, judge: YesNoScorer, scope: QueryScope) -> QueryResult:
    with ctx.database.read() as session:
        ids = list(matching_events(session, scope.filter, MAX_EVENTS + 1))
        if not ids:
            return answer_from_tracks(session, scope)
        shown = load_evidence(session, dict.fromkeys(ids[:MAX_EVENTS][::-1]), "tracked", scope.zone)
    lines = []
    for each in shown:
        with ctx.database.read() as session:
            activity = load_masked_event(ctx, session, each.event_id)
        track = main_track(activity, scope.filter.labels) or main_track(activity)
        reply = (
            _answer_about_track(judge, scope.query.question, activity, track)
            if track
            else "I have no close view."
        )
        which = " That is of the most prominent." * (
            track is not None and sum(t.label == track.label for t in activity.tracks) > 1
        )
        lines.append(f"{f'#{each.event_id}: ' * (len(shown) > 1)}{reply}{which}")
    lines.append(
        f"I looked again at {'the latest events' if ids[MAX_EVENTS:] else 'the pictures'}{scope}. "
        "The model can be wrong."
    )
    return QueryResult(
        ("\n" if shown[1:] else " ").join(lines), None, [each.event_id for each in shown], shown
    )


def _verdict_text(verdict: YesNoVerdict) -> str:
    if verdict.answer is None:
        return "I cannot tell."
    if abs(verdict.score) < CONFIRMED_SCORE:
        return "Probably." if verdict.answer else "Probably not."
    return "Yes." if verdict.answer else "No."


def _answer_about_track(judge: YesNoScorer, asked: str, activity: DetectedEvent, track: TrackedObject) -> str:
    """The model's own words pass the same filters as a description's, so they hold no name and no motive."""
    crops, thing = (
        [crop.jpeg for crop in track.crops[:MAX_CROPS]],
        "object" if track.label is Label.UNKNOWN else track.label,
    )

    def read(prompt: str, tidy: Callable[[str], str | None], form: str) -> str:
        replies = (
            judge.inference.generate(prompt, [crop], MAX_TOKENS, judge.priority).text for crop in crops
        )
        return (
            form.format(phrase)
            if (phrase := next(filter(None, map(tidy, replies)), None))
            else "I cannot tell."
        )

    if not asked.startswith("what"):
        first, _, rest = asked.replace(IT, f"the {thing}").partition(" ")
        question = f"{_TENSES.get(first, first).title()} {rest}?"
        frame = min(activity.frames, key=lambda each: abs(each.at_s - track.crops[0].at_s), default=None)
        return _verdict_text(
            YesNoVerdict(judge.score_views(question, frame.jpeg if frame else None, crops, lambda: None))
        )
    if re.search(r"carry|hold", asked):
        return _carried_item(judge, crops)
    if re.search(r"\bdo(?:ing)?$", asked):
        return read(ACTION_PROMPT.format(thing), extract_action, f"The {thing} seems to be {{}}.")
    if activity.frames and is_monochrome(activity.frames[0]):
        return "The picture is infrared or grey, so it shows no true colours."
    if track.label is Label.PERSON:
        return read(CLOTHING_PROMPT, extract_clothing, "The person seems to be wearing {}.")
    return read(COLOUR_PROMPT.format(thing), extract_colour, f"The {thing} looks {{}}.")


def _carried_item(judge: YesNoScorer, crops: list[bytes]) -> str:
    beliefs, question = Counter[str](), Question("What is the person carrying?", ("nothing", *CARRIED_ITEMS))
    for crop in crops:
        beliefs.update(judge.inference.choose([question], [crop], judge.priority)[0].probabilities)
    likeliest = max(CARRIED_ITEMS, key=beliefs.__getitem__)
    weight = judge.score_views(f"Is the person carrying {likeliest}?", None, crops, lambda: None)
    return (
        f"{'It looks like' if weight >= CONFIRMED_SCORE else 'Possibly'} {likeliest}."
        if weight > 0
        else "Nothing that I can make out."
    )


# MERGED
# Answers about this very moment, from the cameras' newest pictures.


@dataclass(frozen=True, slots=True)
class LiveVision:
    new_detector: Callable[[], Detector]
    """Called only when a question needs one, since it may have to be loaded."""
    latest_frame: Callable[[str], bytes | None] = lambda _: None
    """Of a live camera, by its name, with its privacy masks."""


def _no_detector() -> Detector:
    raise DetectorError("There is no detector to look with")


NO_LIVE_VISION = LiveVision(_no_detector)


def answer_live(ctx: AppContext, judge: YesNoScorer, eyes: LiveVision, query: Query, now: datetime) -> Answer:
    cameras = [c for c in camera_status(ctx) if query.where.has(c.name)]
    if not cameras or abs(now - ctx.clock()) > NOW_TOLERANCE:
        return Answer(
            answer="I cannot say: I have no live picture to look at. Ask about a time that is past."
        )
    instant = Span(now, now)
    lines, holes, counts = [], [], []
    for place, camera in enumerate(cameras):
        is_clear = camera.state in ("watching", "not_analysed") and place < MAX_CAMERAS
        if not (jpeg := eyes.latest_frame(camera.name) if is_clear else None):
            holes.append(
                CoverageGap(
                    camera.name, instant, "not_watched" if camera.state == "watching" else camera.state
                )
            )
            continue
        scene = live_scene(ctx, camera.name, query.where.zones, jpeg, now, eyes.new_detector)
        text, count = _answer_about_scene(scene, judge, query, camera.name)
        lines.append(f"{camera.name}: {text}" if len(cameras) > 1 else text)
        counts.append(count)
    where = listed(
        [camera.name for camera in cameras if all(camera.name != hole.camera for hole in holes)] or [""]
    )
    lines.append(
        f"That is from the picture on {where} at {moment(now, ctx.zone)}." if counts else "I cannot say."
    )
    if holes:
        lines.append(
            f"Not looked at: {listed([f'{h.camera} ({GAP_LABELS[h.reason].lower()})' for h in holes])}."
        )
    notes = [
        *query.notes,
        *(f'I cannot tell whether it is "{who}".' for who in (query.subject.role, query.subject.name) if who),
    ]
    return Answer(
        answer="\n".join([*lines, *notes]),
        window=as_window(instant, ctx.zone),
        windows=[as_window(instant, ctx.zone)],
        count=sum(filter(None, counts)) if counts and None not in counts else None,
        gaps=[hole.as_gap(ctx.zone) for hole in holes],
        intent=query.intent,
        notes=notes,
    )


def live_scene(
    ctx: AppContext,
    camera: str,
    named: Sequence[str],
    jpeg: bytes,
    now: datetime,
    detector: Callable[[], Detector],
) -> Scene:
    """Of the `named` zones, if any, which are taken as the rectangle around them."""
    config = ctx.camera_config(camera)
    zones = [zone for zone in config.layout.zones if zone.name in named] if config else []
    corners = [Box(x, y, x, y) for zone in zones for x, y in zone.corners]
    region = reduce(Box.union, corners).expanded(0.1).clipped() if corners else FULL_FRAME
    return Scene(
        crop_image(decode_jpeg(jpeg), region),
        lambda: [crop_image(each, region) for each in frames_near(ctx, camera, now)],
        detector,
    )


def _answer_about_scene(
    scene: Scene, judge: YesNoScorer, query: Query, camera: str
) -> tuple[str, int | None]:
    subject, asked, looker = query.subject, query.question, VisualQA(scene, judge)
    if asked.startswith(("how many", "count", "number of")) and subject.kinds and not subject.description:
        counts = {kind: sum(each > 0 for each in looker.score_individuals(kind)) for kind in subject.kinds}
        return f"I see {listed([kind.format_count(count) for kind, count in counts.items()])}.", sum(
            counts.values()
        )
    if not (subject.kinds or subject.description):
        seen = Counter(thing.label for thing in scene.objects if thing.is_sure and thing.label)
        return f"I see {format_counts(seen) if seen else 'no people, vehicles or animals'}.", seen.total()
    if not subject.description:
        claim = VisualQuestion(presence_question(subject.kinds[0]), subject.kinds, is_count_only=True)
    elif asked.startswith(("is ", "are ")) and not (subject.role or subject.name):
        claim = parse_visual_question(f"{asked.replace(IT, f'the {camera}').capitalize()}?")
    else:
        claim = parse_visual_question(question_from_description(subject.description))
    text = _verdict_text(looker.answer(claim))
    return "Possibly." if text in ("Yes.", "Probably.") and (subject.role or subject.name) else text, None
