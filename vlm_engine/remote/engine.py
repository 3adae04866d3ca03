"""Runs requests on a remote model, and learns by trial what its server accepts."""

from __future__ import annotations

import io
import logging
import math
import random
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

from vlm_engine.errors import ModelError
from vlm_engine.reasoning import REASONING_TAGS
from vlm_engine.remote import protocol
from vlm_engine.remote.endpoint import (
    AttemptError,
    Endpoint,
    RequestLimits,
    RequestRejected,
    RetryableError,
    Unavailable,
)
from vlm_engine.remote.protocol import ResponseParser, build_body, extract_json
from vlm_engine.types import (
    Chat,
    Choice,
    Generation,
    Question,
    TokenScore,
    Turn,
    check_request,
    validate_questions,
)

if TYPE_CHECKING:
    from PIL.Image import Image


log = logging.getLogger(__name__)

MAX_CHOICE_TOKENS = 8
"""Enough for "**Answer:** B"."""
TOP_LOGPROBS = 5
"""Some hosted models allow no more."""
MIN_COVERAGE = 0.2
"""With less, the odds between the options are noise, and could dismiss an alert."""
NO_CHOICE = "it chose none of the answers"
TEXT_ANSWER_PROBABILITY = 0.9
"""The probability given to an answer that comes only as a word."""
_NO_SOMETHING = re.compile(r"\W*(?:answer\W*)?no +(?!(?:there|it|he|she|they)\b)\w", re.IGNORECASE)
"""Such as "No image was provided", which must not dismiss an alert."""

MAX_QUIRK_RETRIES = 8
MAX_ERROR_CHARS = 300
MIN_SECRET_CHARS = 8
"""A shorter key is a placeholder such as "none", and taking that out of answers would garble them."""

# MERGED
# Words a closed question, and reads its answer from a server's logprobs, or failing those from its words.


@dataclass(frozen=True)
class RemoteChoice(Choice):
    model: str = ""
    is_graded: bool = True
    """False if it was read from the words alone, so that its probabilities are nominal."""


def choice_prompt(question: Question) -> str:
    """As the built-in engine does, but for the start of the answer, which few servers let a client write."""
    if not question.options:
        return f"{question.text}\nGive a very brief answer."
    listed = "".join(f"\n{letter}. {option}" for option, letter in _labels(question).items())
    return f"{question.text}{listed}\nAnswer with the letter."


def read_choice(question: Question, written: Generation, model: str) -> RemoteChoice:
    labels = _labels(question)
    if not question.options and _NO_SOMETHING.match(written.text):
        raise AttemptError(f"{NO_CHOICE}, and said: {written.text}")
    if place := _first_word(written.scores):
        beliefs, coverage = _beliefs(labels, place)
        if coverage >= MIN_COVERAGE:
            odds = {option: belief / sum(beliefs.values()) for option, belief in beliefs.items()}
            return RemoteChoice(max(odds, key=odds.__getitem__), odds, coverage, model)
    if (stated := _stated(labels, written.text)) is None:
        raise AttemptError(f"{NO_CHOICE}, and said: {written.text}")
    odds = {
        option: TEXT_ANSWER_PROBABILITY
        if option == stated
        else (1 - TEXT_ANSWER_PROBABILITY) / (len(labels) - 1)
        for option in labels
    }
    return RemoteChoice(stated, odds, 1.0, model, is_graded=False)


def _labels(question: Question) -> dict[str, str]:
    return dict(zip(question.options, ascii_uppercase, strict=False)) or {"yes": "yes", "no": "no"}


def _bare(score: TokenScore) -> str:
    return re.sub(r"^\W+|\W+$", "", score.token_bytes.decode(errors="replace"))


def _first_word(scores: Sequence[TokenScore]) -> TokenScore | None:
    """Past any thought, markup or "Answer:"."""
    spelled = b"".join(score.token_bytes for score in scores)
    closers = [closer.encode() for closer in REASONING_TAGS.values() if closer.encode() in spelled]
    to_skip = max((spelled.rindex(closer) + len(closer) for closer in closers), default=0)
    for score in scores:
        if to_skip <= 0 and _bare(score).lower() not in ("", "answer"):
            return score
        to_skip -= len(score.token_bytes)
    return None


def _beliefs(labels: dict[str, str], place: TokenScore) -> tuple[dict[str, float], float]:
    is_listed = any(rival.token_bytes == place.token_bytes for rival in place.top_logprobs)
    listed = [(_bare(s), math.exp(s.logprob)) for s in (*place.top_logprobs, *([] if is_listed else [place]))]
    found = {
        option: sum(belief for text, belief in listed if text in (label, label.capitalize(), label.upper()))
        for option, label in labels.items()
    }
    # An option that is not listed has no more than the least that is, and no more than is left over.
    beliefs = [belief for _, belief in listed]
    unlisted = max(min(*beliefs, (1 - sum(beliefs)) / (len(labels) - 1)), 1e-9)
    return {option: belief or unlisted for option, belief in found.items()}, min(sum(found.values()), 1.0)


def _stated(labels: dict[str, str], text: str) -> str | None:
    text = re.sub(r"^\W*(?:(?:the )?answer(?: is)?\W*)?", "", text, flags=re.IGNORECASE)
    for option in sorted(labels, key=len, reverse=True):
        if re.match(rf"{re.escape(option)}\b", text, re.IGNORECASE):
            return option
    # "A man is waving" is no vote for A.
    return next((option for option, label in labels.items() if re.match(rf"{label}\b(?! \w)", text)), None)


# MERGED
# Asks a remote model, and finds out by trial how its server wants to be asked.


