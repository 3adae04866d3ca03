"""Absence rules: alerts for a time in which nothing matched.

An alert is stored in the same transaction as the rule's state, so a crash neither repeats nor loses one.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise

from sqlmodel import Session, col, func, select

from agent.alerts.failures import RuleFailures
from agent.alerts.fields import is_by_whole_days
from agent.alerts.matching import MAX_UPLOAD_DELAY, TICK, active_spans, find_matches, other_mode_spans
from agent.alerts.schemas import Absence
from agent.alerts.titles import format_objects
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleRow
from agent.db.cameras import camera_names, removed_cameras
from agent.db.tables import EventRow, SpanRow, SpanState
from agent.notifications.outbox import Notification, enabled_rules, enqueue, is_silenced, read_preferences
from agent.query.calendar import DAY, Calendar, period_of_days
from agent.query.rule import Rule, Severity
from agent.schemas import GapReason, Result
from agent.status import CoverageGap, find_coverage
from agent.times import Span, subtract_spans, total_seconds, uncovered
from camera.names import fold
from common.text import format_duration, format_list, format_time, format_weekday_time

SETTLE = timedelta(seconds=10)
"""How far past the deadline the analysis must be. A track is first stored a few seconds after it begins."""
MAX_ANALYSIS_WAIT = timedelta(minutes=6)
"""The longest wait for a camera's analysis, or for an event to end. Events are split at five minutes."""
MAX_UNNOTICED_GAP = 0.01
"""A camera that missed less than this share of the time does not make the alert unconfirmed."""
MAX_CATCH_UP = 7 * DAY
"""After a longer stop, hours that ended before this are not reported."""
MAX_LOOK_BACK = 366 * DAY
MAX_GAPS_NAMED, MAX_GAPS_IN_TITLE = 4, 2
_REPORTED_STATES = (SpanState.WATCHED, SpanState.OFFLINE, SpanState.FROZEN, SpanState.COVERED)
_GAP_PHRASES: dict[GapReason, str] = {
    "offline": "{} was offline",
    "frozen": "{} was frozen",
    "covered": "{} was covered",
    "down": "Gatepost was not running",
    "not_analysed": "{} was not analysed",
    "not_watched": "{} had no video",
    "expired": "{} has no footage left",
}


def find_absences(
    rule: Rule, window: Span, seen: Sequence[Span], other_mode: Sequence[Span], calendar: Calendar
) -> Iterator[list[Span]]:
    """Yields each absence whose deadline is in the window, as the spans that count towards it.

    `seen` are the matches, and `other_mode` the times when the mode was not the rule's.
    """
    if rule.absent_s:
        return _long_absences(rule, window, [*seen, *other_mode], calendar)
    return _empty_periods(rule, window, seen, other_mode, calendar)


def _long_absences(
    rule: Rule, window: Span, resets: Sequence[Span], calendar: Calendar
) -> Iterator[list[Span]]:
    """Counts active time from each match. A night outside the rule's hours therefore does not count."""
    active, needed = active_spans(rule, window, calendar), timedelta(seconds=rule.absent_s)
    for gap in uncovered(window, map(_widened, resets)):
        counted, left = [], needed
        for span in active[bisect_right(active, gap.start, key=lambda each: each.end) :]:
            if (start := max(span.start, gap.start)) >= gap.end:
                break
            counted.append(Span(start, min(span.end, gap.end, start + left)))
            if not (left := left - (counted[-1].end - start)):
                yield counted
                break


def _empty_periods(
    rule: Rule, window: Span, seen: Sequence[Span], other_mode: Sequence[Span], calendar: Calendar
) -> Iterator[list[Span]]:
    """Judges each period as a whole, so a match from before the rule was saved or started counts."""
    wider = Span(window.start - 8 * DAY, window.end + TICK)
    periods = active_spans(rule.changed(starts=None, expires=None), wider, calendar)
    if is_by_whole_days(rule):
        periods = [day for period in periods for day in _cut_at_midnight(period, calendar.zone)]
    quiet = uncovered(wider, map(_widened, seen))
    first, last = max(window.start, rule.starts or window.start), min(window.end, rule.expires or window.end)
    for period in periods:
        index = bisect_right(quiet, period.start, key=lambda each: each.start)
        is_empty = index > 0 and quiet[index - 1].end >= period.end
        is_in_mode = not any(span.start < period.end <= span.end for span in other_mode)
        if first < period.end <= last and is_empty and is_in_mode:
            yield [period]


def _widened(span: Span) -> Span:
    """Gives a length to a match that has none, such as the crossing of a line."""
    return Span(span.start, max(span.end, span.start + TICK))


