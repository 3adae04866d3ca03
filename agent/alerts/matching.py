"""Decides when a rule is active, which tracks it matches, and which of those are muted."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from sqlmodel import Session, col, select

from agent.alerts.failures import RuleFailures
from agent.db.alert_tables import RuleRow
from agent.db.filters import EventFilter
from agent.db.modes import mode_spans
from agent.db.tables import CameraRow, CrossingRow, EventRow, TrackRow, ZoneVisitRow
from agent.query.calendar import Calendar
from agent.query.filter import Filter, Mode
from agent.query.rule import BaseRule, Rule, Schedule
from agent.selection import find_sightings, select_events
from agent.times import Span

MAX_UPLOAD_DELAY = timedelta(minutes=15)
"""A file that a camera uploads within this time sends alerts, as a live event does."""
TICK = timedelta(microseconds=1)
_NO_TIMES = {
    "hours": None,
    "weekdays": (),
    "also_times": (),
    "except_times": (),
    "opening": None,
    "mode": None,
}

Rules = Sequence[tuple[RuleRow, Rule]]


def active_spans(rule: BaseRule, window: Span, calendar: Calendar) -> list[Span]:
    """Returns the parts of the window that are in the rule's hours, after its start and before its expiry.

    If it needs opening hours and none are set, a rule that alerts on what it sees ignores them, so that it
    does not go silent.
    """
    start, end = max(window.start, rule.starts or window.start), min(window.end, rule.expires or window.end)
    if rule.opening and not calendar.opening_hours:
        if isinstance(rule, Rule) and rule.trigger in ("absence", "mute"):
            return []
        rule = rule.model_copy(update={"opening": None})
    return rule.weekly_spans(Span(start, end), calendar) if start < end else []


def is_active(rule: BaseRule, moment: datetime, mode: Mode, calendar: Calendar) -> bool:
    return rule.mode in (None, mode) and bool(active_spans(rule, Span(moment, moment + TICK), calendar))


def other_mode_spans(session: Session, rule: Rule, window: Span) -> list[Span]:
    """Returns the times when the mode was not the rule's. Before any record, it was home."""
    if rule.mode == "away":
        return [*mode_spans(session, "home", window), *mode_spans(session, None, window)]
    return mode_spans(session, "away", window) if rule.mode else []


def select_in(
    session: Session, form: Filter, window: Span, calendar: Calendar, event_ids: Sequence[int] = ()
) -> EventFilter:
    """Selects what matches a form in the window, whatever the form's mode."""
    form = form.model_copy(update={"mode": None, "opening": form.opening if calendar.opening_hours else None})
    return select_events(session, form, None, calendar, event_ids=event_ids, window=window).filter


def find_matches(session: Session, rule: Rule, window: Span, calendar: Calendar) -> list[Span]:
    """Returns the time of each match in the window, even outside the rule's hours and mode."""
    selected = select_in(session, rule.model_copy(update=_NO_TIMES), window, calendar)
    return [each.span for each in find_sightings(session, selected)]


@dataclass(frozen=True, slots=True)
class TrackMatch:
    """The tracks of an event that a rule matches."""

    tracks: frozenset[int]
    mute: RuleRow | None = None
    """Set if all of them are muted. Otherwise `tracks` are only those that are not."""


