"""From words to a `Query`. What is no time, place or intent describes the subject, so nothing is dropped."""

import re
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from typing import Literal

from agent.ask.query import Intent, Memory, Query, Subject, Unanswerable, Where
from agent.ask.reading import intents
from agent.ask.reading.followups import about_reference, carried_on
from agent.ask.reading.places import PLACE, Names, mark_names, without_places
from agent.ask.reading.references import IT, mark_reference
from agent.ask.reading.subjects import EVENT_WORDS, read_subject
from agent.ask.reading.words import plain_words
from agent.ask.times.phrases import take_time
from agent.ask.times.when import BadTime, When, whole_days
from agent.vocabulary import one_of

NOT_UNDERSTOOD = Unanswerable("I did not understand that question.", may_be_reworded=True)

_AND = re.compile(r"^(?:(?:and|but|now) )?(?:what|how) about |^(?:and|same for|just|only) (?=.)")
_EXPORT = re.compile(
    r"(?: and)? ?\b(?:save|export|keep|protect|download)"
    r"(?: (?:it|that|them|this|the (?:clip|video|footage)))(?: for .*)?$"
)
_SECOND_QUESTION = re.compile(
    r" and (?=(?:how long|how many times|how often|when|what time) (?:did|was|were)\b.*\b"
    r"(?:he|she|they|it)\b|for how long$)"
)
_VERSUS = re.compile(
    r"(?:^| )(?:vs|compared? (?:to|with)|against(?! the| a)|than) (?!\d|one |two |three |usual|normal)"
)
_COMPARE = re.compile(r"^compare (.+) (?:and|with|to) (.+)")
_MORE = re.compile(
    r"^(?:was|were|is|are|did|has|have)\b|\b(?:more|fewer|less|(?:it )?(?:busier|quieter)|compare|how does)\b"
)
_WAYS: dict[Literal["in", "out"], re.Pattern[str]] = {
    "in": re.compile(
        r"\b(?:enter\w*|(?:came|come|went|go|walked|drove|got) in(?:side)?\b(?! a| the)|customers?"
        r"|shoppers)\b"
    ),
    "out": re.compile(
        r"\b(?:exit\w*|(?:left|leave)\b(?! a| the| any| some)|(?:came|come|went|go|gone|walked|drove"
        r"|let) out(?:side)?)\b"
    ),
}
_DELIVERY = re.compile(
    r"\b(?:my|our|the) (?:package|parcel|delivery|order|mail|post)\b|\b(?:we|i) (?:open|close|lock)"
)
_THE_ROOM = re.compile(
    r"\b(?:(?:in|into|to|at) )?(?:the|this) (?:room|door|front door)\b(?! (?:open|closed|shut|ajar))"
)
_SOMEWHERE = re.compile(r"\b(?:in|into|at|to|on|near|by|outside) (?:the|my|our) (\w+(?: \w+)?)$")
_ODD_CAMERA = re.compile(r"\b(?:the|my|our) (\w+(?: \w+)?) camera\b(?<!security camera)|\bcamera (\d+)\b")
_COLOUR = re.compile(
    rf"\b{one_of('red,blue,green,yellow,black,white,grey,gray,silver,orange,pink,brown,purple')}\b"
)
_OF_A_VIEW = re.compile(
    rf"^(?:is|are) (?:there|any\w*|some\w*|the|my|our|all|an?|it|{PLACE}|{IT}|NAME)\b"
    r"|^(?:how many|who|what) .*\b(?:is|are)\b|^(?:who|what) is\b"
)


@dataclass(frozen=True, slots=True)
class Setting:
    names: Names
    now: datetime
    zone: tzinfo
    has_live_cameras: bool = False


def parse(text: str, setting: Setting, memory: Memory | None = None) -> Query | Unanswerable:
    words, notes = plain_words(text, setting.names)
    words, wants_export = _EXPORT.subn("", intents.without_courtesy(words))
    try:
        query = _read_whole(words or "show it" * wants_export, setting, memory)
    except BadTime as error:
        return Unanswerable(str(error))
    if isinstance(query, Unanswerable):
        return query
    return replace(query, wants_export=bool(wants_export), notes=tuple(dict.fromkeys((*notes, *query.notes))))


