"""The Ask page: a conversation, its answers as they come, and all the events behind an answer."""

import secrets
from datetime import timedelta
from typing import Annotated

from fastapi import Query, Response

from agent.ask.answerer import AskProgress
from agent.ask.schemas import Answer, ConversationSummary
from agent.errors import NotFound
from web.api.ask import AskBody, owner_of, stream_answer
from web.api.common import NDJSON, BoundedStream, json_line, with_error_line
from web.context import Context, RequestContext
from web.middleware.auth import Access, allow, page_router
from web.pages.filter_options import filter_options
from web.pages.rendering import cards_of_matches, fragment, render

router = page_router()

PAGE_SIZE = 48
RESUME_WITHIN = timedelta(hours=12)
"""The page opens on the last conversation, unless that is so old that a new question would not follow it."""

ConversationId = Annotated[str, Query(max_length=200)]


@router.get("/ask")
def ask_page(context: Context, c: ConversationId = "") -> Response:
    conversations, owner = context.agent.conversations, owner_of(context.caller)
    earlier, new_id = conversations.all(owner), secrets.token_hex(6)
    current = c or _recent_id(context, earlier) or secrets.token_hex(6)
    try:
        turns = conversations.get(current, owner).turns
    except NotFound:  # Nothing has been asked in it yet.
        turns = []
    values = {
        "conversation": current,
        "new_id": new_id,
        "earlier": earlier,
        "turns": [(turn, _answer_values(context, turn.answer, current)) for turn in turns],
        "options": filter_options(context.agent),
    }
    return render(context, "ask/conversation.html", values)


@router.post("/ask")
@allow(Access.VIEWER)
def ask_for_page(context: Context, question: AskBody) -> Response:
    """Answers a question in lines of `{"html"}`, each of which replaces the previous one."""

    def encode(update: AskProgress | Answer) -> bytes:
        if isinstance(update, AskProgress):
            return json_line({"html": fragment(context, "ask/step.html", {"step": update})})
        values = _answer_values(context, update, question.conversation, question.about)
        return json_line({"html": fragment(context, "ask/answer.html", values), "is_last": True})

    return BoundedStream(
        context, "questions", with_error_line(stream_answer(context, question, encode)), NDJSON
    )


@router.get("/ask/evidence")
def evidence(
    context: Context,
    turn: Annotated[int, Query(ge=0, lt=2**63)],
    c: ConversationId,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Response:
    conversations, owner = context.agent.conversations, owner_of(context.caller)
    if not (found := [each for each in conversations.get(c, owner).turns if each.id == turn]):
        raise NotFound("that answer is not in this conversation")
    page = conversations.evidence(turn, owner, offset, PAGE_SIZE)
    values = {
        "turn": found[0],
        "conversation": c,
        "page": page,
        "previous_offset": max(offset - PAGE_SIZE, 0) if offset else None,
        "cards": cards_of_matches(context.agent, page.evidence),
    }
    return render(context, "ask/evidence.html", values)


def _recent_id(context: RequestContext, earlier: list[ConversationSummary]) -> str | None:
    return earlier[0].id if earlier and context.now() - earlier[0].updated < RESUME_WITHIN else None


def _answer_values(
    context: RequestContext, answer: Answer, conversation: str | None, about: int | None = None
) -> dict[str, object]:
    shown = [each for each in answer.evidence if each.event_id != about]
    return {"answer": answer, "conversation": conversation, "cards": cards_of_matches(context.agent, shown)}
