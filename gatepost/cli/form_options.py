"""The options that set the fields of a rule or a schedule. Several commands share them."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import wraps
from typing import Annotated, Any, Literal

from typer import Option

from gatepost.cli import inputs
from gatepost.errors import CommandError

MAX_FORM_BYTES = 2**20

Kind = Literal["sighting", "absence", "camera", "mute", "check", "digest"]


@dataclass(frozen=True, slots=True)
class OptionContext:
    """What the options' values are read against."""

    now: datetime
    zone: tzinfo
    destination_ids: Callable[[], Mapping[str, Sequence[int]]]
    """Returns the ids of the destinations, by their names."""


def _as_given(_option: str, value: Any, _context: OptionContext) -> object:
    return value


def _texts(option: str, values: list[str], _context: OptionContext) -> object:
    return [inputs.read_text(option, each) for each in values]


def _text(option: str, value: str, _context: OptionContext) -> object:
    return inputs.read_text(option, value)


def _labels(_option: str, values: list[str], _context: OptionContext) -> object:
    return [label.strip().lower() for each in values for label in each.split(",")]


def _seconds(option: str, text: str, _context: OptionContext) -> object:
    return inputs.read_seconds(option, text)


def _clock(option: str, text: str, _context: OptionContext) -> object:
    return inputs.read_clock(option, text)


def _days(option: str, text: str, _context: OptionContext) -> object:
    return inputs.read_weekdays(option, text)


def _is_no(_option: str, answer: str, _context: OptionContext) -> object:
    return answer == "no"


def _hours(option: str, text: str, _context: OptionContext) -> object:
    if len(ends := [each.strip().lower() for each in text.split("-")]) != 2:
        raise CommandError(f"{option}: {text!r} is not hours such as 22:00-06:00 or sunset-sunrise")
    words = {"sunrise": "sunrise", "sunset": "sunset", "24": "00:00", "24:00": "00:00"}
    return [words.get(each) or inputs.read_clock(option, each) for each in ends]


def _weekly(option: str, values: list[str], context: OptionContext) -> object:
    def read(text: str) -> dict[str, object]:
        parts = {"hours" if "-" in part else "weekdays": part for part in text.split()}
        if not parts or len(parts) != len(text.split()):
            raise CommandError(f"{option}: {text!r} is not days and hours such as 'sat,sun 09:00-13:00'")
        return {
            key: (_hours if key == "hours" else _days)(option, part, context) for key, part in parts.items()
        }

    return [read(each) for each in values]


def _moment(option: str, text: str, context: OptionContext) -> object:
    """Reads a time, or a length from now such as 2h."""
    if text.strip()[-1:].isalpha() and "-" not in text:
        at = context.now.replace(microsecond=0) + timedelta(seconds=inputs.read_seconds(option, text))
    else:
        at = inputs.read_time(option, text, context.zone) or context.now
    return at.astimezone(context.zone)


def _destinations(option: str, values: list[str], context: OptionContext) -> object:
    from camera.names import fold

    by_name, ids = {fold(name): keys for name, keys in context.destination_ids().items()}, list[int]()
    for value in values:
        if not (value.isdecimal() or fold(value) in by_name):
            raise CommandError(f"{option}: no destination is named {value}; see gatepost notify list")
        ids += [int(value)] if value.isdecimal() else by_name[fold(value)]
    return sorted(set(ids))


@dataclass(frozen=True, slots=True)
class _FieldOption:
    flag: str
    field: str
    type: Any
    metavar: str | None
    help: str
    read: Callable[[str, Any, OptionContext], object] = _as_given

    @property
    def name(self) -> str:
        return self.flag.partition("/")[0]


