"""Checks of the disk, the clock, scheduled work and other engines."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agent.alerts.results import StoredSchedule
from agent.engines.book import Engines
from agent.health.problem import Problem, sentence
from agent.site import Site
from agent.store.pairing import Pairing, check_pairing
from camera.recording.disk import disk_fault, mount_fault

CLOCK_SLACK = timedelta(minutes=5)


def disk_problems(data: Path) -> Iterator[Problem]:
    """Asks what the recorder asks before it writes, so the two agree. It marks a new media folder."""
    if fault := mount_fault(data):
        yield _disk_missing(fault, "Connect and mount the disk. Recording then resumes by itself.")
    elif fault := disk_fault(data):
        yield Problem(
            component="disk",
            kind="disk_full",
            level="error",
            summary="The disk is full",
            detail=f"Nothing is being recorded. {sentence(fault)}",
            remedy="Delete or move other files on that disk. Recording then resumes by itself.",
        )


def media_problems(site: Site) -> Iterator[Problem]:
    """Whether the media folder is the one that the database describes."""
    with site.database.read() as session:
        pairing = check_pairing(session, site.media)
    cause, _, remedy = pairing.explain(site.media).rpartition(": ")
    if pairing is Pairing.MISSING:
        yield _disk_missing(cause, sentence(remedy))
    elif pairing is Pairing.FOREIGN:
        yield Problem(
            component="disk",
            kind="unknown_footage",
            level="warning",
            summary="Some footage is missing from the database",
            detail=sentence(cause),
            remedy=sentence(remedy),
        )


def _disk_missing(cause: str, remedy: str) -> Problem:
    return Problem(
        component="disk",
        kind="disk_missing",
        level="error",
        summary="The recordings' disk is missing",
        detail=f"Nothing is being recorded. {sentence(cause)}",
        remedy=remedy,
    )


def clock_problems(data: Path, now: datetime) -> Iterator[Problem]:
    """Asks no time server. A clock that a power cut has reset is earlier than files that are here."""
    for file in (Path(__file__), data / "gatepost.db", data / "logs" / "gatepost.log"):
        if file.exists() and (at := datetime.fromtimestamp(file.stat().st_mtime, UTC)) > now + CLOCK_SLACK:
            yield Problem(
                component="clock",
                kind="clock_behind",
                level="error",
                summary="This machine's clock is behind, so footage and rules have the wrong time",
                detail=f"It says {now:%Y-%m-%d %H:%M}, but {file} was written at "
                f"{at.astimezone(now.tzinfo):%Y-%m-%d %H:%M}.",
                remedy="Have the system set its time automatically (Linux: sudo timedatectl set-ntp true).",
            )
            return


def schedule_problems(schedules: Sequence[StoredSchedule]) -> Iterator[Problem]:
    """The owner is told of a failed backup, since nothing else would show it until it is needed."""
    for each in schedules:
        if each.enabled and each.runs and each.runs[0].failed:
            is_backup = each.schedule.job == "backup"
            yield Problem(
                component="store" if is_backup else "backlog",
                kind="backup_failed" if is_backup else "schedule_failed",
                level="warning" if is_backup else "notice",
                summary=f"The last run of “{each.text}” failed",
                detail=sentence(each.runs[0].summary),
                remedy=f"Mend that, then use Run now, or run: gatepost schedule run {each.id}",
            )


def engine_problems(engines: Engines) -> Iterator[Problem]:
    for name in engines.choices().engines:
        if (engine := engines.get(name)).failed_at:
            yield Problem(
                component="models",
                kind="engine_failed",
                level="notice",
                summary=f"A request to the engine {name} failed on {engine.failed_at:%a %Y-%m-%d %H:%M}",
                detail=f"Failures today: {engine.failures_today:,}, fallbacks: {engine.fallbacks_today:,}. "
                f"The last: {sentence(engine.last_fault or '')}",
                remedy=f"Mend that, then test it on the Engines page, or run: gatepost engine test {name}",
            )
