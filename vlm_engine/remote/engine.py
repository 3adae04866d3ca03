"""Asks a remote model, and finds out by trial how its server wants to be asked."""

from __future__ import annotations

import io
import logging
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vlm_engine.answering.limits import check_request, checked_questions
from vlm_engine.chat import Chat, Turn
from vlm_engine.errors import ModelError
from vlm_engine.generation import Choice, Generation, Question
from vlm_engine.remote import choosing, quirks
from vlm_engine.remote.endpoint import Endpoint, Limits
from vlm_engine.remote.failures import Failure, Passing, Refusal, Unavailable
from vlm_engine.remote.reply import Reply, json_in
from vlm_engine.remote.request import body_of

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_REWORDINGS = 8
LONGEST_CAUSE = 300
SHORTEST_SECRET = 8
"""A shorter key is a placeholder such as "none", and taking that out of answers would garble them."""

log = logging.getLogger(__name__)


class Record:
    """What is remembered of a server. A subclass can keep it on disk, and refuse requests past a cap."""

    def __init__(self) -> None:
        self._quirks: frozenset[str] = frozenset()

    def quirks(self) -> frozenset[str]:
        return self._quirks

    def learn(self, quirk: str) -> None:
        self._quirks |= {quirk}

    def spend(self) -> None:
        """Called before each request that is sent, retries included. It may raise `ModelError`."""


class RemoteEngine:
    """A `Responder`. Its server keeps its own queue, so `priority` has no effect."""

    def __init__(
        self, endpoint: Endpoint, limits: Limits | None = None, record: Record | None = None
    ) -> None:
        self.model, self.url, self.may_see_pictures = endpoint.model, endpoint.url, endpoint.may_see_pictures
        self.record = record or Record()
        self.endpoint, self._limits = endpoint, limits or Limits()

    def chat(self, chat: Chat, *, priority: int = 0) -> Generation:
        with self._explained():
            return self._converse(chat)

    def generate(
        self,
        prompt: str,
        images: Sequence[Image] = (),
        max_tokens: int = 128,
        *,
        system: str | None = None,
        schema: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> Generation:
        return self.chat(Chat(_turns(prompt, _encoded(images), system), max_tokens, schema=schema))

    def choose(
        self,
        questions: Sequence[str | Question],
        images: Sequence[Image] = (),
        *,
        system: str | None = None,
        priority: int = 0,
    ) -> list[Choice]:
        """Each question is a request of its own."""
        asked, pictures = checked_questions(questions), _encoded(images)
        return [self.decide(question, pictures, system) for question in asked]

    def decide(
        self, question: Question, pictures: Sequence[bytes] = (), system: str | None = None
    ) -> choosing.RemoteChoice:
        """One question, about pictures that are encoded already."""
        turns = _turns(choosing.word(question), pictures, system)
        with self._explained():
            written = self._converse(Chat(turns, choosing.MAX_TOKENS, top_logprobs=choosing.NUM_RIVALS))
            choice = choosing.read_choice(question, written, self.model)
        if not written.scores and quirks.NO_LOGPROBS not in self.record.quirks():
            self._learn({quirks.IGNORES_LOGPROBS})
        return choice

    def _converse(self, chat: Chat) -> Generation:
        """A quirk is only a guess until a request that allows for it has been answered."""
        self._check(chat)
        deadline_s = time.monotonic() + self._limits.whole_s
        known, for_now = set(self.record.quirks()), set[str]()
        for _ in range(MOST_REWORDINGS + 1):
            body = body_of(chat, self.model, known)
            try:
                reply = self._send(body, deadline_s)
            except Refusal as refusal:
                if (quirk := quirks.lesson(refusal, body, known)) is None or quirk in known:
                    raise
                if quirks.is_about_one_schema(refusal):
                    log.warning("%s refuses one schema, which is put in the prompt instead", self.model)
                    for_now.add(quirk)
                known.add(quirk)
                continue
            written = reply.generation(chat)
            if quirk := _shortcoming(chat, reply, written, known):
                known.add(quirk)
                continue
            self._learn(known - for_now | ({quirks.THINKS} if reply.has_thought else set()))
            return self._tidied(chat, written)
        raise Failure(f"it took none of {MOST_REWORDINGS + 1} wordings of the request")

    def _check(self, chat: Chat) -> None:
        check_request((), chat.max_tokens)
        if not chat.turns:
            raise ModelError("A chat needs at least one message")
        if chat.pictures and not self.may_see_pictures:
            raise Failure("it is off this machine, and has not been allowed to see pictures")

    def _send(self, body: Mapping[str, Any], deadline_s: float) -> Reply:
        from vlm_engine.remote.transport import attempt  # Slow to import.

        limits, num_retries = self._limits, 0
        while True:
            self.record.spend()
            try:
                return attempt(self.endpoint, body, limits, deadline_s - time.monotonic())
            except Passing as failure:
                pause_s = max(failure.wait_s, limits.first_pause_s * 2**num_retries * random.uniform(0.75, 1))
                has_time = pause_s <= min(limits.longest_pause_s, deadline_s - time.monotonic())
                if not (failure.is_worth_retrying and has_time and num_retries < limits.retries):
                    raise
                log.info("%s. Trying again in %.1f s.", self._line(failure), pause_s)
            time.sleep(pause_s)
            num_retries += 1

    def _learn(self, known: set[str]) -> None:
        for quirk in sorted(known - self.record.quirks()):
            log.warning("%s at %s: %s", self.model, self.url, quirks.meaning(quirk))
            self.record.learn(quirk)

    def _tidied(self, chat: Chat, written: Generation) -> Generation:
        if chat.schema is not None:
            written = replace(written, text=json_in(written.text) or written.text)
        if len(self.endpoint.key or "") < SHORTEST_SECRET:
            return written
        hide = self.endpoint.without_key
        calls = tuple(replace(call, arguments=hide(call.arguments)) for call in written.tool_calls)
        return replace(written, text=hide(written.text), tool_calls=calls)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Passing as failure:
            raise Unavailable(self._line(failure), failure.wait_s) from None
        except Failure as failure:
            raise ModelError(self._line(failure)) from None

    def _line(self, failure: Failure) -> str:
        cause = self.endpoint.without_key(str(failure))[:LONGEST_CAUSE]
        return f"{self.model} at {self.url}: {''.join(c if c.isprintable() else ' ' for c in cause)}"


def _shortcoming(chat: Chat, reply: Reply, written: Generation, known: set[str]) -> str | None:
    """The quirk to allow for in another try, if this answer will not do."""
    if written.tool_calls:
        return None
    if reply.has_thought and written.finish == "length":
        if quirk := quirks.about_thinking(known):
            return quirk
        if not written.text:
            raise Failure("it spent all its tokens on thinking")
    if not reply.num_pieces:
        raise Failure("its answer is empty")
    if chat.schema is None or written.finish == "length" or json_in(written.text):
        return None
    if quirks.NO_SCHEMAS in known:
        raise Failure(f"it was asked for JSON, and said: {written.text}")
    return quirks.NO_SCHEMAS


def _turns(prompt: str, pictures: Sequence[bytes], system: str | None) -> tuple[Turn, ...]:
    return (*([Turn("system", system)] if system else []), Turn("user", prompt, tuple(pictures)))


def _encoded(images: Sequence[Image]) -> list[bytes]:
    check_request(images)
    pictures = []
    for image in images:
        try:
            image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=92)
        except OSError as error:
            raise ModelError(f"A picture cannot be read: {error}") from error
        pictures.append(file.getvalue())
    return pictures
