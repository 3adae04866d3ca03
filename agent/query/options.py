"""Fills a filter or a question from the options of a command or the parameters of a request."""

from collections.abc import Mapping, Sequence
from datetime import datetime, tzinfo
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from agent.errors import BadInput
from agent.query.calendar import Period
from agent.query.filter import Filter
from agent.query.question import Question
from agent.validation import sanitize_text, validate_time
from camera.types import Label

MAX_FILTER_CHARS = 30_000

_Form = TypeVar("_Form", bound=Filter)


def read_filter(text: str, zone: tzinfo) -> Filter:
    """Reads a filter's JSON. A time without an offset is in `zone`. Raises `BadInput` with the cause."""
    return _build(Filter, _read_fields(text, zone, "filter"))


def read_question(text: str, zone: tzinfo) -> Question:
    """Reads a question's JSON, as `read_filter` reads a filter's."""
    fields = _read_fields(text, zone, "question")
    if isinstance(versus := fields.get("versus"), dict):
        fields["versus"] = _build(Filter, _with_zone(versus, zone))
    return _build(Question, fields)


def write_filter(form: Filter) -> str:
    """Returns the JSON of the fields that are set, or "" if there are none."""
    return "" if form == Filter() else form.model_dump_json(exclude_defaults=True)


def with_options(
    form: Filter,
    cameras: Sequence[str] = (),
    labels: Sequence[Label] = (),
    start: datetime | None = None,
    end: datetime | None = None,
) -> Filter:
    """Adds the short options to a filter. Raises `BadInput` if the filter already has one of them."""
    if start and end and end < start:
        raise BadInput("the end must come after the start")
    periods = [Period(start=start, end=end)] if start or end else []
    options = {"cameras": cameras, "labels": labels, "periods": periods}
    given = {name: value for name, value in options.items() if value}
    if twice := [name for name in given if getattr(form, name)]:
        raise BadInput(f"{twice[0]} are given both in the filter and beside it; give them once")
    return _build(Filter, dict(form) | given)


def _read_fields(text: str, zone: tzinfo, noun: str) -> dict[str, object]:
    if len(text) > MAX_FILTER_CHARS:
        raise BadInput(f"the {noun} has {len(text):,} characters; the limit is {MAX_FILTER_CHARS:,}")
    try:
        fields = from_json(sanitize_text(text), allow_inf_nan=False)
    except ValueError as error:
        raise BadInput(f"the {noun} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise BadInput(f'the {noun} must be a JSON object, such as {{"labels": ["person"]}}')
    return _with_zone(fields, zone)


def _with_zone(fields: dict[str, object], zone: tzinfo) -> dict[str, object]:
    return fields | {
        name: [_in_zone(period, zone) for period in periods]
        for name in ("periods", "except_periods")
        if isinstance(periods := fields.get(name), list)
    }


def _in_zone(period: object, zone: tzinfo) -> object:
    if not isinstance(period, dict):
        return period
    times = {key: text for key in ("start", "end") if isinstance(text := period.get(key), str)}
    try:
        return period | {
            key: validate_time(datetime.fromisoformat(text), zone) for key, text in times.items()
        }
    except ValueError:
        raise BadInput("the start and the end of a period must be times such as 2026-03-02T08:00") from None


def _build(kind: type[_Form], fields: Mapping[str, object]) -> _Form:
    noun = kind.__name__.lower()
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(step)[:40] for step in first["loc"][:1])
        if first["type"] == "extra_forbidden":
            raise BadInput(f"the {noun} has an unknown field: {str(first['loc'][-1])[:40]}") from None
        cause = first["msg"].removeprefix("Value error, ")
        raise BadInput(f"in the {noun}, {place}: {cause}" if place else cause) from None
