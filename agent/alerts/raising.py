"""Turns a rule's match into an alert, or into part of one that the visit has already."""

from collections.abc import Sequence
from datetime import timedelta

from sqlmodel import Session, col, select

from agent.alerts.looks import looks_of
from agent.alerts.preferences import read_preferences
from agent.alerts.rule import Rule, Severity
from agent.alerts.visits import LONGEST_GAP, Look, continues, is_confident_person, is_quieted_by
from agent.delivery.outbox import Notice, post
from agent.site import Site
from agent.store.alert_tables import AlertRow, CaseRow, RuleRow
from agent.store.cameras import camera_names
from agent.store.tables import EventRow
from agent.vocabulary import KIND_OF_LABEL
from camera.labels import Label
from camera.names import fold

LONGEST_VISIT = timedelta(hours=1)
"""Past this, whoever is still there is worth another alert."""
MOST_WRONG = 200
"""The latest alerts marked wrong, on one camera, that still quiet others."""


def raise_alert(site: Site, session: Session, case: CaseRow, certainty: str) -> None:
    """Safe to repeat, which lets an event be judged again as it grows."""
    event, row = session.get_one(EventRow, case.event_id), session.get_one(RuleRow, case.rule_id)
    rule = Rule.model_validate(row.spec)
    looks = looks_of(session, site.media, event.id, rule.labels)
    alert = _of_visit(site, session, event, looks, case.is_history)
    if alert is None and _is_cooling(session, case, event, rule):
        case.state = "cooled"
        return
    is_first = alert is None
    alert = alert or _new_alert(event, looks, rule, certainty, case.is_history)
    if is_first or _is_news(alert, case, rule, row.text, looks, certainty):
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
        _tell(site, session, alert, event, looks, row.text)
    session.add(alert)
    session.flush()
    case.alert_id, case.state = alert.id, "raised" if alert.is_told else "held"


def _is_news(
    alert: AlertRow, case: CaseRow, rule: Rule, text: str, looks: Sequence[Look], certainty: str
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


def _tell(
    site: Site, session: Session, alert: AlertRow, event: EventRow, looks: Sequence[Look], text: str
) -> None:
    alert.quieted_by = None if alert.certainty == "confirmed" else _marked_wrong(session, event, looks)
    alert.state = "quieted" if alert.quieted_by else "new"
    if alert.quieted_by:
        return
    title = f"{'Unconfirmed: ' * (alert.certainty == 'unconfirmed')}{alert.title}"
    body = f"{event.start_at.astimezone(site.zone):%a %H:%M:%S}. Rule: {text}"
    notice = Notice(title, body, Severity(alert.severity), [event.id], describes=True)
    alert.is_told = alert.is_history or post(site, session, notice)
    alert.has_person |= any(look.label is Label.PERSON for look in looks)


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
    what = what or (
        KIND_OF_LABEL[min(looks, key=lambda look: look.label is not Label.PERSON).label].one
        if looks
        else "something"
    )
    return f"{camera_names(session)[event.camera_id]}: {what}"


def _of_visit(
    site: Site, session: Session, event: EventRow, looks: Sequence[Look], is_history: bool
) -> AlertRow | None:
    its_own = select(AlertRow).where(AlertRow.event_id == event.id, AlertRow.kind == "visit")
    if own := session.exec(its_own.order_by(col(AlertRow.id))).first():
        return own
    alerted = select(AlertRow, EventRow).join(CaseRow, col(CaseRow.alert_id) == AlertRow.id)
    alerted = alerted.join(EventRow, col(EventRow.id) == CaseRow.event_id).where(EventRow.id != event.id)
    near = alerted.where(
        col(AlertRow.start_at).between(event.start_at - LONGEST_VISIT, event.end_at),
        col(AlertRow.state).in_(("new", "acknowledged")),
        AlertRow.is_history == is_history,
        col(EventRow.camera_id).in_(_with_neighbours(session, event.camera_id)),
        EventRow.end_at >= event.start_at - LONGEST_GAP,
    )
    for alert, other in session.exec(near.order_by(col(EventRow.end_at).desc()).limit(8)).all():
        is_same, before = other.camera_id == event.camera_id, looks_of(session, site.media, other.id)
        if looks and all(any(continues(old, new, is_same_camera=is_same) for old in before) for new in looks):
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
