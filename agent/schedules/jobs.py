"""The scheduled jobs that look after the site: retention, the backup and the review."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sqlmodel import Session, col, select, update
from sqlmodel.sql.expression import SelectOfScalar

from agent.alerts.engine import verify_event
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleMatchRow, RuleRow
from agent.db.cameras import camera_names, spans_in, watched_spans
from agent.db.database import DATABASE_NAME, STORE_ID, back_up_database, read_meta
from agent.db.sqlite import BACKUP_FOLDER, SqliteBackend
from agent.db.tables import EventRow, JobRow, JobState, TrackRow
from agent.errors import NotFound, StoreError
from agent.inference.requests import InferenceClient, Priority
from agent.language.vocabulary import KIND_OF_LABEL
from agent.notifications.outbox import Notification
from agent.query.calendar import DAY
from agent.query.rule import Rule, Severity
from agent.retention.report import log_old_records, read_last_report
from agent.retention.state import load_state, remove_old_records
from agent.schemas import Result
from agent.times import Span
from agent.vision.vqa import YesNoScorer
from camera.types import Label, family
from common.text import GB, format_count, format_size
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

SPARE_BYTES = GB
"""The free space that must be left after a backup."""

MAX_RECHECKS, MAX_UNUSUAL = 30, 10
HISTORY_DAYS, MIN_WATCHED_DAYS = 28, 7
_PERSON = Rule(condition="Is there a person?")


@dataclass(frozen=True, slots=True)
class RunResult:
    """What a job produced. It is stored in one transaction, so an interrupted job can safely run again."""

    summary: str
    has_failed: bool = False
    notifications: Sequence[Notification] = ()
    alerts: Sequence[AlertRow] = ()
    state: Result | None = None
    """What the job gets back on its next run, as JSON."""


def run_retention(ctx: AppContext, remove_footage: Callable[[], None] | None) -> RunResult:
    """Removes old alerts and messages. Their age is the running time that retention has stored."""
    if remove_footage:
        remove_footage()
    with ctx.database.write() as session:
        state = load_state(session, ctx.clock())
        counts = {table: remove_old_records(session, state, table) for table in ("alerts", "messages")}
        problems = [problem for problem in read_last_report(session).problems if problem.level != "notice"]
    for table, count in counts.items():
        log_old_records(table, count)
    footage = problems[0].summary if problems else "Footage is within its limits"
    return RunResult(
        f"{footage if remove_footage else 'Only serve removes footage'}. "
        f"Removed {format_count(counts['alerts'], 'old alert')} "
        f"and {format_count(counts['messages'], 'old message')}."
    )


def run_backup(ctx: AppContext) -> RunResult:
    """Copies the database to the backup folder."""
    target = ctx.media.data / BACKUP_FOLDER / DATABASE_NAME
    if target.exists() and not _is_copy_of(ctx, target):
        _set_aside(target)
    back_up_database(ctx.database.backend, target, SPARE_BYTES)
    return RunResult(f"Copied {format_size(target.stat().st_size)} to {BACKUP_FOLDER}/{target.name}.")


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
    """Renames the backup of a lost database, because it may be the only copy left."""
    try:
        made_at = datetime.fromtimestamp(file.stat().st_mtime, UTC)
        renamed = file.rename(file.with_stem(f"{file.stem}-{made_at:%Y%m%dT%H%M%SZ}"))
    except OSError as error:
        raise StoreError(f"cannot set {file} aside: {error.strerror}") from error
    log.warning("The last backup is of a different database, so it is kept as %s", renamed)


def run_review(ctx: AppContext, inference: InferenceClient) -> RunResult:
    """Queues failed jobs again, rechecks the last day's doubtful events, and flags the unusual ones."""
    now, scorer = ctx.clock(), YesNoScorer(inference, Priority.SCHEDULED)
    with ctx.database.write() as session:
        failed = update(JobRow).where(col(JobRow.state) == JobState.FAILED)
        requeue = failed.values(state=JobState.PENDING, attempts=0, due_at=now, priority=Priority.SCHEDULED)
        num_requeued = session.exec(requeue).rowcount
    with ctx.database.read() as session:
        unusual = list(_find_unusual(ctx, session, now))[:MAX_UNUSUAL]
    summary = (
        f"Queued {format_count(num_requeued, 'failed job')} again. "
        f"Found {format_count(len(unusual), 'unusual event')}."
    )
    try:
        num_decided = _recheck_unconfirmed(ctx, scorer, now)
        missed = list(_find_missed_people(ctx, scorer, now))
    except ModelError as error:
        return RunResult(f"{summary} The second check failed: {error}", has_failed=True, alerts=unusual)
    summary += (
        f" A second check decided {format_count(num_decided, 'unconfirmed alert')}, "
        f"and found {format_count(len(missed), 'person', 'people')} among the unidentified objects."
    )
    flagged = {each.event_id for each in unusual}
    return RunResult(summary, alerts=[*unusual, *(each for each in missed if each.event_id not in flagged)])


