"""Creates alerts from rule matches, with one alert for each visit.

Tracks are compared by position and colour. Treating two visitors as one would lose an alert, so in doubt they
are kept apart.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import lru_cache

import numpy as np
from sqlmodel import Session, col, select

from agent.alerts.matching import TrackMatch
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleMatchRow, RuleRow
from agent.db.cameras import camera_names
from agent.db.media_folder import MediaFolder
from agent.db.tables import EventRow, ImageRow, TrackRow
from agent.language.vocabulary import KIND_OF_LABEL
from agent.notifications.outbox import Notification, enqueue, find_recipients, read_preferences
from agent.query.rule import Rule, Severity
from agent.schemas import Result
from agent.vision.vqa import decode_jpeg
from camera.names import fold
from camera.tracking.tracklet import colour_signature, colour_similarity
from camera.types import FULL_FRAME, Box, Label, family
from common.text import format_weekday_time

log = logging.getLogger(__name__)

MAX_VISIT = timedelta(hours=1)
"""A visit that lasts longer than this gets another alert."""
MAX_FALSE_ALARMS = 200
"""How many of a camera's latest alerts marked wrong are compared with a new alert."""

MAX_VISIT_GAP = timedelta(seconds=60)
SPLIT_EVENT_GAP = timedelta(seconds=1)
"""The longest gap between the parts into which a long event is split."""
# Colour similarity is the share of colours that two tracks have in common.
MIN_SIMILARITY_ACROSS_CAMERAS = 0.5
MIN_SIMILARITY_SAME_CAMERA = 0.6
MIN_SIMILARITY_FALSE_ALARM = 0.8
MIN_PERSON_CONFIDENCE = 0.7

MAX_TRACKS = 20
_CROP_CENTRE = Box(0.25, 0.12, 0.75, 0.88)
"""The part of a crop that shows the object. The margins are background."""


def create_alert(
    ctx: AppContext, session: Session, match: RuleMatchRow, found: TrackMatch, certainty: str
) -> None:
    """Creates or updates the alert for a rule match. It is safe to call again as the event grows."""
    event, rule_row = session.get_one(EventRow, match.event_id), session.get_one(RuleRow, match.rule_id)
    rule = Rule.model_validate(rule_row.spec)
    appearances = load_appearances(session, ctx.media, event.id, found.tracks)
    alert = _find_visit_alert(ctx, session, event, appearances, match.is_history)
    is_first = alert is None or (alert.state == "muted" and not found.mute)
    is_cooling = bool(rule.cooldown_s) and _is_in_cooldown(session, match, event, rule)
    if is_first and is_cooling:
        match.state = "cooled"
        return
    alert = alert or AlertRow(
        kind="visit",
        camera_id=event.camera_id,
        start_at=event.start_at,
        title="",
        severity=rule.severity,
        is_history=match.is_history,
    )
    if is_first:
        alert.severity, alert.reasons, alert.sent_to = rule.severity, [], []
        alert.look = appearances[0].model_dump(mode="json") if appearances else None
    if is_first or (
        not found.mute and _should_notify_again(alert, match, rule, rule_row.text, appearances, certainty)
    ):
        if _has_person_joined(alert, appearances):
            alert.sent_to = []
        alert.severity = max(rule.severity, Severity(alert.severity), key=lambda each: each.rank)
        alert.title = f"{camera_names(session)[event.camera_id]}: {_subject(appearances, rule)}"
        alert.event_id, alert.certainty, alert.is_told = event.id, certainty, False
        alert.state = "muted" if found.mute else "new"
        alert.muted_by, alert.mute_text = (found.mute.id, found.mute.text) if found.mute else (None, None)
    elif certainty == "confirmed":
        alert.certainty = certainty
    alert.reasons = list(dict.fromkeys([*alert.reasons, rule_row.text]))
    if not found.mute:
        notification = _notification(ctx, alert, event, rule, rule_row.text)
        if not alert.is_told and alert.state in ("new", "quieted"):
            _notify(ctx, session, alert, event, appearances, notification)
        elif not is_cooling and (match.state != "raised" or any(map(is_confident_person, appearances))):
            _notify_others(ctx, session, alert, replace(notification, severity=rule.severity))
    session.add(alert)
    session.flush()
    match.alert_id = alert.id
    if not found.mute:
        match.state = "raised" if alert.is_told else "held"
    elif match.state != "raised":
        match.state = "muted"


class TrackAppearance(Result):
    """A track's position and colours. It is stored as JSON in `AlertRow.look`."""

    label: Label
    confidence: float
    start: datetime
    end: datetime
    first: Box
    middle: Box
    last: Box
    colours: list[float]
    """Empty if the track has no crop."""


