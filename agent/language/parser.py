"""Reads a sentence as a question or a rule."""

from typing import Any, Literal

from agent.errors import BadInput
from agent.language import entities
from agent.language.query import Query, Unanswerable
from agent.language.query_parser import parse_question
from agent.language.rule_parser import is_rule_request, parse_rule
from agent.language.time_filter import DAY
from agent.language.visual_questions import question_from_description
from agent.query.calendar import Period
from agent.query.question import ConversationState, Question
from agent.query.reading import ParseContext, Parsed
from agent.query.rule import Rule, Schedule


def parse(
    text: str,
    context: ParseContext,
    expect: Literal["question", "rule", "either"] = "either",
    state: ConversationState | None = None,
    about: int | None = None,
) -> Parsed:
    """Reads a sentence. `state` is that of the previous turn, and `about` the event that it is about."""
    names = context.names
    old = entities.ParseContext(
        entities.KnownNames(names.cameras, names.zones, names.lines, names.things),
        context.now,
        context.zone,
        context.has_live_cameras,
    )
    if expect == "rule" or (expect == "either" and about is None and is_rule_request(text)):
        try:
            proposal = parse_rule(text, old)
        except BadInput as error:
            return Parsed("unclear", message=str(error))
        made = proposal.rule or proposal.schedule
        assert made
        form = (Rule if proposal.rule else Schedule).model_validate(made.model_dump())
        return Parsed("understood", form, notes=tuple(proposal.not_understood))
    query = parse_question(text if about is None else f"{text.rstrip('?.! ')} in event {about}", old)
    if isinstance(query, Unanswerable):
        return Parsed("unclear" if query.may_be_reworded else "unsupported", message=query.reason)
    return Parsed("unsupported" if query.subject.role else "understood", _question(query), notes=query.notes)


def _question(query: Query) -> Question:
    subject, where, when = query.subject, query.where, query.when
    fields: dict[str, Any] = {
        "intent": query.intent.value,
        "labels": subject.labels,
        "together": subject.needs_all,
        "names": [name for name in (subject.name, subject.role) if name],
        "condition": subject.description and question_from_description(subject.description),
        "cameras": where.cameras,
        "zones": where.zones,
        "lines": where.lines,
        "direction": where.direction,
        "periods": [Period(start=s.start, end=s.end, whole_days=s.is_whole_days) for s in when.stretches],
        "hours": when.hours and [(at % DAY).seconds for at in (when.hours.start, when.hours.end)],
        "weekdays": when.weekdays,
        "event_ids": query.event_ids,
        "min_total": query.least,
        "limit": query.how_few,
        "measure": "events" if query.counts_events else "objects",
        "export": query.wants_export,
        "versus": query.versus and _question(query.versus).as_filter(),
        "per": query.per if query.intent == "busiest" else None,
        "pick": "least" if query.wants_least else None,
    }
    if fields["hours"]:
        fields["hours"] = [f"{s // 3600:02}:{s // 60 % 60:02}" for s in fields["hours"]]
    if query.intent == "health":
        return Question(**fields, topic="cameras" if query.question else "outages")
    return Question(**fields, prompt=query.question)
