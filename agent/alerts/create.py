"""Creates alerts from rule matches, one for each visit."""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

import numpy as np
from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleMatchRow, RuleRow
from agent.db.cameras import camera_names
from agent.db.media_folder import MediaFolder
from agent.db.tables import EventRow, ImageRow, TrackRow
from agent.language.rule import Rule, Severity
from agent.language.vocabulary import KIND_OF_LABEL
from agent.notifications.outbox import Notification, enqueue, read_preferences
from agent.schemas import Result
from agent.vision.vqa import decode_jpeg
from camera.names import fold
from camera.tracking.tracklet import colour_signature, colour_similarity
from camera.types import FULL_FRAME, Box, Label, family

log = logging.getLogger(__name__)

MAX_VISIT = timedelta(hours=1)
"""Past this, whoever is still there is worth another alert."""
MAX_FALSE_ALARMS = 200
"""The latest alerts marked wrong, on one camera, that still quiet others."""

MAX_VISIT_GAP = timedelta(seconds=60)
SPLIT_EVENT_GAP = timedelta(seconds=1)
"""A long event is stored in parts that follow each other this closely."""
ACROSS_CAMERAS, IN_ONE_VIEW, CLOSE = 0.5, 0.6, 0.8
"""Shares of colours in common."""
MIN_PERSON_CONFIDENCE = 0.7

MAX_TRACKS = 20
_SUBJECT = Box(0.25, 0.12, 0.75, 0.88)
"""Of a crop, whose margins are scene."""

# MERGED
# Turns a rule's match into an alert, or into part of one that the visit has already.


def create_alert(ctx: AppContext, session: Session, case: RuleMatchRow, certainty: str) -> None:
    """Safe to repeat, which lets an event be judged again as it grows."""
    event, row = session.get_one(EventRow, case.event_id), session.get_one(RuleRow, case.rule_id)
    rule = Rule.model_validate(row.spec)
    looks = load_appearances(session, ctx.media, event.id, rule.labels)
    alert = _find_visit_alert(ctx, session, event, looks, case.is_history)
    if alert is None and _is_in_cooldown(session, case, event, rule):
        case.state = "cooled"
        return
    is_first = alert is None
    alert = alert or _new_alert(event, looks, rule, certainty, case.is_history)
    if is_first or _should_notify_again(alert, case, rule, row.text, looks, certainty):
        alert.severity = max(rule.severity, Severity(alert.severity), key=lambda each: each.rank)
        alert.title, alert.event_id, alert.certainty = (
            _title(session, event, looks, rule),
            event.id,
            certainty,
        )
        alert.state, alert.is_told = "new", False
    elif certainty == "confirmed":
        alert.certainty = certainty
    alert.reasons = list(dict.fromkeys([*alert.reasons, row.text]))
    if not alert.is_told and alert.state in ("new", "quieted"):
        _notify(ctx, session, alert, event, looks, row.text)
    session.add(alert)
    session.flush()
    case.alert_id, case.state = alert.id, "raised" if alert.is_told else "held"


# MERGED
# Whether two tracks are one visit, or one false alarm twice. It is policy only.
#
# To join two visitors would lose an alert, so a doubt keeps them apart.


class TrackAppearance(Result):
    """Where a track was, and its colours."""

    label: Label
    confidence: float
    start: datetime
    end: datetime
    first: Box
    middle: Box
    last: Box
    colours: list[float]
    """Empty if it has no picture."""


def _should_notify_again(
    alert: AlertRow,
    case: RuleMatchRow,
    rule: Rule,
    text: str,
    looks: Sequence[TrackAppearance],
    certainty: str,
) -> bool:
    """Neither an intruder nor a fall may go untold because a cat, or their own arrival, came first."""
    if not alert.has_person and any(map(is_confident_person, looks)):
        return True
    if case.alert_id == alert.id:
        return False
    is_fresh = (
        text not in alert.reasons or alert.state != "new" or certainty == "confirmed" != alert.certainty
    )
    is_emergency = bool(rule.condition) and rule.severity is Severity.CRITICAL and is_fresh
    return is_emergency or rule.severity.rank > Severity(alert.severity).rank


