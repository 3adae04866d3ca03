"""The page of rules and schedules, which shows what a sentence would do before it is saved."""

from fastapi import Response

from agent.alerts.rule import DAY_NAMES
from agent.errors import BadInput
from web.context import Context, RequestContext
from web.guards.access import page_routes
from web.pages.cards import cards_by_id
from web.pages.rendering import render

routes = page_routes()

TRIAL_DAYS = 7
NUM_TRIED_SHOWN = 8


@routes.get("/rules")
def rules(context: Context, text: str = "", trial: bool = False) -> Response:
    agent = context.agent
    values = {"rules": agent.rules.all(), "schedules": agent.schedules.all(), "day_names": DAY_NAMES}
    proposed: dict[str, object] = {"text": text, "proposal": None, "fault": None, "trial": None}
    if text.strip() and context.caller.is_admin:
        proposed |= _proposed(context, text, wants_trial=trial)
    return render(context, "settings/rules.html", values | proposed)


def _proposed(context: RequestContext, text: str, *, wants_trial: bool) -> dict[str, object]:
    """A rule with a worded condition is tried only when asked, since that takes the model a while."""
    try:
        proposal = context.agent.rules.propose(text)
    except BadInput as error:
        return {"fault": str(error)}
    if not (rule := proposal.rule) or rule.trigger != "sighting" or (rule.condition and not wants_trial):
        return {"proposal": proposal}
    trial = context.agent.rules.try_out(rule, TRIAL_DAYS)
    cards = cards_by_id(context.agent, trial.event_ids[:NUM_TRIED_SHOWN])
    return {"proposal": proposal, "trial": trial, "cards": [*cards.values()]}
