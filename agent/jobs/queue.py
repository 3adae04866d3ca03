"""The table of jobs: their states, attempts and retry times."""

from collections.abc import Collection, Iterator
from datetime import datetime, timedelta

from sqlmodel import Session, col, func, select

from agent.db.events import backlog
from agent.db.tables import EventRow, JobKind, JobRow, JobState
from agent.health.report import Problem
from agent.inference.requests import Priority
from common.text import as_sentence, format_count, format_rough_duration

RETRY_AFTER = tuple(timedelta(minutes=minutes) for minutes in (1, 5, 30, 120, 360, 720, 1440))
MAX_ATTEMPTS = len(RETRY_AFTER) + 1
BEHIND, FAR_BEHIND = timedelta(minutes=15), timedelta(hours=6)
"""How long the oldest job may wait before there is a notice, and before there is a warning."""


def new_job(event_id: int, kind: JobKind, now: datetime) -> JobRow:
    return JobRow(event_id=event_id, kind=kind, priority=Priority.DESCRIPTION.value, due_at=now)


def renew_for_recording(session: Session, recording_id: int, kind: JobKind, now: datetime) -> list[int]:
    """Makes a recording's unfinished jobs of `kind` due now with no attempts used, and returns their ids."""
    query = (
        select(EventRow.id, JobRow)
        .outerjoin(JobRow, (col(JobRow.event_id) == EventRow.id) & (col(JobRow.kind) == kind))
        .where(EventRow.recording_id == recording_id, col(JobRow.state).is_distinct_from(JobState.DONE))
        .order_by(col(EventRow.id))
    )
    jobs = [job or new_job(event_id, kind, now) for event_id, job in session.exec(query)]
    for job in jobs:
        job.state, job.attempts, job.due_at = JobState.PENDING, 0, now
    session.add_all(jobs)
    session.flush()
    return [job.id for job in jobs]


def next_due(session: Session, now: datetime, running_ids: Collection[int] = ()) -> int | None:
    """Returns the id of the most urgent job that is due and not already running."""
    # A job that is due later than any retry was timed by a clock that has since been set back.
    is_due = (col(JobRow.due_at) <= now) | (col(JobRow.due_at) > now + 2 * RETRY_AFTER[-1])
    query = select(JobRow.id).where(
        JobRow.state == JobState.PENDING, is_due, col(JobRow.id).not_in(running_ids)
    )
    return session.exec(query.order_by(col(JobRow.priority), col(JobRow.id)).limit(1)).first()


def begin_attempt(session: Session, job_id: int, now: datetime) -> JobRow | None:
    """Records the attempt as failed in advance, so a job that kills its process runs out of attempts."""
    job = session.get(JobRow, job_id)
    if job is None or job.state != JobState.PENDING:
        return None
    job.attempts += 1
    if job.attempts < MAX_ATTEMPTS:
        job.due_at = now + RETRY_AFTER[job.attempts - 1]
    else:
        job.state, job.last_error = JobState.FAILED, job.last_error or "it was interrupted every time"
    return job


def cancel_attempt(session: Session, job_id: int, now: datetime) -> None:
    """Undoes `begin_attempt`, for a job that reached no worker."""
    if (job := session.get(JobRow, job_id)) and job.state != JobState.DONE:
        job.state, job.attempts, job.due_at = JobState.PENDING, max(job.attempts - 1, 0), now


def record_success(session: Session, job_id: int) -> None:
    """Marks a job as done, unless it was deleted with its event while it ran."""
    if job := session.get(JobRow, job_id):
        job.state, job.last_error = JobState.DONE, None


def record_failure(session: Session, job_id: int, error: str) -> None:
    if job := session.get(JobRow, job_id):
        job.last_error = error


def backlog_problems(session: Session, now: datetime) -> Iterator[Problem]:
    jobs = backlog(session)
    if jobs.last_error:
        yield Problem(
            component="backlog",
            kind="jobs_failing",
            level="notice",
            summary="Some events could not be described or indexed for search",
            detail=f"{jobs.pending:,} waiting, {jobs.failed:,} failed. {as_sentence(jobs.last_error)}",
            remedy="Fix that cause. Waiting jobs are tried again. For an imported file, analyse it again.",
        )
    oldest = session.exec(select(func.min(JobRow.due_at)).where(JobRow.state == JobState.PENDING)).one()
    if oldest and now - oldest > BEHIND:
        waited = format_rough_duration((now - oldest).total_seconds())
        yield Problem(
            component="backlog",
            kind="jobs_behind",
            level="warning" if now - oldest > FAR_BEHIND else "notice",
            summary="Descriptions and search are behind",
            detail=f"{format_count(jobs.pending, 'job is', 'jobs are')} waiting, the oldest for {waited}. "
            "Recording and alerts are not affected.",
            remedy="Keep gatepost serve running. If it does not catch up, choose a smaller model.",
        )
