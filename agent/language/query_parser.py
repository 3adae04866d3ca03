"""Parses a question into a `Query`. Words that cannot be used are refused, or named in a note."""

import re
from dataclasses import replace
from typing import Literal

from agent.language import intents
from agent.language.entities import (
    COLOUR,
    EVENT_WORDS,
    PLACE,
    KnownNames,
    ParseContext,
    mark_names,
    normalize,
    parse_subject,
    without_places,
)
from agent.language.intents import (
    IT,
    complete_followup,
    mark_reference,
    parse_comparison,
    resolve_reference,
    with_earlier_time,
)
from agent.language.query import (
    NOT_UNDERSTOOD,
    ConversationState,
    Intent,
    PlaceFilter,
    Query,
    QuerySubject,
    Unanswerable,
)
from agent.language.time_filter import MONTHS, NUMBERS, TimeFilter, TimeParseError, whole_days
from agent.language.time_parser import take_time
from agent.language.vocabulary import one_of

MAX_CHARS = 4000
"""The limit after ligatures and abbreviations are expanded."""

_AND = re.compile(r"^(?:(?:and|but|now) )?(?:what|how) about |^(?:and|same for|just|only) (?=.)")
_EXPORT = re.compile(
    r"(?: and)? ?\b(?:save|export|keep|protect|download)"
    r"(?: (?:it|that|them|this|the (?:clip|video|footage)))(?: for .*)?$"
)
_SECOND_QUESTION = re.compile(
    r" and (?=(?:how long|how many times|how often|when|what time) (?:did|was|were)\b.*\b"
    r"(?:he|she|they|it)\b|for how long$)"
)
_THE_ROOM = re.compile(
    r"\b(?:(?:in|into|to|at) )?(?:the|this) (?:room|door|front door)\b(?! (?:open|closed|shut|ajar))"
)
_ANYWHERE = re.compile(r"\b(?:(?:all|any|every)(?: the| of the)? cameras?|anywhere|everywhere)\b")
_BARE = re.compile(r"(?:when|what time|where|who|show(?: me)?|list)(?: was that)?")

_WENT = one_of("came,come,went,go,gone,walked,drove,got,let")
_DIRECTIONS: dict[Literal["in", "out"], re.Pattern[str]] = {
    "out": re.compile(rf"\b(?:exit\w*|(?:left|leave)\b(?! a| the| any| some)|{_WENT} out(?:side)?)\b"),
    "in": re.compile(rf"\b(?:enter\w*|{_WENT} in(?:side|to)?\b(?! a| the)|customers?|shoppers|footfall)\b"),
}
_MEANS_TODAY = re.compile(
    r"\b(?:my|our|the) (?:package|parcel|delivery|order|mail|post|post ?man|postie|mail ?man)\b"
    rf"|\b(?:we|i|did {PLACE}) (?:open|close|lock)"
)
_ABOUT_LIVE_VIEW = re.compile(
    rf"^(?:is|are) (?:there|any\w*|some\w*|the|my|our|all|an?|it|{PLACE}|{IT}|NAME)\b"
    r"|^(?:how many|who|what) .*\b(?:is|are)\b|^(?:who|what) is\b"
)


_NUMBER = rf"(?P<number>\d{{1,6}}|{one_of(NUMBERS)})"
_MIN_COUNT = re.compile(rf"(?:\b(?P<how>more than|over|at least) |(?<=there )){_NUMBER}\b")
_FEW = re.compile(rf"(?:(?<=first )|(?<=last )|(?<=latest )){_NUMBER} ")
_STATE = one_of("open,opened,closed,shut,ajar,blocked,covered,flooded,wet,lit,dark")

