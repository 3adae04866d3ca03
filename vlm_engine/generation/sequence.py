"""The state of one answer while it is decoded."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TypeVar

from llguidance import LLTokenizer

from vlm_engine.backends.base import Logits
from vlm_engine.backends.model import RuntimeModel
from vlm_engine.errors import ModelError
from vlm_engine.generation import request
from vlm_engine.generation.detokenizer import Detokenizer, IncrementalDetokenizer, OnText, StopChecker
from vlm_engine.generation.prefill import PrefillResult
from vlm_engine.generation.request import DecodeRequest
from vlm_engine.generation.sampling import GrammarMatcher, Sampler, score
from vlm_engine.moe.cache import ExpertCache
from vlm_engine.moe.stats import ExpertUse, Trace
from vlm_engine.scheduler import Steps, job_clock_s
from vlm_engine.types import Finish, Generation, TokenScore, ToolCall

T = TypeVar("T")

_BETWEEN_CALLS = request.CLOSER + request.OPENER
_MOST_TOKENS_BETWEEN = 24

# MERGED
# Measures one request's steps, and not the turns that others take between them.


class RequestMeter:
    def __init__(self, cache: ExpertCache | None, trace: Trace | None = None) -> None:
        if trace and not cache:
            raise ModelError("A trace shows streamed experts, and this model streams none")
        self._cache, self._trace = cache, trace
        self._zero_s, self._zero_use = 0.0, ExpertUse()

    def seconds(self) -> float:
        return job_clock_s() - self._zero_s

    def experts(self) -> ExpertUse | None:
        return self._cache.use - self._zero_use if self._cache else None

    def measure(self, steps: Steps[T]) -> Steps[T]:
        spent_s, used = 0.0, ExpertUse()
        with closing(steps):
            while True:
                self._zero_s = job_clock_s() - spent_s
                if self._cache:
                    self._zero_use, self._cache.trace = self._cache.use - used, self._trace
                try:
                    next(steps)
                except StopIteration as end:
                    result: T = end.value
                    return result
                finally:
                    if self._cache:
                        self._cache.trace = None
                spent_s, used = self.seconds(), self.experts() or used
                yield


class WallMeter(RequestMeter):
    """For a request in a batch, whose work is done in others' steps too. It counts no experts."""

    def __init__(self) -> None:
        super().__init__(None)
        self._began_s = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._began_s


# MERGED
# Writes answers, a token to a step: greedily, within a schema, or several in one batch.


class DecodeProgress:
    """One answer, as it is written."""

    def __init__(
        self,
        model: RuntimeModel,
        transcript: IncrementalDetokenizer,
        meter: RequestMeter,
        prompt_tokens: int,
        max_tokens: int,
    ) -> None:
        self._ends_answer, self._transcript, self._meter = (
            model.prompt_encoder.is_end_token,
            transcript,
            meter,
        )
        self._prompt_tokens = prompt_tokens
        self.room = min(max_tokens, (model.context_tokens or prompt_tokens + max_tokens) - prompt_tokens)
        self.finish: Finish | None = None
        self._times_s: list[float] = []
        self._prompt_experts: ExpertUse | None = None

    def take(self, token: int) -> bool:
        """Returns whether it wants another."""
        if not self._times_s:
            self._prompt_experts = self._meter.experts()
        self._times_s.append(self._meter.seconds())
        if self._ends_answer(token):
            self.finish = "stop"
        else:
            self._transcript.add(token)
            self.finish = "length" if len(self._transcript.tokens) >= self.room else None
        return self.finish is None

    def result(self, encoded_s: float, cached_tokens: int, kv_bytes: int) -> Generation:
        first_s, *later_s = self._times_s
        before, after = self._prompt_experts, self._meter.experts()
        return Generation(
            text=self._transcript.finish(),
            tokens=self._transcript.tokens,
            prompt_tokens=self._prompt_tokens,
            prefill_tps=(self._prompt_tokens - cached_tokens) / (first_s - encoded_s),
            decode_tps=len(later_s) / (later_s[-1] - first_s) if later_s else 0.0,
            total_s=self._meter.seconds(),
            kv_bytes=kv_bytes,
            cached_tokens=cached_tokens,
            finish=self.finish or "length",
            experts=after - before if after and before else None,
            prompt_experts=before,
            first_token_s=first_s,
        )


def write_from(tokens: Iterator[int], answer: DecodeProgress) -> Steps[None]:
    for token in tokens:
        if not answer.take(token):
            return
        yield


def write_greedily(model: RuntimeModel, read: PrefillResult, answer: DecodeProgress) -> Steps[None]:
    if answer.take(first := int(read.logits.argmax())):
        yield
        with closing(model.backend.greedy(read.context, first)) as tokens:
            yield from write_from(tokens, answer)


def write_within(
    constraint: GrammarMatcher, model: RuntimeModel, read: PrefillResult, answer: DecodeProgress
) -> Steps[None]:
    batch, logits = model.backend.batch([read.context]), read.logits
    while answer.take(token := constraint.pick(logits)) and not constraint.is_complete:
        yield
        [logits] = batch.advance([[token]])
    batch.close()
    if constraint.is_complete:
        answer.finish = "stop"


