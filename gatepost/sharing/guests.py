"""Takes other programs' chats, in the process that has the model."""

import re
import threading
from collections.abc import Callable
from pathlib import Path
from uuid import UUID, uuid4

from agent.jobs.executor import Priority
from gatepost.errors import CommandError
from gatepost.sharing.pictures import lightened
from gatepost.sizing.vlm import PlannedVlm
from vlm_engine import BadRequest, Chat, Engine, EngineBusy, ModelError, PromptTooLong, Stream
from web.v1.chats import News, Refusal, Seen, Ticket

GUEST = Priority.SCHEDULED + 10
"""After all of Gatepost's own work, since even a scheduled check can raise an alert."""
DEFAULT_NAME = "default"
MOST_PICTURE_BYTES = 64 * 10**6
WAIT_S = 0.25


class Guests:
    def __init__(self, vlm: PlannedVlm) -> None:
        self._vlm = vlm
        self._streams: dict[UUID, Stream] = {}
        self._picture_bytes: dict[UUID, int] = {}
        self._lock = threading.Lock()

    def models(self) -> list[str] | Refusal:
        try:
            return list(dict.fromkeys(map(_public_name, self._vlm.offered())))
        except (ModelError, CommandError) as error:
            return _refusal(error)

    def begin(self, model: str, chat: Chat) -> Ticket | Refusal:
        key, size = uuid4(), sum(map(len, chat.pictures))
        with self._lock:
            if sum(self._picture_bytes.values()) + size > MOST_PICTURE_BYTES:
                return Refusal(429, f"{MOST_PICTURE_BYTES // 10**6} MB of pictures are waiting already")
            self._picture_bytes[key] = size
        try:
            if (open_engine := self._find(model)) is None:
                cause = f'there is no such model here: use "{DEFAULT_NAME}", or one from /v1/models'
                return Refusal(404, cause, "model_not_found", "model")
            chat = lightened(chat)  # First, so that no model is loaded for a picture that is refused.
            engine = open_engine()
            self._streams[key] = engine.stream_chat(chat, priority=GUEST)
            return Ticket(key, _public_name(engine.model))
        except (ModelError, CommandError) as error:
            return _refusal(error)
        finally:
            if key not in self._streams:
                self._forget(key)

    def read(self, ticket: Ticket, seen: Seen | None) -> News | Refusal:
        if (stream := self._streams.get(ticket.id)) is None:
            return Refusal(503, "the engine was restarted before it had answered")
        if seen:
            stream.wait_for_text(seen.chars, WAIT_S)
        try:
            whole = stream.result() if stream.wait(0 if seen else WAIT_S) else None
        except ModelError as error:
            return _refusal(error)
        if seen is None:
            return News("", (), whole)
        return News(stream.text[seen.chars :], tuple(stream.scores[seen.scores :]), whole)

    def end(self, ticket: Ticket) -> None:
        if stream := self._streams.pop(ticket.id, None):
            stream.cancel()
        self._forget(ticket.id)

    def _forget(self, key: UUID) -> None:
        with self._lock:
            self._picture_bytes.pop(key, None)

    def _find(self, model: str) -> Callable[[], Engine] | None:
        """No other model is ever loaded for a guest. An alert may come to wait for the usual one's load."""
        usual, *large = map(_public_name, self._vlm.offered())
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


def _refusal(error: Exception) -> Refusal:
    message = re.sub(r"(?<= )/(?:[^/\s]+/)+", "", str(error))  # As in `_public_name`.
    match error:
        case PromptTooLong():
            return Refusal(400, message, "context_length_exceeded", "messages")
        case BadRequest():
            return Refusal(400, message)
    return Refusal(429 if isinstance(error, EngineBusy) else 503, message)
