"""Answers about Gatepost itself: its cameras, outages, storage, health, mode and rules."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlmodel import func, select

from agent.alerts.schemas import StoredRule, StoredSchedule
from agent.ask.result import QueryResult
from agent.ask.schemas import Answer, plain_answer
from agent.ask.scope import QueryScope
from agent.ask.wording import list_some, say_moment, say_span
from agent.context import AppContext
from agent.db.cameras import camera_names
from agent.db.tables import EventRow
from agent.health.report import HealthReport
from agent.notifications.outbox import read_preferences
from agent.query.calendar import format_hours
from agent.query.filter import Filter
from agent.retention.report import storage_report
from agent.schemas import CameraStatus, Figure
from agent.status import camera_status
from agent.times import total_seconds
from common.text import as_sentence, format_count, format_duration, format_list, format_size

MAX_LISTED = 20
_CAMERA_STATES = {
    "watching": "is being watched",
    "offline": "is offline",
    "frozen": "has a frozen picture",
    "covered": "is covered",
    "not_analysed": "is online, but is not being analysed",
    "down": "is not being watched, since Gatepost is not running",
}


@dataclass(frozen=True, slots=True)
class SystemState:
    """Reads the parts of Gatepost that questions cannot import."""

    health: Callable[[], HealthReport]
    rules: Callable[[], Sequence[StoredRule]]
    schedules: Callable[[], Sequence[StoredSchedule]]


def find_outages(scope: QueryScope) -> QueryResult:
    """Counts outages. Time before a camera was added, or whose events have expired, is not one."""
    outages = [gap for gap in scope.coverage.gaps if gap.reason not in ("not_watched", "expired")]
    place = f"{scope.where}{scope.when}"
    if not outages:
        if not scope.coverage.any_analysed:
            return QueryResult(f"I cannot say: nothing was watched{place}.", 0)
        return QueryResult(f"There was no outage{place}{scope.hedge}.", 0, seconds=0)
    total_s = total_seconds(gap.span for gap in outages)
    longest = max(outages, key=lambda gap: gap.span.end - gap.span.start)
    which = say_span(longest.span, scope.context.now, scope.zone)
    if scope.question.cameras != (longest.camera,):
        which = f"{longest.camera}, {which}"
    headline = f"There was one outage{place}, of {format_duration(total_s)}: {which}."
    if len(outages) > 1:
        headline = (
            f"There were {len(outages):,} outages{place}, for {format_duration(total_s)} in all. "
            f"The longest: {which}."
        )
    by_camera = Counter(gap.camera for gap in outages)
    figures = [Figure(label=name, count=count) for name, count in by_camera.items()]
    return QueryResult(headline, len(outages), figures=figures, seconds=total_s)


def describe_cameras(ctx: AppContext, selection: Filter) -> Answer:
    """Gives the state of each selected camera. `count` is the number that are being watched."""
    cameras = [each for each in camera_status(ctx) if selection.has_camera(each.name)]
    with ctx.database.read() as session:
        stored = [name for name in camera_names(session).values() if selection.has_camera(name)]
    lines, num_watched = (
        list(map(_describe_camera, cameras)),
        sum(each.state == "watching" for each in cameras),
    )
    if others := [name for name in stored if name not in {each.name for each in cameras}]:
        lines.append(f"Not connected, with stored video only: {list_some(others, MAX_LISTED)}.")
    if len(cameras) == 1:
        headline = lines.pop(0)
    elif not cameras:
        headline = "No camera is being watched, because no live camera is set up."
    elif not num_watched:
        headline = f"None of the {len(cameras)} cameras is being watched."
    elif num_watched == len(cameras):
        headline = f"All {len(cameras)} cameras are being watched."
    else:
        headline = (
            f"{num_watched} of {len(cameras)} cameras {'is' if num_watched == 1 else 'are'} being watched."
        )
    return plain_answer(headline, lines).model_copy(update={"count": num_watched})


def _describe_camera(camera: CameraStatus) -> str:
    text = f"{camera.name} {_CAMERA_STATES[camera.state]}"
    if camera.online:
        text += ", and is recording" if camera.recording else ", but is not recording"
    return " ".join([f"{text}.", *camera.faults])


def describe_storage(ctx: AppContext, now: datetime) -> Answer:
    report = storage_report(ctx)
    with ctx.database.read() as session:
        oldest = session.exec(select(func.min(EventRow.start_at))).one()
    free = (
        "The free space is unknown"
        if report.free_bytes is None
        else f"{format_size(report.free_bytes)} is free"
    )
    used, kept = format_size(report.used_bytes), report.kept_for.lower()
    headline = f"{free}, and Gatepost uses {used}. Footage is kept for {kept}."
    lines = [f"Events are kept for up to {format_count(report.keep_event_days, 'day')}."]
    if report.daily_bytes:
        lines.append(f"A day of recording adds {format_size(report.daily_bytes)}.")
    if oldest:
        lines.append(f"The oldest event was {say_moment(oldest, now, ctx.zone)}.")
    return plain_answer(headline, [*lines, *(as_sentence(each.summary) for each in report.problems)])


def describe_health(report: HealthReport, selection: Filter) -> Answer:
    """Gives the health report. `count` is the number of errors and warnings."""
    problems = [each for each in report.problems if each.camera is None or selection.has_camera(each.camera)]
    lines = [" ".join(filter(None, [f"{each.summary}.", each.detail, each.remedy])) for each in problems]
    count = sum(each.level != "notice" for each in problems)
    headline = report.summary
    if len(problems) < len(report.problems):
        headline = f"{problems[0].summary}." if count else "All is well there."
    return plain_answer(headline, _at_most(lines)).model_copy(update={"count": count})


def describe_mode(ctx: AppContext, now: datetime) -> Answer:
    with ctx.database.read() as session:
        preferences = read_preferences(session)
    lines = []
    if (until := preferences.snoozed_until) and until > now:
        lines.append(f"Notifications are snoozed. That ends {say_moment(until, now, ctx.zone)}.")
    if preferences.quiet_hours:
        lines.append(f"Quiet hours are {format_hours(preferences.quiet_hours)}.")
    return plain_answer(f"The mode is {preferences.mode}.", lines)


def describe_rules(
    rules: Sequence[StoredRule], schedules: Sequence[StoredSchedule], cameras: Sequence[str]
) -> Answer:
    """Lists the rules and schedules, or those that cover one of `cameras`. `count` is how many there are."""

    def describe(noun: str, stored: Iterable[tuple[StoredRule | StoredSchedule, Filter]]) -> list[str]:
        return [
            f"{noun} {each.id}{'' if each.status == 'on' else f' ({each.status})'}: {each.text}"
            for each, form in stored
            if not cameras or any(map(form.has_camera, cameras))
        ]

    found = {
        "rule": describe("Rule", ((each, each.rule) for each in rules)),
        "schedule": describe("Schedule", ((each, each.schedule) for each in schedules)),
    }
    amounts = [format_count(len(lines), noun) if lines else f"no {noun}s" for noun, lines in found.items()]
    lines, place = [*found["rule"], *found["schedule"]], f" for {format_list(cameras)}" if cameras else ""
    answer = plain_answer(f"You have {format_list(amounts)}{place}.", _at_most(lines))
    return answer.model_copy(update={"count": len(lines)})


def _at_most(lines: Sequence[str]) -> list[str]:
    more = [f"And {len(lines) - MAX_LISTED:,} more."] if len(lines) > MAX_LISTED else []
    return [*lines[:MAX_LISTED], *more]