class EventMatcher:
    """Matches rules against one event, as it is now stored."""

    def __init__(
        self,
        session: Session,
        event: EventRow,
        mode: Mode,
        calendar: Calendar,
        rules: Rules,
        failures: RuleFailures,
    ) -> None:
        self._failures = failures
        self._session, self._event, self._mode, self._calendar = session, event, mode, calendar
        self._camera = session.get_one(CameraRow, event.camera_id).name
        own = select(TrackRow).where(TrackRow.event_id == event.id)
        self._tracks = {track.id: track for track in session.exec(own)}
        times = [at for track in self._tracks.values() for at in (track.start_at, track.end_at)]
        times += [event.start_at, event.end_at]
        self._window = Span(min(times), max(times) + TICK)
        self._mutes = [(row, rule) for row, rule in rules if rule.trigger == "mute"]
        self._muted: dict[int, frozenset[int]] = {}

    def match(self, rule: Rule) -> TrackMatch:
        """A longest stay or a largest number can be judged only once the event has ended."""
        has_maximum = rule.max_dwell_s is not None or rule.max_count is not None
        if (has_maximum and self._event.is_ongoing) or not self._may_match(rule):
            return TrackMatch(frozenset())
        if not (spans := active_spans(rule, self._window, self._calendar)):
            return TrackMatch(frozenset())
        unmuted = matched = self._select(rule, Span(spans[0].start, spans[-1].end))
        for row, mute in self._mutes:
            if matched and rule.severity.rank <= mute.severity.rank:
                unmuted -= self._muted_tracks(row.id, mute)
                if not unmuted:
                    return TrackMatch(matched, row)
        return TrackMatch(unmuted)

    def _may_match(self, rule: Rule) -> bool:
        """Rules out most rules without a query."""
        labels = rule.selected_labels
        num_tracks = sum(not labels or track.label in labels for track in self._tracks.values())
        return (
            num_tracks >= (rule.min_count or 1)
            and rule.mode in (None, self._mode)
            and rule.has_camera(self._camera)
            and not (rule.zones and self._zones.isdisjoint(rule.zones))
            and not (rule.lines and self._lines.isdisjoint(rule.lines))
        )

    @cached_property
    def _zones(self) -> set[str]:
        visited = select(ZoneVisitRow.zone).join(TrackRow).where(TrackRow.event_id == self._event.id)
        return set(self._session.exec(visited))

    @cached_property
    def _lines(self) -> set[str]:
        crossed = select(CrossingRow.line).join(TrackRow).where(TrackRow.event_id == self._event.id)
        return set(self._session.exec(crossed))

    def _select(self, rule: Rule, window: Span) -> frozenset[int]:
        selected = select_in(self._session, rule, window, self._calendar, [self._event.id])
        own = select(TrackRow.id).where(TrackRow.event_id == self._event.id)
        return frozenset(self._session.exec(own.where(*selected.tracks())))

    def _muted_tracks(self, mute_id: int, mute: Rule) -> frozenset[int]:
        """A track is muted as it was last seen, so one that outlasts the mute or moves on is not.

        A mute that fails mutes nothing.
        """
        if mute_id not in self._muted:
            self._muted[mute_id] = frozenset()
            with self._failures.catching(mute_id):
                found = self._select(mute, self._window) if self._may_match(mute) else frozenset[int]()
                self._muted[mute_id] = frozenset(
                    key
                    for key in found
                    if is_active(mute, self._tracks[key].end_at, self._mode, self._calendar)
                    and (not mute.zones or self._is_in_last_zone(key, mute.zones))
                )
        return self._muted[mute_id]

    def _is_in_last_zone(self, track_id: int, zones: Sequence[str]) -> bool:
        visits = select(ZoneVisitRow.zone, ZoneVisitRow.start_at).where(
            col(ZoneVisitRow.track_id) == track_id
        )
        entered = self._session.exec(visits).all()
        latest = max(at for _, at in entered)
        return any(zone in zones for zone, at in entered if at == latest)


def find_check_mute(
    rules: Rules, check: Schedule, camera: str, now: datetime, mode: Mode, calendar: Calendar
) -> RuleRow | None:
    """Returns a mute that covers everything that a check looks for. A check has no tracks to narrow it by."""
    for row, mute in rules:
        is_about_tracks = mute.lines or mute.except_zones or mute.together or mute.min_count or mute.max_count
        if mute.trigger != "mute" or is_about_tracks or mute.max_dwell_s is not None:
            continue
        covers = all(
            not muted or (checked and set(checked) <= set(muted))
            for muted, checked in ((mute.selected_labels, check.selected_labels), (mute.zones, check.zones))
        )
        is_severe_enough = check.severity.rank <= mute.severity.rank
        if covers and is_severe_enough and mute.has_camera(camera) and is_active(mute, now, mode, calendar):
            return row
    return None