def _notify(
    ctx: AppContext,
    session: Session,
    alert: AlertRow,
    event: EventRow,
    looks: Sequence[TrackAppearance],
    text: str,
) -> None:
    alert.quieted_by = None if alert.certainty == "confirmed" else _find_false_alarm(session, event, looks)
    alert.state = "quieted" if alert.quieted_by else "new"
    if alert.quieted_by:
        return
    title = f"{'Unconfirmed: ' * (alert.certainty == 'unconfirmed')}{alert.title}"
    body = f"{event.start_at.astimezone(ctx.zone):%a %H:%M:%S}. Rule: {text}"
    notice = Notification(title, body, Severity(alert.severity), [event.id], wants_description=True)
    alert.is_told = alert.is_history or enqueue(ctx, session, notice)
    alert.has_person |= any(look.label is Label.PERSON for look in looks)


def _new_alert(
    event: EventRow, looks: Sequence[TrackAppearance], rule: Rule, certainty: str, is_history: bool
) -> AlertRow:
    return AlertRow(
        kind="visit",
        camera_id=event.camera_id,
        event_id=event.id,
        start_at=event.start_at,
        title="",
        severity=rule.severity,
        certainty=certainty,
        is_history=is_history,
        look=looks[0].model_dump(mode="json") if looks else None,
    )


def _title(session: Session, event: EventRow, looks: Sequence[TrackAppearance], rule: Rule) -> str:
    what = (
        rule.condition.removeprefix("Is there ").rstrip("?") if rule.condition.startswith("Is there ") else ""
    )
    what = what or (
        KIND_OF_LABEL[min(looks, key=lambda look: look.label is not Label.PERSON).label].one
        if looks
        else "something"
    )
    return f"{camera_names(session)[event.camera_id]}: {what}"


def _find_visit_alert(
    ctx: AppContext, session: Session, event: EventRow, looks: Sequence[TrackAppearance], is_history: bool
) -> AlertRow | None:
    its_own = select(AlertRow).where(AlertRow.event_id == event.id, AlertRow.kind == "visit")
    if own := session.exec(its_own.order_by(col(AlertRow.id))).first():
        return own
    alerted = select(AlertRow, EventRow).join(RuleMatchRow, col(RuleMatchRow.alert_id) == AlertRow.id)
    alerted = alerted.join(EventRow, col(EventRow.id) == RuleMatchRow.event_id).where(EventRow.id != event.id)
    near = alerted.where(
        col(AlertRow.start_at).between(event.start_at - MAX_VISIT, event.end_at),
        col(AlertRow.state).in_(("new", "acknowledged")),
        AlertRow.is_history == is_history,
        col(EventRow.camera_id).in_(_with_neighbours(session, event.camera_id)),
        EventRow.end_at >= event.start_at - MAX_VISIT_GAP,
    )
    for alert, other in session.exec(near.order_by(col(EventRow.end_at).desc()).limit(8)).all():
        is_same, before = other.camera_id == event.camera_id, load_appearances(session, ctx.media, other.id)
        if looks and all(
            any(is_same_visit(old, new, is_same_camera=is_same) for old in before) for new in looks
        ):
            return alert
    return None


def _with_neighbours(session: Session, camera_id: int) -> set[int]:
    names = camera_names(session)
    pairs = (set(map(fold, pair)) for pair in read_preferences(session).neighbours)
    near = {name for pair in pairs if fold(names[camera_id]) in pair for name in pair}
    return {camera_id, *(key for key, name in names.items() if fold(name) in near)}