def _read_whole(words: str, setting: Setting, memory: Memory | None) -> Query | Unanswerable:
    if len(halves := _SECOND_QUESTION.split(words, 1)) == 2:
        first, intent = _read(halves[0], setting, memory), intents.take_intent(halves[1])[1]
        return replace(first, intent=intent) if isinstance(first, Query) and intent else first
    listed = _COMPARE.match(words)
    if len(sides := list(listed.groups()) if listed else _VERSUS.split(words, 1)) < 2:
        return _read(words, setting, memory)
    left = " ".join(_MORE.sub("", sides[0]).split())
    if memory and left in ("", "that", "it", "how is that"):
        first = memory.query
    else:
        first = _read(
            left if memory and _AND.match(left) else f"how many {left.removeprefix('how many')}",
            setting,
            memory,
            is_side=True,
        )
    if isinstance(first, Unanswerable):
        return first
    first = replace(first, intent=Intent.COUNT, versus=None, event_ids=())
    second = _read(f"and {sides[1]}", setting, Memory(first))
    if isinstance(second, Unanswerable):
        return second
    if second.when == first.when and sides[1].startswith(
        "last "
    ):  # "Saturday vs last Saturday", on a Monday.
        second = _read(f"and {sides[1].removeprefix('last ')} before last", setting, Memory(first))
    if isinstance(second, Unanswerable) or first.subject.description or second.subject.description:
        return Unanswerable("I can compare only what is tracked, such as people or cars.")
    first = replace(first, when=second.when) if first.when == When() else first
    first = replace(first, where=second.where) if first.where == Where() else first
    return replace(first, intent=Intent.COMPARE, versus=second, notes=first.notes + second.notes)


def _read(
    words: str, setting: Setting, memory: Memory | None, *, is_side: bool = False
) -> Query | Unanswerable:
    words, goes_on = _AND.subn("", words)
    words, where, name = mark_names(words, setting.names)
    if reason := intents.refusal(words):
        return Unanswerable(reason)
    if odd := _ODD_CAMERA.search(words):
        return _no_such_place(odd[1] or odd[2], setting.names)
    reference = mark_reference(_without_times(words, setting), memory)
    if isinstance(reference, Unanswerable):
        return reference
    is_bare = intents.take_intent(without_places(reference.words))[1] is None
    before = memory.query.when if memory and (goes_on or is_bare) else None
    timed = take_time(words, setting.now, setting.zone, before)
    query = Query(Intent.HEALTH, where=where, when=timed.when or When(), notes=timed.readings)
    if intents.is_about_health(reference.words):
        return replace(
            query,
            question="now"
            * (timed.when is None and not re.search(r"\b(?:was|were|did|been|gaps?|outages?)\b", words)),
        )
    if negation := intents.NEGATION.search(reference.words):
        return Unanswerable(f'I cannot take "{negation[0]}" into account, so any answer might be wrong.')
    asked = without_places(
        _THE_ROOM.sub("", reference.words) if len(setting.names.cameras) <= 1 else reference.words
    )
    rest, intent = intents.take_intent(asked)
    subject = read_subject(intents.NOW.sub("", rest.replace(IT, "")), name)
    if asked.startswith("who") or re.search(r"\b(?:we|i) (?:open|close|lock|shut)", asked):
        subject = subject if subject.kinds or name else read_subject(f"person {rest.replace(IT, '')}", None)
    query = _with_details(replace(query, intent=intent or Intent.LIST, subject=subject), words, setting)
    if reference.is_made:
        return about_reference(query, intent, asked, reference, memory)
    if _is_about_now(reference.words, words, query, setting):
        return replace(query, intent=Intent.NOW, question=_view_question(reference.words))
    if intent is Intent.INSPECT:
        return replace(query, question=asked, subject=Subject(subject.kinds))
    is_named = (
        subject != Subject() or bool(EVENT_WORDS.search(asked)) or intent in (Intent.LIST, Intent.SUMMARISE)
    )
    if memory and (goes_on or not is_named):
        return carried_on(
            query, intent, memory, has_subject=subject != Subject() or bool(EVENT_WORDS.search(asked))
        )
    if not (is_named or is_side or intent in (Intent.BUSIEST, Intent.FIRST, Intent.LAST) or "busy" in asked):
        return Unanswerable("That needs an earlier question to go on from.") if goes_on else NOT_UNDERSTOOD
    return _checked(query, intent, asked, setting)