def _recheck_unconfirmed(ctx: AppContext, scorer: YesNoScorer, now: datetime) -> int:
    """Verifies unconfirmed alerts again, and counts those decided. A rejected one is marked as doubted."""
    unconfirmed = (
        select(AlertRow, RuleMatchRow.event_id, RuleRow)
        .join(RuleMatchRow, col(RuleMatchRow.alert_id) == AlertRow.id)
        .join(RuleRow)
        .where(AlertRow.certainty == "unconfirmed", AlertRow.start_at >= now - DAY)
    )
    with ctx.database.read() as session:
        matches = session.exec(unconfirmed.order_by(col(RuleMatchRow.id)).limit(MAX_RECHECKS)).all()
    decided = set[int]()
    for found, event_id, row in matches:
        alert_id, rule = found.id, Rule.model_validate(row.spec)
        # A rule that has been given another question also has another title.
        if (
            rule.condition
            and row.text in found.reasons
            and (verdict := _verify(ctx, scorer, rule, event_id)) is not None
        ):
            with ctx.database.write() as session:
                alert = update(AlertRow).where(
                    col(AlertRow.id) == alert_id, col(AlertRow.certainty) != "confirmed"
                )
                session.exec(alert.values(certainty="confirmed" if verdict else "doubted"))
            decided.add(alert_id)
    return len(decided)


def _find_missed_people(ctx: AppContext, scorer: YesNoScorer, now: datetime) -> Iterator[AlertRow]:
    """Asks the model whether the unidentified objects of the last day were people."""
    with ctx.database.read() as session:
        unidentified = select(TrackRow.event_id).where(
            TrackRow.label == Label.UNKNOWN, TrackRow.start_at >= now - DAY
        )
        chosen = _unalerted().where(col(EventRow.id).in_(unidentified)).order_by(col(EventRow.id))
        events = session.exec(chosen.limit(MAX_RECHECKS)).all()
        names = camera_names(session)
    for event in events:
        if _verify(ctx, scorer, _PERSON, event.id):
            yield _review_alert(event, f"{names[event.camera_id]}: a person, at a second look", "confirmed")


def _find_unusual(ctx: AppContext, session: Session, now: datetime) -> Iterator[AlertRow]:
    """Flags objects of a kind that their camera never saw within an hour of that time of day.

    The camera must have been watched at that time on at least `MIN_WATCHED_DAYS` earlier days.
    """
    history = Span(now - (HISTORY_DAYS + 1) * DAY, now - DAY)
    for camera_id, name in camera_names(session).items():
        watched = watched_spans(history, spans_in(session, camera_id, history))
        tracks = select(TrackRow.label, TrackRow.start_at, TrackRow.event_id).join(EventRow)
        tracks = tracks.where(EventRow.camera_id == camera_id)
        seen: set[tuple[str, int]] = set()
        for label, at, _ in session.exec(
            tracks.where(col(TrackRow.start_at).between(history.start, history.end))
        ):
            hour = at.astimezone(ctx.zone).hour
            seen.update((similar, (hour + n) % 24) for similar in family(Label(label)) for n in (-1, 0, 1))
        recent = tracks.where(TrackRow.start_at > history.end, TrackRow.label != Label.UNKNOWN)
        for label, at, event_id in session.exec(recent.order_by(col(TrackRow.start_at))).all():
            key = label, at.astimezone(ctx.zone).hour
            if key in seen or _count_watched_days(watched, at) < MIN_WATCHED_DAYS:
                continue
            seen.add(key)
            if event := session.exec(_unalerted().where(EventRow.id == event_id)).first():
                title = f"{name}: {KIND_OF_LABEL[Label(label)].one} at an unusual hour"
                yield _review_alert(event, title, "tracked")


def _count_watched_days(watched: Sequence[Span], at: datetime) -> int:
    """Counts the earlier days on which this time of day was watched."""
    earlier = (at - n * DAY for n in range(1, HISTORY_DAYS + 1))
    return sum(any(span.start <= each < span.end for span in watched) for each in earlier)


def _unalerted() -> SelectOfScalar[EventRow]:
    return select(EventRow).where(~select(AlertRow.id).where(AlertRow.event_id == EventRow.id).exists())


def _verify(ctx: AppContext, scorer: YesNoScorer, rule: Rule, event_id: int) -> bool | None:
    try:
        return verify_event(ctx, scorer, rule, event_id)
    except (NotFound, OSError) as error:
        log.info("Event %d cannot be checked again: %s", event_id, error)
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
