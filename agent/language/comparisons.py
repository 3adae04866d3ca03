"""Reads a comparison, such as "cars today vs yesterday". What only one side says holds for both."""

from collections.abc import Sequence
from dataclasses import replace

from agent.language import crossings, selection
from agent.language.followups import is_follow_up
from agent.language.sentence import NotUnderstood, Sentence, Tag, Unsupported, use
from agent.language.subject import read_subject
from agent.language.times import read_past
from agent.query.filter import Direction, Filter
from agent.query.question import Intent, Question
from agent.query.reading import ParseContext

Phrases = Sequence[tuple[str, ...]]

_SHARED_FIELDS = (
    ("labels", "except_labels", "names", "except_names", "condition", "negate_condition"),
    ("cameras", "except_cameras", "zones", "except_zones", "lines", "direction"),
    ("dwell_s", "max_dwell_s"),
    ("mode",),
)
_UNITS = ("week", "weekend", "month", "year", "night")
_WHICH_TWO = 'Say which two things to compare, as in "cars today vs yesterday".'


def is_comparison(sentence: Sentence) -> bool:
    return bool(sentence.find(Tag.VERSUS) or sentence.find(Tag.ASK, "compare", "more"))


def read_comparison(sentence: Sentence, context: ParseContext, previous: Question | None) -> Question:
    """Reads both sides. `previous` supplies what a follow-up, as "compared to yesterday?", leaves out."""
    is_graded = bool(sentence.take(Tag.ASK, "more", "trend"))
    sentence.take(Tag.ASK, "compare", "count")
    refers_back = sentence.has(Tag.REFER) or sentence.says("that") or is_follow_up(sentence)
    joint = sentence.take_one(Tag.VERSUS)
    is_usual = _take_usual(sentence)
    if not (is_usual or is_graded or joint):
        raise NotUnderstood(_WHICH_TWO)
    at = len(sentence.tokens) if is_usual or joint is None else sentence.tokens.index(joint)
    left = replace(sentence, tokens=sentence.tokens[:at])
    right = replace(sentence, tokens=sentence.tokens[at + 1 :])
    (left_times, left_out), (right_times, right_out) = map(selection.time_phrases, (left, right))
    first, second = _read_side(left, context), _read_side(right, context)
    if previous and (refers_back or (first == Filter() and not left_times)):
        first = _shared(first, previous)
        first = first if left_times else selection.with_times_of(first, previous)
    times = _TimeReader(sentence, context, previous, [*left_out, *right_out])
    measure = "events" if sentence.find(Tag.EVENT, "event") else "objects"
    question = Question.model_validate({"intent": Intent.COMPARE, "measure": measure})
    if not right.tokens:
        if first == Filter() and not (left_times or is_usual or sentence.says("busier", "quieter")):
            raise NotUnderstood(_WHICH_TWO)
        first = selection.with_times_of(first, times.read(left_times)) if left_times else first
        return question.changed(**dict(first), versus="usual")
    if not right_times and right.take(Tag.ASK, "last"):  # As in "this week than last".
        right_times = [("last", _unit(left_times) or "week")]
    first, second = _shared(first, second), _shared(second, first)
    if len(ways := crossings.directions(sentence)) > 1:
        first, second = _crossing(first, ways[0], context), _crossing(second, ways[1], context)
    first, second = times.apply(first, second, left_times, right_times)
    if first == second:
        raise NotUnderstood(_WHICH_TWO)
    return question.changed(**dict(first), versus=second)


def _take_usual(sentence: Sentence) -> bool:
    """Takes the "usual" of "busier than usual", or the end of "was Monday quieter than a normal Monday"."""
    usual = sentence.take(Tag.ASK, "usually", "average")
    if usual and len(sentence.find(Tag.TIME)) > 1 and (day := sentence.after(usual[0])).tag is Tag.TIME:
        use([day])
    return bool(usual)


def _read_side(side: Sentence, context: ParseContext) -> Filter:
    side.take(Tag.ASK, "what", "where", "list", "summary")
    side.take(Tag.REFER, "pronoun")
    side.take(Tag.PER, "day", "camera")
    side.take_all(Tag.FOLLOW_UP, Tag.NOW)
    chosen = selection.subject_filter(read_subject(side, implies_person=False))
    chosen = selection.take_places(side, chosen, context.names)
    return selection.take_stay(side, selection.take_mode(side, chosen))


def _shared(side: Filter, other: Filter) -> Filter:
    """Fills in each group of fields that one side leaves empty from the other."""
    for names in _SHARED_FIELDS:
        if not any(getattr(side, name) for name in names):
            side = side.changed(**{name: getattr(other, name) for name in names})
    return side


def _crossing(side: Filter, direction: Direction, context: ParseContext) -> Filter:
    side = crossings.with_direction(side, direction, context.names, anywhere=True)
    if not side.lines:
        raise Unsupported(
            "With no counting line, I cannot tell coming from going. Draw one on that camera first."
        )
    return side


def _unit(phrases: Phrases) -> str | None:
    return next((word for words in phrases for word in words if word in _UNITS), None)


class _TimeReader:
    """Reads the times of the two sides. Either may leave out what the other says."""

    def __init__(
        self, sentence: Sentence, context: ParseContext, previous: Filter | None, excepted: Phrases
    ) -> None:
        self._sentence, self._context, self._previous, self._excepted = sentence, context, previous, excepted

    def read(self, phrases: Phrases, before: Filter | None = None, *, is_second: bool = False) -> Filter:
        reading = read_past(
            phrases, self._excepted, self._context, before or self._previous, is_follow_up=is_second
        )
        self._sentence.notes += reading.notes
        return reading.times

    def apply(self, first: Filter, second: Filter, left: Phrases, right: Phrases) -> tuple[Filter, Filter]:
        is_same_subject = selection.with_times_of(first, second) == second
        if right and (left or is_same_subject):
            times, others = self._two_times(first, left, right)
        elif left or right or self._excepted:
            times = others = self.read(left or right)
        else:
            times = others = first
        return selection.with_times_of(first, times), selection.with_times_of(second, others)

    def _two_times(self, first: Filter, left: Phrases, right: Phrases) -> tuple[Filter, Filter]:
        unit = _unit(right)
        present = ("this", unit) if unit and unit != "night" else ("today",)  # For "busier than last week".
        times = first if first.periods and not left else self.read(left or [present])
        others = self.read(right, times, is_second=True)
        if left and times.hours and others.hours != times.hours:  # As in "morning vs evening yesterday".
            return self.read(left, others), others
        if others.periods == times.periods and right[0][0] == "last":
            # "Saturday vs last Saturday", asked on a Monday, names one day twice.
            return times, self.read([(*right[0][1:], "before", "last")], times, is_second=True)
        return times, others
