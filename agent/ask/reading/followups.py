"""Completes a question from the one before it."""

import re
from dataclasses import replace

from agent.ask.query import Intent, Memory, Query, Subject, Unanswerable, Where
from agent.ask.reading.intents import NOW
from agent.ask.reading.references import IT, Reference
from agent.ask.reading.subjects import PEOPLE
from agent.ask.times.when import Stretch, When

CANNOT_NAME = "I cannot tell who anyone is."
_REPEATABLE = frozenset(Intent) - {Intent.COMPARE, Intent.INSPECT, Intent.SIMILAR}


def carried_on(query: Query, intent: Intent | None, memory: Memory, *, has_subject: bool) -> Query:
    """As for "and last week?" or "busiest hour?": what it does not say stays as it was."""
    before, when = memory.query, query.when
    if when == When():
        when = before.when
        if before.versus and before.versus.when.stretches and before.versus.when != when:
            when = replace(when, stretches=when.stretches + before.versus.when.stretches)
    if intent is None:
        intent = (
            before.intent if before.intent in _REPEATABLE else Intent.COUNT if before.versus else Intent.LIST
        )
        query = replace(
            query, per=before.per, wants_least=before.wants_least, counts_events=before.counts_events
        )
    if intent is Intent.NOW and query.when != When():
        intent = Intent.WHETHER
    return replace(
        query,
        intent=intent,
        subject=query.subject if has_subject else before.subject,
        where=before.where if query.where == Where() else query.where,
        when=when,
        question=before.question * (intent is before.intent and not has_subject and query.when == When()),
    )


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
    if memory and not reference.is_exact and _asks_afresh(query, intent):
        return carried_on(query, intent, memory, has_subject=False)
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
    if intent is Intent.INSPECT or (intent is Intent.WHETHER and query.subject != Subject()):
        return replace(chosen, intent=Intent.INSPECT, question=asked)
    if intent is Intent.HOW_LONG:
        return chosen
    if intent is Intent.COUNT:
        return replace(chosen, subject=query.subject)
    if query.subject.description and not asked.startswith("who"):
        return Unanswerable("I did not understand that question.")
    return replace(
        chosen,
        intent=Intent.LIST,
        subject=Subject(),
        notes=query.notes + (CANNOT_NAME,) * asked.startswith("who"),
    )


def _asks_afresh(query: Query, intent: Intent | None) -> bool:
    """As in "did it come yesterday", where "it" is the subject and not any one event."""
    if query.subject != Subject() or intent in (Intent.SIMILAR, Intent.INSPECT):
        return False
    return (
        query.when != When()
        or bool(query.where.cameras)
        or intent in (Intent.COUNT, Intent.FIRST, Intent.LAST, Intent.BUSIEST)
    )