_SOMEWHERE = re.compile(r"\b(?:in|into|at|to|on|near|by|outside) (?:the|my|our) (\w+(?: \w+)?)$")
_UNKNOWN_CAMERA = re.compile(r"\b(?:the|my|our) (\w+(?: \w+)?) camera\b(?<!security camera)|\bcamera (\d+)\b")
_TIME_LEFT = re.compile(
    r"\b(?:since|until|till|ago|weeks?|weekends?|months?|years?|oclock|pm|mornings?|afternoons?|evenings?"
    r"|nights?(?! vision)|noon|midnight|that (?:day|hour)|christmas|easter"
    rf"|{one_of(m for m in MONTHS if len(m) > 3 and m != 'march')}"
    rf"|(?:before|after|between)(?= \w)|(?:at|around|past) (?:\d+|{one_of(NUMBERS)})$|\d+[:/]\d+"
    r"|\d+ ?[ap]m)\b"
)
_NOT_VISIBLE = re.compile(
    r"\b(?:than|usual|average|sure|those|whole|more|busier|quieter|im|before|after|second|\d+|camera|security|early|late)\b"
)
"""No image can show these, so a description that contains one was parsed wrongly."""
_FOR_NAMES = (
    Intent.LIST,
    Intent.COUNT,
    Intent.WHETHER,
    Intent.FIRST,
    Intent.LAST,
    Intent.HOW_LONG,
    Intent.SUMMARISE,
)


def parse_question(
    text: str, context: ParseContext, state: ConversationState | None = None
) -> Query | Unanswerable:
    """Parses a question. `state` is that of the previous turn, in a conversation."""
    words, notes = normalize(text, context.names)
    if len(words) > MAX_CHARS:
        return NOT_UNDERSTOOD
    words, wants_export = _EXPORT.subn("", intents.without_courtesy(words))
    first, *second = _SECOND_QUESTION.split(words or ("show it" if wants_export else ""), 1)
    try:
        query = parse_comparison(first, state, lambda side, known: _parse_clause(side, context, known))
        query = query or _parse_clause(first, context, state)
    except TimeParseError as error:
        return Unanswerable(str(error))
    if isinstance(query, Unanswerable):
        return query
    intent = intents.take_intent("".join(second))[1] or query.intent
    notes = [*dict.fromkeys((*notes, *query.notes))]
    return replace(query, intent=intent, wants_export=bool(wants_export), notes=tuple(notes))


def _parse_clause(words: str, context: ParseContext, state: ConversationState | None) -> Query | Unanswerable:
    words, goes_on = _AND.subn("", words)
    words, where, name = mark_names(words, context.names)
    if refused := check_supported(words, where, context.names):
        return refused
    timed = take_time(
        words, context.now, context.zone, state.query.when if state else None, is_sequel=bool(goes_on)
    )
    check_no_time_is_left(timed.rest)
    if isinstance(reference := mark_reference(timed.rest, state), Unanswerable):
        return reference
    query = Query(Intent.LIST, where=where, when=timed.when or TimeFilter(), notes=timed.readings)
    if intents.is_about_health(reference.words):
        is_past = timed.when or re.search(r"\b(?:was|were|did|been|gaps?|outages?)\b", words)
        return replace(query, intent=Intent.HEALTH, question="" if is_past else "now")
    if negation := intents.NEGATION.search(reference.words):
        return Unanswerable(f'I cannot take "{negation[0]}" into account, so any answer might be wrong.')
    said = _THE_ROOM.sub("", reference.words) if len(context.names.cameras) <= 1 else reference.words
    query, asked = take_amounts(query, without_places(with_place_as_subject(said, where)))
    rest, intent = intents.take_intent(asked)
    query = replace(query, intent=intent or Intent.LIST, subject=_subject(asked, rest, name))
    query = with_details(query, words, context, state)
    if reference.is_made:
        return resolve_reference(query, intent, asked, reference, state)
    if is_about_now(reference.words, words, query, context):
        return replace(query, intent=Intent.NOW, question=live_question(reference.words))
    return _complete_query(query, intent, asked, context, state, goes_on=bool(goes_on))


def _subject(asked: str, rest: str, name: str | None) -> QuerySubject:
    subject = parse_subject(intents.NOW.sub("", rest.replace(IT, "")), name)
    is_of_people = asked.startswith("who ") or re.search(r"\b(?:we|i|did) (?:open|close|lock|shut)", asked)
    return (
        parse_subject(f"person {rest.replace(IT, '')}", name)
        if is_of_people and not subject.kinds
        else subject
    )