def _should_notify_again(
    alert: AlertRow,
    match: RuleMatchRow,
    rule: Rule,
    text: str,
    appearances: Sequence[TrackAppearance],
    certainty: str,
) -> bool:
    """Whether a match needs a second message for a visit that already has an alert.

    It does if a person has joined, if the rule is more severe, or if a critical condition has become true.
    Otherwise an intruder could be missed because a cat came first, or a fall because the arrival did.
    """
    if _has_person_joined(alert, appearances):
        return True
    if match.alert_id == alert.id and match.state != "muted":
        return False
    is_newly_confirmed = certainty == "confirmed" and alert.certainty != "confirmed"
    is_fresh = text not in alert.reasons or alert.state != "new" or is_newly_confirmed
    is_emergency = bool(rule.condition) and rule.severity is Severity.CRITICAL and is_fresh
    return is_emergency or rule.severity.rank > Severity(alert.severity).rank


def _has_person_joined(alert: AlertRow, appearances: Sequence[TrackAppearance]) -> bool:
    return not alert.has_person and any(map(is_confident_person, appearances))


def _notification(ctx: AppContext, alert: AlertRow, event: EventRow, rule: Rule, text: str) -> Notification:
    title = f"Unconfirmed: {alert.title}" if alert.certainty == "unconfirmed" else alert.title
    body = f"{format_weekday_time(event.start_at.astimezone(ctx.zone), seconds=True)}. Rule: {text}"
    return Notification(
        title,
        body,
        Severity(alert.severity),
        [event.id],
        wants_description=True,
        destinations=rule.destinations,
    )


def _notify(
    ctx: AppContext,
    session: Session,
    alert: AlertRow,
    event: EventRow,
    appearances: Sequence[TrackAppearance],
    notification: Notification,
) -> None:
    """Queues the alert's message, unless the alert resembles one that the owner marked wrong."""
    alert.quieted_by = (
        None if alert.certainty == "confirmed" else _find_false_alarm(session, event, appearances)
    )
    alert.state = "quieted" if alert.quieted_by else "new"
    if alert.quieted_by:
        return
    alert.is_told = alert.is_history or enqueue(ctx, session, notification)
    if alert.is_told and alert.sent_to is not None:
        alert.sent_to = sorted({*alert.sent_to, *find_recipients(session, notification)})
    alert.has_person |= any(appearance.label is Label.PERSON for appearance in appearances)


def _notify_others(ctx: AppContext, session: Session, alert: AlertRow, notification: Notification) -> None:
    """Sends an alert to those of a rule's destinations that the visit's other rules did not choose."""
    if alert.is_history or alert.sent_to is None or alert.state == "wrong":
        return
    others = set(find_recipients(session, notification)) - set(alert.sent_to)
    if others and enqueue(ctx, session, replace(notification, destinations=others)):
        alert.sent_to = sorted({*alert.sent_to, *others})


def _subject(appearances: Sequence[TrackAppearance], rule: Rule) -> str:
    """Names what was seen, for the title. A person comes before any other object."""
    if rule.condition.startswith("Is there ") and not rule.negate_condition:
        return rule.condition.removeprefix("Is there ").rstrip("?")
    labels = [each.label for each in appearances]
    if not labels:
        return "something"
    return KIND_OF_LABEL[Label.PERSON if Label.PERSON in labels else labels[0]].one


def _find_visit_alert(
    ctx: AppContext,
    session: Session,
    event: EventRow,
    appearances: Sequence[TrackAppearance],
    is_history: bool,
) -> AlertRow | None:
    """Returns this event's alert, or that of a recent event with the same visitors."""
    own_alerts = select(AlertRow).where(AlertRow.event_id == event.id, AlertRow.kind == "visit")
    if own := session.exec(own_alerts.order_by(col(AlertRow.id))).first():
        return own
    alerted = select(AlertRow, EventRow).join(RuleMatchRow, col(RuleMatchRow.alert_id) == AlertRow.id)
    alerted = alerted.join(EventRow, col(EventRow.id) == RuleMatchRow.event_id).where(EventRow.id != event.id)
    nearby = alerted.where(
        col(AlertRow.start_at).between(event.start_at - MAX_VISIT, event.end_at),
        col(AlertRow.state).in_(("new", "acknowledged")),
        AlertRow.is_history == is_history,
        col(EventRow.camera_id).in_(_with_neighbours(session, event.camera_id)),
        EventRow.end_at >= event.start_at - MAX_VISIT_GAP,
    )
    for alert, other in session.exec(nearby.order_by(col(EventRow.end_at).desc()).limit(8)).all():
        is_same, before = other.camera_id == event.camera_id, load_appearances(session, ctx.media, other.id)
        if appearances and all(
            any(_is_same_visit(old, new, is_same_camera=is_same) for old in before) for new in appearances
        ):
            return alert
    return None


def _with_neighbours(session: Session, camera_id: int) -> set[int]:
    names = camera_names(session)
    pairs = (set(map(fold, pair)) for pair in read_preferences(session).neighbours)
    nearby = {name for pair in pairs if fold(names[camera_id]) in pair for name in pair}
    return {camera_id, *(key for key, name in names.items() if fold(name) in nearby)}


