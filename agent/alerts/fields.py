"""Which fields each kind of rule and schedule applies, and the checks on a form before it is saved."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from pydantic import ValidationError

from agent.errors import BadInput
from agent.query.calendar import DAY, Calendar
from agent.query.filter import Filter
from agent.query.reading import KnownNames
from agent.query.rule import Rule, Schedule, Severity
from agent.times import Span
from agent.validation import validate_time
from camera.names import fold
from common.text import format_list

RuleForm = Rule | Schedule

_CAMERAS = {"cameras", "except_cameras"}
_WEEK = {"hours", "weekdays", "also_times", "except_times", "opening", "mode"}
_OBJECTS = {"labels", "except_labels", "together", "min_count", "max_count", "zones"}
_MOVEMENT = {"except_zones", "lines", "direction", "dwell_s", "max_dwell_s"}
_LOOK = {"condition", "negate_condition"}
_SCOPE = _CAMERAS | _WEEK | {"starts", "expires"}
_TRACKS = _SCOPE | _OBJECTS | _MOVEMENT
_ALERT = {"severity", "destinations"}
_MAINTENANCE = frozenset({"job", "at", "weekdays"})

FIELDS: Mapping[str, frozenset[str]] = {
    "sighting": frozenset(_TRACKS | _LOOK | _ALERT | {"trigger", "cooldown_s"}),
    "absence": frozenset(_TRACKS | _ALERT | {"trigger", "absent_s"}),
    "camera": frozenset(_SCOPE | _ALERT | {"trigger", "dwell_s"}),
    # The alert would be sent before a stay was long enough to be muted.
    "mute": frozenset(_TRACKS - {"dwell_s"} | {"trigger", "severity"}),
    "check": frozenset(_SCOPE | _OBJECTS | _LOOK | _ALERT | {"job", "at", "every_s", "held_s"}),
    "digest": frozenset(_TRACKS | {"job", "at", "period", "destinations"}),
    "review": _MAINTENANCE,
    "retention": _MAINTENANCE,
    "backup": _MAINTENANCE,
}
"""The fields that each `trigger` and `job` applies. Any other field must have its default."""

_FIRST_VALUES: Mapping[str, Mapping[str, float]] = {
    "camera": {"dwell_s": 60},
    "check": {"every_s": 120, "held_s": 0},
}
"""What a form of these kinds starts with, if it is made from fields."""
_KIND_NAMES = {
    "sighting": "a sighting rule",
    "absence": "an absence rule",
    "camera": "a camera rule",
    "mute": "a mute",
    "check": "a periodic check",
    "digest": "a digest",
    "review": "the nightly review",
    "retention": "retention",
    "backup": "the backup",
}
_NOT_BOTH = "a periodic check runs at an interval or at a time of day, and not at both"
_REASONS = {
    "names": "Gatepost cannot tell who someone is, or whose",
    "except_names": "Gatepost cannot tell who someone is, or whose",
    "periods": "it repeats, so use starts and expires",
    "except_periods": "it repeats, so use starts and expires",
    "condition": "only a sighting rule or a periodic check can ask the model how something looks",
    "every_s": "only a periodic check runs at an interval",
    "cooldown_s": "only a sighting rule has a cooldown",
}


@dataclass(frozen=True, slots=True)
class SiteNames:
    """What a form may refer to."""

    known: KnownNames
    removed_cameras: Collection[str]
    live_cameras: Collection[str]
    """The cameras that have a live picture."""
    watched_cameras: Collection[str]
    """The live cameras and the watched folders."""
    destinations: Mapping[int, Severity]
    """The lowest severity that each destination takes."""
    calendar: Calendar


def kind_of(form: RuleForm) -> str:
    """Returns the form's key in `FIELDS`."""
    return form.trigger if isinstance(form, Rule) else form.job


