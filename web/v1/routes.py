"""`/v1/models` and `/v1/chat/completions`."""

import time
from typing import TypeVar

from fastapi import APIRouter, Response

from web.context import Context, RequestContext
from web.flows import Flow, Pieces
from web.guards.access import Access, GuardedRoute, allow
from web.v1.chats import Chats, Refusal, Seen, Ticket
from web.v1.pictures import PictureSource
from web.v1.replies import Envelope, Json, Refused, error_of, event
from web.v1.requests import Completion

routes = APIRouter(prefix="/v1", include_in_schema=False, route_class=GuardedRoute)

LEAST_PAUSE_S = 0.05
"""Between a stream's chunks. Each costs CPU that the model could use."""

T = TypeVar("T")


@routes.get("/models")
def list_served(context: Context) -> Json:
    return {"object": "list", "data": [_listed(name) for name in _granted(context.chats.models())]}


@routes.get("/models/{model:path}")
def get_served(context: Context, model: str) -> Json:
    if model not in _granted(context.chats.models()):
        raise Refused(Refusal(404, "there is no such model here", "model_not_found", "model"))
    return _listed(model)


@routes.post("/chat/completions")
@allow(Access.VIEWER)
def complete(context: Context, asked: Completion) -> Response:
    media_type = "text/event-stream" if asked.stream else "application/json"
    cut = event(error_of(Refusal(503, "the token was revoked, or Gatepost is stopping"))) * asked.stream
    return Flow(
        context, "chat completions", _answering(context, asked), media_type, holds_status=True, farewell=cut
    )


def _answering(context: RequestContext, asked: Completion) -> Pieces:
    chats, chat = context.chats, asked.as_chat(PictureSource(context.dashboard.picture_hosts))
    ticket = _granted(chats.begin(asked.model, chat))
    try:
        created = int(context.dashboard.clock().timestamp())
        envelope = Envelope(ticket.model, created, asked.logprobs, asked.stream_options.include_usage)
        yield from (_in_chunks if asked.stream else _at_once)(chats, ticket, envelope)
    finally:
        chats.end(ticket)


def _at_once(chats: Chats, ticket: Ticket, envelope: Envelope) -> Pieces:
    while (whole := _granted(chats.read(ticket, None)).whole) is None:
        yield b""
    yield envelope.whole(whole)


def _in_chunks(chats: Chats, ticket: Ticket, envelope: Envelope) -> Pieces:
    """Nothing is sent before the first token, so that a prompt that cannot be read still gets its status."""
    seen, opening = Seen(), envelope.chunk({"role": "assistant", "content": ""})
    while not isinstance(news := chats.read(ticket, seen), Refusal):
        seen = Seen(seen.chars + len(news.text), seen.scores + len(news.scores))
        chunk = envelope.chunk({"content": news.text}, news.scores) if news.text or news.scores else b""
        if news.whole:
            yield opening + chunk + envelope.ending(news.whole)
            return
        yield chunk and opening + chunk
        opening = b"" if chunk else opening
        time.sleep(LEAST_PAUSE_S)
    if opening:
        raise Refused(news)
    yield event(error_of(news))


def _granted(outcome: T | Refusal) -> T:
    if isinstance(outcome, Refusal):
        raise Refused(outcome)
    return outcome


def _listed(model: str) -> Json:
    return {"id": model, "object": "model", "created": 0, "owned_by": "gatepost"}