def _cut_at_midnight(span: Span, zone: tzinfo) -> list[Span]:
    first = span.start.astimezone(zone).date()
    days = (period_of_days(first, n, zone).end for n in range(1, (span.end - span.start).days + 3))
    midnights = [at for at in days if at and span.start < at < span.end]
    return [Span(start, end) for start, end in pairwise([span.start, *midnights, span.end])]


def sighting_window(rule: Rule, window: Span) -> Span:
    """Returns the time whose matches `find_absences` needs."""
    return window if rule.absent_s else Span(window.start - 8 * DAY, window.end)


def watched_cameras(ctx: AppContext, session: Session, rule: Rule) -> dict[int, str]:
    """Returns the cameras on which the rule expects a match, by id.

    If it names none, they are the configured cameras that have its zones and lines, or else all.
    """
    chosen = {key: name for key, name in camera_names(session).items() if rule.has_camera(name)}
    if rule.cameras:
        return chosen
    configured = {
        fold(config.name)
        for config in ctx.camera_configs().values()
        if (not rule.zones or any(zone.name in rule.zones for zone in config.layout.zones))
        and (not rule.lines or any(line.name in rule.lines for line in config.layout.lines))
    }
    removed = removed_cameras(session)
    return {key: name for key, name in chosen.items() if fold(name) in configured} or {
        key: name for key, name in chosen.items() if key not in removed
    }


@dataclass(frozen=True, slots=True)
class AbsenceReport:
    """An absence, and how much of it was watched."""

    absence: Absence
    is_certain: bool
    is_mostly_unwatched: bool


def report_absence(
    ctx: AppContext, session: Session, rule: Rule, counted: Sequence[Span], now: datetime
) -> AbsenceReport:
    """Words an absence. The title says whether nothing came, or the cameras could not see."""
    whole, cameras = Span(counted[0].start, counted[-1].end), watched_cameras(ctx, session, rule)
    coverage = find_coverage(session, cameras, whole, now, uncovered(whole, counted))
    gaps = [gap for gap in coverage.gaps if gap.reason in _GAP_PHRASES]
    unwatched = subtract_spans(whole, [gap.span for gap in gaps], ()) if cameras else counted
    unwatched_s, total_s = total_seconds(unwatched), total_seconds(counted)
    is_certain = unwatched_s <= MAX_UNNOTICED_GAP * total_s
    start, end = whole.start.astimezone(ctx.zone), whole.end.astimezone(ctx.zone)
    when = f"from {format_time(start)} to {format_time(end)}"
    if rule.absent_s or total_s >= 23 * 3600:
        when = f"for {format_duration(total_s)}"
    place = format_list(rule.zones or rule.lines or rule.cameras or list(cameras.values()) or ["Cameras"])
    title = f"{place}: no {format_objects(rule, 'movement')} seen {when}"
    if not coverage.any_analysed:
        title = f"{place}: cannot tell if there was any {format_objects(rule, 'movement')} {when}"
        title += ", because nothing was watched"
    elif not is_certain:
        title += f", but {format_duration(unwatched_s)} of that was not watched"
    causes_s = _total_by_cause(gaps)
    if causes_s and not is_certain:
        title += f" ({_name_causes(list(causes_s))})"
    detail = f"From {format_weekday_time(start)} to {format_weekday_time(end)}."
    for cause, seconds in list(causes_s.items())[:MAX_GAPS_NAMED]:
        detail += f" {cause} for {format_duration(seconds)}."
    if not unwatched_s:
        detail += " All of that time was watched."
    absence = Absence(at=end, start=start, title=title, detail=detail, unwatched_s=unwatched_s)
    return AbsenceReport(absence, is_certain, unwatched_s > total_s / 2)


def _total_by_cause(gaps: Sequence[CoverageGap]) -> dict[str, float]:
    """Returns the seconds for each cause, such as "Porch was offline", longest first."""
    spans = defaultdict[str, list[Span]](list)
    for gap in gaps:
        spans[_GAP_PHRASES[gap.reason].format(gap.camera)].append(gap.span)
    totals_s = {
        cause: total_seconds(subtract_spans(Span(min(own).start, max(s.end for s in own)), own, ()))
        for cause, own in spans.items()
    }
    return dict(sorted(totals_s.items(), key=lambda item: -item[1]))


def _name_causes(causes: Sequence[str]) -> str:
    named = ", ".join(causes[:MAX_GAPS_IN_TITLE])
    return f"{named}, and more" if len(causes) > MAX_GAPS_IN_TITLE else named