def change_form(form: RuleForm | None, kind: str | None, changes: Mapping[str, object]) -> RuleForm:
    """Returns a form with another kind or other fields. With no form, it makes one of the fields alone.

    A change of kind keeps the filter, and drops the settings that only the old kind had.
    """
    unchanged = kind_of(form) if form else _likely_kind(changes)
    kind = kind or str(changes.get("job", changes.get("trigger", unchanged)))
    if kind not in FIELDS:
        raise BadInput(f"there is no kind of rule or schedule named {kind}")
    model, key = (Rule, "trigger") if "trigger" in FIELDS[kind] else (Schedule, "job")
    fields = dict(form) if form else {}
    if form is None or kind != kind_of(form):
        fields = {
            name: value for name, value in fields.items() if name in {*FIELDS[kind], *Filter.model_fields}
        }
        fields |= _FIRST_VALUES.get(kind, {})
        if "at" in changes:
            fields.pop("every_s", None)
        if kind == "mute":  # A critical rule must not turn into a mute of critical alerts.
            fields.pop("severity", None)
    elif "at" in changes and "every_s" not in changes and fields.get("every_s"):
        raise BadInput(_NOT_BOTH)
    fields |= {name: value for name, value in changes.items() if name not in ("job", "trigger")}
    if unknown := sorted(fields.keys() - model.model_fields.keys()):
        raise BadInput(f"{_KIND_NAMES[kind]} has no {unknown[0].removesuffix('_s')}")
    try:
        changed: RuleForm = model.model_validate(fields | {key: kind})
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise BadInput(f"{first['loc'][0]}: {reason}" if first["loc"] else reason) from error
    return changed


def _likely_kind(fields: Mapping[str, object]) -> str:
    telling = {"absent_s": "absence", "every_s": "check", "held_s": "check", "period": "digest"}
    return next((kind for name, kind in telling.items() if name in fields), "sighting")


def keep_choices(new: RuleForm, old: RuleForm, names: Collection[str]) -> RuleForm:
    """Carries over those of the old form's fields that the new one applies, and leaves at their defaults."""
    shared = FIELDS[kind_of(new)] & FIELDS[kind_of(old)] if kind_of(new) != "mute" else frozenset[str]()
    unset = [
        name for name in shared.intersection(names) if getattr(new, name) == Rule.model_fields[name].default
    ]
    return new.changed(**{name: getattr(old, name) for name in unset})


def differing_fields(first: RuleForm, second: RuleForm) -> set[str]:
    one, other = dict(first), dict(second)
    return {name for name in one | other if one.get(name) != other.get(name)}


def check_fields(form: RuleForm, stored: RuleForm | None = None) -> None:
    """Raises `BadInput` for a field that the form's kind cannot apply.

    A value that is already in the `stored` form is let through, so that an old form can still be changed.
    """
    if reason := next(form.unsupported(), None):
        raise BadInput(reason)
    kind = kind_of(form)
    kept = dict(stored) if stored and kind_of(stored) == kind else {}
    for name, field in type(form).model_fields.items():
        if name not in FIELDS[kind] and getattr(form, name) not in (
            field.default,
            kept.get(name, field.default),
        ):
            because = f": {_REASONS[name]}" if name in _REASONS else ""
            raise BadInput(f"{_KIND_NAMES[kind]} cannot use {field.alias or name}{because}")
    if isinstance(form, Schedule) and form.job == "check":
        if not (form.condition or form.selected_labels):
            raise BadInput("a periodic check needs a question, or a kind of object to look for")
        if (form.min_count or form.max_count) and not form.selected_labels:
            raise BadInput("a periodic check that counts needs a kind of object")
        if form.every_s and form.at != Schedule.model_fields["at"].default:
            raise BadInput(_NOT_BOTH)