def _complete_query(
    query: Query,
    intent: Intent | None,
    asked: str,
    context: ParseContext,
    state: ConversationState | None,
    *,
    goes_on: bool,
) -> Query | Unanswerable:
    has_subject = query.subject != QuerySubject() or bool(EVENT_WORDS.search(asked))
    is_whole = has_subject or (intent in (Intent.LIST, Intent.SUMMARISE) and not _BARE.fullmatch(asked))
    if intent is Intent.INSPECT:
        query = replace(
            query, question=asked, subject=QuerySubject(query.subject.kinds, name=query.subject.name)
        )
    elif state and (goes_on or not is_whole):
        query = complete_followup(
            query, intent, state, has_subject=has_subject, is_anywhere=bool(_ANYWHERE.search(asked))
        )
    elif state:
        query = with_earlier_time(query, state)
    elif not (
        is_whole or intent in (Intent.BUSIEST, Intent.FIRST, Intent.LAST, Intent.LIST) or "busy" in asked
    ):
        return Unanswerable("That needs an earlier question to go on from.") if goes_on else NOT_UNDERSTOOD
    return validate_query(query, intent, asked, context.names, is_sequel=goes_on and state is not None)


def take_amounts(query: Query, asked: str) -> tuple[Query, str]:
    """Removes an amount, as in "were there more than 5 people" or "the last 3 cars"."""
    if match := _MIN_COUNT.search(asked):
        query = replace(query, least=_number(match) + (match["how"] in ("more than", "over")))
    elif match := _FEW.search(asked):
        query = replace(query, how_few=max(1, _number(match)))
    return query, " ".join(asked.replace(match[0], " ").split()) if match else asked


def with_place_as_subject(words: str, where: PlaceFilter) -> str:
    """Uses a place's name as the subject where it is what is asked about: "was the gate open"."""
    name = (*where.zones, *where.cameras, "")[0].lower()
    return re.sub(
        rf"\b(was|were|been) {PLACE} (?:left |ever )?({_STATE}\b.*)",
        lambda m: f"{m[1]} the {name} {m[2]}",
        words,
    )


def with_details(query: Query, words: str, context: ParseContext, state: ConversationState | None) -> Query:
    query, per = (
        _with_direction(query, words, context, state),
        re.search(r"\b(?:what|which|busiest|quietest|per|by|each|peak) (day|camera)", words),
    )
    if (
        query.when == TimeFilter()
        and _MEANS_TODAY.search(words)
        and not re.search(rf"{intents.NOW.pattern}|\blast\b", words)
    ):
        today = whole_days(context.now.astimezone(context.zone).date(), 1, context.zone)
        query = replace(query, when=TimeFilter((today,)), notes=(*query.notes, "I took that to mean today."))
    return replace(
        query,
        per="hour" if not per else "day" if per[1] == "day" else "camera",
        wants_least=bool(re.search(r"\b(?:quietest|(?<!at )least|fewest)\b", words)),
        counts_events=bool(re.search(r"\b(?:many|number of) events\b", words)),
    )


def _with_direction(
    query: Query, words: str, context: ParseContext, state: ConversationState | None
) -> Query:
    way, where = (
        next((way for way, pattern in _DIRECTIONS.items() if pattern.search(words)), None),
        query.where,
    )
    if way and state and state.query.where.lines and where == PlaceFilter():
        where = state.query.where
    lines = {line: on for line, on in context.names.lines.items() if any(map(where.has, on))}
    is_meant = where.cameras or re.search("customer|shopper|footfall", words)
    if way and lines and is_meant and not (where.lines or where.zones):
        where = PlaceFilter(
            where.cameras or tuple({c: c for on in lines.values() for c in on}), (), tuple(lines)
        )
    if where.lines:
        return replace(query, where=replace(where, direction=way))
    note = "With no counting line I cannot tell coming from going, so this is all that was seen."
    return replace(query, notes=(*query.notes, note)) if way == "out" else query


def _number(match: re.Match[str]) -> int:
    return NUMBERS.get(match["number"]) or int(match["number"])


