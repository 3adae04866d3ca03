"""Routes for asking questions, and for the conversations that keep their answers."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Self

from fastapi import Path, Query, Response
from pydantic import Field, model_validator

from agent.ask.answerer import AskProgress
from agent.ask.conversations import conversation_key
from agent.ask.schemas import Answer, Conversation, ConversationSummary, EvidencePage
from agent.ask.service import AskOptions
from agent.auth.schemas import Principal
from agent.query.question import Question
from agent.schemas import Result
from web.api.common import (
    NDJSON,
    AnyId,
    BoundedStream,
    Chunks,
    Id,
    Limit,
    OkResponse,
    RequestBody,
    json_line,
    response_types,
    with_error_line,
)
from web.context import Context, RequestContext
from web.middleware.auth import Access, allow, api_router

router = api_router("Asking")

MAX_ID_CHARS = 200
ConversationId = Annotated[str, Path(min_length=1, max_length=MAX_ID_CHARS)]


class AskBody(RequestBody):
    text: str | None = None
    question: Question | None = Field(None, description="A whole form, instead of `text`.")
    conversation: Annotated[str, Field(min_length=1, max_length=MAX_ID_CHARS)] | None = None
    about: AnyId | None = Field(None, description="The event that it is about.")
    chart: bool = Field(False, description="Whether a count comes with figures, by hour or day.")

    @model_validator(mode="after")
    def _require_one(self) -> Self:
        if (self.text is None) == (self.question is None):
            raise ValueError("send either text or question")
        return self


class ConversationsResponse(Result):
    conversations: list[ConversationSummary]


class _Cancelled(Exception):
    """The client no longer waits for the answer."""


@router.post("/ask", response_model=Answer)
@allow(Access.VIEWER)
def ask(context: Context, question: AskBody) -> Response:
    def encode(update: AskProgress | Answer) -> bytes:
        return update.model_dump_json().encode() if isinstance(update, Answer) else b""

    return BoundedStream(
        context, "questions", stream_answer(context, question, encode), "application/json", delay_status=True
    )


@router.post("/ask/stream", response_class=Response, responses=response_types(NDJSON))
@allow(Access.VIEWER)
def ask_as_stream(context: Context, question: AskBody) -> Response:
    """Answers in lines of `{"step": {"window", "looks"}}`, and then `{"answer": Answer}` or `{"error"}`."""

    def encode(update: AskProgress | Answer) -> bytes:
        return json_line({"answer" if isinstance(update, Answer) else "step": update.model_dump(mode="json")})

    return BoundedStream(
        context, "questions", with_error_line(stream_answer(context, question, encode)), NDJSON
    )


@router.get("/conversations")
def list_conversations(context: Context) -> ConversationsResponse:
    """Lists the caller's own conversations, newest first."""
    return ConversationsResponse(conversations=context.agent.conversations.all(owner_of(context.caller)))


@router.get("/conversations/{conversation:path}")
def get_conversation(context: Context, conversation: ConversationId) -> Conversation:
    return context.agent.conversations.get(conversation, owner_of(context.caller))


@router.delete("/conversations/{conversation:path}")
@allow(Access.VIEWER)
def delete_conversation(context: Context, conversation: ConversationId) -> OkResponse:
    context.agent.conversations.delete(conversation, owner_of(context.caller))
    return OkResponse()


@router.get("/turns/{turn_id}/evidence")
def list_evidence(
    context: Context, turn_id: Id, offset: Annotated[int, Query(ge=0, le=10**9)] = 0, limit: Limit = 24
) -> EvidencePage:
    """Pages through all the events that a stored answer is based on."""
    return context.agent.conversations.evidence(turn_id, owner_of(context.caller), offset, limit)


def owner_of(caller: Principal) -> str:
    """Returns whose conversations a caller sees: a user's, on any device, or a token's."""
    return f"user {caller.user_id}" if caller.user_id else f"token {caller.token_id}"


def stream_answer(
    context: RequestContext, question: AskBody, encode: Callable[[AskProgress | Answer], bytes]
) -> Chunks:
    """Answers a question on a thread, and yields its encoded progress and answer.

    Closing the generator cancels the question at its next step. Each caller has separate conversations.
    """
    caller, steps, is_closed = context.caller, queue.SimpleQueue[AskProgress | None](), threading.Event()
    conversation = question.conversation and conversation_key(question.conversation, owner_of(caller))
    asked = question.question or question.text or ""

    def on_step(step: AskProgress) -> None:
        if is_closed.is_set():
            raise _Cancelled
        steps.put(step)

    options = AskOptions(question.about, caller.is_admin, question.chart, on_step)
    with ThreadPoolExecutor(1, "question") as thread:
        answer = thread.submit(context.agent.ask, asked, conversation=conversation, options=options)
        answer.add_done_callback(lambda _: steps.put(None))
        try:
            while True:
                try:
                    if (step := steps.get(timeout=1)) is None:
                        break
                    yield encode(step)
                except queue.Empty:
                    yield b""
            yield encode(answer.result())
        finally:
            is_closed.set()
