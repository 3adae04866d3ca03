"""Puts a filter into the owner's words: the lines of a rule, the chips in Ask, and Review's filter bar."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo

from agent.query.calendar import DAY, Period, WeeklyHours
from agent.query.filter import Filter
from common.text import format_date, format_datetime, format_duration, format_list, format_time

_OPENING = {"open": "during opening hours", "closed": "outside opening hours"}
_ACTIONS = {"fall": "a fall", "left": "something is left", "taken": "something is taken"}


@dataclass(frozen=True, slots=True)
class FilterPart:
    """One aspect of a filter. To remove it from the filter, reset its fields."""

    fields: tuple[str, ...]
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}"


def describe_filter(form: Filter, zone: tzinfo, *, as_rule: bool = False) -> list[FilterPart]:
    """Describes the fields of `Filter` that are set, in reading order.

    With `as_rule`, What, Cameras and Active are there even if they select everything.
    """
    parts = [*_subject(form, as_rule), *_places(form, as_rule), *_look(form), *_times(form, zone, as_rule)]
    return [part for part in parts if part.text]


def without_part(form: Filter, part: FilterPart) -> Filter:
    """Returns the form with one of its parts removed."""
    return form.changed(**{name: Filter.model_fields[name].default for name in part.fields})


def _subject(form: Filter, as_rule: bool) -> Iterator[FilterPart]:
    labels = [label for label in form.labels if label not in form.except_labels]
    what = _with_exceptions(labels, form.except_labels, "anything that moves", as_rule)
    if form.together and len(form.kinds) > 1:
        first, *others = (format_list(sorted(kind), "or") for kind in form.kinds)
        what = f"{first} together with {format_list(others)}"
    yield FilterPart(("labels", "except_labels", "together"), "What", what)
    yield FilterPart(
        ("names", "except_names"), "Who", _with_exceptions(form.names, form.except_names, "anyone")
    )
    yield FilterPart(
        ("plates", "except_plates"), "Plates", _with_exceptions(form.plates, form.except_plates, "any")
    )
    sounds, except_sounds = (
        [each.replace("_", " ") for each in all_] for all_ in (form.sounds, form.except_sounds)
    )
    yield FilterPart(("sounds", "except_sounds"), "Sounds", _with_exceptions(sounds, except_sounds, "any"))
    actions, except_actions = (
        [_ACTIONS[each] for each in all_] for all_ in (form.actions, form.except_actions)
    )
    yield FilterPart(
        ("actions", "except_actions"), "Actions", _with_exceptions(actions, except_actions, "any")
    )
    shortest = format_duration(form.dwell_s) if form.dwell_s else None
    longest = None if form.max_dwell_s is None else format_duration(form.max_dwell_s)
    yield FilterPart(("dwell_s", "max_dwell_s"), "For", _range(shortest, longest))
    fewest, most = (f"{count:,}" if count else None for count in (form.min_count, form.max_count))
    yield FilterPart(("min_count", "max_count"), "At once", _range(fewest, most))


def _places(form: Filter, as_rule: bool) -> Iterator[FilterPart]:
    cameras = _with_exceptions(form.cameras, form.except_cameras, "all", as_rule)
    yield FilterPart(("cameras", "except_cameras"), "Cameras", cameras)
    yield FilterPart(
        ("zones", "except_zones"), "Zones", _with_exceptions(form.zones, form.except_zones, "anywhere")
    )
    if form.lines:
        way = f"{form.direction}wards" if form.direction else "either way"
        yield FilterPart(("lines", "direction"), "Crossing", f"{', '.join(form.lines)}, {way}")


def _look(form: Filter) -> Iterator[FilterPart]:
    text = f"{form.condition} (The answer must be no.)" if form.negate_condition else form.condition
    yield FilterPart(("condition", "negate_condition"), "The model checks", text)


def _times(form: Filter, zone: tzinfo, as_rule: bool) -> Iterator[FilterPart]:
    periods, left_out = (
        [format_period(each, zone) for each in all_] for all_ in (form.periods, form.except_periods)
    )
    yield FilterPart(("periods", "except_periods"), "When", _with_exceptions(periods, left_out, "any time"))
    hours = ["; ".join(map(str, form.weekly_times))] if form.weekly_times else []
    if form.opening:
        hours.append(_OPENING[form.opening])
    if not hours and (as_rule or form.except_times):
        hours.append(str(WeeklyHours()))
    if form.except_times:
        hours.append(f"except {'; '.join(map(str, form.except_times))}")
    fields = ("hours", "weekdays", "also_times", "except_times", "opening")
    mode = [f"while {form.mode}"] if form.mode else []
    if as_rule:
        yield FilterPart((*fields, "mode"), "Active", ", ".join(hours + mode))
    else:
        yield FilterPart(fields, "Hours", ", ".join(hours))
        yield FilterPart(("mode",), "Mode", ", ".join(mode))


def format_period(period: Period, zone: tzinfo) -> str:
    """Such as "Tue 3 Mar 2026", "Tue 3 Mar 2026 14:00 to 15:00" or "since Tue 3 Mar 2026 14:00"."""
    start, end = (at and at.astimezone(zone) for at in (period.start, period.end))
    if start is None:
        return f"before {_format_moment(end)}" if end else "any time"
    if end is None:
        return f"since {_format_moment(start)}"
    if start < end and _is_midnight(start) and _is_midnight(end):
        return " to ".join(map(format_date, dict.fromkeys((start.date(), end.date() - DAY))))
    last = format_time(end, seconds=bool(end.second)) if start.date() == end.date() else _format_moment(end)
    return f"{_format_moment(start)} to {last}"


def _is_midnight(at: datetime) -> bool:
    return not (at.hour or at.minute or at.second)


def _format_moment(at: datetime) -> str:
    return format_datetime(at, seconds=bool(at.second))


def _with_exceptions(
    chosen: Iterable[str], excepted: Sequence[str], everything: str, always: bool = False
) -> str:
    text = ", ".join(chosen)
    if excepted:
        return f"{text or everything} except {', '.join(excepted)}"
    return text or (everything if always else "")


def _range(least: str | None, most: str | None) -> str:
    if least and most:
        return f"exactly {least}" if least == most else f"{least} to {most}"
    if most:
        return f"at most {most}"
    return f"at least {least}" if least else ""
