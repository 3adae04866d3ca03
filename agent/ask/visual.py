"""Answers for which the VLM looks at images: search by description, questions about an event, live views."""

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
from agent.inference.requests import Choose, Generate, InferenceClient
from agent.language.intents import IT
from agent.language.query import Intent, Query
from agent.language.time_filter import format_local
from agent.language.visual_questions import (
    VisualQuestion,
    parse_visual_question,
    presence_question,
    question_from_description,
)
from agent.language.vocabulary import EVENTS, format_counts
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
from common.text import format_duration, format_list
from vlm_engine import Question
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_MISSES = 4
"""Checking stops after this many rejections in a row, because later candidates are less likely."""
MAX_UNCHECKED = 3
"""How many candidates are shown if the model fails."""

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


def find_by_description(ctx: AppContext, scorer: YesNoScorer, scope: QueryScope) -> QueryResult:
    """Searches for a description, such as "white van", and has the model check the candidates."""
    subject = scope.query.subject
    # Include similar labels, which the detector confuses. The model checks each candidate anyway.
    labels = frozenset(other for label in subject.labels for other in (*family(label), Label.UNKNOWN))
    event_filter = replace(scope.filter, labels=labels)
    with ctx.database.read() as session:
        total = len(read_ids(session, event_filter.matches().subquery().c.event_id))
    if not (total or scope.coverage.any_analysed):
        return QueryResult(f"I cannot say: there is no analysed footage{scope}.", 0)
    hits: list[SearchHit] = []
    if total:
        hits = search_text(ctx.database, scorer.inference, subject.description, event_filter, MAX_SHOWN).hits
    scores, notes = _score_hits(ctx, scorer, scope, hits, labels)
    sure = [hit for hit, score in scores.items() if score is not None and score >= CONFIRMED_SCORE]
    others = [
        hit for hit, score in scores.items() if score is None or -UNSURE_SCORE < score < CONFIRMED_SCORE
    ]
    confirmed, possible = _to_evidence(ctx, sure, "confirmed"), _to_evidence(ctx, others, "possible")
    checked = sum(score is not None for score in scores.values())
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
    ctx: AppContext, inference: InferenceClient, scope: QueryScope, query_images: QueryImages, target: str
) -> QueryResult:
    """Finds events that look like the images. They are only "possible", since two white vans look alike."""
    any_label = replace(scope.filter, labels=frozenset())
    hits = search_similar(ctx, inference, query_images, any_label, MAX_SHOWN, MIN_SIMILARITY)
    possible = _to_evidence(ctx, hits, "possible")
    if not possible:
        if not scope.coverage.any_analysed:
            return QueryResult(f"I cannot say: there is no analysed footage{scope}.")
        return QueryResult(
            f"I found nothing that looks like {target}{scope}. From another side or in other light, I "
            "could miss it."
        )
    amount = EVENTS.format_count(len(possible))
    if len(possible) == MAX_SHOWN:
        amount = f"at least {amount}"
    text = (
        f"Possibly. Something looks like {target} in {amount}{scope}. "
        "That is judged by appearance alone, so it may be another."
    )
    return _apply_intent(ctx, scope, QueryResult(text), [], possible)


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
    question = question_from_description(scope.query.subject.description)
    scores = dict[SearchHit, float | None]()
    misses = 0
    try:
        for hit in hits:
            if (score := _score_hit(ctx, scorer, hit, question, labels)) is not None:
                scores[hit] = score
                misses = misses + 1 if score <= -UNSURE_SCORE else 0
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


def _result_text(scope: QueryScope, confirmed: int, possible: int, *, is_thorough: bool) -> str:
    """Words the result. `is_thorough` means that the model checked every event in the scope."""
    subject = scope.query.subject
    what = f'"{subject.description}"'
    if confirmed:
        verdict = "Possibly." if subject.role or subject.name else "Yes."
        amount = EVENTS.format_count(confirmed)
        if not is_thorough:
            amount = f"at least {amount}"
        more = f", and it is possible in {possible} more" if possible else ""
        text = f"I found {what} in {amount}{scope}{more}."
    elif possible:
        verdict = "Possibly."
        text = f"I could not confirm {what}{scope}, but it is possible in {EVENTS.format_count(possible)}."
    else:
        verdict = "No." if is_thorough and not scope.unwatched and subject.kinds else "Not that I found."
        text = f"There is no match for {what} in the footage analysed{scope}."
    return f"{verdict} {text}" if scope.query.intent is Intent.WHETHER else text


