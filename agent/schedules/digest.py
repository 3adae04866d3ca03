"""What happened in a day or a week: what mattered, the counts against the usual, and the gaps."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from sqlmodel import Session, col, func, select

from agent.alerts.inbox import read_alerts
from agent.alerts.results import Alert
from agent.alerts.rule import Severity
from agent.ask.answering.finding import name_holes
from agent.ask.answering.scope import Scope, find_scope
from agent.ask.answering.tallies import count_up
from agent.ask.answering.wording import EVENTS, from_to
from agent.ask.query import Intent, Query, Where
from agent.ask.times.phrases import take_time
from agent.ask.times.when import BadTime, Stretch, When
from agent.delivery.outbox import Notice
from agent.jobs.executor import Executor
from agent.schedules.narrative import narrate
from agent.schedules.outcome import Outcome
from agent.schedules.schedule import Schedule
from agent.site import Site
from agent.store.alert_tables import AlertRow
from agent.vocabulary import KIND_OF_LABEL
from camera.labels import Label

MOST_ALERTS, MOST_PICTURES = 5, 3
EARLIER_PERIODS, LEAST_PERIODS = 7, 2
MOSTLY = 0.9
"""The share of an earlier period that must have been watched for it to say what is usual."""


def make_digest(site: Site, executor: Executor, title: str, schedule: Schedule) -> Outcome:
    now = site.clock()
    with site.database.read() as session:
        try:
            when = take_time(schedule.period, now, site.zone).when or When()
            scope = find_scope(
                session, Query(Intent.LIST, where=Where(schedule.cameras), when=when), now, site.zone
            )
        except BadTime as error:
            return Outcome(str(error), has_failed=True)
        if scope is None:
            return Outcome("There is no camera to report on.")
        found, usual = count_up(session, scope), _usual(session, scope)
    lines = [f"From {from_to(scope.window, site.zone).removeprefix('from ')}."]
    if not (scope.coverage.any_analysed or found.tracks):
        lines.append("Nothing was watched, so I cannot say what happened.")
    elif not found.num_events:
        lines.append(f"It was quiet{' in what was watched' * scope.is_partial}: nothing moved.")
    else:
        lines += filter(None, [narrate(executor, found.tracks, usual)])
        lines.append(f"{EVENTS.counted(found.num_events)}: {_against(found.tracks, usual)}.")
    # Only now, since the model may have taken minutes, in which an event may have been deleted.
    with site.database.read() as session:
        alerts, num_alerts = _alerts(session, scope)
    if alerts:
        lines.append(
            f"{num_alerts:,} alert{'s' * (num_alerts > 1)}{', of which' * (num_alerts > len(alerts))}:"
        )
        lines += map(alert_line, alerts)
    lines += name_holes(scope.coverage.holes, site.zone)
    pictured = [*(each.event_ids[0] for each in alerts if each.event_ids), *reversed(found.cited)]
    body, event_ids = "\n".join(lines), list(dict.fromkeys(pictured))[:MOST_PICTURES]
    return Outcome(body, notice=Notice(title, body, Severity.INFO, event_ids, is_digest=True))


def line_stamp(at: datetime) -> str:
    """How an alert's line begins. Deleting an event finds the line by this."""
    return f"{at:%a %H:%M} "


def alert_line(alert: Alert) -> str:
    return f"{line_stamp(alert.at)}{alert.title}. {alert.description}".strip()


def _usual(session: Session, scope: Scope) -> Mapping[Label, float] | None:
    """The mean over the same hours of earlier days, or of earlier weeks."""
    window, totals, periods = scope.window, Counter[Label](), 0
    length = window.end - window.start
    step = timedelta(days=1 if length <= timedelta(hours=25) else 7)
    for back in (n * step for n in range(1, EARLIER_PERIODS + 1)):
        query = replace(scope.query, when=When((Stretch(window.start - back, window.end - back),)))
        earlier = find_scope(session, query, window.end, scope.zone)
        holes = (
            [hole.span for hole in earlier.coverage.holes if hole.reason != "not_recorded"] if earlier else []
        )
        missed = sum((span.end - span.start for span in holes), timedelta())
        if (
            earlier
            and earlier.coverage.any_analysed
            and missed <= (1 - MOSTLY) * length * len(earlier.cameras)
        ):
            totals.update(count_up(session, earlier).tracks)
            periods += 1
    return {label: total / periods for label, total in totals.items()} if periods >= LEAST_PERIODS else None


def _against(tracks: Mapping[Label, int], usual: Mapping[Label, float] | None) -> str:
    def figure(label: Label) -> str:
        counted = KIND_OF_LABEL[label].counted(tracks.get(label, 0))
        return counted if usual is None else f"{counted} (usually {round(usual.get(label, 0)):,})"

    return ", ".join(figure(label) for label in Label if label in tracks or (usual or {}).get(label, 0) >= 1)


def _alerts(session: Session, scope: Scope) -> tuple[list[Alert], int]:
    """The gravest few, in order of time, and how many there were."""
    conditions = [
        col(AlertRow.start_at).between(scope.window.start, scope.window.end),
        col(AlertRow.state).in_(("new", "acknowledged")),
        col(AlertRow.camera_id).in_(scope.cameras),
    ]
    chosen: list[Alert] = []
    for severity in reversed(Severity):
        chosen += read_alerts(
            session, scope.zone, [*conditions, col(AlertRow.severity) == severity], MOST_ALERTS - len(chosen)
        )
    return sorted(chosen, key=lambda each: each.at), session.exec(
        select(func.count()).where(*conditions)
    ).one()
