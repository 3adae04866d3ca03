"""Recognises the kind of a question, and completes a follow-up from the previous question."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from agent.language.entities import PEOPLE
from agent.language.query import (
    NOT_UNDERSTOOD,
    ConversationState,
    EventRef,
    Intent,
    PlaceFilter,
    Query,
    QuerySubject,
    Unanswerable,
)
from agent.language.time_filter import TimeFilter, TimeRange
from agent.language.vocabulary import KIND_OF_WORD, SUBTYPE_WORDS, one_of

_KIND = one_of([*KIND_OF_WORD, *SUBTYPE_WORDS])
_COMMANDS = one_of(
    "delete,remove,erase,wipe,turn,switch,set,change,unlock,lock,open,close,call,send,email,text,notify,alert,"
    "remind,warn,disable,enable,add,stop,start,mute,arm,disarm,ignore,forget,run,restart,let me know"
)
_REFUSALS = {
    "Asking only reads: it changes nothing, and sends nothing.": (
        rf"^{_COMMANDS}\b|\bsend me\b|^tell me (?:if|when|whenever) .*\b(?:is|are|comes|arrives)\b"
    ),
    "I can say what was seen, but not why, or what anyone meant by it.": (
        r"^why\b|\b(?:(?<!i )want(?:ed)?|intend\w*|up to no good|planning|suspicious)\b"
    ),
    "I know only what has happened.": r"\b(?:will|going to|forecast)\b(?! PLACE)",
    "I do not read number plates.": r"\b(?:licen[cs]e|number) plates?\b|\bregistration\b",
    "I have only pictures, and no sound.": r"\b(?:hear|say|said|noises?|sounds?|bark\w*|rang)\b",
    "Ask one thing at a time.": r"\w and how many\b",
    "I cannot follow anyone from one place to another.": r"\bfrom PLACE (?:in)?to PLACE\b",
}
NEGATION = re.compile(
    r"\b(?:not|no|nobody|never|except|excluding|besides|other than|apart from"
    r"|(?:is|was|were|are|did|does|do|has|have|had)nt)\b"
)
_FAULT = (
    r"down|offline|off line|online|recording|working|frozen|freeze|disconnect\w*|drop(?:ped)? out|cut out"
)
_CAMERA_FAULT = rf"{_FAULT}|covered|blocked|up|on$|off|ok|okay|alright|fine|dead|healthy?|status|doing"
"""These need the word "camera". After a place's name, "blocked" and "ok" are about the place."""
_BEEN = r"(?: (?:been|go|gone|went|still|all|ever|not|was|were|is|are|stop|stopped))*"
_HEALTH = re.compile(
    rf"^(?!.*\b(?:{_KIND}|who|anything)\b).*\b(?:(?:cameras?|system){_BEEN} (?:{_CAMERA_FAULT})"
    rf"|(?:PLACE|everything){_BEEN} (?:{_FAULT})|outages?|gaps?|downtime|uptime|(?:status|health) of"
    r"|(?:lose|lost|missing)(?: any)? (?:footage|video|recordings?))\b"
)
_UNIT = r"(?:hours?|days?|times?(?: of day)?|cameras?)"
INTENT_PATTERNS = {
    Intent.SIMILAR: (
        r"\b(?:been (?:here|there|seen|around|by) before|seen .*\bbefore$|(?<=IT )(?:come|came|been) back)\b",
        r"\b(?:similar(?: to)?|look ?alikes?|(?:more|others?|else|anything) like)\b",
    ),
    Intent.INSPECT: (
        r"^what (?:colou?r\b|(?=.*\b(?:wearing|wear|doing|carrying|carry|holding|hold|look like)$))",
        r"^what (?=did .* do$)",
    ),
    Intent.HOW_LONG: (r"\b(?:for )?how (?:long|much time|many (?:minutes|seconds|hours))\b",),
    Intent.BUSIEST: (
        rf"(?:^(?:what|which|when) )?(?:\b{_UNIT} )?(?:\b(?:is|was|were|has|had|saw|sees|gets?|got|it) )*"
        r"(?:the )?\b(?:busiest|quietest|peak|fewest|(?:most(?! recent)|(?<!at )least)(?: active| busy)?)"
        rf"(?: {_UNIT})?\b",
        r"(?:^how many\b(?=.*\b(?:per|by) (?:hour|camera|day)\b))|\b(?:per|by) (?:hour|camera|day)\b",
    ),
    Intent.COUNT: (r"\b(?:how many|how often|how busy|number of|count of|count|total of|(?=footfall))\b",),
    Intent.FIRST: (r"^.*?\b(?:we|i|did) open(?:ed)?(?: up)?$", r"\b(?:first|earliest)\b"),
    Intent.LAST: (
        r"^.*?\b(?:we|i|did) (?:closed?|lock(?:ed)?|shut)(?: up)?$",
        r"\b(?:last(?: out$)?|latest|most recent(?:ly)?)\b",
    ),
    Intent.SUMMARISE: (
        r"\b(?:summary|summari[sz]e|recap|overview|digest|rundown|report|catch me up|sum up|describe)\b",
        r"^how (?:was|is|did)(?: it| things| my day)?(?: go| doing)?$|^(?:(?:is|was) )?everything "
        r"(?:ok|okay|fine|alright)$",
    ),
    Intent.LIST: (
        r"\b(?:what|anything|something)\b(?=.*\b(?:happen(?:ed|ing|s)?|see|seen|show|miss|triggered|new)\b)",
        r"^what (?:is|was)(?=$| there| (?:in|on|at) (?:the|this) )",
        r"^(?:list|show|find|search(?: for)?|look for|pull up|give me|when|what time|where|who)\b",
        rf"^(?:what|which)\b(?= (?:\w+ )?(?:{_KIND}|events|came)\b)",
    ),
    Intent.WHETHER: (
        r"^(?:was|were|is|are|did|has|have|had|any|do you (?:see|have)|can you see|check (?:if|whether))\b",
        r"^(?=anyone|someone|anything)|(?<= )(?:was|were|did)(?= anyone| there)",
    ),
}
"""The first pattern that matches decides the intent, and its match is removed from the question."""
_LEFTOVER_WORDS = re.compile(
    r"^(?:what time|when|what|which|who|show|find|list|give me)\b"
    r"|\b(?:miss|show|(?:per|by) (?:hour|camera|day))$"
)
_COURTESY = re.compile(
    r"^(?:(?:hi|hey|hello|ok|okay|so|sorry|please|quick question|good (?:morning|afternoon|evening)|roughly"
    r"|about(?= how)|(?:can|could|would) you(?! see)|tell me(?= (?:how|what|who|when))|do you know|i wonder"
    r"|(?:i want|i need|i would like|id like)(?: to (?:know|see))?|i heard (?:an? \w+|something))(?: |$))+"
    r"| (?:thank you|thanks|and if so \w+(?: \w+)?)$"
)
NOW = re.compile(r"\b(?:right now|now|currently|at the moment|at present|still)\b")