_MANY = list[str]
_OPTIONS = (
    _FieldOption("--label", "labels", _MANY, "LABEL", "A kind of object, such as person.", _labels),
    _FieldOption("--except-label", "except_labels", _MANY, "LABEL", "A kind to leave out.", _labels),
    _FieldOption("--together/--no-together", "together", bool, None, "Whether every kind must be there."),
    _FieldOption("--min-count", "min_count", int, "N", "The fewest at once."),
    _FieldOption("--max-count", "max_count", int, "N", "The most at once."),
    _FieldOption("--camera", "cameras", _MANY, "NAME", "A camera.", _texts),
    _FieldOption("--except-camera", "except_cameras", _MANY, "NAME", "A camera to leave out.", _texts),
    _FieldOption("--zone", "zones", _MANY, "NAME", "A zone that is entered.", _texts),
    _FieldOption("--except-zone", "except_zones", _MANY, "NAME", "A zone that is not entered.", _texts),
    _FieldOption("--line", "lines", _MANY, "NAME", "A line that is crossed.", _texts),
    _FieldOption("--direction", "direction", Literal["in", "out"], None, "The way that it is crossed."),
    _FieldOption("--min-stay", "dwell_s", str, "LENGTH", "The shortest stay, or camera fault.", _seconds),
    _FieldOption("--max-stay", "max_dwell_s", str, "LENGTH", "The longest stay.", _seconds),
    _FieldOption("--look", "condition", str, "QUESTION", "A yes/no question for the model.", _text),
    _FieldOption(
        "--answer", "negate_condition", Literal["yes", "no"], None, "The answer to alert on.", _is_no
    ),
    _FieldOption("--hours", "hours", str, "START-END", "Such as 22:00-06:00 or sunset-sunrise.", _hours),
    _FieldOption("--days", "weekdays", str, "mon,thu|all", "The days of the week.", _days),
    _FieldOption("--also-time", "also_times", _MANY, "TIMES", "Such as 'sat,sun 09:00-13:00'.", _weekly),
    _FieldOption("--except-time", "except_times", _MANY, "TIMES", "Days or hours to leave out.", _weekly),
    _FieldOption("--opening", "opening", Literal["open", "closed"], None, "In or outside opening hours."),
    _FieldOption("--mode", "mode", Literal["home", "away"], None, "Only in this mode."),
    _FieldOption("--starts", "starts", str, "TIME|LENGTH", "When it begins to apply.", _moment),
    _FieldOption("--expires", "expires", str, "TIME|LENGTH", "When it stops, such as 2h from now.", _moment),
    _FieldOption("--severity", "severity", Literal["info", "warning", "critical"], None, "Of its alerts."),
    _FieldOption("--cooldown", "cooldown_s", str, "LENGTH", "The least time between alerts.", _seconds),
    _FieldOption("--absent-for", "absent_s", str, "LENGTH", "For an absence, such as 6h.", _seconds),
    _FieldOption("--to", "destinations", _MANY, "DESTINATION", "A destination's name or id.", _destinations),
    _FieldOption("--at", "at", str, "HH:MM", "A schedule's time of day.", _clock),
    _FieldOption("--every", "every_s", str, "LENGTH", "For a periodic check, such as 10m.", _seconds),
    _FieldOption("--held-for", "held_s", str, "LENGTH", "How long a check must be yes.", _seconds),
    _FieldOption("--period", "period", str, "PHRASE", "What a digest covers, such as overnight.", _text),
)


@dataclass(frozen=True, slots=True)
class FormOptions:
    """The values of the options that were given."""

    values: Mapping[str, Any]
    cleared: Sequence[str]
    form: str | None

    def __bool__(self) -> bool:
        return bool(self.values or self.cleared or self.form)

    def changes(self, context: OptionContext) -> dict[str, Any]:
        """Returns the new value of each field that the options set."""
        from agent.query.rule import Rule, Schedule

        changes = _read_form(self.form) if self.form else {}
        by_name = {option.name.removeprefix("--"): option for option in _OPTIONS}
        for name in self.cleared:
            if (option := by_name.get(name.removeprefix("--"))) is None:
                raise CommandError(f"--clear: {name!r} is not an option that sets a field, such as hours")
            changes[option.field] = (Rule.model_fields | Schedule.model_fields)[option.field].default
        for option in _OPTIONS:
            if option.field in self.values:
                changes[option.field] = option.read(option.name, self.values[option.field], context)
        return changes


def with_form_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command an option for each field. It gets their values in its parameter `options`."""

    def parameter(name: str, kind: Any, flag: str, metavar: str | None, text: str) -> inspect.Parameter:
        annotation = Annotated[kind | None, Option(flag, metavar=metavar, help=text, show_default=False)]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    @wraps(command)
    def run(*, clear: list[str] | None, form: str | None, **arguments: Any) -> None:
        given = {option.field: arguments.pop(option.field) for option in _OPTIONS}
        values = {field: value for field, value in given.items() if value is not None}
        command(options=FormOptions(values, clear or (), form), **arguments)

    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [
        *(each for each in own if each.name != "options"),
        *(parameter(each.field, each.type, each.flag, each.metavar, each.help) for each in _OPTIONS),
        parameter("clear", _MANY, "--clear", "OPTION", "Resets an option's field, such as hours."),
        parameter("form", str, "--form", "JSON|-", "Fields as JSON, as list --json prints them."),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _read_form(text: str) -> dict[str, Any]:
    """Reads fields from JSON: a bare form, or a document that holds one as `rule` or `schedule`."""
    try:
        document = json.loads(sys.stdin.buffer.read(MAX_FORM_BYTES) if text == "-" else text)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"--form: not JSON ({error})") from error
    if isinstance(document, dict):
        document = document.get("rule") or document.get("schedule") or document
    if not isinstance(document, dict):
        raise CommandError("--form: give a JSON object of fields")
    return {"condition" if name == "question" else name: value for name, value in document.items()}