def _is_in_cooldown(session: Session, case: RuleMatchRow, event: EventRow, rule: Rule) -> bool:
    earlier = (
        select(RuleMatchRow.id)
        .join(EventRow)
        .where(
            RuleMatchRow.rule_id == case.rule_id,
            RuleMatchRow.state == "raised",
            RuleMatchRow.is_history == case.is_history,
            RuleMatchRow.start_at > case.start_at - timedelta(seconds=rule.cooldown_s),
            RuleMatchRow.start_at < case.start_at,
            EventRow.camera_id == event.camera_id,
        )
    )
    return session.exec(earlier.limit(1)).first() is not None


def _find_false_alarm(session: Session, event: EventRow, looks: Sequence[TrackAppearance]) -> int | None:
    """An alert that quiets this one, if every track has such a one."""
    marked = select(AlertRow.id, AlertRow.look).where(
        AlertRow.state == "wrong", AlertRow.camera_id == event.camera_id
    )
    rows = session.exec(marked.order_by(col(AlertRow.id).desc()).limit(MAX_FALSE_ALARMS))
    wrong = {key: TrackAppearance.model_validate(look) for key, look in rows if look}
    found = [
        next((key for key, old in wrong.items() if is_same_false_alarm(old, new)), None) for new in looks
    ]
    return found[0] if found and all(found) else None


def is_same_visit(earlier: TrackAppearance, later: TrackAppearance, *, is_same_camera: bool) -> bool:
    """On one camera, it must go on from where the other was lost. Whoever walked out may be anyone next."""
    gap = later.start - earlier.end
    if later.label not in family(earlier.label) or gap > MAX_VISIT_GAP or later.end < earlier.start:
        return False
    if not is_same_camera:
        return _colour_similarity(earlier, later) >= ACROSS_CAMERAS
    if earlier.last.overlap(later.first) < 0.5:
        return False
    was_lost = not (earlier.last.touches_edge or later.first.touches_edge)
    return abs(gap) <= SPLIT_EVENT_GAP or (was_lost and _colour_similarity(earlier, later) >= IN_ONE_VIEW)


def is_confident_person(look: TrackAppearance) -> bool:
    return look.label is Label.PERSON and look.confidence >= MIN_PERSON_CONFIDENCE


def is_same_false_alarm(wrong: TrackAppearance, new: TrackAppearance) -> bool:
    if is_confident_person(new):
        return False
    return (
        new.label in family(wrong.label)
        and wrong.middle.iou(new.middle) >= 0.5
        and _colour_similarity(wrong, new) >= CLOSE
    )


def _colour_similarity(first: TrackAppearance, second: TrackAppearance) -> float:
    if not (first.colours and second.colours):
        return 0
    return colour_similarity(np.array(first.colours, np.float32), np.array(second.colours, np.float32))


# MERGED
# Reads the looks of an event's tracks from the store.


def load_appearances(
    session: Session, media: MediaFolder, event_id: int, labels: Collection[Label] = ()
) -> list[TrackAppearance]:
    """The earliest first. Of a crowd, the first and the last few."""
    tracks = select(TrackRow).where(
        TrackRow.event_id == event_id, col(TrackRow.label).in_(labels or list(Label))
    )
    rows = list(session.exec(tracks.order_by(col(TrackRow.start_at), col(TrackRow.id))))
    del rows[MAX_TRACKS // 2 : -MAX_TRACKS // 2]
    return [_appearance(session, media, row) for row in rows]


def _appearance(session: Session, media: MediaFolder, track: TrackRow) -> TrackAppearance:
    boxes = [Box(*box) for _, *box in track.path] or [FULL_FRAME]
    crop = session.exec(
        select(ImageRow.file).where(ImageRow.track_id == track.id, ImageRow.rank == 0)
    ).first()
    colours: list[float] = []
    try:
        if crop:
            colours = (
                colour_signature(decode_jpeg(media.read(crop)), _SUBJECT).astype(float).round(4).tolist()
            )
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
