"""The scheduled jobs other than the digest: periodic checks, retention, the backup and the review."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlmodel import Session, col, select, update
from sqlmodel.sql.expression import SelectOfScalar

from agent.alerts.engine import verify_event
from agent.ask.visual import LiveVision, live_scene
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleMatchRow, RuleRow
from agent.db.cameras import camera_names, find_camera, spans_in, watched_spans
from agent.db.database import DATABASE_NAME, STORE_ID, back_up_database, read_meta
from agent.db.sqlite import BACKUP_FOLDER, SqliteBackend
from agent.db.tables import EventRow, JobRow, JobState, TrackRow
from agent.errors import NotFound, StoreError
from agent.inference.requests import InferenceClient, Priority
from agent.language.rule import Rule, Schedule, Severity, is_within, spelt_length
from agent.language.time_filter import DAY
from agent.language.vocabulary import KIND_OF_LABEL
from agent.notifications.outbox import Notification, is_muted, read_preferences
from agent.retention.report import log_old_records, read_last_report
from agent.retention.state import load_state, remove_old_records
from agent.schemas import Result
from agent.status import camera_status
from agent.times import Span
from agent.vision.vqa import CONFIRMED_SCORE, YesNoScorer, answer_question
from camera.detection import DetectorError
from camera.names import fold
from camera.types import Label, family
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MAX_UNANSWERED_RUNS = 5
"""After this many with no answer the owner is told, since silence would read as all being well."""

SPARE_BYTES = 10**9

MAX_RECHECKS, MAX_UNUSUAL = 30, 10
HISTORY_DAYS, MIN_WATCHED_DAYS = 28, 7
_PERSON = Rule(condition="Is there a person?")

# MERGED
# What a job leaves to be stored. It is all stored at once, so a run that is cut short can be run again.


@dataclass(frozen=True, slots=True)
class RunResult:
    summary: str
    has_failed: bool = False
    notification: Notification | None = None
    alerts: Sequence[AlertRow] = ()
    state: dict[str, Any] | None = None


# MERGED
# A standing check: one question, put to a live view again and again.


class CheckState(Result):
    answer: bool | None = None
    since: datetime | None = None
    told: bool | None = None
    """The answer that the owner last had."""
    blind_runs: int = 0


def advance(
    state: CheckState, answer: bool | None, now: datetime, held_s: float | None
) -> tuple[CheckState, str | None]:
    """Also returns what there is to tell. It is policy only."""
    if answer is None:
        state = state.model_copy(update={"blind_runs": state.blind_runs + 1})
        return state, "cannot tell" if state.blind_runs == MAX_UNANSWERED_RUNS else None
    since = state.since if answer == state.answer and state.since else now
    told = False if state.told is None and held_s is not None else state.told
    is_news = answer != told and (not answer or (now - since).total_seconds() >= (held_s or 0))
    news = ("yes" if answer else "no") if is_news else None
    return CheckState(answer=answer, since=since, told=answer if is_news else told), news


def run_check(
    ctx: AppContext,
    inference: InferenceClient,
    eyes: LiveVision,
    text: str,
    schedule: Schedule,
    memory: dict[str, Any] | None,
) -> RunResult:
    now, [camera] = ctx.clock(), schedule.cameras
    with ctx.database.read() as session:
        preferences, row = read_preferences(session), find_camera(session, camera)
    before, mode = CheckState.model_validate(memory or {}), preferences.mode
    if schedule.mode not in (None, mode) or not is_within(
        now.astimezone(ctx.zone), schedule.hours, schedule.weekdays
    ):
        return RunResult("It is not active now.", state=CheckState(told=before.told).model_dump(mode="json"))
    answer, jpeg, summary = _ask_camera(ctx, inference, eyes, schedule, now)
    state, news = advance(before, answer, now, schedule.held_s)
    if news and is_muted(preferences, schedule.severity, now.astimezone(ctx.zone)):  # It is told afterwards.
        state, news = state.model_copy(update={"told": before.told, "blind_runs": before.blind_runs}), None
    kept, has_failed = state.model_dump(mode="json"), jpeg is None
    if news is None:
        return RunResult(summary, has_failed, state=kept)
    title = f"{camera}: {schedule.question} {news.capitalize()}"
    if news == "yes" and schedule.held_s and state.since:
        title += f", for {spelt_length((now - state.since).total_seconds())}"
    severity = Severity.WARNING if answer is None else schedule.severity
    certainty = "unconfirmed" if answer is None else "confirmed"
    alert = AlertRow(
        kind="check",
        camera_id=row.id if row else None,
        start_at=now,
        title=title,
        reasons=[text],
        severity=severity,
        certainty=certainty,
    )
    notice = Notification(
        title, f"{now.astimezone(ctx.zone):%a %H:%M}. {summary} Check: {text}", severity, image=jpeg
    )
    return RunResult(summary, has_failed, notice, [alert], kept)


def _ask_camera(
    ctx: AppContext, inference: InferenceClient, eyes: LiveVision, schedule: Schedule, now: datetime
) -> tuple[bool | None, bytes | None, str]:
    [name] = schedule.cameras
    is_clear = any(
        fold(c.name) == fold(name) and c.state in ("watching", "not_analysed") for c in camera_status(ctx)
    )
    if not (jpeg := eyes.latest_frame(name) if is_clear else None):
        return None, None, f"{name} has no live picture."
    try:
        scene = live_scene(ctx, name, schedule.zones, jpeg, now, eyes.new_detector)
        verdict = answer_question(scene, schedule.question, YesNoScorer(inference, Priority.SCHEDULED))
    except (ModelError, DetectorError) as error:
        return None, None, f"The model failed: {error}"
    # A state that flickers would send a message each time, so only a clear answer counts.
    if abs(verdict.score) < CONFIRMED_SCORE / 2:
        return None, jpeg, "The model is unsure."
    return verdict.answer, jpeg, f"The model says {'yes' if verdict.answer else 'no'}."


# MERGED
# Retention of alerts and messages, and the database's backup.


def run_retention(ctx: AppContext, free_space: Callable[[], None] | None) -> RunResult:
    """Removes the alerts and messages that are too old, by the running time that retention has stored."""
    if free_space:
        free_space()
    with ctx.database.write() as session:
        state = load_state(session, ctx.clock())
        counts = {table: remove_old_records(session, state, table) for table in ("alerts", "messages")}
        problems = [problem for problem in read_last_report(session).problems if problem.level != "notice"]
    for table, count in counts.items():
        log_old_records(table, count)
    footage = problems[0].summary if problems else "Footage is within its limits"
    return RunResult(
        f"{footage if free_space else 'Only serve removes footage'}. "
        f"{counts['alerts']} old alerts and {counts['messages']} old messages were removed."
    )


def run_backup(ctx: AppContext) -> RunResult:
    target = ctx.media.data / BACKUP_FOLDER / DATABASE_NAME
    if target.exists() and not _is_copy_of(ctx, target):
        _set_aside(target)
    back_up_database(ctx.database.backend, target, SPARE_BYTES)
    return RunResult(f"{target.stat().st_size / 1e6:,.1f} MB were copied to {BACKUP_FOLDER}/{target.name}.")


def _is_copy_of(ctx: AppContext, file: Path) -> bool:
    with ctx.database.read() as session:
        store_id = read_meta(session, STORE_ID)
    try:
        with SqliteBackend(file).reading() as connection, Session(connection) as session:
            return read_meta(session, STORE_ID) == store_id
    except StoreError as error:
        log.warning("The last backup cannot be read: %s", error)
        return False


def _set_aside(file: Path) -> None:
    """When a store was lost and a new one begun, this is all that is left of the old."""
    try:
        made_at = datetime.fromtimestamp(file.stat().st_mtime, UTC)
        kept = file.rename(file.with_stem(f"{file.stem}-{made_at:%Y%m%dT%H%M%SZ}"))
    except OSError as error:
        raise StoreError(f"cannot set {file} aside: {error.strerror}") from error
    log.warning("The last backup is not of this store, so it is kept as %s", kept)


# MERGED
# The nightly review: the models' backlog, a second look at what was doubtful, and what was unusual.


def run_review(ctx: AppContext, inference: InferenceClient) -> RunResult:
    now, judge = ctx.clock(), YesNoScorer(inference, Priority.SCHEDULED)
    with ctx.database.write() as session:
        failed = update(JobRow).where(col(JobRow.state) == JobState.FAILED)
        renewed = session.exec(
            failed.values(state=JobState.PENDING, attempts=0, due_at=now, priority=Priority.SCHEDULED)
        ).rowcount
    with ctx.database.read() as session:
        alerts = list(_find_unusual(ctx, session, now))[:MAX_UNUSUAL]
    summary = f"{renewed} failed jobs were queued again. {len(alerts)} events were unusual."
    try:
        settled, found = _recheck_unconfirmed(ctx, judge, now), list(_find_missed_people(ctx, judge, now))
    except ModelError as error:
        return RunResult(f"{summary} There was no second look: {error}", has_failed=True, alerts=alerts)
    summary += (
        f" A second look settled {settled} unconfirmed alerts, and found {len(found)} people among the "
        "unnamed."
    )
    return RunResult(
        summary,
        alerts=[*alerts, *(each for each in found if all(each.event_id != a.event_id for a in alerts))],
    )


def _recheck_unconfirmed(ctx: AppContext, judge: YesNoScorer, now: datetime) -> int:
    """An alert that the model now doubts stays, and says so."""
    doubtful = (
        select(AlertRow.id, RuleMatchRow.event_id, RuleRow.spec)
        .join(RuleMatchRow, col(RuleMatchRow.alert_id) == AlertRow.id)
        .join(RuleRow)
        .where(AlertRow.certainty == "unconfirmed", AlertRow.start_at >= now - DAY)
    )
    with ctx.database.read() as session:
        cases = session.exec(doubtful.order_by(col(RuleMatchRow.id)).limit(MAX_RECHECKS)).all()
    settled = set[int]()
    for alert_id, event_id, spec in cases:
        if (rule := Rule.model_validate(spec)).condition and (
            verdict := _verify(ctx, judge, rule, event_id)
        ) is not None:
            with ctx.database.write() as session:
                alert = update(AlertRow).where(
                    col(AlertRow.id) == alert_id, col(AlertRow.certainty) != "confirmed"
                )
                session.exec(alert.values(certainty="confirmed" if verdict else "doubted"))
            settled.add(alert_id)
    return len(settled)


def _find_missed_people(ctx: AppContext, judge: YesNoScorer, now: datetime) -> Iterator[AlertRow]:
    with ctx.database.read() as session:
        unnamed = select(TrackRow.event_id).where(
            TrackRow.label == Label.UNKNOWN, TrackRow.start_at >= now - DAY
        )
        chosen = _unalerted().where(col(EventRow.id).in_(unnamed)).order_by(col(EventRow.id))
        events = session.exec(chosen.limit(MAX_RECHECKS)).all()
        names = camera_names(session)
    for event in events:
        if _verify(ctx, judge, _PERSON, event.id):
            yield _review_alert(event, f"{names[event.camera_id]}: a person, at a second look", "confirmed")


def _find_unusual(ctx: AppContext, session: Session, now: datetime) -> Iterator[AlertRow]:
    """Of a kind that the camera never saw within an hour of that time, in a week or more of watching."""
    since = now - DAY
    for camera_id, name in camera_names(session).items():
        before = Span(since - HISTORY_DAYS * DAY, since)
        watched, seen = (
            watched_spans(before, spans_in(session, camera_id, before)),
            Counter[tuple[str, int]](),
        )
        tracks = (
            select(TrackRow.label, TrackRow.start_at, TrackRow.event_id)
            .join(EventRow)
            .where(EventRow.camera_id == camera_id)
        )
        for label, at, _ in session.exec(tracks.where(col(TrackRow.start_at).between(before.start, since))):
            seen.update(
                (kin, (at.astimezone(ctx.zone).hour + near) % 24)
                for kin in family(Label(label))
                for near in (-1, 0, 1)
            )
        for label, at, event_id in session.exec(
            tracks.where(TrackRow.start_at > since, TrackRow.label != Label.UNKNOWN).order_by(
                col(TrackRow.start_at)
            )
        ).all():
            key, earlier = (
                (label, at.astimezone(ctx.zone).hour),
                (at - n * DAY for n in range(1, HISTORY_DAYS + 1)),
            )
            if (
                not seen[key]
                and sum(any(s.start <= day < s.end for s in watched) for day in earlier) >= MIN_WATCHED_DAYS
            ):
                seen[key] += 1
                if event := session.exec(_unalerted().where(EventRow.id == event_id)).first():
                    yield _review_alert(
                        event, f"{name}: {KIND_OF_LABEL[Label(label)].one} at an unusual hour", "tracked"
                    )


def _unalerted() -> SelectOfScalar[EventRow]:
    return select(EventRow).where(~select(AlertRow.id).where(AlertRow.event_id == EventRow.id).exists())


def _verify(ctx: AppContext, judge: YesNoScorer, rule: Rule, event_id: int) -> bool | None:
    try:
        return verify_event(ctx, judge, rule, event_id)
    except (NotFound, OSError) as error:
        log.info("Event %d cannot be looked at again: %s", event_id, error)
        return None


def _review_alert(event: EventRow, title: str, certainty: str) -> AlertRow:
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
