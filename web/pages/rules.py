"""The Rules page and the rule editor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Response
from fastapi.responses import HTMLResponse

from agent.alerts.fields import FIELDS, RuleForm, kind_of
from agent.alerts.schemas import FormKind, RuleProposal, RuleTestResult, StoredForm
from agent.errors import BadInput, NotFound
from agent.query.rule import Rule, Schedule
from web.api.ask import owner_of
from web.api.common import AnyId, Id, RequestBody
from web.context import Context, RequestContext
from web.middleware.auth import Access, allow, page_router
from web.pages.filter_options import filter_options
from web.pages.rendering import Blank, cards_by_id, fragment, render

router = page_router()

TRIAL_DAYS = 7
NUM_TRIED_SHOWN = 8
VERDICT_NOTES = {True: "The model confirms it.", False: "The model says no.", None: "The model is unsure."}

Stored = TypeVar("Stored", bound=StoredForm)


class EditorBody(RequestBody):
    """The editor's fields, as a rule or as a schedule."""

    text: str = ""
    rule: Rule | None = None
    schedule: Schedule | None = None
    replacing: tuple[FormKind, AnyId] | None = None
    """The rule or the schedule that is being changed."""

    def preview(self, context: RequestContext) -> RuleProposal:
        if (form := self.rule or self.schedule) is None:
            raise BadInput("give a rule or a schedule")
        return context.agent.rules.preview(form, self.text, replacing=self.replacing)


@dataclass(frozen=True, slots=True)
class EditorStart:
    """What the editor opens with."""

    form: RuleForm
    text: str = ""
    proposal: RuleProposal | None = None
    refusal: str | None = None
    """Why the sentence cannot fill the form in."""


@router.get("/rules")
def rules(context: Context) -> Response:
    agent = context.agent
    values = {"rules": agent.rules.all(), "schedules": agent.schedules.all()}
    return render(context, "rules/list.html", values | {"removed": agent.schedules.missing()})


@router.get("/rules/new")
@allow(Access.ADMIN)
def new_rule(context: Context, text: str = "", c: str = "", turn: Blank[int] = None) -> Response:
    """Opens the editor blank, from a sentence, or with the rule that a turn of conversation `c` proposed."""
    if c:
        return _editor(context, _start_from_turn(context, c, turn), None)
    return _editor(context, _start_from_text(context, text, Rule()), None)


@router.get("/rules/{rule_id}")
@allow(Access.ADMIN)
def edit_rule(context: Context, rule_id: Id, text: str = "") -> Response:
    stored = _find(context.agent.rules.all(), rule_id, "rule")
    return _editor(context, _start_from_text(context, text, stored.rule), stored)


@router.get("/schedules/{schedule_id}")
@allow(Access.ADMIN)
def edit_schedule(context: Context, schedule_id: Id, text: str = "") -> Response:
    stored = _find(context.agent.schedules.all(0), schedule_id, "schedule")
    return _editor(context, _start_from_text(context, text, stored.schedule), stored, "schedule")


@router.post("/rules/summary")
def summary(context: Context, body: EditorBody) -> Response:
    """Renders what the fields would do, or why they cannot be saved."""
    values: dict[str, object]
    try:
        values = {"proposal": body.preview(context)}
    except BadInput as error:
        values = {"proposal": None, "refusal": str(error)}
    return HTMLResponse(fragment(context, "rules/summary.html", values))


@router.post("/rules/trial")
def trial(context: Context, body: EditorBody) -> Response:
    """Renders what the fields would have matched in past footage."""
    if (rule := body.preview(context).rule) is None:
        raise BadInput("a schedule cannot be tried on past events")
    result = context.agent.rules.test(rule, TRIAL_DAYS)
    shown = result.event_ids[:NUM_TRIED_SHOWN]
    cards = cards_by_id(context.agent, shown)
    values = {
        "rule": rule,
        "trial": result,
        "num_shown": NUM_TRIED_SHOWN,
        "cards": [cards[key] for key in shown if key in cards],
        "notes": {key: _describe_verdict(result, key) for key in shown} if rule.condition else {},
    }
    return HTMLResponse(fragment(context, "rules/trial.html", values))


def _describe_verdict(result: RuleTestResult, event_id: int) -> str:
    if event_id in result.unchecked:
        return f"Not checked. {result.unchecked[event_id]}"
    return VERDICT_NOTES[result.verdicts[event_id]] if event_id in result.verdicts else "Not checked."


def _find(stored: Sequence[Stored], key: int, noun: str) -> Stored:
    if found := [each for each in stored if each.id == key]:
        return found[0]
    raise NotFound(f"there is no {noun} {key}")


def _start_from_text(context: RequestContext, text: str, otherwise: RuleForm) -> EditorStart:
    if not text.strip():
        return EditorStart(otherwise)
    try:
        proposal = context.agent.rules.propose(text)
    except BadInput as error:
        return EditorStart(otherwise, text, refusal=str(error))
    if proposal.form is None:
        return EditorStart(otherwise, text, proposal, proposal.reading.message)
    return EditorStart(proposal.form, text, proposal)


def _start_from_turn(context: RequestContext, conversation: str, turn_id: int | None) -> EditorStart:
    """Uses the form that Ask showed, because a model could read its sentence differently a second time."""
    for turn in context.agent.conversations.get(conversation, owner_of(context.caller)).turns:
        shown = turn.answer.proposal
        if turn.id == turn_id and shown and (form := shown.rule or shown.schedule):
            proposal = context.agent.rules.preview(form, shown.text)
            return EditorStart(form, shown.text, proposal.model_copy(update={"reading": turn.answer.reading}))
    raise NotFound("that answer proposed no rule")


def _editor(
    context: RequestContext, start: EditorStart, stored: StoredForm | None, noun: FormKind = "rule"
) -> Response:
    values = {
        "stored": stored,
        "noun": noun,
        "text": start.text,
        "proposal": start.proposal,
        "refusal": start.refusal,
        "kind": kind_of(start.form),
        "form": start.form.model_dump(mode="json"),
        "fields": {kind: sorted(names) for kind, names in FIELDS.items()},
        "options": filter_options(context.agent),
        "destinations": [(each.id, each.label) for each in context.agent.destinations.all()],
    }
    return render(context, "rules/editor.html", values)