def _apply_intent(
    ctx: AppContext,
    scope: QueryScope,
    result: QueryResult,
    confirmed: list[Evidence],
    possible: list[Evidence],
) -> QueryResult:
    """Adds the events to a result: the first, the last, or all of them and their duration."""
    intent, shown, text, seconds = scope.query.intent, confirmed + possible, result.text, None
    best = confirmed or possible
    if best and intent in (Intent.FIRST, Intent.LAST):
        shown = [best[0 if intent is Intent.FIRST else -1]]
        text += f" Of those, the {intent} was at {format_local(shown[0].at, scope.zone)}."
    elif best and intent is Intent.HOW_LONG:
        with ctx.database.read() as session:
            rows = select(EventRow.start_at, EventRow.end_at).where(
                col(EventRow.id).in_(each.event_id for each in best)
            )
            total = sum((end - start for start, end in session.exec(rows)), timedelta())
        seconds = total.total_seconds()
        text += f" In all, {'they' if len(best) > 1 else 'it'} lasted {format_duration(seconds)}."
    event_ids = [each.event_id for each in sorted(shown, key=lambda each: each.at)]
    return replace(result, text=text, shown=shown, event_ids=event_ids, seconds=seconds)


def inspect_events(ctx: AppContext, scorer: YesNoScorer, scope: QueryScope) -> QueryResult:
    """Answers a question about the latest matching events, such as what a person wore."""
    with ctx.database.read() as session:
        ids = list(matching_events(session, scope.filter, MAX_EVENTS + 1))
        if not ids:
            return answer_from_tracks(session, scope)
        shown = load_evidence(session, dict.fromkeys(ids[:MAX_EVENTS][::-1]), "tracked", scope.zone)
    lines = []
    for each in shown:
        with ctx.database.read() as session:
            detected = load_masked_event(ctx, session, each.event_id)
        track = main_track(detected, scope.filter.labels) or main_track(detected)
        reply = "I have no close view."
        if track:
            reply = _answer_about_track(scorer, scope.query.question, detected, track)
            if sum(other.label == track.label for other in detected.tracks) > 1:
                reply += " That is about the most prominent one."
        lines.append(f"#{each.event_id}: {reply}" if len(shown) > 1 else reply)
    what = "the latest events" if len(ids) > MAX_EVENTS else "the pictures"
    lines.append(f"I looked again at {what}{scope}. The model can be wrong.")
    separator = "\n" if len(shown) > 1 else " "
    return QueryResult(separator.join(lines), None, [each.event_id for each in shown], shown)


def _verdict_text(verdict: YesNoVerdict) -> str:
    if verdict.answer is None:
        return "I cannot tell."
    if abs(verdict.score) < CONFIRMED_SCORE:
        return "Probably." if verdict.answer else "Probably not."
    return "Yes." if verdict.answer else "No."


def _answer_about_track(
    scorer: YesNoScorer, asked: str, detected: DetectedEvent, track: TrackedObject
) -> str:
    """Asks the model about one track. Its reply is filtered like a description, to drop names and motives."""
    crops = [crop.jpeg for crop in track.crops[:MAX_CROPS]]
    noun = "object" if track.label is Label.UNKNOWN else track.label

    def read(prompt: str, extract: Callable[[str], str | None], form: str) -> str:
        requests = (Generate(prompt, MAX_TOKENS, images=[crop], priority=scorer.priority) for crop in crops)
        replies = (scorer.inference.submit(request).text for request in requests)
        phrase = next(filter(None, map(extract, replies)), None)
        return form.format(phrase) if phrase else "I cannot tell."

    if not asked.startswith("what"):
        first, _, rest = asked.replace(IT, f"the {noun}").partition(" ")
        question = f"{_TENSES.get(first, first).title()} {rest}?"
        frame = min(detected.frames, key=lambda each: abs(each.at_s - track.crops[0].at_s), default=None)
        return _verdict_text(
            YesNoVerdict(scorer.score_views(question, frame.jpeg if frame else None, crops, lambda: None))
        )
    if re.search(r"carry|hold", asked):
        return _carried_item(scorer, crops)
    if re.search(r"\bdo(?:ing)?$", asked):
        return read(ACTION_PROMPT.format(noun), extract_action, f"The {noun} seems to be {{}}.")
    if detected.frames and is_monochrome(detected.frames[0]):
        return "The picture is infrared or grey, so it shows no true colours."
    if track.label is Label.PERSON:
        return read(CLOTHING_PROMPT, extract_clothing, "The person seems to be wearing {}.")
    return read(COLOUR_PROMPT.format(noun), extract_colour, f"The {noun} looks {{}}.")


def _carried_item(scorer: YesNoScorer, crops: list[bytes]) -> str:
    probabilities = Counter[str]()
    question = Question("What is the person carrying?", ("nothing", *CARRIED_ITEMS))
    for crop in crops:
        [choice] = scorer.inference.submit(Choose([question], images=[crop], priority=scorer.priority))
        probabilities.update(choice.probabilities)
    likeliest = max(CARRIED_ITEMS, key=probabilities.__getitem__)
    score = scorer.score_views(f"Is the person carrying {likeliest}?", None, crops, lambda: None)
    if score <= 0:
        return "Nothing that I can make out."
    return f"{'It looks like' if score >= CONFIRMED_SCORE else 'Possibly'} {likeliest}."


