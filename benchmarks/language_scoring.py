"""Compares readings with labelled sentences, by meaning. `sentences/README.md` describes the labels."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal
from zoneinfo import ZoneInfo

from agent.query.calendar import DAY, DAY_NAMES, Calendar, TimeError, WeeklyHours
from agent.query.filter import Filter
from agent.query.question import ConversationState, EventRef, Question
from agent.query.reading import Form, KnownNames, ParseContext, Parsed, Reading, summarise
from agent.query.rule import BaseRule, Schedule
from agent.times import Span
from camera.types import Label

BATCHES = Path(__file__).with_name("sentences")
WINDOW_TOLERANCE = timedelta(minutes=35)
EXPIRY_TOLERANCE = timedelta(minutes=1)
MINUTES_A_DAY = 24 * 60
WHOLE_WEEK = frozenset(range(7 * MINUTES_A_DAY))
DEFAULT_PER = {"busiest": "hour", "average": "day", "typical_time": "day"}
CAMERA_DOWN_S = 60

Verdict = Literal["right", "asked back", "silently wrong"]
Reader = Callable[[str, ParseContext, Literal["rule", "either"], ConversationState | None], Parsed]
Window = tuple[datetime | None, datetime | None]


@dataclass(frozen=True)
class Case:
    """A sentence, the site on which it is said, and its right reading."""

    site: str
    context: ParseContext
    labelled: Mapping[str, Any]

    @property
    def text(self) -> str:
        return self.labelled["text"]

    @property
    def is_rule(self) -> bool:
        return self.labelled["as"] == "rule"

    @property
    def expect(self) -> Literal["rule", "either"]:
        """Ask takes rules too, so a question must also be told from a rule."""
        return "rule" if self.is_rule else "either"

    @property
    def language(self) -> str:
        return self.labelled.get("language", "en")

    def options(self, key: str, default: object = None) -> list[Any]:
        value = self.labelled.get(key, default)
        return value["any_of"] if isinstance(value, dict) else [value]

    def accepts(self, key: str, is_same: Callable[[Any], object], default: object = None) -> bool:
        return any(option == "any" or is_same(option) for option in self.options(key, default))

    def local(self, moment: str | None) -> datetime | None:
        if moment is None:
            return None
        if moment.endswith("T24:00"):
            return self.local(moment.removesuffix("T24:00")) + DAY
        at = datetime.fromisoformat(moment)
        return at if at.tzinfo else at.replace(tzinfo=self.context.zone)


@dataclass(frozen=True)
class Outcome:
    case: Case
    parsed: Parsed
    verdict: Verdict
    differences: Mapping[str, object]
    """What was read, for each key that differs from the label."""
    seconds: float
    state: ConversationState | None
    """The conversation in which it was read."""


def load_batch(path: Path) -> list[Case]:
    cases = []
    for site in json.loads(path.read_text(encoding="utf-8"))["sites"]:
        names = KnownNames(
            tuple(site["cameras"]),
            {name: tuple(cameras) for name, cameras in site.get("zones", {}).items()},
            {name: tuple(cameras) for name, cameras in site.get("lines", {}).items()},
            destinations={name: (n,) for n, name in enumerate(site.get("destinations", ()), 1)},
        )
        opening_hours = tuple(map(_weekly_hours, site.get("opening_hours") or ()))
        calendar = Calendar(ZoneInfo(site["timezone"]), opening_hours=opening_hours)
        context = ParseContext(names, datetime.fromisoformat(site["now"]), calendar, has_live_cameras=True)
        cases += [Case(f"{path.stem}: {site['name']}", context, each) for each in site["sentences"]]
    return cases


def score(cases: Iterable[Case], read: Reader) -> Iterator[Outcome]:
    """Reads each sentence in order, and judges the reading."""
    states: dict[tuple[str, object], ConversationState] = {}
    for case in cases:
        conversation = (case.site, case.labelled.get("conversation"))
        state = states.get(conversation)
        started_s = time.perf_counter()
        parsed = read(case.text, case.context, case.expect, state)
        seconds = time.perf_counter() - started_s
        yield Outcome(case, parsed, *judge(case, parsed), seconds, state)
        is_new_question = isinstance(parsed.form, Question) and not parsed.form.event_ids
        if conversation[1] is not None and parsed.status == "understood" and is_new_question:
            states[conversation] = _state_after(parsed.form, case.context)


def judge(case: Case, parsed: Parsed) -> tuple[Verdict, dict[str, object]]:
    """Returns the verdict on a reading, and what was read for each key that differs."""
    if parsed.status == "understood":
        if not case.accepts("status", lambda status: status == "understood", "understood"):
            return "silently wrong", {"status": parsed.status}
        try:
            found = dict(_differences(case, parsed.form, summarise(parsed, case.context)))
            return "silently wrong" if found else "right", found
        except TimeError as error:  # The owner gets this message instead of an answer.
            parsed = Parsed("unclear", message=str(error))
    if case.accepts("status", lambda status: status != "understood", "understood"):
        return "right", {}
    return "asked back", {"status": f"{parsed.status}: {parsed.message}"}


def _state_after(question: Question, context: ParseContext) -> ConversationState:
    """Pretends that the answer listed three events, so that "the second one" refers to something."""
    camera = (question.cameras or context.names.cameras)[0]
    listed = tuple(
        EventRef(event_id=n, camera=camera, start=context.now - timedelta(minutes=4 - n)) for n in (1, 2, 3)
    )
    return ConversationState(question=question, listed=listed, focus=listed)


def _differences(case: Case, form: Form, reading: Reading) -> Iterator[tuple[str, object]]:
    checks = [("kind", reading.kind, case.accepts("kind", lambda kind: kind == reading.kind))]
    # The events of an earlier answer were selected by the earlier question.
    if not (isinstance(form, Question) and form.event_ids):
        checks += [*_check_subject(case, form, reading), *_check_place(case, form)]
        checks += (
            _check_question(case, form) if isinstance(form, Question) else _check_rule(case, form, reading)
        )
    return ((key, value) for key, value, is_right in checks if not is_right)


def _sides(form: Form) -> list[Filter]:
    return [form, form.versus] if isinstance(form, Question) and isinstance(form.versus, Filter) else [form]


def _accepts_set(case: Case, key: str, sides: list[Iterable[str]], everything: Iterable[str] = ()) -> bool:
    """Compares a key whose empty list means `everything`. A comparison's label may cover both sides."""
    found = [set(side) or set(everything) for side in sides]
    return case.accepts(key, lambda names: set(names or everything) in (found[0], set().union(*found)))


