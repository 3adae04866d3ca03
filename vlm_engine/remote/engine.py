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
from vlm_engine.retry import TemporaryError, call_with_retries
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
"""If the options have less probability than this in all, their odds are noise and could dismiss an alert."""
NO_CHOICE = "it chose none of the answers"
TEXT_ANSWER_PROBABILITY = 0.9
"""The probability given to an answer that comes without logprobs."""
_NO_SOMETHING = re.compile(r"\W*(?:answer\W*)?no +(?!(?:there|it|he|she|they)\b)\w", re.IGNORECASE)
"""Matches a reply such as "No image was provided", which is not the answer "no"."""

MAX_QUIRK_RETRIES = 8
MAX_ERROR_CHARS = 300
MIN_SECRET_CHARS = 8
"""A shorter key is a placeholder such as "none". Redacting that would garble answers."""


@dataclass(frozen=True)
class RemoteChoice(Choice):
    """A remote model's answer to a question."""

    model: str = ""
    is_graded: bool = True
    """False if the server gave no usable logprobs, so the probabilities are nominal."""


def choice_prompt(question: Question) -> str:
    """Words a question as the built-in engine does, but with no answer prefix, which few servers allow."""
    if not question.options:
        return f"{question.text}\nGive a very brief answer."
    listed = "".join(f"\n{letter}. {option}" for option, letter in _labels(question).items())
    return f"{question.text}{listed}\nAnswer with the letter."


def read_choice(question: Question, generation: Generation, model: str) -> RemoteChoice:
    """Reads the answer to a question from the logprobs, or failing that from the text."""
    labels = _labels(question)
    if not question.options and _NO_SOMETHING.match(generation.text):
        raise AttemptError(f"{NO_CHOICE}, and said: {generation.text}")
    if score := _first_word(generation.scores):
        probabilities, coverage = _option_probabilities(labels, score)
        if coverage >= MIN_COVERAGE:
            total = sum(probabilities.values())
            odds = {option: probability / total for option, probability in probabilities.items()}
            return RemoteChoice(max(odds, key=odds.__getitem__), odds, coverage, model)
    if (answer := _answer_in_text(labels, generation.text)) is None:
        raise AttemptError(f"{NO_CHOICE}, and said: {generation.text}")
    other = (1 - TEXT_ANSWER_PROBABILITY) / (len(labels) - 1)
    odds = {option: TEXT_ANSWER_PROBABILITY if option == answer else other for option in labels}
    return RemoteChoice(answer, odds, 1.0, model, is_graded=False)


def _labels(question: Question) -> dict[str, str]:
    return dict(zip(question.options, ascii_uppercase, strict=False)) or {"yes": "yes", "no": "no"}


def _token_word(score: TokenScore) -> str:
    return re.sub(r"^\W+|\W+$", "", score.token_bytes.decode(errors="replace"))


def _first_word(scores: Sequence[TokenScore]) -> TokenScore | None:
    """Returns the first token after any reasoning, markup or "Answer:"."""
    text = b"".join(score.token_bytes for score in scores)
    end_tags = [tag.encode() for tag in REASONING_TAGS.values() if tag.encode() in text]
    to_skip = max((text.rindex(tag) + len(tag) for tag in end_tags), default=0)
    for score in scores:
        if to_skip <= 0 and _token_word(score).lower() not in ("", "answer"):
            return score
        to_skip -= len(score.token_bytes)
    return None


def _option_probabilities(labels: dict[str, str], score: TokenScore) -> tuple[dict[str, float], float]:
    """Returns each option's probability at one token, and the sum of those that the server listed."""
    tokens = list(score.top_logprobs)
    if all(token.token_bytes != score.token_bytes for token in tokens):
        tokens.append(score)
    listed = [(_token_word(token), math.exp(token.logprob)) for token in tokens]
    found = {
        option: sum(
            probability for text, probability in listed if text in (label, label.capitalize(), label.upper())
        )
        for option, label in labels.items()
    }
    # An unlisted option is no likelier than the least likely listed token, or than what is left over.
    probabilities = [probability for _, probability in listed]
    unlisted = max(min(*probabilities, (1 - sum(probabilities)) / (len(labels) - 1)), 1e-9)
    coverage = min(sum(found.values()), 1.0)
    return {option: probability or unlisted for option, probability in found.items()}, coverage


