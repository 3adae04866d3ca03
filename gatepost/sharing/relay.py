"""Passes other programs' chats from the server to the engine's process."""

import logging
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from gatepost.serving.engine import EngineWork
from gatepost.serving.supervisor import CallFailed, Supervisor
from gatepost.sharing.guests import Guests
from vlm_engine import Chat
from web.v1.chats import News, Refusal, Seen, Ticket

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

log = logging.getLogger(__name__)


class RelayedGuests:
    def __init__(self, process: Supervisor[EngineWork]) -> None:
        self._process = process

    def models(self) -> list[str] | Refusal:
        return self._call(Guests.models)

    def begin(self, model: str, chat: Chat) -> Ticket | Refusal:
        return self._call(Guests.begin, model, chat)

    def read(self, ticket: Ticket, seen: Seen | None) -> News | Refusal:
        return self._call(Guests.read, ticket, seen)

    def end(self, ticket: Ticket) -> None:
        if refusal := self._call(Guests.end, ticket):
            log.debug("There is nothing left to cancel: %s", refusal.message)

    def _call(self, method: Callable[[Guests, *Arguments], T], *arguments: *Arguments) -> T | Refusal:
        try:
            outcome: T = self._process.call(EngineWork.for_guests, method, arguments)
        except CallFailed as error:
            return Refusal(503, str(error))
        return outcome
