"""Which fields of a question each intent can use, and the words for those that a filter lacks."""

from collections.abc import Iterator
from datetime import tzinfo

from agent.query.describe import FilterPart, describe_filter
from agent.query.filter import Filter
from agent.query.question import Intent, Question
from agent.query.reading import KnownNames
from camera.names import fold
from common.text import format_list

_INTENT_NAMES = {
    Intent.LIST: "what happened",
    Intent.COUNT: "how many",
    Intent.WHETHER: "yes or no",
    Intent.FIRST: "the first",
    Intent.LAST: "the last",
    Intent.HOW_LONG: "how long",
    Intent.COMPARE: "a comparison",
    Intent.BUSIEST: "the busiest",
    Intent.AVERAGE: "an average",
    Intent.TYPICAL_TIME: "the usual time",
    Intent.ABSENT: "when there was none",
    Intent.SUMMARISE: "a summary",
    Intent.NOW: "right now",
    Intent.HEALTH: "Gatepost itself",
    Intent.INSPECT: "a look at the pictures",
    Intent.SIMILAR: "similar events",
}
_PICKS = {
    Intent.BUSIEST: {"most": "the busiest", "least": "the quietest"},
    Intent.HOW_LONG: {"most": "the longest", "least": "the shortest", "mean": "the average"},
    Intent.ABSENT: {"most": "the longest", "least": "the shortest", "mean": "the average"},
    Intent.TYPICAL_TIME: {"first": "the first of each day", "last": "the last of each day"},
}
_MEASURES = {"objects": "", "events": "events", "at_once": "the most at once"}
_COUNTING = {Intent.LIST, Intent.COUNT, Intent.WHETHER, Intent.SUMMARISE, Intent.BUSIEST, Intent.AVERAGE}
LISTING = {
    Intent.LIST,
    Intent.COUNT,
    Intent.WHETHER,
    Intent.FIRST,
    Intent.LAST,
    Intent.HOW_LONG,
    Intent.SUMMARISE,
}
"""The intents that can be answered from a few events that were found by their looks."""
_LIVE_FIELDS = {
    *("labels", "except_labels", "together", "names", "except_names", "cameras", "except_cameras", "zones"),
    *("min_count", "max_count", "condition", "negate_condition", "event_ids"),
}
_CAMERA_FIELDS = {"cameras", "except_cameras"}
_OUTAGE_FIELDS = _CAMERA_FIELDS | {
    *("periods", "except_periods", "hours", "weekdays", "also_times", "except_times", "opening", "mode")
}
_SELECTING_FIELDS = {*Filter.model_fields, "alerts_only", "event_ids"}


def describe_question(question: Question, zone: tzinfo) -> list[FilterPart]:
    """Describes every field of a question that is set, one part for each chip."""
    versus = question.versus
    if isinstance(versus, Filter):
        ours = describe_filter(question, zone)
        theirs = [str(part) for part in describe_filter(versus, zone) if part not in ours]
        against = "; ".join(theirs) or "everything"
    else:
        against = {"usual": "what is usual", "trend": "earlier periods", None: ""}[versus]
    is_health = question.intent is Intent.HEALTH or question.topic != "cameras"
    pick = _PICKS.get(question.intent, {}).get(question.pick or "", question.pick or "")
    parts = [
        FilterPart(("intent",), "Question", _INTENT_NAMES[question.intent]),
        FilterPart(("topic",), "About", question.topic if is_health else ""),
        *describe_filter(question, zone),
        FilterPart(("event_ids",), "Events", ", ".join(f"#{each}" for each in question.event_ids)),
        FilterPart(("alerts_only",), "Only", "events that caused an alert" if question.alerts_only else ""),
        FilterPart(("prompt",), "The model is asked", question.prompt),
        FilterPart(("versus",), "Against", against),
        FilterPart(("per",), "For each", question.per or ""),
        FilterPart(("pick",), "Which", pick),
        FilterPart(("measure",), "Counting", _MEASURES[question.measure]),
        FilterPart(("min_total",), "At least", f"{question.min_total:,}" if question.min_total else ""),
        FilterPart(("limit",), "How many", f"{question.limit:,}" if question.limit > 1 else ""),
    ]
    return [part for part in parts if part.text]