def _answer_in_text(labels: dict[str, str], text: str) -> str | None:
    text = re.sub(r"^\W*(?:(?:the )?answer(?: is)?\W*)?", "", text, flags=re.IGNORECASE)
    for option in sorted(labels, key=len, reverse=True):
        if re.match(rf"{re.escape(option)}\b", text, re.IGNORECASE):
            return option
    # "A man is waving" does not mean option A.
    return next((option for option, label in labels.items() if re.match(rf"{label}\b(?! \w)", text)), None)


class ServerState:
    """What is known about a server. A subclass can store it on disk, and enforce a cap on requests."""

    def __init__(self) -> None:
        self._quirks: frozenset[str] = frozenset()

    def quirks(self) -> frozenset[str]:
        return self._quirks

    def add_quirk(self, quirk: str) -> None:
        self._quirks |= {quirk}

    def count_request(self) -> None:
        """Called before each request that is sent, retries included. It may raise `ModelError`."""


class RemoteEngine:
    """A `Responder` that calls a remote server. The server has its own queue, so `priority` has no effect."""

    def __init__(
        self, endpoint: Endpoint, limits: RequestLimits | None = None, state: ServerState | None = None
    ) -> None:
        self.model, self.url, self.may_see_pictures = endpoint.model, endpoint.url, endpoint.may_see_pictures
        self.state = state or ServerState()
        self.endpoint, self._limits = endpoint, limits or RequestLimits()

    def chat(self, chat: Chat, *, priority: int = 0) -> Generation:
        with self._as_model_error():
            return self._complete(chat)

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
        return self.chat(Chat(_turns(prompt, _encode_jpegs(images), system), max_tokens, schema=schema))

    def choose(
        self,
        questions: Sequence[str | Question],
        images: Sequence[Image] = (),
        *,
        system: str | None = None,
        priority: int = 0,
    ) -> list[Choice]:
        """Answers each question in a separate request."""
        validated, jpegs = validate_questions(questions), _encode_jpegs(images)
        return [self.decide(question, jpegs, system) for question in validated]

    def decide(
        self, question: Question, images: Sequence[bytes] = (), system: str | None = None
    ) -> RemoteChoice:
        """Answers one question about images that are already encoded."""
        turns = _turns(choice_prompt(question), images, system)
        with self._as_model_error():
            generation = self._complete(Chat(turns, MAX_CHOICE_TOKENS, top_logprobs=TOP_LOGPROBS))
            choice = read_choice(question, generation, self.model)
        if not generation.scores and protocol.NO_LOGPROBS not in self.state.quirks():
            self._remember({protocol.IGNORES_LOGPROBS})
        return choice

    def _complete(self, chat: Chat) -> Generation:
        """Sends a chat, and resends it with guessed quirks until it works. Only then are they remembered."""
        self._validate(chat)
        deadline_s = time.monotonic() + self._limits.total_s
        quirks, temporary = set(self.state.quirks()), set[str]()
        for _ in range(MAX_QUIRK_RETRIES + 1):
            body = build_body(chat, self.model, quirks)
            try:
                response = self._send(body, deadline_s)
            except RequestRejected as error:
                if (quirk := protocol.guess_quirk(error, body, quirks)) is None or quirk in quirks:
                    raise
                if protocol.is_about_one_schema(error):
                    log.warning("%s refuses one schema, which is put in the prompt instead", self.model)
                    temporary.add(quirk)
                quirks.add(quirk)
                continue
            generation = response.generation(chat)
            if quirk := _quirk_from_response(chat, response, generation, quirks):
                quirks.add(quirk)
                continue
            self._remember(quirks - temporary | ({protocol.THINKS} if response.has_reasoning else set()))
            return self._cleaned(chat, generation)
        raise AttemptError(f"it accepted none of {MAX_QUIRK_RETRIES + 1} forms of the request")

    def _validate(self, chat: Chat) -> None:
        check_request((), chat.max_tokens)
        if not chat.turns:
            raise ModelError("A chat needs at least one message")
        if chat.images and not self.may_see_pictures:
            raise AttemptError("it is off this machine, and has not been allowed to see pictures")

    def _send(self, body: Mapping[str, Any], deadline_s: float) -> ResponseParser:
        from vlm_engine.remote.transport import send_request  # Slow to import.

        limits = self._limits

        def attempt() -> ResponseParser:
            self.state.count_request()
            return send_request(self.endpoint, body, limits, deadline_s - time.monotonic())

        def log_retry(error: TemporaryError, pause_s: float) -> None:
            log.info("%s. Trying again in %.1f s.", self._describe(error), pause_s)

        pauses_s = [limits.first_pause_s * 2**n * random.uniform(0.75, 1) for n in range(limits.retries)]
        return call_with_retries(
            attempt, pauses_s, log_retry, max_pause_s=limits.max_pause_s, deadline_s=deadline_s
        )

    def _remember(self, quirks: set[str]) -> None:
        for quirk in sorted(quirks - self.state.quirks()):
            log.warning("%s at %s: %s", self.model, self.url, protocol.describe_quirk(quirk))
            self.state.add_quirk(quirk)

    def _cleaned(self, chat: Chat, generation: Generation) -> Generation:
        """Extracts the JSON if a schema was given, and redacts the API key."""
        if chat.schema is not None:
            generation = replace(generation, text=extract_json(generation.text) or generation.text)
        if len(self.endpoint.key or "") < MIN_SECRET_CHARS:
            return generation
        redact = self.endpoint.redact_key
        calls = tuple(replace(call, arguments=redact(call.arguments)) for call in generation.tool_calls)
        return replace(generation, text=redact(generation.text), tool_calls=calls)

    @contextmanager
    def _as_model_error(self) -> Iterator[None]:
        try:
            yield
        except RetryableError as error:
            raise Unavailable(self._describe(error), error.wait_s) from None
        except AttemptError as error:
            raise ModelError(self._describe(error)) from None

    def _describe(self, error: Exception) -> str:
        cause = self.endpoint.redact_key(str(error))[:MAX_ERROR_CHARS]
        return f"{self.model} at {self.url}: {''.join(c if c.isprintable() else ' ' for c in cause)}"


