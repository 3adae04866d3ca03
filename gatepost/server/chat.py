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
from common.text import format_size
from gatepost.errors import CommandError
from gatepost.planning.pool import ModelPool
from vlm_engine import BadRequest, Chat, Engine, EngineBusy, ModelError, PromptTooLong, Stream
from vlm_engine.images import SAFE_FORMATS, LazyImages
from vlm_engine.types import check_request

CHAT_PRIORITY = Priority.SCHEDULED + 10
"""After all of Gatepost's own work, since even a scheduled check can raise an alert."""
DEFAULT_NAME = "default"
MAX_QUEUED_IMAGE_BYTES = 64 * 10**6
POLL_TIMEOUT_S = 0.25

MAX_IMAGE_SIDE = 2048
MAX_DECODED_PIXELS = 4096 * 4096
"""Only a JPEG can be decoded at a fraction of its size. A WebP of 36 bytes can take a gigabyte."""

_DECODE_LOCK = threading.Lock()


class LocalChatService:
    """A `ChatService` on this process's models."""

    def __init__(self, vlm: ModelPool) -> None:
        self._vlm = vlm
        self._streams: dict[UUID, Stream] = {}
        self._image_bytes: dict[UUID, int] = {}
        self._lock = threading.Lock()

    def models(self) -> list[str] | ChatRefusal:
        try:
            return list(dict.fromkeys(map(_public_name, self._vlm.model_names())))
        except (ModelError, CommandError) as error:
            return _refusal(error)

    def begin(self, model: str, chat: Chat) -> ChatHandle | ChatRefusal:
        key, size = uuid4(), sum(map(len, chat.images))
        with self._lock:
            if sum(self._image_bytes.values()) + size > MAX_QUEUED_IMAGE_BYTES:
                return ChatRefusal(
                    429, f"{format_size(MAX_QUEUED_IMAGE_BYTES)} of pictures are waiting already"
                )
            self._image_bytes[key] = size
        try:
            if (open_engine := self._find_engine(model)) is None:
                cause = f'there is no such model here: use "{DEFAULT_NAME}", or one from /v1/models'
                return ChatRefusal(404, cause, "model_not_found", "model")
            chat = shrink_images(chat)  # First, so that no model is loaded for an image that is refused.
            engine = open_engine()
            self._streams[key] = engine.stream_chat(chat, priority=CHAT_PRIORITY)
            return ChatHandle(key, _public_name(engine.model))
        except (ModelError, CommandError) as error:
            return _refusal(error)
        finally:
            if key not in self._streams:
                self._forget(key)

    def read(self, handle: ChatHandle, cursor: ChatCursor | None) -> ChatUpdate | ChatRefusal:
        if (stream := self._streams.get(handle.id)) is None:
            return ChatRefusal(503, "the engine was restarted before it had answered")
        if cursor:
            stream.wait_for_text(cursor.chars, POLL_TIMEOUT_S)
        try:
            result = stream.result() if stream.wait(0 if cursor else POLL_TIMEOUT_S) else None
        except ModelError as error:
            return _refusal(error)
        if cursor is None:
            return ChatUpdate("", (), result)
        return ChatUpdate(stream.text[cursor.chars :], tuple(stream.scores[cursor.scores :]), result)

    def end(self, handle: ChatHandle) -> None:
        if stream := self._streams.pop(handle.id, None):
            stream.cancel()
        self._forget(handle.id)

    def _forget(self, key: UUID) -> None:
        with self._lock:
            self._image_bytes.pop(key, None)

    def _find_engine(self, model: str) -> Callable[[], Engine] | None:
        """Returns a function that gives the named model. A client can use only the planned models."""
        main, *large = map(_public_name, self._vlm.model_names())
        if model in (DEFAULT_NAME, main):
            return self._load_main
        return (lambda: self._vlm.engine_for(Priority.SCHEDULED, False)) if model in large else None

    def _load_main(self) -> Engine:
        """Loads the main model at the priority of an alert, because one may have to wait for this load."""
        engine = self._vlm.engine(Priority.ALERT)
        engine.load(Priority.ALERT)
        return engine


def _public_name(model: str) -> str:
    """Returns a model's name without the path of its folder, which clients must not learn."""
    return Path(model).name if Path(model).is_absolute() else model


def _refusal(error: Exception) -> ChatRefusal:
    message = re.sub(r"(?<= )/(?:[^/\s]+/)+", "", str(error))  # Removes folders, as `_public_name` does.
    match error:
        case PromptTooLong():
            return ChatRefusal(400, message, "context_length_exceeded", "messages")
        case BadRequest():
            return ChatRefusal(400, message)
    return ChatRefusal(429 if isinstance(error, EngineBusy) else 503, message)


def shrink_images(chat: Chat) -> Chat:
    """Shrinks a chat's images so that together they have at most `MAX_DECODED_PIXELS`.

    It runs on the caller's thread, because alerts would have to wait for it on the engine's.
    """
    side = min(MAX_IMAGE_SIDE, math.isqrt(MAX_DECODED_PIXELS // max(len(chat.images), 1)))
    turns = (replace(turn, images=tuple(_shrink(each, side) for each in turn.images)) for turn in chat.turns)
    return replace(chat, turns=tuple(turns))


def _shrink(encoded: bytes, side: int) -> bytes:
    with _DECODE_LOCK, LazyImages([encoded], SAFE_FORMATS)[0] as image:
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