def is_about_now(asked: str, words: str, query: Query, context: ParseContext) -> bool:
    if query.when != TimeFilter() or query.intent not in (Intent.WHETHER, Intent.COUNT, Intent.LIST):
        return False
    if query.intent is Intent.LIST and query.subject.description and not query.where.cameras:
        return False
    is_present = _ABOUT_LIVE_VIEW.search(asked) and not re.search(
        r"\b(?:videos?|clips?|footage|been|happening|activity|events?)\b", words
    )
    return bool(intents.NOW.search(asked) or (is_present and context.has_live_cameras))


def live_question(asked: str) -> str:
    asked = re.sub(rf"^(is|are) {PLACE}\b", rf"\1 {IT}", intents.NOW.sub("", asked))
    return without_places(asked)


def check_supported(words: str, where: PlaceFilter, names: KnownNames) -> Unanswerable | None:
    if reason := intents.refusal_reason(words):
        return Unanswerable(reason)
    return check_places(words, where, names)


def check_places(words: str, where: PlaceFilter, names: KnownNames) -> Unanswerable | None:
    if (odd := _UNKNOWN_CAMERA.search(words)) and not re.search(
        r"\b(?:busiest|quietest|most|any|which)\b", odd[0]
    ):
        return _no_such_place(odd[1] or odd[2], names)
    owners = {camera for zone in where.zones for camera in names.zones[zone]}
    owners |= {camera for line in where.lines for camera in names.lines[line]}
    if (owners and not owners >= set(where.cameras)) or (where.zones and where.lines and " or " in words):
        return Unanswerable("Ask about that zone or line, and the other place, one at a time.")
    return None


def check_no_time_is_left(words: str) -> None:
    """Raises `TimeParseError` if part of a time phrase is left, since the window would be wrong."""
    if match := _TIME_LEFT.search(words):
        unread = " ".join(words[match.start() :].split()[:4]).replace("PLACE", "…").replace("NAME", "…")
        raise TimeParseError(f'I could not read the time in "{unread}".')


def validate_query(
    query: Query, intent: Intent | None, asked: str, names: KnownNames, *, is_sequel: bool
) -> Query | Unanswerable:
    """Refuses a query that could only get a wrong answer, and says why."""
    subject = query.subject
    if query.intent is Intent.SIMILAR and not query.event_ids:
        query = replace(query, intent=Intent.LIST)
    if subject.name and (subject.kinds or query.intent not in _FOR_NAMES):
        return Unanswerable(f'Of "{subject.name}" I can say only when something like it was seen.')
    if not subject.description:
        return query
    if _NOT_VISIBLE.search(subject.description):
        return NOT_UNDERSTOOD
    if not is_sequel and _is_general(query, intent, asked):
        return NOT_UNDERSTOOD
    if place := _SOMEWHERE.search(asked):
        if subject.description == place[1]:
            return _no_such_place(place[1], names)
        note = f'No camera or zone is called "{place[1]}", so I looked for that in the pictures.'
        query = replace(query, notes=(*query.notes, note))
    if query.intent is Intent.BUSIEST or query.least:
        return Unanswerable("I can work that out only for what is tracked, such as people or cars.")
    return query


def _is_general(query: Query, intent: Intent | None, asked: str) -> bool:
    """Whether it is a general question, and not one about the footage."""
    is_anchored = (
        query.subject.kinds or COLOUR.search(asked) or query.when != TimeFilter() or query.where.cameras
    )
    if intent is None:
        return not is_anchored or bool(
            re.match(r"(?:what|how|which|do|does|can|could|should|tell|write)\b", asked)
        )
    if re.match(r"who (?:is|was) the \w+ of|who (?:won|wrote|invented|are you)", asked):
        return True
    is_open = re.match(r"(?:who|when|where|is|are) ", asked) and not re.search(
        r"\b(?:there|my|our|did)\b", asked
    )
    return bool(is_open) and not is_anchored


def _no_such_place(name: str, names: KnownNames) -> Unanswerable:
    known = ", ".join([*names.cameras, *names.zones][:20])
    reason = f'I know no camera or zone called "{name}".'
    return Unanswerable(f"{reason} There are: {known}." if known else reason)
