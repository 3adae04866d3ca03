"""Compares a saved form with what its sentence says."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta

from agent.alerts.fields import RuleForm, differing_fields, kind_of
from agent.language.parser import parse
from agent.language.times import read_period
from agent.language.vocabulary import KIND_OF_WORD, split_words
from agent.query.calendar import DAY, Calendar, TimeError
from agent.query.names import watching_cameras
from agent.query.reading import KnownNames, ParseContext, Parsed
from agent.query.rule import Rule, Schedule
from agent.times import Span
from camera.config import RenameHistory
from camera.names import fold
from camera.types import Label

DELIVERY_FIELDS = frozenset({"severity", "cooldown_s", "destinations"})
"""The fields that say how the owner is told, and not what about."""
MAX_CONFIRM_DELAY = timedelta(minutes=30)
"""How far "for the next two hours" may move between showing a form and saving it."""

_SET_BY_OPTIONS = frozenset({"severity", "cooldown_s"})
_SET_ON_SCHEDULES = frozenset({"at", "weekdays", "every_s"})
_WEEK = frozenset({"hours", "weekdays", "also_times", "except_times"})
_CAMERAS = frozenset({"cameras", "except_cameras"})
_OBJECTS = frozenset({"labels", "except_labels"})
_PLAIN_WORDS = re.compile(
    "is|are|there|an?|the|any|some|in|on|at|of|or|and|to|by|with|being|been|has|have|it|visible|still|left"
    "|parked|something|anything"
)
_STEM_LETTERS = 4


def sentence_says(read: RuleForm, form: RuleForm) -> bool:
    """Whether a sentence that was read as `read` is still a true title for the form.

    The form may add a severity, a cooldown or destinations that the sentence does not mention.
    """
    if type(read) is not type(form):
        return False
    for name in differing_fields(read, form):
        said, chosen = getattr(read, name), getattr(form, name)
        if name in ("starts", "expires") and said and chosen and abs(said - chosen) <= MAX_CONFIRM_DELAY:
            continue
        if name not in DELIVERY_FIELDS or said != type(read).model_fields[name].default:
            return False
    return True


def with_stored_names(names: KnownNames, stored: RuleForm) -> KnownNames:
    """Adds the cameras, zones and lines of a stored form, which may since have been removed."""
    cameras = {fold(name): name for name in (*stored.cameras, *stored.except_cameras, *names.cameras)}
    owners = stored.cameras or names.cameras

    def with_places(known: Mapping[str, tuple[str, ...]], own: Iterable[str]) -> dict[str, tuple[str, ...]]:
        gone = [name for name in own if not any(map(stored.has_camera, known.get(name, ())))]
        return {**known, **dict.fromkeys(gone, owners)}

    return replace(
        names,
        cameras=tuple(cameras.values()),
        zones=with_places(names.zones, (*stored.zones, *stored.except_zones)),
        lines=with_places(names.lines, stored.lines),
    )


def read_again(text: str, stored: RuleForm, context: ParseContext, renames: RenameHistory) -> Parsed | None:
    """Reads a stored sentence with the parser. Returns None if it still means the stored form.

    The sentence may use a camera's former name, or a place that has since been removed.
    """
    names = with_stored_names(context.names, stored)
    current = set(map(fold, names.cameras))
    former = {
        old: name for name in names.cameras for old in renames.former_names(name) if fold(old) not in current
    }
    context = replace(context, names=replace(names, cameras=(*names.cameras, *former)))
    parsed = parse(text, context, expect="rule")
    if not isinstance(form := parsed.form, Rule | Schedule):
        return parsed
    renamed = {
        field: tuple(dict.fromkeys(former.get(n, n) for n in getattr(form, field))) for field in _CAMERAS
    }
    form = form.model_copy(update=renamed)
    if parsed.status == "understood" and _means_the_same(text, stored, form, context, names):
        return None
    return replace(parsed, form=form)


def _means_the_same(
    text: str, stored: RuleForm, read: RuleForm, context: ParseContext, names: KnownNames
) -> bool:
    """Compares meanings, and leaves out what the owner could have set apart from the sentence."""
    if kind_of(stored) != kind_of(read):
        return False
    fields = differing_fields(stored, read) - _SET_BY_OPTIONS
    if isinstance(stored, Schedule) and isinstance(read, Schedule):
        if "at" in fields and _missed_time_of_day(text, stored):
            return False
        fields -= _SET_ON_SCHEDULES
        if "period" in fields and _same_period(stored.period, read.period, context):
            fields.remove("period")
        read = read.model_copy(update={"weekdays": stored.weekdays})
    if fields & _WEEK and _week(stored, context) == _week(read, context):
        fields -= _WEEK
    if watching_cameras(stored, names) == watching_cameras(read, names) or _had_one_camera(stored, read):
        fields -= _CAMERAS
    if _labels(stored) == _labels(read):
        fields -= _OBJECTS
    if _same_look(stored, read, context):
        fields.discard("condition")
    return not fields


def _missed_time_of_day(text: str, stored: Schedule) -> bool:
    """Whether "a 9pm digest" was stored with the default time. Format 5 has that for a time without "at"."""
    is_default = stored.at == Schedule.model_fields["at"].default
    return is_default and "at" not in split_words(text) and any(map(str.isdigit, text))


def _same_period(first: str, second: str, context: ParseContext) -> bool:
    try:
        one, other = (
            read_period(each, context).spans(None, context.now, context.calendar) for each in (first, second)
        )
    except TimeError:
        return False
    return one == other


def _week(form: RuleForm, context: ParseContext) -> list[Span]:
    """Returns a week's active time. With no location, "after dark" has the hours that it used to have."""
    week = Span(context.now, context.now + 7 * DAY)
    return form.model_copy(update={"opening": None}).weekly_spans(week, Calendar(context.zone))


def _had_one_camera(stored: RuleForm, read: RuleForm) -> bool:
    """A check that named no camera was stored with the site's only one."""
    return kind_of(stored) == "check" and not (read.cameras or read.except_cameras)


def _labels(form: RuleForm) -> set[Label]:
    """Returns the kinds of object. A check may name them in its question instead."""
    if form.selected_labels or kind_of(form) != "check":
        return set(form.selected_labels or Label)
    words = split_words(form.condition)
    return {label for word in words if word in KIND_OF_WORD for label in KIND_OF_WORD[word].labels}


def _same_look(stored: RuleForm, read: RuleForm, context: ParseContext) -> bool:
    """Whether two conditions are about the same thing: at least half of their telling words are shared."""
    one, other = (_stems(form.condition, context.names) for form in (stored, read))
    return 2 * len(one & other) >= max(len(one), len(other))


def _stems(condition: str, names: Iterable[str]) -> set[str]:
    places = {word for name in names for word in split_words(name)}
    return {
        word[:_STEM_LETTERS]
        for word in split_words(condition)
        if not (word in KIND_OF_WORD or word in places or _PLAIN_WORDS.fullmatch(word))
    }