IT = "IT"
"""The placeholder for a reference such as "he" or "the second one"."""

_ORDINALS = {
    word: place
    for place, name in enumerate(
        ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
    )
    for word in (name, f"{place + 1}{name[-2:]}")
} | {"last": -1, "latest": -1}
_NTH = re.compile(
    rf"\b(?:(?:in|of|about|at) )?(?:the )?(?P<nth>{one_of(_ORDINALS)}) (?:one|match|result)\b"
    r"|\bnumber (?P<place>\d\d?)\b"
)
_NUMBERED = re.compile(r"\b(?:(?:in|of|about|at) )?(?:event )+(?:number )?(\d{1,18})\b(?![:./-])")
_PRONOUN = re.compile(
    r"\b(?:he|she|they|him|her|them|his|their|it|(?:that|this|those|the same) "
    rf"(?:ones?|event|{one_of(KIND_OF_WORD)}|man|woman|guy|van)|(?:that|those|this)$)\b"
)
_IMPERSONAL = re.compile(
    r"\bit(?= (?:still )?(?:rain\w*|snow\w*|dark|light|sunny|foggy|windy|wet|busy|busiest|busier"
    r"|quiet\w*|the (?:busi|quiet)est|day\w*|night|go$))"
)

CANNOT_NAME = "I cannot tell who anyone is."
_REPEATABLE = frozenset(Intent) - {Intent.COMPARE, Intent.INSPECT, Intent.SIMILAR}