def _quirk_from_response(
    chat: Chat, response: ResponseParser, generation: Generation, quirks: set[str]
) -> str | None:
    """Returns the quirk to try next if this response is unusable, or None if it is usable."""
    if generation.tool_calls:
        return None
    if response.has_reasoning and generation.finish == "length":
        if quirk := protocol.next_thinking_quirk(quirks):
            return quirk
        if not generation.text:
            raise AttemptError("it spent all its tokens on thinking")
    if not response.num_chunks:
        raise AttemptError("its answer is empty")
    if chat.schema is None or generation.finish == "length" or extract_json(generation.text):
        return None
    if protocol.NO_SCHEMAS in quirks:
        raise AttemptError(f"it was asked for JSON, and said: {generation.text}")
    return protocol.NO_SCHEMAS


def _turns(prompt: str, images: Sequence[bytes], system: str | None) -> tuple[Turn, ...]:
    return (*([Turn("system", system)] if system else []), Turn("user", prompt, tuple(images)))


def _encode_jpegs(images: Sequence[Image]) -> list[bytes]:
    check_request(images)
    jpegs = []
    for image in images:
        try:
            image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=92)
        except OSError as error:
            raise ModelError(f"A picture cannot be read: {error}") from error
        jpegs.append(file.getvalue())
    return jpegs