def write_together(
    model: RuntimeModel, reads: Sequence[PrefillResult], answers: Sequence[DecodeProgress]
) -> Steps[list[int]]:
    """Returns the bytes of each one's context. The batch is made anew whenever an answer ends."""
    contexts = [read.context for read in reads]
    tokens = [int(read.logits.argmax()) for read in reads]
    going = [row for row, answer in enumerate(answers) if answer.take(tokens[row])]
    while going:
        batch, rows = model.backend.batch([contexts[row] for row in going]), going
        while len(going) == len(rows):
            yield
            for row, logits in zip(rows, batch.advance([[tokens[row]] for row in rows]), strict=True):
                tokens[row] = int(logits.argmax())
            going = [row for row in rows if answers[row].take(tokens[row])]
        for row, context in zip(rows, batch.close(), strict=True):
            contexts[row] = context
    return [context.nbytes for context in contexts]


# MERGED
# One chat's next turn, a token at a time: words up to a stop string, JSON, or calls to tools.


@dataclass(frozen=True)
class Kit:
    """What all of a model's replies share."""

    model: RuntimeModel
    speller: Detokenizer
    vocabulary: Callable[[], LLTokenizer]


@dataclass(frozen=True)
class OutputSink:
    on_text: OnText
    scores: list[TokenScore]


class ChatSequence:
    """Words are left free. Once the model has opened a call, it is held to a valid one."""

    def __init__(
        self, kit: Kit, script: DecodeRequest, prompt_tokens: int, meter: RequestMeter, listener: OutputSink
    ) -> None:
        self._kit, self._script, self._chat, self._listener = kit, script, script.chat, listener
        self._sample, self._text = Sampler(self._chat.sampling), ""
        self._stopper = StopChecker(self._chat.stop)
        self._watcher = StopChecker([request.OPENER] * (bool(self._chat.tools) and not script.grammar))
        is_raw = bool(
            script.grammar or script.message.lead
        )  # What goes on from a lead keeps its first space.
        self._transcript = IncrementalDetokenizer(kit.speller, self._hear, is_data=is_raw, trims=False)
        self.answer = DecodeProgress(kit.model, self._transcript, meter, prompt_tokens, self._chat.max_tokens)
        self._constraint = GrammarMatcher(kit.vocabulary(), script.grammar) if script.grammar else None
        self._calls: list[ToolCall] = []
        self._forced: list[int] = []
        self._since: int | None = None
        """Where the present call, or the pause after one, began among the tokens. None before any."""
        if self._chat.must_call:
            self._open_call()

    def take(self, logits: Logits) -> int | None:
        """The token for the model to read next, or None at the end."""
        token, count = self._pick(logits), len(self._transcript.tokens)
        self.answer.take(token)
        if len(self._transcript.tokens) > count:
            if (num_rivals := self._chat.top_logprobs) is not None:
                self._listener.scores.append(score(logits, token, num_rivals, self._bytes_of))
            if self._is_whole():
                self.answer.finish = "stop"
        return None if self.answer.finish else token

    def result(self, encoded_s: float, cached_tokens: int, kv_bytes: int) -> Generation:
        written = self.answer.result(encoded_s, cached_tokens, kv_bytes)
        self._tell(self._stopper.add(self._watcher.finish()) + self._stopper.finish())
        scores = tuple(self._listener.scores)
        return replace(written, text=self._text, tool_calls=tuple(self._calls), scores=scores)

    def _pick(self, logits: Logits) -> int:
        if self._chat.tools and self._script.grammar and self._since is None and not self._transcript.tokens:
            # JSON cannot begin as a call does, so the likeliest first token decides between them.
            start = self._kit.speller.spell([int(logits.argmax())]).strip()
            if start and request.OPENER.startswith(start):
                self._forced = self._kit.model.prompt_encoder.tokenizer.encode(
                    request.OPENER, add_special_tokens=False
                )
                self._open_call(len(self._forced))
        if self._forced:
            return self._forced.pop(0)
        return self._constraint.pick(logits, self._sample) if self._constraint else self._sample(logits)

    def _is_whole(self) -> bool:
        is_complete, tokens = self._constraint and self._constraint.is_complete, self._transcript.tokens
        if self._since is None:
            if self._watcher.found and not self._stopper.found:
                self._open_call()
            return bool(self._stopper.found or is_complete)
        if is_complete:
            self._calls.append(request.read_call(self._kit.speller.spell(tokens[self._since :])))
            self._constraint, self._since = None, len(tokens)
            return len(self._calls) >= self._chat.max_tool_calls
        if self._constraint:
            return False
        pause = "".join(self._kit.speller.spell(tokens[self._since :]).split())
        if pause.startswith(_BETWEEN_CALLS):
            self._open_call()
            return False
        return not _BETWEEN_CALLS.startswith(pause) or len(tokens) - self._since > _MOST_TOKENS_BETWEEN

    def _open_call(self, tokens_ahead: int = 0) -> None:
        assert self._script.call_grammar
        self._constraint = GrammarMatcher(self._kit.vocabulary(), self._script.call_grammar)
        self._since = len(self._transcript.tokens) + tokens_ahead

    def _hear(self, piece: str) -> None:
        if self._since is None:
            self._tell(self._stopper.add(self._watcher.add(piece)))

    def _tell(self, piece: str) -> None:
        if piece:
            self._text += piece
            self._listener.on_text(piece)

    def _bytes_of(self, token: int) -> bytes:
        vocabulary = self._kit.vocabulary()
        return vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""
