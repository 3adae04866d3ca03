"""The cameras and the time that a question covers, and how much of that was watched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo

from sqlmodel import Session, col, func, select

from agent.ask.wording import (
    format_span,
    kinds_of,
    say_conditions,
    say_moment,
    say_places,
    say_span,
    say_weekly,
)
from agent.db.cameras import removed_cameras
from agent.db.filters import EventFilter
from agent.db.modes import mode_spans
from agent.db.tables import EPOCH, EventRow, JobRow, JobState
from agent.errors import NotFound
from agent.language.vocabulary import EVENTS, ObjectKind
from agent.query.calendar import Calendar, Period, TimeError
from agent.query.filter import Filter
from agent.query.names import watching_cameras
from agent.query.question import Intent, Question
from agent.query.reading import ParseContext
from agent.selection import Selection, select_events
from agent.status import Coverage, CoverageGap, find_coverage
from agent.times import Span, subtract_spans, total_seconds, uncovered
from camera.names import fold
from camera.types import Label
from common.text import format_duration, format_list

MIN_WATCHED_SHARE = 0.9
"""The share of a period that must have been watched for its count to be compared with others."""
MAX_PERIODS_NAMED = 3
_TIME_FIELDS = (
    "periods",
    "except_periods",
    "hours",
    "weekdays",
    "also_times",
    "except_times",
    "opening",
    "mode",
)
_OVER_MANY_DAYS = (Intent.AVERAGE, Intent.TYPICAL_TIME)


@dataclass(frozen=True, slots=True)
class QueryScope:
    """What a question selects, how much of that was watched, and the words for it."""

    question: Question
    context: ParseContext
    cameras: Mapping[int, str]
    spans: Sequence[Span]
    filter: EventFilter
    coverage: Coverage
    watched: Mapping[int, Sequence[Span]]
    """The parts of `spans` that each camera watched."""
    backlog: int = 0
    """The number of events in it that are not yet described or indexed."""
    notes: tuple[str, ...] = ()

    @property
    def calendar(self) -> Calendar:
        return self.context.calendar

    @property
    def zone(self) -> tzinfo:
        return self.context.zone

    @property
    def window(self) -> Span:
        return Span(self.spans[0].start, self.spans[-1].end)

    @property
    def unwatched(self) -> list[CoverageGap]:
        """The gaps in which an event could have been missed."""
        return [gap for gap in self.coverage.gaps if gap.reason != "not_recorded"]

    def missed(self, camera_id: int) -> list[Span]:
        return [gap.span for gap in self.unwatched if gap.camera == self.cameras[camera_id]]

    def well_watched(self) -> set[int]:
        """Returns the cameras that watched enough of the time for their counts to be compared."""
        enough_s = MIN_WATCHED_SHARE * total_seconds(self.spans)
        return {key for key, spans in self.watched.items() if total_seconds(spans) >= enough_s}

    @property
    def zones(self) -> dict[str, list[int]]:
        """The selected zones, or else all on the selected cameras, each with the ids of its cameras."""
        question, ids = self.question, {fold(name): key for key, name in self.cameras.items()}
        found = {
            zone: [ids[fold(name)] for name in owners if fold(name) in ids]
            for zone, owners in self.context.names.zones.items()
            if zone in (question.zones or [zone]) and zone not in question.except_zones
        }
        return {zone: keys for zone, keys in found.items() if keys}

    @property
    def kinds(self) -> tuple[ObjectKind, ...]:
        """The kinds of object that were asked about. If empty, the question is about events."""
        return kinds_of(self.question.selected_labels) if self.question.labels else ()

    @property
    def counts_events(self) -> bool:
        """Whether events are counted, and not tracks or crossings. A number at once is a fact of an event."""
        question = self.question
        is_of_events = question.min_count or question.max_count or question.together
        return question.measure == "events" or bool(is_of_events) or not (question.labels or question.lines)

    @property
    def singular(self) -> str:
        return self._noun(format_list([kind.one for kind in self.kinds], "or"), is_plural=False)

    @property
    def plural(self) -> str:
        """What is counted, such as "people and dogs" or "events with cars"."""
        return self._noun(format_list([kind.many for kind in self.kinds]), is_plural=True)

    def _noun(self, kinds: str, *, is_plural: bool) -> str:
        ending = "s" if is_plural else ""
        if self.question.measure == "at_once" or not self.counts_events:
            return kinds or f"object{ending}"
        many = format_list([kind.many for kind in self.kinds])
        return f"event{ending} with {many}" if many else f"event{ending}"

    @property
    def nothing(self) -> str:
        """Such as "nobody", "no cars or trucks" or "nothing"."""
        if not self.kinds:
            return "nothing"
        if [kind.labels for kind in self.kinds] == [{Label.PERSON}]:
            return "nobody"
        many = [kind.many for kind in self.kinds]
        return f"no {format_list(many, 'and' if self.question.together else 'or')}"

    @property
    def at_once(self) -> str:
        return " at once" if self.question.measure == "at_once" else ""

    # The phrases below end a sentence. Each is empty, or begins with a space.

    @property
    def phrase(self) -> str:
        """Such as " staying at least 5 min at Porch yesterday"."""
        return self.conditions + self.where + self.when

    @property
    def conditions(self) -> str:
        alerted = "that caused an alert" if self.question.alerts_only else ""
        return _spaced([*say_conditions(self.question), alerted])

    @property
    def where(self) -> str:
        return _spaced(list(say_places(self.question)))

    @property
    def when(self) -> str:
        question, now, zone = self.question, self.context.now, self.zone
        if len(question.event_ids) > MAX_PERIODS_NAMED:
            return f" in those {EVENTS.format_count(len(question.event_ids))}"
        if question.event_ids:
            return f" in {format_list([f'event {each}' for each in question.event_ids])}"
        mode = [f"while you were {question.mode}"] if question.mode else []
        is_bounded = any(each.start or each.end for each in question.periods)
        if is_bounded and len(self.spans) == 1 and not (mode or question.opening):
            return _spaced([say_span(self.spans[0], now, zone)])
        periods = [
            say_span(Span(each.start, min(each.end or now, now)), now, zone)
            for each in question.periods
            if each.start and each.start < now
        ]
        if len(periods) > MAX_PERIODS_NAMED:
            periods = [f"in {len(periods)} periods"]
        left_out = ["but for the time left out"] if question.except_periods else []
        return _spaced([format_list(periods), *say_weekly(question), *mode, *left_out])

    def say_moment(self, at: datetime) -> str:
        """Such as "yesterday at 15:10", or only "at 15:10" if `when` names that day."""
        moment = say_moment(at, self.context.now, self.zone)
        day, _, clock = moment.rpartition(" at ")
        return f"at {clock}" if self.when.strip() == day else moment

    @property
    def hedge(self) -> str:
        """Qualifies a "no" that could be wrong because of a gap."""
        return ", in what was watched" if self.unwatched else ""


def _spaced(phrases: Sequence[str]) -> str:
    return "".join(f" {phrase}" for phrase in phrases if phrase)


def find_scope(session: Session, question: Question, context: ParseContext) -> QueryScope | None:
    """Resolves a question's cameras and time. Returns None if there is no footage.

    Raises `TimeError` if the time has no footage, and `NotFound` if the event does not exist.
    """
    form, notes = question, list[str]()
    if (question.zones or question.lines) and (having := watching_cameras(question, context.names)):
        form = form.changed(cameras=having)
    if question.mode and not (question.periods or question.event_ids or question.intent in _OVER_MANY_DAYS):
        if not (in_mode := mode_spans(session, question.mode, Span(EPOCH, context.now))):
            raise TimeError(_never_in_mode(question))
        form = form.changed(periods=[Period(start=in_mode[-1].start, end=in_mode[-1].end)])
        notes.append(f"I took the latest time that the mode was {question.mode}.")
    selection = select_events(session, form, context.now, context.calendar, event_ids=question.event_ids)
    if question.event_ids:
        return _scope_of_events(session, question, context, selection)
    if not selection.cameras or not (selection.spans or selection.footage):
        return None
    if not selection.spans:
        raise TimeError(_why_no_time(form, context, selection))
    if unknown_s := total_seconds(selection.unknown_mode):
        notes.append(
            f"The mode is not recorded for {format_duration(unknown_s)} of that time, which I left out."
        )
    scope = _make_scope(session, question, context, selection.cameras, selection.spans, selection.filter)
    return replace(scope, backlog=_count_backlog(session, scope), notes=tuple(notes))


def rescope(session: Session, scope: QueryScope, spans: Sequence[Span], camera_ids: set[int]) -> QueryScope:
    """Returns the scope of the same things, at other times or on some of its cameras."""
    cameras = {key: name for key, name in scope.cameras.items() if key in camera_ids}
    any_time = {name: Filter.model_fields[name].default for name in _TIME_FIELDS}
    form = scope.question.changed(cameras=list(cameras.values()), **any_time)
    window = Span(spans[0].start, spans[-1].end)
    selected = select_events(session, form, scope.context.now, scope.calendar, window=window).filter
    event_filter = replace(
        selected, spans=tuple(spans), except_recording_ids=scope.filter.except_recording_ids
    )
    return _make_scope(session, scope.question, scope.context, cameras, spans, event_filter)


def _make_scope(
    session: Session,
    question: Question,
    context: ParseContext,
    cameras: Mapping[int, str],
    spans: Sequence[Span],
    event_filter: EventFilter,
) -> QueryScope:
    window = Span(spans[0].start, spans[-1].end)
    skipped, removed = uncovered(window, spans), removed_cameras(session)
    coverage, watched = find_coverage(session, cameras, window, context.now, skipped), {}
    for key, name in cameras.items():
        # The time after a camera was removed is no gap among several cameras, but nor was it watched.
        own = (
            find_coverage(session, {key: name}, window, context.now, skipped) if key in removed else coverage
        )
        missed = [gap.span for gap in own.gaps if gap.camera == name and gap.reason != "not_recorded"]
        watched[key] = subtract_spans(window, spans, missed) if own.any_analysed else []
    event_filter = replace(event_filter, alerts_only=question.alerts_only)
    return QueryScope(question, context, cameras, spans, event_filter, coverage, watched)


def _scope_of_events(
    session: Session, question: Question, context: ParseContext, selection: Selection
) -> QueryScope:
    ids = set(session.exec(select(EventRow.camera_id).where(col(EventRow.id).in_(question.event_ids))))
    if not ids:
        raise NotFound(f"There is no event {question.event_ids[0]}. Retention may have removed it.")
    cameras = {key: name for key, name in selection.cameras.items() if key in ids}
    if not (cameras and selection.spans):
        raise NotFound(f"Event {question.event_ids[0]} is not from that camera and time.")
    event_filter = replace(selection.filter, alerts_only=question.alerts_only)
    spans, watched = selection.spans, dict.fromkeys(cameras, selection.spans)
    return QueryScope(question, context, cameras, spans, event_filter, Coverage(True, ()), watched)


def _never_in_mode(question: Question) -> str:
    then = " then" if question.periods else ""
    return (
        f"I cannot say: I have no record that the mode was {question.mode}{then}. Name the time instead. "
        "If you switch the mode when you leave and when you come back, I will know next time."
    )


def _why_no_time(form: Question, context: ParseContext, selection: Selection) -> str:
    now = context.now
    if form.mode and form.spans(selection.footage, now, context.calendar):
        return _never_in_mode(form)
    if any(each.start and (each.end is None or each.end > now) for each in form.periods):
        return "That time has not begun yet."
    if selection.footage and not any(each.start for each in form.periods):
        footage = format_span(selection.footage, context.zone)
        return f"I cannot say: there is no footage of that time. It runs {footage}."
    return "Those days and hours leave no time to search."


def _count_backlog(session: Session, scope: QueryScope) -> int:
    in_scope = select(EventRow.id).where(
        EventRow.id == JobRow.event_id,
        col(EventRow.camera_id).in_(scope.cameras),
        EventRow.start_at < scope.window.end,
        EventRow.end_at >= scope.window.start,
    )
    is_unfinished = col(JobRow.state).in_((JobState.PENDING, JobState.FAILED))
    return session.exec(
        select(func.count(col(JobRow.event_id).distinct())).where(is_unfinished, in_scope.exists())
    ).one()