@dataclass(frozen=True, slots=True)
class LiveVision:
    """What is needed to look at a camera's live image."""

    new_detector: Callable[[], Detector]
    """Called only when a question needs a detector, since it may have to be loaded."""
    latest_frame: Callable[[str], bytes | None] = lambda _: None
    """Returns the latest JPEG of the named camera, with its privacy masks applied."""


def _no_detector() -> Detector:
    raise DetectorError("There is no object detector")


NO_LIVE_VISION = LiveVision(_no_detector)


def answer_live(
    ctx: AppContext, scorer: YesNoScorer, vision: LiveVision, query: Query, now: datetime
) -> Answer:
    """Answers a question about the present moment, from each camera's latest frame."""
    cameras = [each for each in camera_status(ctx) if query.where.has(each.name)]
    if not cameras or abs(now - ctx.clock()) > NOW_TOLERANCE:
        return Answer(answer="I cannot say: I have no live picture to look at. Ask about a time in the past.")
    instant = Span(now, now)
    lines, gaps, counts = [], [], {}
    for index, camera in enumerate(cameras):
        can_look = camera.state in ("watching", "not_analysed") and index < MAX_CAMERAS
        if jpeg := vision.latest_frame(camera.name) if can_look else None:
            scene = live_scene(ctx, camera.name, query.where.zones, jpeg, now, vision.new_detector)
            text, counts[camera.name] = _answer_about_scene(scene, scorer, query, camera.name)
            lines.append(f"{camera.name}: {text}" if len(cameras) > 1 else text)
        else:
            reason = "not_watched" if camera.state == "watching" else camera.state
            gaps.append(CoverageGap(camera.name, instant, reason))
    if counts:
        lines.append(
            f"That is from the picture on {format_list([*counts])} at {format_local(now, ctx.zone)}."
        )
    else:
        lines.append("I cannot say.")
    if missed := [f"{gap.camera} ({GAP_LABELS[gap.reason].lower()})" for gap in gaps]:
        lines.append(f"Not looked at: {format_list(missed)}.")
    unknown = filter(None, (query.subject.role, query.subject.name))
    notes = [*query.notes, *(f'I cannot tell whether it is "{who}".' for who in unknown)]
    return Answer(
        answer="\n".join([*lines, *notes]),
        window=as_window(instant, ctx.zone),
        windows=[as_window(instant, ctx.zone)],
        count=sum(filter(None, counts.values())) if counts and None not in counts.values() else None,
        gaps=[gap.as_gap(ctx.zone) for gap in gaps],
        intent=query.intent,
        notes=notes,
    )


def live_scene(
    ctx: AppContext,
    camera: str,
    zone_names: Sequence[str],
    jpeg: bytes,
    now: datetime,
    detector: Callable[[], Detector],
) -> Scene:
    """Makes a scene of a live frame, cropped to the rectangle around the named zones, if any."""
    config = ctx.camera_config(camera)
    zones = [zone for zone in config.layout.zones if zone.name in zone_names] if config else []
    corners = [Box(x, y, x, y) for zone in zones for x, y in zone.corners]
    region = reduce(Box.union, corners).expanded(0.1).clipped() if corners else FULL_FRAME
    return Scene(
        crop_image(decode_jpeg(jpeg), region),
        lambda: [crop_image(each, region) for each in frames_near(ctx, camera, now)],
        detector,
    )


def _answer_about_scene(
    scene: Scene, scorer: YesNoScorer, query: Query, camera: str
) -> tuple[str, int | None]:
    """Returns the answer for one camera, and the count if the question has one."""
    subject, asked, vqa = query.subject, query.question, VisualQA(scene, scorer)
    if asked.startswith(("how many", "count", "number of")) and subject.kinds and not subject.description:
        counts = {kind: sum(each > 0 for each in vqa.score_individuals(kind)) for kind in subject.kinds}
        listed = format_list([kind.format_count(count) for kind, count in counts.items()])
        return f"I see {listed}.", sum(counts.values())
    if not (subject.kinds or subject.description):
        seen = Counter(each.label for each in scene.objects if each.is_sure and each.label)
        return f"I see {format_counts(seen) if seen else 'no people, vehicles or animals'}.", seen.total()
    if not subject.description:
        question = VisualQuestion(presence_question(subject.kinds[0]), subject.kinds, is_count_only=True)
    elif asked.startswith(("is ", "are ")) and not (subject.role or subject.name):
        question = parse_visual_question(f"{asked.replace(IT, f'the {camera}').capitalize()}?")
    else:
        question = parse_visual_question(question_from_description(subject.description))
    text = _verdict_text(vqa.answer(question))
    if text in ("Yes.", "Probably.") and (subject.role or subject.name):
        return "Possibly.", None
    return text, None