class AbsenceState(Result):
    """What an absence rule remembers. It is stored as JSON."""

    since: datetime
    """The time before this has been judged."""
    alert_id: int | None = None
    """The alert of the absence that is still going on."""
    alerted_at: datetime | None = None
    detail: str = ""
    was_unwatched: bool = False
    """If that alert could not tell, a second follows once the cameras have watched for long enough."""


class AbsenceWatcher:
    """Applies the absence rules. It writes to the database only when a rule's state changes."""

    def __init__(self, ctx: AppContext, failures: RuleFailures) -> None:
        self._ctx, self._failures = ctx, failures

    def update(self) -> None:
        ctx, due = self._ctx, []
        with ctx.database.read() as session:
            for enabled, rule in enabled_rules(session):
                with self._failures.catching(enabled.id):
                    if rule.trigger == "absence" and self._has_work(session, enabled, rule):
                        due.append(enabled.id)
        for rule_id in due:
            with self._failures.catching(rule_id), ctx.database.write() as session:
                row = session.get(RuleRow, rule_id)
                if row and row.is_enabled and (rule := Rule.model_validate(row.spec)).trigger == "absence":
                    row.memory = self._advance(session, row, rule).model_dump(mode="json")

    def _state(self, row: RuleRow) -> AbsenceState:
        now = self._ctx.clock()
        state = AbsenceState.model_validate(row.memory or {"since": row.since_at or now})
        # Without this, a clock that was once years ahead would stop the rule for good.
        return (
            state.model_copy(update={"since": now, "alerted_at": now}) if state.since > now + DAY else state
        )

    def _has_work(self, session: Session, row: RuleRow, rule: Rule) -> bool:
        state = self._state(row)
        if state.model_dump(mode="json") != row.memory or self._return(session, rule, state):
            return True
        if self._unsent_alert(session, rule, state):
            return True
        return any(self._due(session, rule, state, ()))

    def _advance(self, session: Session, row: RuleRow, rule: Rule) -> AbsenceState:
        ctx, state = self._ctx, self._state(row)
        if back := self._return(session, rule, state):
            self._send_all_clear(session, row, rule, state, back)
            state = AbsenceState(since=max(state.since, back.start) if rule.absent_s else state.since)
        if alert := self._unsent_alert(session, rule, state):
            self._send(session, alert, rule, state.detail)
        if not (earliest := next(self._due(session, rule, state, ()), None)):
            return state
        if rule.absent_s:  # Otherwise a rule for the time away would read all the months spent at home.
            state = state.model_copy(update={"since": earliest[0].start})
        window = self._window(rule, state)
        seen = find_matches(session, rule, sighting_window(rule, window), ctx.calendar)
        if counted := next(self._due(session, rule, state, seen, is_settled=False), None):
            if not self._is_settled(session, rule, counted[-1].end):
                return state.model_copy(update={"since": counted[0].start}) if rule.absent_s else state
            return self._alert(session, row, rule, state, counted)
        if rule.absent_s:
            resets = [*seen, *other_mode_spans(session, rule, window)]
            since = min(max((span.end for span in resets), default=state.since), ctx.clock())
        else:
            since = window.end
        return state.model_copy(update={"since": since})

    def _window(self, rule: Rule, state: AbsenceState) -> Span:
        now = self._ctx.clock()
        return Span(max(state.since, now - (MAX_LOOK_BACK if rule.absent_s else MAX_CATCH_UP)), now)

    def _due(
        self,
        session: Session,
        rule: Rule,
        state: AbsenceState,
        seen: Sequence[Span],
        *,
        is_settled: bool = True,
    ) -> Iterator[list[Span]]:
        """Yields the absences that there would be with these matches. By default, only the settled ones."""
        window = self._window(rule, state)
        if window.start >= window.end or (rule.absent_s and state.alert_id and not state.was_unwatched):
            return
        other_mode = other_mode_spans(session, rule, window)
        for counted in find_absences(rule, window, seen, other_mode, self._ctx.calendar):
            if not is_settled or self._is_settled(session, rule, counted[-1].end):
                yield counted

    def _is_settled(self, session: Session, rule: Rule, deadline: datetime) -> bool:
        """Whether all that happened before the deadline is stored, or it is too late to wait for that."""
        waited = self._ctx.clock() - deadline
        cameras = watched_cameras(self._ctx, session, rule)
        configs = {key: self._ctx.camera_config(name) for key, name in cameras.items()}
        if any(config and config.is_folder for config in configs.values()):
            return waited >= MAX_UPLOAD_DELAY
        live = [key for key, config in configs.items() if config]
        return waited >= MAX_ANALYSIS_WAIT or (waited >= SETTLE and _is_analysed(session, live, deadline))

    def _alert(
        self,
        session: Session,
        row: RuleRow,
        rule: Rule,
        state: AbsenceState,
        counted: Sequence[Span],
    ) -> AbsenceState:
        ctx, deadline = self._ctx, counted[-1].end
        report = report_absence(ctx, session, rule, counted, ctx.clock())
        if rule.absent_s and state.alert_id and report.is_mostly_unwatched:
            return state.model_copy(update={"since": deadline})  # The owner already knows that.
        cameras, detail = watched_cameras(ctx, session, rule), report.absence.detail
        if last := _last_sighting(session, rule, counted[0].start, ctx.calendar):
            detail += f" The last was seen on {format_weekday_time(last.astimezone(ctx.zone))}."
        alert = AlertRow(
            kind="absence",
            camera_id=_only_key(cameras),
            start_at=deadline,
            title=report.absence.title,
            reasons=[row.text],
            severity=rule.severity,
            certainty="tracked" if report.is_certain else "unconfirmed",
        )
        self._send(session, alert, rule, detail)
        session.add(alert)
        session.flush()
        return AbsenceState(
            since=deadline,
            alert_id=alert.id,
            alerted_at=deadline,
            detail=detail,
            was_unwatched=report.is_mostly_unwatched,
        )

    def _send(self, session: Session, alert: AlertRow, rule: Rule, detail: str) -> None:
        body = f"{detail} Rule: {alert.reasons[0]}"
        notification = Notification(alert.title, body, rule.severity, destinations=rule.destinations)
        alert.is_told = enqueue(self._ctx, session, notification)

    def _unsent_alert(self, session: Session, rule: Rule, state: AbsenceState) -> AlertRow | None:
        """Returns an alert that a snooze or quiet hours held back, once it may be sent."""
        alert = session.get(AlertRow, state.alert_id) if state.alert_id else None
        if alert is None or alert.is_told or alert.state != "new":
            return None
        local = self._ctx.clock().astimezone(self._ctx.zone)
        return None if is_silenced(read_preferences(session), rule.severity, local) else alert

    def _return(self, session: Session, rule: Rule, state: AbsenceState) -> Span | None:
        """Returns the first match after the absence that has an alert."""
        now = self._ctx.clock()
        if not (state.alert_id and state.alerted_at and state.alerted_at < now):
            return None
        return min(find_matches(session, rule, Span(state.alerted_at, now), self._ctx.calendar), default=None)

    def _send_all_clear(
        self, session: Session, row: RuleRow, rule: Rule, state: AbsenceState, back: Span
    ) -> None:
        alert = session.get(AlertRow, state.alert_id)
        if not (alert and alert.is_told) or (rule.expires and back.start > rule.expires + DAY):
            return
        title = f"{alert.title.partition(': ')[0]}: {format_objects(rule, 'movement')} seen again"
        body = f"{format_weekday_time(back.start.astimezone(self._ctx.zone))}. Rule: {row.text}"
        # It goes wherever the alert went, but good news is not worth waking anyone for.
        local = self._ctx.clock().astimezone(self._ctx.zone)
        if not is_silenced(read_preferences(session), Severity.INFO, local):
            enqueue(
                self._ctx, session, Notification(title, body, rule.severity, destinations=rule.destinations)
            )


def _only_key(cameras: Mapping[int, str]) -> int | None:
    return next(iter(cameras)) if len(cameras) == 1 else None


def _last_sighting(session: Session, rule: Rule, until: datetime, calendar: Calendar) -> datetime | None:
    recent = find_matches(session, rule, Span(until - 6 * DAY, until + TICK), calendar)
    return max((span.end for span in recent), default=None)


def _is_analysed(session: Session, camera_ids: Sequence[int], deadline: datetime) -> bool:
    """Whether each camera has reported on the time past the deadline, and its events of then have ended."""
    reported = select(func.count(col(SpanRow.camera_id).distinct())).where(
        col(SpanRow.camera_id).in_(camera_ids),
        col(SpanRow.state).in_(_REPORTED_STATES),
        SpanRow.end_at >= deadline + SETTLE,
    )
    ongoing = select(EventRow.id).where(
        col(EventRow.is_ongoing).is_(True),
        col(EventRow.camera_id).in_(camera_ids),
        EventRow.start_at < deadline,
    )
    return session.exec(reported).one() == len(camera_ids) and session.exec(ongoing).first() is None
