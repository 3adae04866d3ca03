"""The Ask page, and answers as parts of a page."""

import re

from fastapi import Response

from agent.ask.manner import Step
from agent.results import Answer
from web.api.footage.asking import Question, answering
from web.context import Context
from web.flows import NDJSON, Flow, json_line, with_error_line
from web.guards.access import Access, allow, page_routes
from web.pages.cards import cards_of_matches
from web.pages.rendering import fragment, render

routes = page_routes()

_LISTING = re.compile(r"#\d+ |(?:Events|Confirmed|Possible|The latest \d+ (?:possible )?events):")


@routes.get("/ask")
def ask_page(context: Context) -> Response:
    return render(context, "ask.html", {})


@routes.post("/ask")
@allow(Access.VIEWER)
def ask_for_page(context: Context, question: Question) -> Response:
    """Lines of `{"html"}`, each of which replaces the last."""

    def spell(news: Step | Answer) -> bytes:
        if isinstance(news, Step):
            return json_line({"html": fragment(context, "parts/step.html", {"step": news})})
        shown = [each for each in news.evidence if each.event_id != question.about]
        values = {"answer": news, "lines": prose_of(news), "cards": cards_of_matches(context.agent, shown)}
        return json_line({"html": fragment(context, "parts/answer.html", values), "is_last": True})

    return Flow(context, "questions", with_error_line(answering(context, question, spell)), NDJSON)


def prose_of(answer: Answer) -> list[str]:
    """Without its list of events, which are shown as cards."""
    first, *rest = answer.answer.splitlines() or [""]
    return [first, *(line for line in rest if not (answer.evidence and _LISTING.match(line)))]
