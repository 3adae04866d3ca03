"""From words to a `Query`. No word is dropped unseen: what cannot be used is declined, or named in a note."""

import re
from dataclasses import replace

from agent.ask.query import NOT_UNDERSTOOD, Intent, Memory, Query, Subject, Unanswerable
from agent.ask.reading import details, intents, reach
from agent.ask.reading.comparisons import read_comparison
from agent.ask.reading.followups import about_reference, carried_on, with_earlier_time
from agent.ask.reading.places import mark_names, without_places
from agent.ask.reading.references import IT, mark_reference
from agent.ask.reading.setting import Setting
from agent.ask.reading.subjects import EVENT_WORDS, read_subject
from agent.ask.reading.words import plain_words
from agent.ask.times.phrases import take_time
from agent.ask.times.when import BadTime, When

MOST_CHARS = 4000
"""Once ligatures and abbreviations are spelt out."""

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


def parse(text: str, setting: Setting, memory: Memory | None = None) -> Query | Unanswerable:
    words, notes = plain_words(text, setting.names)
    if len(words) > MOST_CHARS:
        return NOT_UNDERSTOOD
    words, wants_export = _EXPORT.subn("", intents.without_courtesy(words))
    first, *second = _SECOND_QUESTION.split(words or "show it" * wants_export, 1)
    try:
        query = read_comparison(first, memory, lambda side, known: _read(side, setting, known))
        query = query or _read(first, setting, memory)
    except BadTime as error:
        return Unanswerable(str(error))
    if isinstance(query, Unanswerable):
        return query
    intent = intents.take_intent("".join(second))[1] or query.intent
    notes = [*dict.fromkeys((*notes, *query.notes))]
    return replace(query, intent=intent, wants_export=bool(wants_export), notes=tuple(notes))


def _read(words: str, setting: Setting, memory: Memory | None) -> Query | Unanswerable:
    words, goes_on = _AND.subn("", words)
    words, where, name = mark_names(words, setting.names)
    if refused := reach.refused_outright(words, where, setting.names):
        return refused
    timed = take_time(
        words, setting.now, setting.zone, memory.query.when if memory else None, is_sequel=bool(goes_on)
    )
    reach.check_no_time_is_left(timed.rest)
    if isinstance(reference := mark_reference(timed.rest, memory), Unanswerable):
        return reference
    query = Query(Intent.LIST, where=where, when=timed.when or When(), notes=timed.readings)
    if intents.is_about_health(reference.words):
        is_past = timed.when or re.search(r"\b(?:was|were|did|been|gaps?|outages?)\b", words)
        return replace(query, intent=Intent.HEALTH, question="" if is_past else "now")
    if negation := intents.NEGATION.search(reference.words):
        return Unanswerable(f'I cannot take "{negation[0]}" into account, so any answer might be wrong.')
    said = _THE_ROOM.sub("", reference.words) if len(setting.names.cameras) <= 1 else reference.words
    query, asked = details.take_amounts(query, without_places(details.with_place_as_subject(said, where)))
    rest, intent = intents.take_intent(asked)
    query = replace(query, intent=intent or Intent.LIST, subject=_subject(asked, rest, name))
    query = details.with_details(query, words, setting, memory)
    if reference.is_made:
        return about_reference(query, intent, asked, reference, memory)
    if details.is_about_now(reference.words, words, query, setting):
        return replace(query, intent=Intent.NOW, question=details.view_question(reference.words))
    return _completed(query, intent, asked, setting, memory, goes_on=bool(goes_on))


def _subject(asked: str, rest: str, name: str | None) -> Subject:
    subject = read_subject(intents.NOW.sub("", rest.replace(IT, "")), name)
    is_of_people = asked.startswith("who ") or re.search(r"\b(?:we|i|did) (?:open|close|lock|shut)", asked)
    return (
        read_subject(f"person {rest.replace(IT, '')}", name)
        if is_of_people and not subject.kinds
        else subject
    )


def _completed(
    query: Query, intent: Intent | None, asked: str, setting: Setting, memory: Memory | None, *, goes_on: bool
) -> Query | Unanswerable:
    has_subject = query.subject != Subject() or bool(EVENT_WORDS.search(asked))
    is_whole = has_subject or (intent in (Intent.LIST, Intent.SUMMARISE) and not _BARE.fullmatch(asked))
    if intent is Intent.INSPECT:
        query = replace(query, question=asked, subject=Subject(query.subject.kinds, name=query.subject.name))
    elif memory and (goes_on or not is_whole):
        query = carried_on(
            query, intent, memory, has_subject=has_subject, is_anywhere=bool(_ANYWHERE.search(asked))
        )
    elif memory:
        query = with_earlier_time(query, memory)
    elif not (
        is_whole or intent in (Intent.BUSIEST, Intent.FIRST, Intent.LAST, Intent.LIST) or "busy" in asked
    ):
        return Unanswerable("That needs an earlier question to go on from.") if goes_on else NOT_UNDERSTOOD
    return reach.checked(query, intent, asked, setting.names, is_sequel=goes_on and memory is not None)
