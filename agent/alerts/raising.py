"""Turns a rule's match into an alert, or into part of one that the visit has already."""

from collections.abc import Sequence
from datetime import timedelta

from sqlmodel import Session, col, select

from agent.alerts.looks import looks_of
from agent.alerts.preferences import read_preferences
from agent.alerts.rule import Rule, Severity
from agent.alerts.visits import LONGEST_GAP, Look, continues, is_quieted_by
from agent.delivery.outbox import Notice, post
from agent.site import Site
from agent.store.alert_tables import AlertRow, CaseRow, RuleRow
from agent.store.cameras import camera_names
from agent.store.tables import EventRow
from agent.vocabulary import KIND_OF_LABEL
from camera.names import fold

LONGEST_VISIT = timedelta(hours=1)
"""Past this, whoever is still there is worth another alert."""
MOST_WRONG = 200
"""The latest alerts marked wrong, on one camera, that still quiet others."""


def raise_alert(site: Site, session: Session, case: CaseRow, certainty: str) -> None:
    """Safe to repeat, which lets a quieted event be judged again as it grows."""
    event, row = session.get_one(EventRow, case.event_id), session.get_one(RuleRow, case.rule_id)
    rule = Rule.model_validate(row.spec)
    looks = looks_of(session, site.media, event.id, rule.labels)
    alert = _of_visit(site, session, event, looks, case.is_history)
    if alert is None and _is_cooling(session, case, event, rule):
        case.state = "cooled"
        return
    wrong = None if certainty == "confirmed" else _marked_wrong(session, event, looks)
    was_told = alert is not None and alert.state != "quieted"
    if alert is None:
        alert = _new_alert(event, looks, rule, certainty, case.is_history)
        alert.title = _title(session, event, looks, rule)
    # A fall must not go untold because the person was announced when they walked in.
    is_emergency = (
        bool(rule.condition) and rule.severity is Severity.CRITICAL and row.text not in alert.reasons
    )
    is_graver = rule.severity.rank > Severity(alert.severity).rank or is_emergency
    alert.reasons = list(dict.fromkeys([*alert.reasons, row.text]))
    if is_graver:
        alert.severity, alert.certainty = rule.severity, certainty
        alert.title, alert.event_id = _title(session, event, looks, rule), event.id
    elif certainty == "confirmed":
        alert.certainty = certainty
    is_news = is_graver if was_told else wrong is None
    if is_news or not was_told:
        alert.state, alert.quieted_by = ("new", None) if is_news else ("quieted", wrong)
    session.add(alert)
    session.flush()
    case.alert_id, case.state = alert.id, "quieted" if alert.state == "quieted" else "raised"
    if is_news and not case.is_history:
        title = f"{'Unconfirmed: ' * (certainty == 'unconfirmed')}{alert.title}"
        body = f"{event.start_at.astimezone(site.zone):%a %H:%M:%S}. Rule: {row.text}"
        post(site, session, Notice(title, body, rule.severity, [event.id], describes=True))


def _new_alert(
    event: EventRow, looks: Sequence[Look], rule: Rule, certainty: str, is_history: bool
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


def _title(session: Session, event: EventRow, looks: Sequence[Look], rule: Rule) -> str:
    what = (
        rule.condition.removeprefix("Is there ").rstrip("?") if rule.condition.startswith("Is there ") else ""
    )
    what = what or (KIND_OF_LABEL[looks[0].label].one if looks else "something")
    return f"{camera_names(session)[event.camera_id]}: {what}"


def _of_visit(
    site: Site, session: Session, event: EventRow, looks: Sequence[Look], is_history: bool
) -> AlertRow | None:
    alerted = select(AlertRow, EventRow).join(CaseRow, col(CaseRow.alert_id) == AlertRow.id)
    alerted = alerted.join(EventRow, col(EventRow.id) == CaseRow.event_id)
    if own := session.exec(alerted.where(CaseRow.event_id == event.id)).first():
        return own[0]
    near = alerted.where(
        col(AlertRow.start_at).between(event.start_at - LONGEST_VISIT, event.end_at),
        col(AlertRow.state).in_(("new", "acknowledged")),
        AlertRow.is_history == is_history,
        col(EventRow.camera_id).in_(_with_neighbours(session, event.camera_id)),
        EventRow.end_at >= event.start_at - LONGEST_GAP,
    )
    for alert, other in session.exec(near.order_by(col(EventRow.end_at).desc()).limit(8)).all():
        is_same, before = other.camera_id == event.camera_id, looks_of(session, site.media, other.id)
        # Whoever was in view from the start of this event, and so could be going on from that one.
        first = [look for look in looks if look.start - looks[0].start <= timedelta(seconds=2)]
        if first and all(any(continues(old, new, is_same_camera=is_same) for old in before) for new in first):
            return alert
    return None


def _with_neighbours(session: Session, camera_id: int) -> set[int]:
    names = camera_names(session)
    pairs = (set(map(fold, pair)) for pair in read_preferences(session).neighbours)
    near = {name for pair in pairs if fold(names[camera_id]) in pair for name in pair}
    return {camera_id, *(key for key, name in names.items() if fold(name) in near)}


def _is_cooling(session: Session, case: CaseRow, event: EventRow, rule: Rule) -> bool:
    earlier = (
        select(CaseRow.id)
        .join(EventRow)
        .where(
            CaseRow.rule_id == case.rule_id,
            CaseRow.state == "raised",
            CaseRow.is_history == case.is_history,
            CaseRow.start_at > case.start_at - timedelta(seconds=rule.cooldown_s),
            CaseRow.start_at < case.start_at,
            EventRow.camera_id == event.camera_id,
        )
    )
    return session.exec(earlier.limit(1)).first() is not None


def _marked_wrong(session: Session, event: EventRow, looks: Sequence[Look]) -> int | None:
    """An alert that quiets this one, if every track has such a one."""
    marked = select(AlertRow.id, AlertRow.look).where(
        AlertRow.state == "wrong", AlertRow.camera_id == event.camera_id
    )
    rows = session.exec(marked.order_by(col(AlertRow.id).desc()).limit(MOST_WRONG))
    wrong = {key: Look.model_validate(look) for key, look in rows if look}
    found = [next((key for key, old in wrong.items() if is_quieted_by(old, new)), None) for new in looks]
    return found[0] if found and all(found) else None