def find_refusal(question: Question, zone: tzinfo) -> str | None:
    """Returns why a question cannot be answered truthfully, naming the field, or None if it can."""
    versus, intent = question.versus if isinstance(question.versus, Filter) else Filter(), question.intent
    if unsupported := [*question.unsupported(), *versus.unsupported()]:
        return unsupported[0]
    if unusable := _describe(
        question, zone, (_set_fields(question) & _SELECTING_FIELDS) - _usable_fields(question)
    ):
        return f'I cannot apply {unusable} to "{_INTENT_NAMES[intent]}". Ask again without that.'
    if intent is Intent.COMPARE and question.versus is None:
        return "Say what to compare it with, such as last week, or what is usual."
    if question.versus == "trend" and question.per not in (None, "day", "week", "month"):
        return f"I can follow a trend by day, week or month, but not by {question.per}."
    if intent is Intent.SIMILAR and not question.event_ids:
        return 'Say which event to look for, as in "anything like event 12".'
    if intent is Intent.INSPECT and not question.prompt:
        return "Say what I should look for in the pictures."
    if intent is Intent.COMPARE and (versus.names or versus.except_names):
        return "I cannot compare by name, because I cannot tell for certain who or which one it is."
    look = question.condition or (versus.condition if intent is Intent.COMPARE else "")
    if look and intent is not Intent.NOW and (figure := needs_every_event(question)):
        return (
            f'I cannot work out {figure} for "{look}", because the model checks only a few events. '
            "I can for what is tracked, such as people or cars."
        )
    return None


def unknown_names(question: Question, known: KnownNames) -> list[str]:
    """Returns the names that are not those of named objects, such as "the cleaner"."""
    things = set(map(fold, known.things))
    return [name for name in (*question.names, *question.except_names) if fold(name) not in things]


def needs_every_event(question: Question) -> str | None:
    """Names what the question computes, if a few events found by their looks are not enough for it."""
    if question.intent not in LISTING:
        return _INTENT_NAMES[question.intent] if question.intent is not Intent.SIMILAR else None
    if question.per:
        return f"a figure for each {question.per}"
    return "the most at once" if question.measure == "at_once" else None


def unused_options(question: Question, zone: tzinfo) -> Iterator[str]:
    """Yields a note on any option that means nothing for the intent. None of them selects events."""
    intent, is_grouped = question.intent, bool(question.per)
    is_used = {
        "per": intent in {*_COUNTING, *LISTING, Intent.ABSENT}
        or (intent is Intent.COMPARE and question.versus == "trend")
        or (intent is Intent.TYPICAL_TIME and question.per == "day"),
        "measure": question.measure == "events" or intent in {*_COUNTING, Intent.COMPARE, Intent.NOW},
        "pick": question.pick in _PICKS.get(intent, {}) and not (intent is Intent.ABSENT and is_grouped),
        "versus": intent is Intent.COMPARE,
        "min_total": intent in (Intent.WHETHER, Intent.NOW),
        "limit": intent in (Intent.FIRST, Intent.LAST) and not is_grouped,
        "topic": intent is Intent.HEALTH,
        "prompt": intent in (Intent.INSPECT, Intent.NOW),
    }
    if unused := _describe(
        question, zone, {name for name in _set_fields(question) if not is_used.get(name, True)}
    ):
        yield f"I did not use {unused}, which does not apply to this kind of question."


def _usable_fields(question: Question) -> set[str]:
    match question.intent:
        case Intent.NOW:
            has_look = question.condition and (question.min_count or question.max_count or question.together)
            return _LIVE_FIELDS - ({"min_count", "max_count", "together"} if has_look else set())
        case Intent.HEALTH if question.topic == "outages":
            return _OUTAGE_FIELDS
        case Intent.HEALTH:
            return _CAMERA_FIELDS if question.topic in ("cameras", "status", "rules") else set()
        case Intent.SIMILAR:
            return _SELECTING_FIELDS - {"condition", "negate_condition", "names", "except_names"}
        case Intent.INSPECT:
            return _SELECTING_FIELDS - {"condition", "negate_condition"}
    return _SELECTING_FIELDS


def _set_fields(question: Question) -> set[str]:
    return {name for name, field in Question.model_fields.items() if getattr(question, name) != field.default}


def _describe(question: Question, zone: tzinfo, fields: set[str]) -> str:
    parts = describe_question(question, zone) if fields else []
    return format_list([f'"{part}"' for part in parts if fields.intersection(part.fields)])