def _check_subject(case: Case, form: Form, reading: Reading) -> Iterator[tuple[str, object, bool]]:
    def has_look(stems: list[str] | None) -> bool:
        if stems:
            return any(stem in look for stem in stems)
        # A state rule has only its look to say what it watches.
        return not form.condition or (reading.kind == "state" and any(map(bool, case.options("labels"))))

    look = " ".join([*(side.condition for side in _sides(form)), getattr(form, "prompt", "")]).lower()
    yield "look", reading.look, case.accepts("look", has_look)
    if reading.kind != "state":
        labels = [side.selected_labels for side in _sides(form)]
        yield "labels", list(map(str, reading.labels)), _accepts_set(case, "labels", labels, Label)
    default_s = CAMERA_DOWN_S if reading.kind == "camera" else 0
    seconds, count = reading.min_seconds or default_s, reading.min_count or 1
    yield "min_seconds", seconds, case.accepts("min_seconds", lambda each: (each or default_s) == seconds)
    yield "min_count", count, case.accepts("min_count", lambda each: (each or 1) == count)
    yield "mode", form.mode, case.accepts("mode", lambda mode: mode == form.mode)
    names = [*form.names, *form.except_names, *form.unsupported()]
    yield "names", names, not names


def _check_place(case: Case, form: Form) -> Iterator[tuple[str, object, bool]]:
    names, sides = case.context.names, _sides(form)

    def cameras_of(cameras: Iterable[str], zones: Iterable[str], lines: Iterable[str]) -> set[str]:
        implied = {camera for zone in zones for camera in names.zones.get(zone, ())}
        implied |= {camera for line in lines for camera in names.lines.get(line, ())}
        chosen = set(cameras) or set(names.cameras)
        return (chosen & implied) or chosen

    # "Came in" may mean the counting line of a selected camera, although the label names none.
    is_implied_line = form.direction == "in" and case.accepts("lines", lambda lines: not lines)
    found = [cameras_of(side.selected_cameras(names.cameras), side.zones, side.lines) for side in sides]

    def has_cameras(cameras: list[str] | None) -> bool:
        meant = cameras_of(cameras or (), form.zones, form.lines)
        return meant in (found[0], set().union(*found))

    yield "cameras", sorted(found[0]), case.accepts("cameras", has_cameras)
    yield "zones", form.zones, _accepts_set(case, "zones", [side.zones for side in sides])
    if not is_implied_line:
        yield "lines", form.lines, _accepts_set(case, "lines", [side.lines for side in sides])
        both_ways = len({side.direction for side in sides}) > 1
        directions = (form.direction, None) if both_ways else (form.direction,)
        yield "direction", form.direction, case.accepts("direction", lambda way: way in directions)


