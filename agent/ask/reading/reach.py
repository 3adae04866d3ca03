"""Declines what could only get a wrong answer, and says why."""

import re
from dataclasses import replace

from agent.ask.query import NOT_UNDERSTOOD, Intent, Query, Unanswerable, Where
from agent.ask.reading import intents
from agent.ask.reading.places import Names
from agent.ask.reading.subjects import COLOUR
from agent.ask.times.names import MONTHS, NUMBERS
from agent.ask.times.when import BadTime, When
from agent.vocabulary import one_of

_SOMEWHERE = re.compile(r"\b(?:in|into|at|to|on|near|by|outside) (?:the|my|our) (\w+(?: \w+)?)$")
_ODD_CAMERA = re.compile(r"\b(?:the|my|our) (\w+(?: \w+)?) camera\b(?<!security camera)|\bcamera (\d+)\b")
_TIME_LEFT = re.compile(
    r"\b(?:since|until|till|ago|weeks?|weekends?|months?|years?|oclock|pm|mornings?|afternoons?|evenings?"
    r"|nights?(?! vision)|noon|midnight|that (?:day|hour)|christmas|easter"
    rf"|{one_of(m for m in MONTHS if len(m) > 3 and m != 'march')}"
    rf"|(?:before|after|between)(?= \w)|(?:at|around|past) (?:\d+|{one_of(NUMBERS)})$|\d+[:/]\d+"
    r"|\d+ ?[ap]m)\b"
)
_NO_LOOK = re.compile(
    r"\b(?:than|usual|average|sure|those|whole|more|busier|quieter|im|before|after|second|\d+|camera|security|early|late)\b"
)
"""No picture shows these, so a description that has one is a question that was misread."""
_FOR_NAMES = (
    Intent.LIST,
    Intent.COUNT,
    Intent.WHETHER,
    Intent.FIRST,
    Intent.LAST,
    Intent.HOW_LONG,
    Intent.SUMMARISE,
)


def refused_outright(words: str, where: Where, names: Names) -> Unanswerable | None:
    if reason := intents.refusal(words):
        return Unanswerable(reason)
    return refused_places(words, where, names)


def refused_places(words: str, where: Where, names: Names) -> Unanswerable | None:
    if (odd := _ODD_CAMERA.search(words)) and not re.search(
        r"\b(?:busiest|quietest|most|any|which)\b", odd[0]
    ):
        return _no_such_place(odd[1] or odd[2], names)
    owners = {camera for zone in where.zones for camera in names.zones[zone]}
    owners |= {camera for line in where.lines for camera in names.lines[line]}
    if (owners and not owners >= set(where.cameras)) or (where.zones and where.lines and " or " in words):
        return Unanswerable("Ask about that zone or line, and the other place, one at a time.")
    return None


def check_no_time_is_left(words: str) -> None:
    """Half a time phrase would give a wrong window."""
    if match := _TIME_LEFT.search(words):
        unread = " ".join(words[match.start() :].split()[:4]).replace("PLACE", "…").replace("NAME", "…")
        raise BadTime(f'I could not read the time in "{unread}".')


def checked(
    query: Query, intent: Intent | None, asked: str, names: Names, *, is_sequel: bool
) -> Query | Unanswerable:
    subject = query.subject
    if query.intent is Intent.SIMILAR and not query.event_ids:
        query = replace(query, intent=Intent.LIST)
    if subject.name and (subject.kinds or query.intent not in _FOR_NAMES):
        return Unanswerable(f'Of "{subject.name}" I can say only when something like it was seen.')
    if not subject.description:
        return query
    if _NO_LOOK.search(subject.description):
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
    """As against a question about the footage."""
    is_anchored = query.subject.kinds or COLOUR.search(asked) or query.when != When() or query.where.cameras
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


def _no_such_place(name: str, names: Names) -> Unanswerable:
    known = ", ".join([*names.cameras, *names.zones][:20])
    return Unanswerable(f'I know no camera or zone called "{name}".' + f" There are: {known}." * bool(known))