SideParser = Callable[[str, ConversationState | None], Query | Unanswerable]

_VERSUS = re.compile(
    r"(?:^| )(?:vs|compared? (?:to|with)|against(?! the| a)"
    r"|than(?! \d| (?:one|two|three|four|five|six|ten|usual|normal)\b)) "
)
_LISTED = re.compile(
    r"^compare (.+) (?:and|with|to) (.+)|^which (?:day )?was (?:busier|quieter) (.+) or (.+)"
)
_MORE = re.compile(
    r"^(?:was|were|is|are|did|has|have)\b|\b(?:more|fewer|less|(?:it )?(?:busier|quieter)|compare|how does)\b"
)


def without_courtesy(words: str) -> str:
    words = re.sub(r"^tell me about\b", "summarise", _COURTESY.sub("", words))
    words = re.sub(r"^what (?:was that(?= at| around)|set off|went down)", "what happened", words)
    words = re.sub(
        r"^how long (?:ago|(?:has it been |is it )?since)(?:(?: was)? the last)?\b", "when last", words
    )
    words = re.sub(r"^(?:was|were) (.+) empty\b", r"who was at \1", words.replace("slowest", "quietest"))
    words = re.sub(r"^(?:tell me )?(?:if|whether)\b(?=.*\b(?:was|were|came|\w+ed)\b)", "was", words)
    return re.sub(
        r"\b(?:(?:been )?(?:going|went|gone) on|(?:takes?|took|taken) place|new$)\b", "happening", words
    )


def refusal_reason(words: str) -> str | None:
    return next((reason for reason, pattern in _REFUSALS.items() if re.search(pattern, words)), None)


def is_about_health(words: str) -> bool:
    return bool(_HEALTH.search(words))


def take_intent(words: str) -> tuple[str, Intent | None]:
    """Removes the words that give the intent. Times and places must already be removed."""
    for intent, patterns in INTENT_PATTERNS.items():
        for pattern in patterns:
            rest, is_found = re.subn(pattern, " ", words, count=1)
            if is_found:
                return _LEFTOVER_WORDS.sub("", " ".join(rest.split())).strip(), intent
    return words, None


@dataclass(frozen=True, slots=True)
class ParsedReference:
    words: str
    event_ids: tuple[int, ...] = ()
    mentions: tuple[EventRef, ...] = ()
    is_made: bool = False
    is_exact: bool = False
    """Whether it names one event. A pronoun refers to whatever was last asked about."""


def mark_reference(words: str, state: ConversationState | None) -> ParsedReference | Unanswerable:
    """Finds what "he", "it", "the second one" or "event 12" refers to."""
    if match := _NUMBERED.search(words):
        words = _PRONOUN.sub(IT, words.replace(match[0], IT))
        return ParsedReference(words, (int(match[1]),), is_made=True, is_exact=True)
    if (match := re.search(r"\b(?:the )?(next|previous) one\b", words)) and state and len(state.focus) == 1:
        ids = [each.event_id for each in state.listed]
        place = (
            ids.index(state.focus[0].event_id) + (1 if match[1] == "next" else -1)
            if state.focus[0].event_id in ids
            else -1
        )
        if not 0 <= place < len(ids):
            return Unanswerable("The last list ends there.")
        words = words.replace(match[0], f"number {place + 1}")
    if match := _NTH.search(words):
        place = _ORDINALS[match["nth"]] if match["nth"] else int(match["place"]) - 1
        if state is None:
            return _unknown_reference(match[0])
        if not state.listed or place >= len(state.listed):
            return Unanswerable(
                f"The last list had only {len(state.listed)}."
                if state.listed
                else "There is no list to pick from."
            )
        chosen = state.listed[place]
        words = _PRONOUN.sub(IT, words.replace(match[0], IT))
        return ParsedReference(words, (chosen.event_id,), (chosen,), is_made=True, is_exact=True)
    if not (match := _PRONOUN.search(_IMPERSONAL.sub("", words))):
        return ParsedReference(words)
    if state is None:
        return _unknown_reference(match[0])
    return ParsedReference(
        _PRONOUN.sub(IT, words), tuple(each.event_id for each in state.focus), state.focus, is_made=True
    )