def _check_question(case: Case, question: Question) -> Iterator[tuple[str, object, bool]]:
    now = case.context.now

    def is_window(found: Window | None, meant: list[str | None] | None) -> bool:
        if found is None or meant is None:
            return found is None and meant is None
        start, end = case.local(meant[0]), min(case.local(meant[1]) or now, now)
        return _is_near(found[0], start, WINDOW_TOLERANCE) and _is_near(found[1], end, WINDOW_TOLERANCE)

    def show(found: Window | None) -> object:
        return found and [at and f"{at.astimezone(case.context.zone):%Y-%m-%dT%H:%M}" for at in found]

    window, versus = (_window(side, case.context) for side in (question, _sides(question)[-1]))
    yield "window", show(window), case.accepts("window", lambda meant: is_window(window, meant))
    is_right = case.accepts("versus", lambda meant: is_window(versus, meant) if meant else versus == window)
    yield "versus", show(versus), is_right
    # A trend needs some grouping, even if the sentence names none.
    default = question.per if question.versus == "trend" else DEFAULT_PER.get(question.intent)
    yield "per", question.per, case.accepts("per", lambda per: (per or default) == (question.per or default))


def _window(selection: Filter, context: ParseContext) -> Window | None:
    """Returns the start of the first selected time and the end of the last, or None if there is no limit."""
    footage = Span(context.now - 400 * DAY, context.now)
    spans = selection.spans(footage, context.now, context.calendar)
    if not any(period.start or period.end for period in selection.periods):
        return None
    if not spans:
        return context.now, context.now
    return (spans[0].start if all(period.start for period in selection.periods) else None), spans[-1].end


def _is_near(found: datetime | None, meant: datetime | None, tolerance: timedelta) -> bool:
    return abs(found - meant) <= tolerance if found and meant else found is meant


def _check_rule(case: Case, rule: BaseRule, reading: Reading) -> Iterator[tuple[str, object, bool]]:
    context = case.context
    active = WHOLE_WEEK
    if reading.active is not None:
        days = [name.lower() for name in DAY_NAMES]
        listed = [
            {"hours": [each.start, each.to], "weekdays": [days.index(each.day)]} for each in reading.active
        ]
        active = _minutes_of_week(listed)
    # Only the time until it expires matters. Labels have no start, so they may give it as hours.
    remaining = _minutes_between(context.now, rule.expires, context)
    started = _minutes_between(rule.starts or context.now, rule.expires, context)

    def is_active(weekly: list[dict[str, Any]] | None) -> bool:
        meant = _minutes_of_week(weekly) if weekly else WHOLE_WEEK
        meant = WHOLE_WEEK - meant if weekly and case.labelled.get("outside") else meant
        return meant & remaining in (active & remaining, active & started)

    shown = reading.active and ", ".join(f"{each.day} {each.start}-{each.to}" for each in reading.active)
    yield "active", shown, case.accepts("active", is_active)
    is_right = case.accepts("expires", lambda at: _is_near(rule.expires, case.local(at), EXPIRY_TOLERANCE))
    yield "expires", reading.expires and reading.expires.isoformat(), is_right
    cooldown_s = reading.cooldown_s or 0
    yield "cooldown_s", cooldown_s, case.accepts("cooldown_s", lambda each: (each or 0) == cooldown_s)
    known = context.names.destinations
    told = [name for name, ids in known.items() if set(ids) <= set(rule.destinations)]
    yield "destinations", told, _accepts_set(case, "destinations", [told], known)
    if isinstance(rule, Schedule) and reading.kind == "digest":
        at = f"{rule.at:%H:%M}"
        yield "at", at, case.accepts("at", lambda meant: meant == at, "any")


def _weekly_hours(entry: Mapping[str, Any]) -> WeeklyHours:
    hours = entry.get("hours") and [at.replace("24:00", "00:00") for at in entry["hours"]]
    return WeeklyHours(hours=hours or None, weekdays=entry.get("weekdays") or ())


def _minutes_of_week(weekly: Iterable[Mapping[str, Any]]) -> frozenset[int]:
    minutes: set[int] = set()
    for entry in weekly:
        start, end = (int(at[:2]) * 60 + int(at[3:5]) for at in entry.get("hours") or ("00:00", "24:00"))
        length = (end - start) % MINUTES_A_DAY or MINUTES_A_DAY
        for day in entry.get("weekdays") or range(7):
            minutes |= _run_of_minutes(day * MINUTES_A_DAY + start, length)
    return frozenset(minutes)


def _minutes_between(start: datetime, end: datetime | None, context: ParseContext) -> frozenset[int]:
    if end is None:
        return WHOLE_WEEK
    local = start.astimezone(context.zone)
    first = local.weekday() * MINUTES_A_DAY + local.hour * 60 + local.minute
    return _run_of_minutes(first, min((end - start) // timedelta(minutes=1), len(WHOLE_WEEK)))


def _run_of_minutes(first: int, length: int) -> frozenset[int]:
    return frozenset((first + n) % len(WHOLE_WEEK) for n in range(length))
