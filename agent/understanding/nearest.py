"""Suggests plain English sentences for one in another language, on a machine with no language model."""

import re
from collections.abc import Iterable
from typing import Literal

from agent.inference.requests import FindNearestSentences, InferenceClient, Priority
from agent.query.reading import KnownNames
from agent.understanding.draft import list_places

MIN_SIMILARITY = 0.72
"""For paraphrase-multilingual-MiniLM-L12-v2. Sentences about names or other topics mostly score under 0.7."""
MAX_GAP = 0.05
"""A sentence that is further than this behind the nearest one is not suggested."""

_QUESTIONS = (
    "Was there {one}{where}{when}?",
    "How many {many} were there{where}{when}?",
    "Show me the {many}{where}{when}",
    "When was {one} last seen{where}{when}?",
    "When was {one} first seen{where}{when}?",
    "When is it busiest{where}{when}?",
    "What happened{where}{when}?",
)
_RULES = (
    "Tell me if there is {one}{where}{when}",
    "Tell me if nobody is{where}{when}",
    "Do not alert me about {many}{where}{when}",
    "Tell me if a camera{where} goes offline",
)
_COLOURS = ("red", "white", "black", "blue")
_THINGS = (
    ("someone", "people"),
    *((f"a {one}", f"{one}s") for one in ("car", "truck", "bicycle", "motorcycle", "dog", "cat", "bird")),
    ("a bus", "buses"),
    ("an animal", "animals"),
    *((f"a {colour} car", f"{colour} cars") for colour in _COLOURS),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_PAST_TIMES = (
    "today",
    "yesterday",
    "last night",
    "this morning",
    "this afternoon",
    "this week",
    "last week",
    "at the weekend",
    *(f"on {day}" for day in _DAYS),
)
_WEEKLY_TIMES = ("at night", "during the day", "on weekends", "on weekdays")
_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,2})(?:[:.h]([0-5][0-9]))?(?![0-9])")


def suggest_sentences(
    text: str, names: KnownNames, expect: Literal["question", "rule", "either"], inference: InferenceClient
) -> list[str]:
    """Returns the simple questions or rules that are nearest in meaning, the nearest first."""
    numbers = _NUMBER.findall(text)
    things = [{"one": one, "many": many} for one, many in _THINGS]
    places = _options("where", (f"at the {place.lower()}" for place in list_places(names)))
    clocks = [f"{hour}:{minute or '00'}" for hour, minute in numbers]
    found: list[tuple[str, float]] = []
    for kind, patterns, times in (("question", _QUESTIONS, _PAST_TIMES), ("rule", _RULES, _WEEKLY_TIMES)):
        if expect in (kind, "either"):
            clock_times = _clock_times(clocks, is_rule=kind == "rule")
            slots = [things, places, _options("when", times), _options("clock", clock_times)[bool(numbers) :]]
            with_clock = [each.replace("{when}", "{when}{clock}") for each in patterns]
            found += inference.submit(
                FindNearestSentences(text, with_clock, slots, priority=Priority.INTERACTIVE)
            )
    found.sort(key=lambda each: -each[1])
    return [each for each, similarity in found if similarity >= max(MIN_SIMILARITY, found[0][1] - MAX_GAP)]


def _options(field: str, phrases: Iterable[str]) -> list[dict[str, str]]:
    """Returns a slot whose first option says nothing."""
    return [{field: ""}, *({field: f" {phrase}"} for phrase in phrases)]


def _clock_times(clocks: list[str], *, is_rule: bool) -> list[str]:
    if len(clocks) > 1:
        return [f"between {clocks[0]} and {clocks[1]}"]
    words = ("after", "before") if is_rule else ("after", "before", "at")  # No rule is for one moment.
    return [f"{word} {clock}" for clock in clocks for word in words]