def _unknown_reference(words: str) -> Unanswerable:
    return Unanswerable(
        f'I do not know what "{words}" points to. Name an event, as in "event 12", or ask within a '
        "conversation."
    )


def complete_followup(
    query: Query,
    intent: Intent | None,
    state: ConversationState,
    *,
    has_subject: bool,
    is_anywhere: bool = False,
) -> Query:
    """Fills in what a follow-up, such as "and last week?", leaves out from the previous query."""
    before, is_timeless = state.query, query.when == TimeFilter()
    if before.intent is Intent.HEALTH and not has_subject:
        intent = Intent.HEALTH
    elif intent is Intent.SIMILAR and not has_subject:
        return replace(query, subject=QuerySubject(before.subject.kinds), event_ids=_ids(state.focus[-1:]))
    elif intent is None:
        intent = (
            before.intent if before.intent in _REPEATABLE else Intent.COUNT if before.versus else Intent.LIST
        )
        kept = {name: getattr(before, name) for name in ("per", "least", "wants_least", "counts_events")}
        query = replace(query, **kept)
    return replace(
        query,
        intent=Intent.WHETHER if intent is Intent.NOW and not is_timeless else intent,
        subject=query.subject if has_subject else before.subject,
        where=before.where if query.where == PlaceFilter() and not is_anywhere else query.where,
        when=_whole_time(before) if is_timeless else query.when,
        question=before.question if intent is before.intent and not has_subject and is_timeless else "",
    )


def with_earlier_time(query: Query, state: ConversationState) -> Query:
    """Keeps the previous query's time, as for "any cars" after "what happened last night"."""
    earlier = _whole_time(state.query)
    if query.when != TimeFilter() or earlier == TimeFilter() or query.intent in (Intent.LAST, Intent.SIMILAR):
        return query
    return replace(
        query, when=earlier, notes=(*query.notes, 'I kept the time of the last question. "Ever" lifts that.')
    )


def _whole_time(query: Query) -> TimeFilter:
    others = query.versus.when.stretches if query.versus and query.versus.when != query.when else ()
    return replace(query.when, stretches=query.when.stretches + others)


def _ids(mentions: Sequence[EventRef]) -> tuple[int, ...]:
    return tuple(each.event_id for each in mentions)