def check_times(form: RuleForm, now: datetime, calendar: Calendar, stored: RuleForm | None = None) -> None:
    """Raises `BadInput` if the form's times mean that it could never do anything."""
    for moment in filter(None, (form.starts, form.expires)):
        validate_time(moment, calendar.zone)
    if form.expires and form.starts and form.expires <= form.starts:
        raise BadInput("it expires before it starts")
    if form.expires and form.expires <= now and not (stored and stored.expires == form.expires):
        raise BadInput("the time at which it expires has already passed")
    week = Span(now, now + 8 * DAY)
    spans = form.weekly_spans(week, calendar)
    if not spans and not _depends_on_the_sun(form):
        raise BadInput("its hours and exceptions leave no time at which it is active")
    if isinstance(form, Rule) and form.trigger == "absence" and not form.absent_s:
        if spans == [week] and not is_by_whole_days(form):
            raise BadInput("an absence rule needs a length of time with nothing seen, or hours that end")
    elif isinstance(form, Schedule) and form.job == "check" and not form.every_s:
        runs = (form.next_after(now + n * DAY, calendar.zone) for n in range(7))
        if not any(span.start <= run < span.end for run in runs for span in spans):
            raise BadInput("the time of day at which the check runs is outside its hours")


def is_by_whole_days(rule: Rule) -> bool:
    """Whether a rule chooses days, and no hours."""
    times = (*rule.weekly_times, *rule.except_times)
    return bool(times) and not rule.opening and not any(each.hours for each in times)


def _depends_on_the_sun(form: RuleForm) -> bool:
    times = (*form.weekly_times, *form.except_times)
    return any(isinstance(at, str) for each in times for at in each.hours or ())


@dataclass(frozen=True, slots=True)
class FormWarning:
    text: str
    is_fatal: bool = False
    """Whether it stops the rule from working at all."""


def find_warnings(form: RuleForm, site: SiteNames) -> Iterator[FormWarning]:
    """Yields what keeps a form from working as it reads, such as a camera that was removed."""
    present = [name for name in site.known.cameras if name not in site.removed_cameras]
    cameras = [name for name in present if form.has_camera(name)]
    folded = set(map(fold, present))
    gone = [name for name in form.cameras if fold(name) not in folded]
    yield from (FormWarning(f"The camera {name} has been removed.", not cameras) for name in gone)
    for what, chosen, places in (
        ("zone", form.zones, site.known.zones),
        ("line", form.lines, site.known.lines),
    ):
        missing = [name for name in chosen if not any(map(form.has_camera, places.get(name, ())))]
        is_fatal = len(missing) == len(chosen)
        yield from (FormWarning(f"None of its cameras has a {what} named {n}.", is_fatal) for n in missing)
    for name in form.except_zones:
        if name not in site.known.zones:
            yield FormWarning(f"There is no longer a zone named {name} to leave out.")
    if cameras or not form.cameras:
        yield from _feed_warnings(form, cameras, site)
    if form.opening and not site.calendar.opening_hours:
        is_idle = kind_of(form) in ("absence", "mute", "digest")
        effect = "it does nothing" if is_idle else "it is active at all of its other hours"
        yield FormWarning(f"No opening hours are set, so {effect}.", is_idle)
    yield from _destination_warnings(form, site.destinations)


def _feed_warnings(form: RuleForm, cameras: Collection[str], site: SiteNames) -> Iterator[FormWarning]:
    """Warns about a check or an absence rule on cameras whose video is only imported."""
    usable = {"check": site.live_cameras, "absence": site.watched_cameras}.get(kind_of(form))
    if usable is None:
        return
    if not any(name in usable for name in cameras):
        yield FormWarning("It needs a live camera, and has none.", is_fatal=True)
    elif form.cameras and (others := [name for name in cameras if name not in usable]):
        yield FormWarning(f"There is no live picture from {format_list(others)}.")


def _destination_warnings(form: RuleForm, destinations: Mapping[int, Severity]) -> Iterator[FormWarning]:
    levels = [destinations[key] for key in form.destinations if key in destinations]
    if form.destinations and not levels:
        yield FormWarning("Its destinations have been removed, so it is sent to all the others.")
    elif len(levels) < len(form.destinations):
        yield FormWarning("One of its destinations has been removed.")
    if levels and kind_of(form) != "digest" and all(each.rank > form.severity.rank for each in levels):
        yield FormWarning(f"None of its destinations takes {form.severity} alerts, so nothing is sent.")