def _without_times(words: str, setting: Setting) -> str:
    return take_time(words, setting.now, setting.zone).rest


def _with_details(query: Query, words: str, setting: Setting) -> Query:
    way = next((way for way, pattern in _WAYS.items() if pattern.search(words)), None)
    where, notes = query.where, query.notes
    lines = {
        line: on
        for line, on in setting.names.lines.items()
        if not where.cameras or set(on) & set(where.cameras)
    }
    if (
        way
        and not where.lines
        and not where.zones
        and lines
        and (where.cameras or re.search("customer|shopper", words))
    ):
        where = Where(
            where.cameras or tuple(dict.fromkeys(c for on in lines.values() for c in on)), (), tuple(lines)
        )
    if where.lines:
        where = replace(where, direction=way)
    elif way == "out":
        notes += ("With no counting line I cannot tell coming from going, so this is all that was seen.",)
    when = query.when
    if when == When() and _DELIVERY.search(words) and not intents.NOW.search(words):
        when = When((whole_days(setting.now.astimezone(setting.zone).date(), 1, setting.zone),))
        notes += ("I took that to mean today.",)
    per = re.search(r"\b(?:what|which|busiest|quietest|per|by|each|peak) (day|camera)", words)
    return replace(
        query,
        where=where,
        when=when,
        notes=notes,
        per="hour" if not per else "day" if per[1] == "day" else "camera",
        wants_least=bool(re.search(r"\b(?:quietest|least|fewest)\b", words)),
        counts_events=bool(re.search(r"\b(?:many|number of) events\b", words)),
    )


def _is_about_now(asked: str, words: str, query: Query, setting: Setting) -> bool:
    if query.when != When() or query.intent not in (Intent.WHETHER, Intent.COUNT, Intent.LIST):
        return False
    if query.intent is Intent.LIST and query.subject.description and not query.where.cameras:
        return False
    is_present = _OF_A_VIEW.search(asked) and not re.search(
        r"\b(?:videos?|clips?|footage|been|happening|activity|events?)\b", words
    )
    return bool(intents.NOW.search(asked) or (is_present and setting.has_live_cameras))


def _view_question(asked: str) -> str:
    """A camera may be named for the very thing that is asked about, as in "is the gate open"."""
    asked = re.sub(rf"^(is|are) {PLACE}\b", rf"\1 {IT}", intents.NOW.sub("", asked))
    return without_places(asked)


def _checked(query: Query, intent: Intent | None, asked: str, setting: Setting) -> Query | Unanswerable:
    subject = query.subject
    if intent is Intent.SIMILAR:
        return replace(query, intent=Intent.LIST)
    if not subject.description:
        return query
    is_anchored = subject.kinds or _COLOUR.search(asked) or query.when != When() or query.where.cameras
    if intent is None and (
        not is_anchored or re.match(r"(?:what|how|which|do|does|can|could|should|tell|write)\b", asked)
    ):
        return NOT_UNDERSTOOD
    if (
        re.match(r"(?:who|when|where|is|are) ", asked)
        and not is_anchored
        and not re.search(r"\b(?:there|my|our|did)\b", asked)
    ):
        return NOT_UNDERSTOOD
    if re.match(r"who (?:is|was) the \w+ of|who (?:won|wrote|invented|are you)", asked):
        return NOT_UNDERSTOOD
    if place := _SOMEWHERE.search(asked):
        if subject.description == place[1]:
            return _no_such_place(place[1], setting.names)
        note = f'No camera or zone is called "{place[1]}", so I looked for that in the pictures.'
        query = replace(query, notes=(*query.notes, note))
    if query.intent is Intent.BUSIEST:
        return Unanswerable("I can find the busiest time only for what is tracked, such as people or cars.")
    return query


def _no_such_place(name: str, names: Names) -> Unanswerable:
    known = ", ".join([*names.cameras, *names.zones][:20])
    return Unanswerable(f'I know no camera or zone called "{name}".' + f" There are: {known}." * bool(known))