class ServerState:
    """What is remembered of a server. A subclass can keep it on disk, and refuse requests past a cap."""

    def __init__(self) -> None:
        self._quirks: frozenset[str] = frozenset()

    def quirks(self) -> frozenset[str]:
        return self._quirks

    def add_quirk(self, quirk: str) -> None:
        self._quirks |= {quirk}

    def count_request(self) -> None:
        """Called before each request that is sent, retries included. It may raise `ModelError`."""


class RemoteEngine:
    """A `Responder`. Its server keeps its own queue, so `priority` has no effect."""

    def __init__(
        self, endpoint: Endpoint, limits: RequestLimits | None = None, record: ServerState | None = None
    ) -> None:
        self.model, self.url, self.may_see_pictures = endpoint.model, endpoint.url, endpoint.may_see_pictures
        self.record = record or ServerState()
        self.endpoint, self._limits = endpoint, limits or RequestLimits()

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
        asked, pictures = validate_questions(questions), _encoded(images)
        return [self.decide(question, pictures, system) for question in asked]

    def decide(
        self, question: Question, pictures: Sequence[bytes] = (), system: str | None = None
    ) -> RemoteChoice:
        """One question, about pictures that are encoded already."""
        turns = _turns(choice_prompt(question), pictures, system)
        with self._explained():
            written = self._converse(Chat(turns, MAX_CHOICE_TOKENS, top_logprobs=TOP_LOGPROBS))
            choice = read_choice(question, written, self.model)
        if not written.scores and protocol.NO_LOGPROBS not in self.record.quirks():
            self._learn({protocol.IGNORES_LOGPROBS})
        return choice

    def _converse(self, chat: Chat) -> Generation:
        """A quirk is only a guess until a request that allows for it has been answered."""
        self._check(chat)
        deadline_s = time.monotonic() + self._limits.total_s
        known, for_now = set(self.record.quirks()), set[str]()
        for _ in range(MAX_QUIRK_RETRIES + 1):
            body = build_body(chat, self.model, known)
            try:
                reply = self._send(body, deadline_s)
            except RequestRejected as refusal:
                if (quirk := protocol.guess_quirk(refusal, body, known)) is None or quirk in known:
                    raise
                if protocol.is_about_one_schema(refusal):
                    log.warning("%s refuses one schema, which is put in the prompt instead", self.model)
                    for_now.add(quirk)
                known.add(quirk)
                continue
            written = reply.generation(chat)
            if quirk := _shortcoming(chat, reply, written, known):
                known.add(quirk)
                continue
            self._learn(known - for_now | ({protocol.THINKS} if reply.has_reasoning else set()))
            return self._tidied(chat, written)
        raise AttemptError(f"it took none of {MAX_QUIRK_RETRIES + 1} wordings of the request")

    def _check(self, chat: Chat) -> None:
        check_request((), chat.max_tokens)
        if not chat.turns:
            raise ModelError("A chat needs at least one message")
        if chat.images and not self.may_see_pictures:
            raise AttemptError("it is off this machine, and has not been allowed to see pictures")

    def _send(self, body: Mapping[str, Any], deadline_s: float) -> ResponseParser:
        from vlm_engine.remote.transport import send_request  # Slow to import.

        limits, num_retries = self._limits, 0
        while True:
            self.record.count_request()
            try:
                return send_request(self.endpoint, body, limits, deadline_s - time.monotonic())
            except RetryableError as failure:
                pause_s = max(failure.wait_s, limits.first_pause_s * 2**num_retries * random.uniform(0.75, 1))
                has_time = pause_s <= min(limits.max_pause_s, deadline_s - time.monotonic())
                if not (failure.is_worth_retrying and has_time and num_retries < limits.retries):
                    raise
                log.info("%s. Trying again in %.1f s.", self._line(failure), pause_s)
            time.sleep(pause_s)
            num_retries += 1

    def _learn(self, known: set[str]) -> None:
        for quirk in sorted(known - self.record.quirks()):
            log.warning("%s at %s: %s", self.model, self.url, protocol.describe_quirk(quirk))
            self.record.add_quirk(quirk)

    def _tidied(self, chat: Chat, written: Generation) -> Generation:
        if chat.schema is not None:
            written = replace(written, text=extract_json(written.text) or written.text)
        if len(self.endpoint.key or "") < MIN_SECRET_CHARS:
            return written
        hide = self.endpoint.redact_key
        calls = tuple(replace(call, arguments=hide(call.arguments)) for call in written.tool_calls)
        return replace(written, text=hide(written.text), tool_calls=calls)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RetryableError as failure:
            raise Unavailable(self._line(failure), failure.wait_s) from None
        except AttemptError as failure:
            raise ModelError(self._line(failure)) from None

    def _line(self, failure: AttemptError) -> str:
        cause = self.endpoint.redact_key(str(failure))[:MAX_ERROR_CHARS]
        return f"{self.model} at {self.url}: {''.join(c if c.isprintable() else ' ' for c in cause)}"


def _shortcoming(chat: Chat, reply: ResponseParser, written: Generation, known: set[str]) -> str | None:
    """The quirk to allow for in another try, if this answer will not do."""
    if written.tool_calls:
        return None
    if reply.has_reasoning and written.finish == "length":
        if quirk := protocol.next_thinking_quirk(known):
            return quirk
        if not written.text:
            raise AttemptError("it spent all its tokens on thinking")
    if not reply.num_chunks:
        raise AttemptError("its answer is empty")
    if chat.schema is None or written.finish == "length" or extract_json(written.text):
        return None
    if protocol.NO_SCHEMAS in known:
        raise AttemptError(f"it was asked for JSON, and said: {written.text}")
    return protocol.NO_SCHEMAS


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
