"""What Gatepost made of a sentence or a form, and the summary of it that `--json` prints as `reading`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Literal

from pydantic import AliasChoices, ConfigDict, Field

from agent.query.calendar import DAY, DAY_NAMES, Calendar, TimeError, local_to_utc
from agent.query.filter import Filter, Mode
from agent.query.question import Question
from agent.query.rule import BaseRule, Rule, Schedule
from agent.schemas import Result, Timestamp
from agent.times import Span, subtract_spans
from camera.types import Label

Status = Literal["understood", "unclear", "unsupported"]
Source = Literal["parser", "model", "form"]
Form = Question | Rule | Schedule


@dataclass(frozen=True)
class KnownNames:
    """The owner's names for cameras, zones, lines, objects and destinations."""

    cameras: tuple[str, ...] = ()
    zones: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The cameras that have each zone."""
    lines: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    things: tuple[str, ...] = ()
    destinations: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The ids of the destinations that have each name, or that use each service, such as "Telegram"."""

    def __iter__(self) -> Iterator[str]:
        return iter((*self.cameras, *self.zones, *self.lines, *self.things))


@dataclass(frozen=True, slots=True)
class ParseContext:
    """What a sentence is read against."""

    names: KnownNames
    now: datetime
    calendar: Calendar
    has_live_cameras: bool = False

    @property
    def zone(self) -> tzinfo:
        return self.calendar.zone


class Choice(Result):
    """A reading that the owner can pick, when a sentence was not understood."""

    label: str
    """Says what picking it does, such as 'Leave out "blorp"'."""
    text: str
    """The sentence to send. The parser understands it."""


@dataclass(frozen=True, slots=True)
class Parsed:
    """The result of reading a sentence."""

    status: Status
    form: Form | None = None
    """Unless the status is `understood`, this is only what could be read, and must not be saved."""
    message: str = ""
    """Why it is unclear or unsupported, for the owner."""
    unknown_words: tuple[str, ...] = ()
    choices: tuple[Choice, ...] = ()
    notes: tuple[str, ...] = ()
    """Sentences that say how ambiguous or misspelt words were read."""
    source: Source = "parser"


class ActiveHours(Result):
    model_config = ConfigDict(serialize_by_alias=True)

    day: str
    start: str = Field(serialization_alias="from", validation_alias=AliasChoices("from", "start"))
    to: str


class Reading(Result):
    """How a question or a rule was read. Its JSON is public."""

    status: Status
    kind: str | None = None
    labels: tuple[Label, ...] = ()
    cameras: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    except_names: tuple[str, ...] = ()
    sounds: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    look: str | None = None
    min_seconds: float | None = None
    min_count: int | None = None
    active: list[ActiveHours] | None = None
    mode: Mode | None = None
    cooldown_s: float | None = None
    expires: Timestamp | None = None
    source: Source = "parser"
    message: str = ""
    unknown_words: tuple[str, ...] = ()
    choices: tuple[Choice, ...] = ()
    question: Question | None = None
    """The whole form of a question. Change it and send it back to ask again."""


def summarise(parsed: Parsed, context: ParseContext) -> Reading:
    """Makes the public summary of a reading."""
    reading = Reading(
        status=parsed.status,
        source=parsed.source,
        message=parsed.message,
        unknown_words=parsed.unknown_words,
        choices=parsed.choices,
    )
    if (form := parsed.form) is None:
        return reading
    fields: dict[str, object] = {
        "labels": form.selected_labels,
        "cameras": form.selected_cameras(context.names.cameras),
        "names": form.names,
        "except_names": form.except_names,
        "sounds": form.sounds,
        "actions": form.actions,
        "look": _look(form),
        "min_seconds": form.dwell_s or None,
        "min_count": form.min_count,
        "mode": form.mode,
    }
    if isinstance(form, Question):
        fields |= {"kind": form.intent.value, "question": form}
    else:
        fields |= {"kind": form.kind, "active": _active_hours(form, context)}
        fields["expires"] = form.expires and form.expires.astimezone(context.zone)
    if isinstance(form, Rule):
        fields |= {
            "min_seconds": form.absent_s or form.dwell_s or None,
            "cooldown_s": form.cooldown_s or None,
        }
    if isinstance(form, Schedule):
        fields["min_seconds"] = form.held_s or form.dwell_s or None
    return reading.model_copy(update=fields)


def _look(form: Filter) -> str | None:
    if form.negate_condition:
        return f"{form.condition} (The answer must be no.)"
    return form.condition or (form.prompt if isinstance(form, Question) else "") or None


def _active_hours(rule: BaseRule, context: ParseContext) -> list[ActiveHours] | None:
    """Lists the hours of the coming week in which a rule is active, cut at midnight."""
    if not rule.is_weekly:
        return None
    zone, active = context.zone, []
    today = context.now.astimezone(zone).date()
    for day in sorted((today + n * DAY for n in range(7)), key=lambda each: each.weekday()):
        window = Span(local_to_utc(day, 0 * DAY, zone), local_to_utc(day, DAY, zone))
        try:
            spans = subtract_spans(window, rule.weekly_spans(window, context.calendar), ())
        except TimeError:  # It needs opening hours, and none are set.
            return None
        for span in spans:
            end = "24:00" if span.end == window.end else f"{span.end.astimezone(zone):%H:%M}"
            start = f"{span.start.astimezone(zone):%H:%M}"
            active.append(ActiveHours(day=DAY_NAMES[day.weekday()].lower(), start=start, to=end))
    return active
