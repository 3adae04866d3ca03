"""The smaller parts of a query: lines and their direction, amounts, units, and whether it is about now."""

import re
from dataclasses import replace
from typing import Literal

from agent.ask.query import Intent, Memory, Query, Where
from agent.ask.reading import intents
from agent.ask.reading.places import PLACE, without_places
from agent.ask.reading.references import IT
from agent.ask.reading.setting import Setting
from agent.ask.times.names import NUMBERS
from agent.ask.times.when import When, whole_days
from agent.vocabulary import one_of

_WENT = one_of("came,come,went,go,gone,walked,drove,got,let")
_WAYS: dict[Literal["in", "out"], re.Pattern[str]] = {
    "out": re.compile(rf"\b(?:exit\w*|(?:left|leave)\b(?! a| the| any| some)|{_WENT} out(?:side)?)\b"),
    "in": re.compile(rf"\b(?:enter\w*|{_WENT} in(?:side|to)?\b(?! a| the)|customers?|shoppers|footfall)\b"),
}
_MEANS_TODAY = re.compile(
    r"\b(?:my|our|the) (?:package|parcel|delivery|order|mail|post|post ?man|postie|mail ?man)\b"
    rf"|\b(?:we|i|did {PLACE}) (?:open|close|lock)"
)
_OF_A_VIEW = re.compile(
    rf"^(?:is|are) (?:there|any\w*|some\w*|the|my|our|all|an?|it|{PLACE}|{IT}|NAME)\b"
    r"|^(?:how many|who|what) .*\b(?:is|are)\b|^(?:who|what) is\b"
)


_NUMBER = rf"(?P<number>\d{{1,6}}|{one_of(NUMBERS)})"
_LEAST = re.compile(rf"(?:\b(?P<how>more than|over|at least) |(?<=there )){_NUMBER}\b")
_FEW = re.compile(rf"(?:(?<=first )|(?<=last )|(?<=latest )){_NUMBER} ")
_STATE = one_of("open,opened,closed,shut,ajar,blocked,covered,flooded,wet,lit,dark")


def take_amounts(query: Query, asked: str) -> tuple[Query, str]:
    """As in "were there more than 5 people", and "the last 3 cars"."""
    if match := _LEAST.search(asked):
        query = replace(query, least=_number(match) + (match["how"] in ("more than", "over")))
    elif match := _FEW.search(asked):
        query = replace(query, how_few=max(1, _number(match)))
    return query, " ".join(asked.replace(match[0], " ").split()) if match else asked


def with_place_as_subject(words: str, where: Where) -> str:
    """A camera may be named for the very thing that is asked about, as in "was the gate open"."""
    name = (*where.zones, *where.cameras, "")[0].lower()
    return re.sub(
        rf"\b(was|were|been) {PLACE} (?:left |ever )?({_STATE}\b.*)",
        lambda m: f"{m[1]} the {name} {m[2]}",
        words,
    )


def with_details(query: Query, words: str, setting: Setting, memory: Memory | None) -> Query:
    query, per = (
        _with_way(query, words, setting, memory),
        re.search(r"\b(?:what|which|busiest|quietest|per|by|each|peak) (day|camera)", words),
    )
    if (
        query.when == When()
        and _MEANS_TODAY.search(words)
        and not re.search(rf"{intents.NOW.pattern}|\blast\b", words)
    ):
        today = whole_days(setting.now.astimezone(setting.zone).date(), 1, setting.zone)
        query = replace(query, when=When((today,)), notes=(*query.notes, "I took that to mean today."))
    return replace(
        query,
        per="hour" if not per else "day" if per[1] == "day" else "camera",
        wants_least=bool(re.search(r"\b(?:quietest|(?<!at )least|fewest)\b", words)),
        counts_events=bool(re.search(r"\b(?:many|number of) events\b", words)),
    )


def _with_way(query: Query, words: str, setting: Setting, memory: Memory | None) -> Query:
    way, where = next((way for way, pattern in _WAYS.items() if pattern.search(words)), None), query.where
    if way and memory and memory.query.where.lines and where == Where():
        where = memory.query.where
    lines = {line: on for line, on in setting.names.lines.items() if any(map(where.has, on))}
    is_meant = where.cameras or re.search("customer|shopper|footfall", words)
    if way and lines and is_meant and not (where.lines or where.zones):
        where = Where(where.cameras or tuple({c: c for on in lines.values() for c in on}), (), tuple(lines))
    if where.lines:
        return replace(query, where=replace(where, direction=way))
    note = "With no counting line I cannot tell coming from going, so this is all that was seen."
    return replace(query, notes=query.notes + (note,) * (way == "out"))


def _number(match: re.Match[str]) -> int:
    return NUMBERS.get(match["number"]) or int(match["number"])


def is_about_now(asked: str, words: str, query: Query, setting: Setting) -> bool:
    if query.when != When() or query.intent not in (Intent.WHETHER, Intent.COUNT, Intent.LIST):
        return False
    if query.intent is Intent.LIST and query.subject.description and not query.where.cameras:
        return False
    is_present = _OF_A_VIEW.search(asked) and not re.search(
        r"\b(?:videos?|clips?|footage|been|happening|activity|events?)\b", words
    )
    return bool(intents.NOW.search(asked) or (is_present and setting.has_live_cameras))


def view_question(asked: str) -> str:
    asked = re.sub(rf"^(is|are) {PLACE}\b", rf"\1 {IT}", intents.NOW.sub("", asked))
    return without_places(asked)
