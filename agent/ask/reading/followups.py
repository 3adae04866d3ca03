"""Completes a question from the one before it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from agent.ask.query import NOT_UNDERSTOOD, Intent, Memory, Mention, Query, Subject, Unanswerable, Where
from agent.ask.reading.intents import NOW
from agent.ask.reading.references import IT, Reference
from agent.ask.reading.subjects import PEOPLE
from agent.ask.times.when import Stretch, When

CANNOT_NAME = "I cannot tell who anyone is."
_REPEATABLE = frozenset(Intent) - {Intent.COMPARE, Intent.INSPECT, Intent.SIMILAR}


def carried_on(
    query: Query, intent: Intent | None, memory: Memory, *, has_subject: bool, is_anywhere: bool = False
) -> Query:
    """As for "and last week?" or "busiest hour?": what it does not say stays as it was."""
    before, is_timeless = memory.query, query.when == When()
    if before.intent is Intent.HEALTH and not has_subject:
        intent = Intent.HEALTH
    elif intent is Intent.SIMILAR and not has_subject:
        return replace(query, subject=Subject(before.subject.kinds), event_ids=_ids(memory.focus[-1:]))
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
        where=before.where if query.where == Where() and not is_anywhere else query.where,
        when=_whole_time(before) if is_timeless else query.when,
        question=before.question * (intent is before.intent and not has_subject and is_timeless),
    )


def with_earlier_time(query: Query, memory: Memory) -> Query:
    """After "what happened last night", "any cars" is still about last night."""
    earlier = _whole_time(memory.query)
    if query.when != When() or earlier == When() or query.intent in (Intent.LAST, Intent.SIMILAR):
        return query
    return replace(
        query, when=earlier, notes=(*query.notes, 'I kept the time of the last question. "Ever" lifts that.')
    )


def _whole_time(query: Query) -> When:
    others = query.versus.when.stretches if query.versus and query.versus.when != query.when else ()
    return replace(query.when, stretches=query.when.stretches + others)


def _ids(mentions: Sequence[Mention]) -> tuple[int, ...]:
    return tuple(each.event_id for each in mentions)


def about_reference(
    query: Query, intent: Intent | None, asked: str, reference: Reference, memory: Memory | None
) -> Query | Unanswerable:
    """For a question with "he", "it" or "the second one" in it."""
    before = (
        Subject()
        if memory is None or (not reference.mentions and reference.is_exact)
        else memory.query.subject
    )
    cameras = tuple(dict.fromkeys(each.camera for each in reference.mentions))
    there = (
        query.where
        if query.where.cameras
        else Where(cameras or (memory.query.where.cameras if memory else ()))
    )
    if NOW.search(asked) and asked.startswith(("is ", "are ")):
        if before == Subject():
            return Unanswerable("I do not know what to look for. Say what it is.")
        return replace(query, intent=Intent.NOW, subject=before, where=there, question="")
    if memory and not reference.is_exact and _asks_afresh(query, intent, memory):
        return carried_on(query, intent, memory, has_subject=query.subject != Subject())
    if not reference.event_ids:
        return Unanswerable("The last answer found no event to look at.")
    if re.match(rf"who (?!is|was|were|are)\w+(?: \w+)? {IT}", asked) and reference.mentions:
        note = "I cannot tell who did that. These are the people who were seen there since."
        since = When((Stretch(min(each.start for each in reference.mentions), None),))
        return Query(Intent.LIST, Subject((PEOPLE,)), there, since, notes=(note,))
    chosen = replace(query, subject=replace(before, description="", name=None), event_ids=reference.event_ids)
    if intent is Intent.SIMILAR:
        return replace(
            chosen, event_ids=reference.event_ids[:1] if before.description else reference.event_ids[-1:]
        )
    if intent is Intent.WHETHER and _is_plain(query.subject):
        return replace(chosen, subject=query.subject)
    if intent is Intent.INSPECT or (intent is Intent.WHETHER and query.subject != Subject()):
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
        subject=Subject(),
        notes=query.notes + (CANNOT_NAME,) * asked.startswith("who"),
    )


def _asks_afresh(query: Query, intent: Intent | None, memory: Memory) -> bool:
    """As in "did it come yesterday", where "it" is the subject and not any one event."""
    if intent in (Intent.SIMILAR, Intent.INSPECT):
        return False
    if query.subject != Subject():
        return _is_plain(query.subject) and intent in (Intent.COUNT, Intent.WHETHER) and memory.is_cut
    is_of_all = intent in (Intent.COUNT, Intent.FIRST, Intent.LAST, Intent.BUSIEST)
    return (
        is_of_all
        or query.when != When()
        or query.where != Where()
        or (intent is Intent.HOW_LONG and memory.is_cut)
    )


def _is_plain(subject: Subject) -> bool:
    return bool(subject.kinds) and not (subject.description or subject.ignored)