def resolve_reference(
    query: Query,
    intent: Intent | None,
    asked: str,
    reference: ParsedReference,
    state: ConversationState | None,
) -> Query | Unanswerable:
    """Builds the query for a question that contains "he", "it" or "the second one"."""
    before = (
        QuerySubject()
        if state is None or (not reference.mentions and reference.is_exact)
        else state.query.subject
    )
    cameras = tuple(dict.fromkeys(each.camera for each in reference.mentions))
    there = (
        query.where
        if query.where.cameras
        else PlaceFilter(cameras or (state.query.where.cameras if state else ()))
    )
    if NOW.search(asked) and asked.startswith(("is ", "are ")):
        if before == QuerySubject():
            return Unanswerable("I do not know what to look for. Say what it is.")
        return replace(query, intent=Intent.NOW, subject=before, where=there, question="")
    if state and not reference.is_exact and _is_new_question(query, intent, state):
        return complete_followup(query, intent, state, has_subject=query.subject != QuerySubject())
    if not reference.event_ids:
        return Unanswerable("The last answer found no event to look at.")
    if re.match(rf"who (?!is|was|were|are)\w+(?: \w+)? {IT}", asked) and reference.mentions:
        note = "I cannot tell who did that. These are the people who were seen there since."
        since = TimeFilter((TimeRange(min(each.start for each in reference.mentions), None),))
        return Query(Intent.LIST, QuerySubject((PEOPLE,)), there, since, notes=(note,))
    chosen = replace(query, subject=replace(before, description="", name=None), event_ids=reference.event_ids)
    if intent is Intent.SIMILAR:
        return replace(
            chosen, event_ids=reference.event_ids[:1] if before.description else reference.event_ids[-1:]
        )
    if intent is Intent.WHETHER and _is_plain(query.subject):
        return replace(chosen, subject=query.subject)
    if intent is Intent.INSPECT or (intent is Intent.WHETHER and query.subject != QuerySubject()):
        return replace(chosen, intent=Intent.INSPECT, question=asked)
    if intent is Intent.HOW_LONG:
        return chosen
    if intent is Intent.COUNT:
        return replace(chosen, subject=query.subject)
    if query.subject.description and not asked.startswith("who"):
        return NOT_UNDERSTOOD
    return replace(
        chosen,
        intent=Intent.LIST,
        subject=QuerySubject(),
        notes=(*query.notes, CANNOT_NAME) if asked.startswith("who") else query.notes,
    )


def _is_new_question(query: Query, intent: Intent | None, state: ConversationState) -> bool:
    """Whether "it" means the previous subject and not one event, as in "did it come yesterday"."""
    if intent in (Intent.SIMILAR, Intent.INSPECT):
        return False
    if query.subject != QuerySubject():
        return _is_plain(query.subject) and intent in (Intent.COUNT, Intent.WHETHER) and state.is_cut
    is_of_all = intent in (Intent.COUNT, Intent.FIRST, Intent.LAST, Intent.BUSIEST)
    return (
        is_of_all
        or query.when != TimeFilter()
        or query.where != PlaceFilter()
        or (intent is Intent.HOW_LONG and state.is_cut)
    )


def _is_plain(subject: QuerySubject) -> bool:
    return bool(subject.kinds) and not (subject.description or subject.ignored)


def parse_comparison(
    words: str, state: ConversationState | None, read: SideParser
) -> Query | Unanswerable | None:
    """Parses "cars today vs yesterday" as a question and a follow-up. None for other questions."""
    listed = _LISTED.match(words)
    if len(sides := [*filter(None, listed.groups())] if listed else _VERSUS.split(words, 1)) < 2:
        return None
    left, right = " ".join(_MORE.sub("", sides[0]).split()).removeprefix("how many"), sides[1]
    is_sequel = state is not None and left in ("", "that", "it", "how is that")
    known = state if is_sequel and state else ConversationState(Query(Intent.COUNT))
    if isinstance(first := known.query if is_sequel else read(f"and how many {left}", known), Unanswerable):
        return first
    first = replace(first, intent=Intent.COUNT, versus=None, event_ids=())
    second = read(f"and {right}", ConversationState(first))
    # "Saturday vs last Saturday", asked on a Monday, names one day twice.
    if isinstance(second, Query) and second.when == first.when and right.startswith("last "):
        second = read(f"and {right.removeprefix('last ')} before last", ConversationState(first))
    if isinstance(second, Unanswerable):
        return second
    if any(each.subject.description or each.subject.name for each in (first, second)):
        return Unanswerable("I can compare only what is tracked, such as people or cars.")
    # What only the second side says holds for both, as in "morning vs afternoon yesterday".
    if not is_sequel and isinstance(
        again := read(f"and {left or 'events'}", ConversationState(second)), Query
    ):
        first = replace(
            first, when=again.when if first.when.hours or first.when == TimeFilter() else first.when
        )
    first = replace(first, where=second.where) if first.where == PlaceFilter() else first
    first = replace(first, subject=second.subject) if first.subject == QuerySubject() else first
    return replace(first, intent=Intent.COMPARE, versus=second, notes=first.notes + second.notes)
