"""The nightly review: the models' backlog, a second look at what was doubtful, and what was unusual."""

import logging
from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from sqlmodel import Session, col, select, update
from sqlmodel.sql.expression import SelectOfScalar

from agent.alerts.conditions import judge_event
from agent.alerts.rule import Rule, Severity
from agent.ask.times.when import DAY
from agent.errors import NotFound
from agent.jobs.executor import Executor, Priority
from agent.looking.judge import Judge
from agent.schedules.outcome import Outcome
from agent.site import Site
from agent.spans import Span
from agent.store.alert_tables import AlertRow, CaseRow, RuleRow
from agent.store.cameras import camera_names
from agent.store.health import clearly_watched, spans_in
from agent.store.tables import EventRow, JobRow, JobState, TrackRow
from agent.vocabulary import KIND_OF_LABEL
from camera.labels import Label, family
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MOST_LOOKS, MOST_UNUSUAL = 30, 10
HISTORY_DAYS, LEAST_DAYS = 28, 7
_PERSON = Rule(condition="Is there a person?")


def review(site: Site, executor: Executor) -> Outcome:
    now, judge = site.clock(), Judge(executor, Priority.SCHEDULED)
    with site.database.write() as session:
        failed = update(JobRow).where(col(JobRow.state) == JobState.FAILED)
        renewed = session.exec(
            failed.values(state=JobState.PENDING, attempts=0, due_at=now, priority=Priority.SCHEDULED)
        ).rowcount
    with site.database.read() as session:
        alerts = list(_unusual(site, session, now))[:MOST_UNUSUAL]
    summary = f"{renewed} failed jobs were queued again. {len(alerts)} events were unusual."
    try:
        settled, found = _second_look(site, judge, now), list(_missed_people(site, judge, now))
    except ModelError as error:
        return Outcome(f"{summary} There was no second look: {error}", has_failed=True, alerts=alerts)
    summary += (
        f" A second look settled {settled} unconfirmed alerts, and found {len(found)} people among the "
        "unnamed."
    )
    return Outcome(
        summary,
        alerts=[*alerts, *(each for each in found if all(each.event_id != a.event_id for a in alerts))],
    )


def _second_look(site: Site, judge: Judge, now: datetime) -> int:
    """An alert that the model now doubts stays, and says so."""
    doubtful = (
        select(AlertRow.id, CaseRow.event_id, RuleRow.spec)
        .join(CaseRow, col(CaseRow.alert_id) == AlertRow.id)
        .join(RuleRow)
        .where(AlertRow.certainty == "unconfirmed", AlertRow.start_at >= now - DAY)
    )
    with site.database.read() as session:
        cases = session.exec(doubtful.order_by(col(CaseRow.id)).limit(MOST_LOOKS)).all()
    settled = set[int]()
    for alert_id, event_id, spec in cases:
        if (rule := Rule.model_validate(spec)).condition and (
            verdict := _judged(site, judge, rule, event_id)
        ) is not None:
            with site.database.write() as session:
                alert = update(AlertRow).where(
                    col(AlertRow.id) == alert_id, col(AlertRow.certainty) != "confirmed"
                )
                session.exec(alert.values(certainty="confirmed" if verdict else "doubted"))
            settled.add(alert_id)
    return len(settled)


def _missed_people(site: Site, judge: Judge, now: datetime) -> Iterator[AlertRow]:
    with site.database.read() as session:
        unnamed = select(TrackRow.event_id).where(
            TrackRow.label == Label.UNKNOWN, TrackRow.start_at >= now - DAY
        )
        chosen = _unalerted().where(col(EventRow.id).in_(unnamed)).order_by(col(EventRow.id))
        events = session.exec(chosen.limit(MOST_LOOKS)).all()
        names = camera_names(session)
    for event in events:
        if _judged(site, judge, _PERSON, event.id):
            yield _flag(event, f"{names[event.camera_id]}: a person, at a second look", "confirmed")


def _unusual(site: Site, session: Session, now: datetime) -> Iterator[AlertRow]:
    """Of a kind that the camera never saw within an hour of that time, in a week or more of watching."""
    since = now - DAY
    for camera_id, name in camera_names(session).items():
        before = Span(since - HISTORY_DAYS * DAY, since)
        watched, seen = (
            clearly_watched(before, spans_in(session, camera_id, before)),
            Counter[tuple[str, int]](),
        )
        tracks = (
            select(TrackRow.label, TrackRow.start_at, TrackRow.event_id)
            .join(EventRow)
            .where(EventRow.camera_id == camera_id)
        )
        for label, at, _ in session.exec(tracks.where(col(TrackRow.start_at).between(before.start, since))):
            seen.update(
                (kin, (at.astimezone(site.zone).hour + near) % 24)
                for kin in family(Label(label))
                for near in (-1, 0, 1)
            )
        for label, at, event_id in session.exec(
            tracks.where(TrackRow.start_at > since, TrackRow.label != Label.UNKNOWN).order_by(
                col(TrackRow.start_at)
            )
        ).all():
            key, earlier = (
                (label, at.astimezone(site.zone).hour),
                (at - n * DAY for n in range(1, HISTORY_DAYS + 1)),
            )
            if (
                not seen[key]
                and sum(any(s.start <= day < s.end for s in watched) for day in earlier) >= LEAST_DAYS
            ):
                seen[key] += 1
                if event := session.exec(_unalerted().where(EventRow.id == event_id)).first():
                    yield _flag(
                        event, f"{name}: {KIND_OF_LABEL[Label(label)].one} at an unusual hour", "tracked"
                    )


def _unalerted() -> SelectOfScalar[EventRow]:
    return select(EventRow).where(~select(AlertRow.id).where(AlertRow.event_id == EventRow.id).exists())


def _judged(site: Site, judge: Judge, rule: Rule, event_id: int) -> bool | None:
    try:
        return judge_event(site, judge, rule, event_id)
    except (NotFound, OSError) as error:
        log.info("Event %d cannot be looked at again: %s", event_id, error)
        return None


def _flag(event: EventRow, title: str, certainty: str) -> AlertRow:
    return AlertRow(
        kind="review",
        camera_id=event.camera_id,
        event_id=event.id,
        start_at=event.start_at,
        title=title,
        reasons=["Nightly review"],
        severity=Severity.INFO,
        certainty=certainty,
        is_history=True,
    )
