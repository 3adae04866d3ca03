"""`/v1/models` and `/v1/chat/completions`."""

import base64
import binascii
import time
from collections.abc import Collection
from typing import TypeVar

import httpx
from fastapi import APIRouter, Response

from agent.errors import BadInput
from agent.inference.requests import ChatCursor, ChatHandle, ChatRefusal, ChatService
from web.api.common import BoundedStream, Chunks
from web.context import Context, RequestContext
from web.middleware.auth import Access, AuthenticatedRoute, allow
from web.middleware.limits import JSON_LIMIT, MB
from web.openai.protocol import (
    ChatCompletionEncoder,
    ChatCompletionRequest,
    ChatRejected,
    JsonObject,
    error_body,
    sse_event,
)

FETCH_TIMEOUT_S = 10.0

router = APIRouter(prefix="/v1", include_in_schema=False, route_class=AuthenticatedRoute)

MIN_CHUNK_INTERVAL_S = 0.05
"""Between a stream's chunks. Each costs CPU that the model could use."""

T = TypeVar("T")

# MERGED
# Gets a request's pictures. An address is fetched only from a host that the owner has listed.


class ImageLoader:
    """For one request, whose fetched pictures have one limit on their size and time."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts, self._room = hosts, JSON_LIMIT.max_bytes
        self._deadline_s = time.monotonic() + FETCH_TIMEOUT_S

    def __call__(self, url: str) -> bytes:
        if url[:5].lower() != "data:":
            try:
                return self._fetch(httpx.URL(url))
            except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
                raise BadInput(f"a picture could not be fetched ({type(error).__name__})") from error
        head, _, body = url.partition(",")
        try:
            if head.lower().endswith(";base64"):
                return base64.b64decode("".join(body.split()), validate=True)
        except (binascii.Error, ValueError) as error:
            raise BadInput(f"a picture's base64 is damaged: {error}") from error
        raise BadInput("a picture's data URL must be in base64")

    def _fetch(self, url: httpx.URL) -> bytes:
        port = url.port or (443 if url.scheme == "https" else 80)
        if url.scheme not in ("http", "https") or f"{url.host}:{port}" not in self._hosts:
            raise BadInput("send a picture as a data URL, or list its HOST:PORT in GATEPOST_PICTURE_HOSTS")
        body, plain = bytearray(), {"Accept-Encoding": "identity"}
        with httpx.stream("GET", url, headers=plain, timeout=FETCH_TIMEOUT_S, trust_env=False) as answer:
            if answer.status_code != httpx.codes.OK:  # A redirect could lead to any host.
                raise BadInput(f"{url.host} answered {answer.status_code} for a picture")
            for piece in answer.iter_raw():
                body += piece
                if len(body) > self._room or time.monotonic() > self._deadline_s:
                    limits = f"{JSON_LIMIT.max_bytes // MB} MB and {FETCH_TIMEOUT_S:.0f} s"
                    raise BadInput(f"a request's fetched pictures may take at most {limits}")
        self._room -= len(body)
        return bytes(body)


@router.get("/models")
def list_served(context: Context) -> JsonObject:
    return {"object": "list", "data": [_listed(name) for name in _granted(context.chats.models())]}


@router.get("/models/{model:path}")
def get_served(context: Context, model: str) -> JsonObject:
    if model not in _granted(context.chats.models()):
        raise ChatRejected(ChatRefusal(404, "there is no such model here", "model_not_found", "model"))
    return _listed(model)


@router.post("/chat/completions")
@allow(Access.VIEWER)
def complete(context: Context, asked: ChatCompletionRequest) -> Response:
    media_type = "text/event-stream" if asked.stream else "application/json"
    cut = (
        sse_event(error_body(ChatRefusal(503, "the token was revoked, or Gatepost is stopping")))
        * asked.stream
    )
    return BoundedStream(
        context, "chat completions", _answering(context, asked), media_type, holds_status=True, farewell=cut
    )


def _answering(context: RequestContext, asked: ChatCompletionRequest) -> Chunks:
    chats, chat = context.chats, asked.as_chat(ImageLoader(context.dashboard.settings.picture_hosts()))
    ticket = _granted(chats.begin(asked.model, chat))
    try:
        created = int(context.dashboard.clock().timestamp())
        envelope = ChatCompletionEncoder(
            ticket.model, created, asked.logprobs, asked.stream_options.include_usage
        )
        yield from (_in_chunks if asked.stream else _at_once)(chats, ticket, envelope)
    finally:
        chats.end(ticket)


def _at_once(chats: ChatService, ticket: ChatHandle, envelope: ChatCompletionEncoder) -> Chunks:
    while (whole := _granted(chats.read(ticket, None)).result) is None:
        yield b""
    yield envelope.whole(whole)


def _in_chunks(chats: ChatService, ticket: ChatHandle, envelope: ChatCompletionEncoder) -> Chunks:
    """Nothing is sent before the first token, so that a prompt that cannot be read still gets its status."""
    seen, opening = ChatCursor(), envelope.chunk({"role": "assistant", "content": ""})
    while not isinstance(news := chats.read(ticket, seen), ChatRefusal):
        seen = ChatCursor(seen.chars + len(news.text), seen.scores + len(news.scores))
        chunk = envelope.chunk({"content": news.text}, news.scores) if news.text or news.scores else b""
        if news.result:
            yield opening + chunk + envelope.ending(news.result)
            return
        yield chunk and opening + chunk
        opening = b"" if chunk else opening
        time.sleep(MIN_CHUNK_INTERVAL_S)
    if opening:
        raise ChatRejected(news)
    yield sse_event(error_body(news))


def _granted(outcome: T | ChatRefusal) -> T:
    if isinstance(outcome, ChatRefusal):
        raise ChatRejected(outcome)
    return outcome


def _listed(model: str) -> JsonObject:
    return {"id": model, "object": "model", "created": 0, "owned_by": "gatepost"}
