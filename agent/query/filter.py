"""The one filter with which questions, rules, searches, digests and Review select events.

Its JSON is public and is stored in rules: keys may be added, never renamed.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, model_validator

from agent.query.calendar import DAY, Calendar, Hours, Period, TimeError, Weekdays, WeeklyHours
from agent.schemas import Result
from agent.times import Span, subtract_spans
from camera.names import fold
from camera.types import ANIMALS, TWO_WHEELERS, VEHICLES, Label

Mode = Literal["home", "away"]
Direction = Literal["in", "out"]
Sound = Literal["bark", "baby_cry", "glass", "alarm", "siren", "scream", "knock", "doorbell", "speech"]
Action = Literal["fall", "left", "taken"]

MAX_TEXT_CHARS = 2000
MAX_ITEMS = 200
Seconds = Annotated[float, Field(ge=0, le=7 * 86_400)]
Count = Annotated[int, Field(ge=1, le=1000)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_TEXT_CHARS)]
Names = Annotated[
    tuple[Text, ...], Field(max_length=MAX_ITEMS), AfterValidator(lambda names: tuple(dict.fromkeys(names)))
]
Labels = Annotated[
    tuple[Label, ...], Field(max_length=MAX_ITEMS), AfterValidator(lambda labels: tuple(sorted(set(labels))))
]
WeeklyTimes = Annotated[tuple[WeeklyHours, ...], Field(max_length=14)]
Periods = Annotated[tuple[Period, ...], Field(max_length=MAX_ITEMS)]
_WIDER_KINDS = (ANIMALS, VEHICLES | {Label.MOTORCYCLE}, VEHICLES, TWO_WHEELERS)
"""The labels of words such as "animal", "vehicle" and "bike"."""


class Filter(Result):
    """Selects events. Every field must hold at once, and an empty field matches everything."""

    model_config = ConfigDict(extra="forbid")

    labels: Labels = ()
    except_labels: Labels = ()
    together: bool = False
    """Whether each kind in `labels` must be in the same event, as in "a person with a dog"."""
    names: Names = ()
    """Who it is: a named object such as "our car", or someone such as "the cleaner"."""
    except_names: Names = ()
    plates: Names = ()
    except_plates: Names = ()
    sounds: tuple[Sound, ...] = ()
    except_sounds: tuple[Sound, ...] = ()
    actions: tuple[Action, ...] = ()
    except_actions: tuple[Action, ...] = ()

    cameras: Names = ()
    except_cameras: Names = ()
    zones: Names = ()
    except_zones: Names = ()
    """A track that entered one of these does not match."""
    lines: Names = ()
    direction: Direction | None = None
    """The way in which one of `lines` is crossed."""

    periods: Periods = ()
    """If empty, all the footage."""
    except_periods: Periods = ()
    hours: Hours | None = None
    weekdays: Weekdays = ()
    also_times: WeeklyTimes = ()
    """More times that match, besides `hours` on `weekdays`."""
    except_times: WeeklyTimes = ()
    opening: Literal["open", "closed"] | None = None
    """Inside or outside the site's opening hours."""
    mode: Mode | None = None

    dwell_s: Seconds = 0
    """The shortest stay in the zone, or else in view."""
    max_dwell_s: Seconds | None = None
    min_count: Count | None = None
    """The fewest matching objects that must be in view at once."""
    max_count: Count | None = None

    condition: Text = ""
    """A yes/no question that the model answers from the images, such as "Is there a white van?"."""
    negate_condition: bool = False
    """Whether the answer to `condition` must be no."""

    @model_validator(mode="after")
    def _check_can_match(self) -> Self:
        if self.except_labels and not self.selected_labels:
            raise ValueError("every kind of object is excepted, so nothing could match")
        if self.cameras and not any(map(self.has_camera, self.cameras)):
            raise ValueError("every chosen camera is also excepted, so nothing could match")
        if self.direction and not self.lines:
            raise ValueError("a direction needs a line")
        if self.max_dwell_s is not None and self.max_dwell_s < self.dwell_s:
            raise ValueError("the longest stay is shorter than the shortest")
        if self.min_count and self.max_count and self.max_count < self.min_count:
            raise ValueError("the largest number is smaller than the smallest")
        if self.negate_condition and not self.condition:
            raise ValueError("there is no question for the model to answer with no")
        if any(
            each.start and each.end and each.end < each.start for each in self.periods + self.except_periods
        ):
            raise ValueError("a period ends before it begins")
        return self

    def as_filter(self) -> "Filter":
        """Returns the filter alone, without what a question or a rule adds to it."""
        return Filter(**{name: getattr(self, name) for name in Filter.model_fields})

    def changed(self, **changes: object) -> Self:
        """Returns a validated copy with some fields changed."""
        return self.model_validate(dict(self) | changes)

    @property
    def selected_labels(self) -> tuple[Label, ...]:
        """The labels once exceptions are applied. If empty, all of them."""
        if not self.except_labels:
            return self.labels
        return tuple(sorted(set(self.labels or Label) - set(self.except_labels)))

    @property
    def kinds(self) -> tuple[frozenset[Label], ...]:
        """The kinds that `together` needs one of each of. All the labels of "vehicle" are one kind."""
        rest, kinds = set(self.labels), []
        for kind in _WIDER_KINDS:
            if kind <= rest:
                kinds.append(kind)
                rest -= kind
        kinds = [frozenset({label}) for label in Label if label in rest] + kinds
        return tuple(left for kind in kinds if (left := kind.difference(self.except_labels)))

    def has_camera(self, camera: str) -> bool:
        is_chosen = not self.cameras or fold(camera) in map(fold, self.cameras)
        return is_chosen and fold(camera) not in map(fold, self.except_cameras)

    def selected_cameras(self, known: Sequence[str]) -> tuple[str, ...]:
        """The cameras once exceptions are applied. If empty, all of them."""
        return tuple(filter(self.has_camera, self.cameras or known)) if self.except_cameras else self.cameras

    def unsupported(self) -> Iterator[str]:
        """Yields a sentence for each part that no recogniser can check."""
        if self.plates or self.except_plates:
            yield "Gatepost does not read number plates."
        if self.sounds or self.except_sounds:
            yield "Gatepost has only pictures, and does not listen for sounds."
        if self.actions or self.except_actions:
            yield "Gatepost does not recognise actions."

    @property
    def weekly_times(self) -> tuple[WeeklyHours, ...]:
        """The hours of the week that match, before exceptions. If empty, all of them."""
        main = (WeeklyHours(hours=self.hours, weekdays=self.weekdays),) if self.hours or self.weekdays else ()
        return main + self.also_times

    @property
    def is_weekly(self) -> bool:
        """Whether only some hours of the week match."""
        return bool(self.weekly_times or self.except_times or self.opening)

    def weekly_spans(self, window: Span, calendar: Calendar, *, whole_days: bool = False) -> list[Span]:
        """Returns the parts of the window that are in the matching hours of the week."""
        if self.opening and not calendar.opening_hours:
            raise TimeError("No opening hours are set. Set them in Settings.")
        times = self.weekly_times
        spans = calendar.spans(times, window, whole_days=whole_days) if times else [window]
        if not spans:
            return []
        whole = Span(spans[0].start, spans[-1].end)
        left_out = calendar.spans(self.except_times, whole) if self.except_times else []
        if self.opening:
            is_open = calendar.spans(calendar.opening_hours, whole)
            left_out += is_open if self.opening == "closed" else subtract_spans(whole, [whole], is_open)
        return subtract_spans(whole, spans, left_out)

    def spans(self, footage: Span | None, now: datetime, calendar: Calendar) -> list[Span]:
        """Returns the matching time up to `now`, as sorted, separate spans. `mode` is not applied."""
        found: list[Span] = []
        for period in self.periods or (Period(end=footage.end if footage else None),):
            start, end = period.start or (footage and footage.start), min(period.end or now, now)
            if start and start < end:
                found += self.weekly_spans(Span(start, end), calendar, whole_days=period.whole_days)
        if not found:
            return []
        whole = Span(min(found).start, min(now, max(span.end for span in found)))
        left_out = [Span(each.start or whole.start, each.end or now + DAY) for each in self.except_periods]
        return subtract_spans(whole, found, left_out)