def _is_in_cooldown(session: Session, match: RuleMatchRow, event: EventRow, rule: Rule) -> bool:
    earlier = (
        select(RuleMatchRow.id)
        .join(EventRow)
        .where(
            RuleMatchRow.rule_id == match.rule_id,
            RuleMatchRow.state == "raised",
            RuleMatchRow.is_history == match.is_history,
            RuleMatchRow.start_at > match.start_at - timedelta(seconds=rule.cooldown_s),
            RuleMatchRow.start_at < match.start_at,
            EventRow.camera_id == event.camera_id,
        )
    )
    return session.exec(earlier.limit(1)).first() is not None


def _find_false_alarm(
    session: Session, event: EventRow, appearances: Sequence[TrackAppearance]
) -> int | None:
    """Returns the id of a similar alert marked wrong, if every track resembles one."""
    marked = select(AlertRow.id, AlertRow.look).where(
        AlertRow.state == "wrong", AlertRow.camera_id == event.camera_id
    )
    rows = session.exec(marked.order_by(col(AlertRow.id).desc()).limit(MAX_FALSE_ALARMS))
    wrong = {key: TrackAppearance.model_validate(appearance) for key, appearance in rows if appearance}
    found = [
        next((key for key, old in wrong.items() if _is_same_false_alarm(old, new)), None)
        for new in appearances
    ]
    return found[0] if found and all(found) else None


def _is_same_visit(earlier: TrackAppearance, later: TrackAppearance, *, is_same_camera: bool) -> bool:
    """Whether the later track continues the earlier one.

    On one camera it must start where the earlier track was lost. A track that left at the edge of the frame
    is not continued, because the next to enter could be someone else.
    """
    gap = later.start - earlier.end
    if later.label not in family(earlier.label) or gap > MAX_VISIT_GAP or later.end < earlier.start:
        return False
    if not is_same_camera:
        return _colour_similarity(earlier, later) >= MIN_SIMILARITY_ACROSS_CAMERAS
    if earlier.last.overlap(later.first) < 0.5:
        return False
    was_lost = not (earlier.last.touches_edge or later.first.touches_edge)
    return abs(gap) <= SPLIT_EVENT_GAP or (
        was_lost and _colour_similarity(earlier, later) >= MIN_SIMILARITY_SAME_CAMERA
    )


def is_confident_person(appearance: TrackAppearance) -> bool:
    return appearance.label is Label.PERSON and appearance.confidence >= MIN_PERSON_CONFIDENCE


def _is_same_false_alarm(wrong: TrackAppearance, new: TrackAppearance) -> bool:
    """Whether a new track resembles one marked wrong. A confident person never does."""
    if is_confident_person(new):
        return False
    return (
        new.label in family(wrong.label)
        and wrong.middle.iou(new.middle) >= 0.5
        and _colour_similarity(wrong, new) >= MIN_SIMILARITY_FALSE_ALARM
    )


def _colour_similarity(first: TrackAppearance, second: TrackAppearance) -> float:
    if not (first.colours and second.colours):
        return 0
    return colour_similarity(np.array(first.colours, np.float32), np.array(second.colours, np.float32))


def load_appearances(
    session: Session, media: MediaFolder, event_id: int, track_ids: Collection[int] = ()
) -> list[TrackAppearance]:
    """Loads these tracks of an event, or all, earliest first. With many, only the first and last few."""
    tracks = select(TrackRow).where(TrackRow.event_id == event_id)
    ordered = session.exec(tracks.order_by(col(TrackRow.start_at), col(TrackRow.id)))
    rows = [row for row in ordered if not track_ids or row.id in track_ids]
    del rows[MAX_TRACKS // 2 : -MAX_TRACKS // 2]
    return [_appearance(session, media, row) for row in rows]


@lru_cache(maxsize=4 * MAX_TRACKS)
def _colours(jpeg: bytes) -> list[float]:
    """Returns a crop's colours. They are cached, because each rule that matches an event needs them."""
    colours: list[float] = colour_signature(decode_jpeg(jpeg), _CROP_CENTRE).astype(float).round(4).tolist()
    return colours


def _appearance(session: Session, media: MediaFolder, track: TrackRow) -> TrackAppearance:
    boxes = [Box(*box) for _, *box in track.path] or [FULL_FRAME]
    crop = session.exec(
        select(ImageRow.file).where(ImageRow.track_id == track.id, ImageRow.rank == 0)
    ).first()
    colours: list[float] = []
    try:
        if crop:
            colours = _colours(media.read(crop))
    except OSError as error:
        log.debug("A track's colours are unknown: %s", error)
    return TrackAppearance(
        label=Label(track.label),
        confidence=track.confidence,
        start=track.start_at,
        end=track.end_at,
        first=boxes[0],
        middle=boxes[len(boxes) // 2],
        last=boxes[-1],
        colours=colours,
    )
