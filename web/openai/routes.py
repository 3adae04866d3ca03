"""`/v1/models` and `/v1/chat/completions`."""

import base64
import time
from collections.abc import Collection
from typing import TypeVar

import httpx2
from fastapi import APIRouter, Response

from agent.errors import BadInput
from agent.inference.requests import ChatCursor, ChatHandle, ChatRefusal, ChatService
from common.text import MB
from web.api.common import BoundedStream, Chunks
from web.context import Context, RequestContext
from web.middleware.auth import Access, AuthenticatedRoute, allow
from web.middleware.limits import JSON_LIMIT
from web.openai.protocol import (
    ChatCompletionEncoder,
    ChatCompletionRequest,
    ChatRejected,
    JsonObject,
    error_body,
    sse_event,
)

router = APIRouter(prefix="/v1", include_in_schema=False, route_class=AuthenticatedRoute)

FETCH_TIMEOUT_S = 10.0
MIN_CHUNK_INTERVAL_S = 0.05
"""The pause between a stream's chunks. Each chunk costs CPU that the model could use."""

T = TypeVar("T")


class ImageLoader:
    """Loads one request's images, from data URLs or from the hosts that the owner has listed.

    All the fetched images share one limit on size and time.
    """

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts, self._remaining_bytes = hosts, JSON_LIMIT.max_bytes
        self._deadline_s = time.monotonic() + FETCH_TIMEOUT_S

    def __call__(self, url: str) -> bytes:
        if url[:5].lower() != "data:":
            try:
                return self._fetch(httpx2.URL(url))
            except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
                raise BadInput(f"a picture could not be fetched ({type(error).__name__})") from error
        head, _, body = url.partition(",")
        try:
            if head.lower().endswith(";base64"):
                return base64.b64decode("".join(body.split()), validate=True)
        except ValueError as error:
            raise BadInput(f"a picture's base64 is damaged: {error}") from error
        raise BadInput("a picture's data URL must be in base64")

    def _fetch(self, url: httpx2.URL) -> bytes:
        port = url.port or (443 if url.scheme == "https" else 80)
        if url.scheme not in ("http", "https") or f"{url.host}:{port}" not in self._hosts:
            raise BadInput("send a picture as a data URL, or list its HOST:PORT in the setting picture_hosts")
        body, headers = bytearray(), {"Accept-Encoding": "identity"}
        with httpx2.stream("GET", url, headers=headers, timeout=FETCH_TIMEOUT_S, trust_env=False) as response:
            if response.status_code != httpx2.codes.OK:  # A redirect could lead to any host.
                raise BadInput(f"{url.host} answered {response.status_code} for a picture")
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > self._remaining_bytes or time.monotonic() > self._deadline_s:
                    limits = f"{JSON_LIMIT.max_bytes // MB} MB and {FETCH_TIMEOUT_S:.0f} s"
                    raise BadInput(f"a request's fetched pictures may take at most {limits}")
        self._remaining_bytes -= len(body)
        return bytes(body)


@router.get("/models")
def list_models(context: Context) -> JsonObject:
    return {"object": "list", "data": [_model_object(name) for name in _or_raise(context.chats.models())]}


@router.get("/models/{model:path}")
def retrieve_model(context: Context, model: str) -> JsonObject:
    if model not in _or_raise(context.chats.models()):
        raise ChatRejected(ChatRefusal(404, "there is no such model here", "model_not_found", "model"))
    return _model_object(model)


@router.post("/chat/completions")
@allow(Access.VIEWER)
def create_chat_completion(context: Context, body: ChatCompletionRequest) -> Response:
    media_type = "text/event-stream" if body.stream else "application/json"
    aborted = sse_event(error_body(ChatRefusal(503, "the token was revoked, or Gatepost is stopping")))
    return BoundedStream(
        context,
        "chat completions",
        _generate(context, body),
        media_type,
        delay_status=True,
        on_abort=aborted if body.stream else b"",
    )


def _generate(context: RequestContext, body: ChatCompletionRequest) -> Chunks:
    chats, chat = context.chats, body.as_chat(ImageLoader(context.dashboard.settings.picture_hosts()))
    handle = _or_raise(chats.begin(body.model, chat))
    try:
        created = int(context.dashboard.clock().timestamp())
        encoder = ChatCompletionEncoder(
            handle.model, created, body.logprobs, body.stream_options.include_usage
        )
        yield from (_stream if body.stream else _complete)(chats, handle, encoder)
    finally:
        chats.end(handle)


def _complete(chats: ChatService, handle: ChatHandle, encoder: ChatCompletionEncoder) -> Chunks:
    while (result := _or_raise(chats.read(handle, None)).result) is None:
        yield b""
    yield encoder.completion(result)


def _stream(chats: ChatService, handle: ChatHandle, encoder: ChatCompletionEncoder) -> Chunks:
    """Yields the chunks. Nothing is sent before the first token, so a bad prompt gets an error status."""
    cursor, role_chunk = ChatCursor(), encoder.chunk({"role": "assistant", "content": ""})
    while not isinstance(update := chats.read(handle, cursor), ChatRefusal):
        cursor = ChatCursor(cursor.chars + len(update.text), cursor.scores + len(update.scores))
        chunk = (
            encoder.chunk({"content": update.text}, update.scores) if update.text or update.scores else b""
        )
        if update.result:
            yield role_chunk + chunk + encoder.last_chunks(update.result)
            return
        if chunk:
            chunk, role_chunk = role_chunk + chunk, b""
        yield chunk
        time.sleep(MIN_CHUNK_INTERVAL_S)
    if role_chunk:
        raise ChatRejected(update)
    yield sse_event(error_body(update))


def _or_raise(outcome: T | ChatRefusal) -> T:
    if isinstance(outcome, ChatRefusal):
        raise ChatRejected(outcome)
    return outcome


def _model_object(model: str) -> JsonObject:
    return {"id": model, "object": "model", "created": 0, "owned_by": "gatepost"}
