"""Runs the chats that other programs send to `/v1`."""

import io
import math
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from uuid import UUID, uuid4

from PIL import Image

from agent.inference.requests import ChatCursor, ChatHandle, ChatRefusal, ChatUpdate, Priority
from gatepost.errors import CommandError
from gatepost.planning.pool import ModelPool
from vlm_engine import BadRequest, Chat, Engine, EngineBusy, ModelError, PromptTooLong, Stream
from vlm_engine.images import SAFE_FORMATS, LazyImages
from vlm_engine.types import check_request

CHAT_PRIORITY = Priority.SCHEDULED + 10
"""After all of Gatepost's own work, since even a scheduled check can raise an alert."""
DEFAULT_NAME = "default"
MAX_QUEUED_IMAGE_BYTES = 64 * 10**6
WAIT_S = 0.25

MAX_IMAGE_SIDE = 2048
MAX_DECODED_PIXELS = 4096 * 4096
"""Only a JPEG can be decoded at a fraction of its size. A WebP of 36 bytes can take a gigabyte."""

_ONE_AT_A_TIME = threading.Lock()

# MERGED
# Takes other programs' chats, in the process that has the model.


class LocalChatService:
    def __init__(self, vlm: ModelPool) -> None:
        self._vlm = vlm
        self._streams: dict[UUID, Stream] = {}
        self._picture_bytes: dict[UUID, int] = {}
        self._lock = threading.Lock()

    def models(self) -> list[str] | ChatRefusal:
        try:
            return list(dict.fromkeys(map(_public_name, self._vlm.model_names())))
        except (ModelError, CommandError) as error:
            return _refusal(error)

    def begin(self, model: str, chat: Chat) -> ChatHandle | ChatRefusal:
        key, size = uuid4(), sum(map(len, chat.images))
        with self._lock:
            if sum(self._picture_bytes.values()) + size > MAX_QUEUED_IMAGE_BYTES:
                return ChatRefusal(
                    429, f"{MAX_QUEUED_IMAGE_BYTES // 10**6} MB of pictures are waiting already"
                )
            self._picture_bytes[key] = size
        try:
            if (open_engine := self._find(model)) is None:
                cause = f'there is no such model here: use "{DEFAULT_NAME}", or one from /v1/models'
                return ChatRefusal(404, cause, "model_not_found", "model")
            chat = shrink_images(chat)  # First, so that no model is loaded for a picture that is refused.
            engine = open_engine()
            self._streams[key] = engine.stream_chat(chat, priority=CHAT_PRIORITY)
            return ChatHandle(key, _public_name(engine.model))
        except (ModelError, CommandError) as error:
            return _refusal(error)
        finally:
            if key not in self._streams:
                self._forget(key)

    def read(self, ticket: ChatHandle, seen: ChatCursor | None) -> ChatUpdate | ChatRefusal:
        if (stream := self._streams.get(ticket.id)) is None:
            return ChatRefusal(503, "the engine was restarted before it had answered")
        if seen:
            stream.wait_for_text(seen.chars, WAIT_S)
        try:
            whole = stream.result() if stream.wait(0 if seen else WAIT_S) else None
        except ModelError as error:
            return _refusal(error)
        if seen is None:
            return ChatUpdate("", (), whole)
        return ChatUpdate(stream.text[seen.chars :], tuple(stream.scores[seen.scores :]), whole)

    def end(self, ticket: ChatHandle) -> None:
        if stream := self._streams.pop(ticket.id, None):
            stream.cancel()
        self._forget(ticket.id)

    def _forget(self, key: UUID) -> None:
        with self._lock:
            self._picture_bytes.pop(key, None)

    def _find(self, model: str) -> Callable[[], Engine] | None:
        """No other model is ever loaded for a guest. An alert may come to wait for the usual one's load."""
        usual, *large = map(_public_name, self._vlm.model_names())
        if model in (DEFAULT_NAME, usual):
            return self._usual
        return (lambda: self._vlm.engine_for(Priority.SCHEDULED, False)) if model in large else None

    def _usual(self) -> Engine:
        engine = self._vlm.engine(Priority.ALERT)
        engine.load(Priority.ALERT)
        return engine


def _public_name(model: str) -> str:
    """A folder's path is nobody else's business."""
    return Path(model).name if Path(model).is_absolute() else model


def _refusal(error: Exception) -> ChatRefusal:
    message = re.sub(r"(?<= )/(?:[^/\s]+/)+", "", str(error))  # As in `_public_name`.
    match error:
        case PromptTooLong():
            return ChatRefusal(400, message, "context_length_exceeded", "messages")
        case BadRequest():
            return ChatRefusal(400, message)
    return ChatRefusal(429 if isinstance(error, EngineBusy) else 503, message)


# MERGED
# Shrinks a guest's large pictures before the models' thread gets them, since alerts wait for that.


def shrink_images(chat: Chat) -> Chat:
    """The more pictures, the smaller each, so that together they have no more pixels than one may."""
    side = min(MAX_IMAGE_SIDE, math.isqrt(MAX_DECODED_PIXELS // max(len(chat.images), 1)))
    turns = (replace(turn, images=tuple(_light(each, side) for each in turn.images)) for turn in chat.turns)
    return replace(chat, turns=tuple(turns))


def _light(encoded: bytes, side: int) -> bytes:
    with _ONE_AT_A_TIME, LazyImages([encoded], SAFE_FORMATS)[0] as image:
        check_request([image])
        if image.width * image.height <= side**2:
            return encoded
        scale = side / max(image.size)
        image.draft("RGB", (int(image.width * scale), int(image.height * scale)))
        if image.width * image.height > MAX_DECODED_PIXELS:
            raise BadRequest("A picture of more than 4096 x 4096 pixels must be a JPEG")
        try:
            (small := image.convert("RGB")).thumbnail((side, side), Image.Resampling.BICUBIC)
        except (OSError, SyntaxError) as error:
            raise BadRequest(f"A picture cannot be read: {error}") from error
        small.save(jpeg := io.BytesIO(), "JPEG", quality=92)
        return jpeg.getvalue()
