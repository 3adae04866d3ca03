"""The state of one answer while it is decoded: its tokens, its text, its timing, and when it ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from vlm_engine.backends.base import KVCache, Logits, RuntimeModel, Speculation, check_finite
from vlm_engine.errors import ModelError
from vlm_engine.generation.detokenizer import Detokenizer, IncrementalDetokenizer, StopChecker
from vlm_engine.generation.prefill import PrefillResult
from vlm_engine.generation.request import TOOL_END_TAG, TOOL_START_TAG, DecodeRequest, parse_tool_call
from vlm_engine.generation.sampling import GrammarMatcher, Sampler, score_token
from vlm_engine.moe.cache import ExpertCache
from vlm_engine.moe.stats import ExpertUse, Trace
from vlm_engine.scheduler import Steps, job_clock_s
from vlm_engine.types import Finish, Generation, TokenScore, ToolCall

T = TypeVar("T")

_BETWEEN_CALLS = TOOL_END_TAG + TOOL_START_TAG
_MAX_TOKENS_BETWEEN_CALLS = 24


@dataclass(frozen=True)
class OutputSink:
    """Where a streamed answer goes while it is decoded."""

    on_text: Callable[[str], None]
    scores: list[TokenScore] = field(default_factory=list)


class Sequence:
    """One answer, from its prefilled prompt to its last token."""

    def __init__(
        self,
        model: RuntimeModel,
        output: OutputProcessor,
        meter: RequestMeter,
        *,
        prompt_tokens: int,
        prefill_start_s: float,
    ) -> None:
        self.meter = meter
        self.max_tokens = answer_limit(model, prompt_tokens, output.request)
        self.is_greedy = output.request.is_greedy
        self.cache: KVCache | None = None
        self.prompt_logits: Logits | None = None
        """The logits for its first token. A speculating sequence has none."""
        self.last_token = 0
        """The token that the model is to be given next."""
        self.is_ahead = False
        """Whether the backend may already have started on the token after `last_token`."""
        self.error: Exception | None = None
        self._model, self._output = model, output
        self._speculation: Speculation | None = None
        self._finish: Finish | None = None if self.max_tokens else "length"
        self._prompt_tokens, self._cached_tokens = prompt_tokens, 0
        self._prefill_start_s = prefill_start_s
        self._token_times_s: list[float] = []
        self._prompt_experts: ExpertUse | None = None

    @property
    def is_finished(self) -> bool:
        return self._finish is not None or self.error is not None

    @property
    def is_speculating(self) -> bool:
        return self._speculation is not None

    def start(self, prefill: PrefillResult) -> None:
        """Takes over a prefilled prompt, and samples the first token unless none is wanted."""
        self.cache, self.prompt_logits = prefill.cache, prefill.logits
        self._cached_tokens = prefill.cached_tokens
        if not self.is_finished:
            self.sample(prefill.logits)

    def start_speculating(self, speculation: Speculation) -> None:
        """Takes every token from a drafter, which prefills the prompt for the first one."""
        self._speculation = speculation
        self.append_speculated()

    def sample(self, logits: Logits) -> None:
        """Chooses the next token, and appends it."""
        self._append(self._output.choose(check_finite(logits)), logits)

    def append_greedy(self, *, may_look_ahead: bool) -> None:
        """Runs the model on this sequence alone, and appends the most likely token."""
        assert self.cache
        self.is_ahead = may_look_ahead and len(self._output.tokens) + 1 < self.max_tokens
        self._append(self._model.backend.decode_greedy(self.cache, self.last_token, look_ahead=self.is_ahead))

    def append_speculated(self) -> None:
        assert self._speculation
        if (token := self._speculation.next_token()) is None:
            self._finish = "length"
        else:
            self._append(token)

    def _append(self, token: int, logits: Logits | None = None) -> None:
        """Adds a token, and finishes the sequence if that was the last."""
        if not self._token_times_s:
            self._prompt_experts = self.meter.expert_use()
        self._token_times_s.append(self.meter.seconds())
        self.last_token = token
        if self._model.prompt_encoder.is_end_token(token) or self._output.add(token, logits):
            self._finish = "stop"
        elif len(self._output.tokens) >= self.max_tokens:
            self._finish = "length"

    def close(self) -> None:
        if self._speculation:
            self._speculation.close()

    def result(self) -> Generation:
        first_s, *later_s = self._token_times_s
        before, after = self._prompt_experts, self.meter.expert_use()
        memory = self._speculation or self.cache
        assert memory is not None and self._finish
        return Generation(
            text=self._output.finish(),
            tokens=self._output.tokens,
            prompt_tokens=self._prompt_tokens,
            prefill_tps=(self._prompt_tokens - self._cached_tokens) / (first_s - self._prefill_start_s),
            decode_tps=len(later_s) / (later_s[-1] - first_s) if later_s else 0.0,
            total_s=self.meter.seconds(),
            kv_bytes=memory.nbytes,
            cached_tokens=self._cached_tokens,
            finish=self._finish,
            experts=after - before if after and before else None,
            prompt_experts=before,
            first_token_s=first_s,
            tool_calls=tuple(self._output.tool_calls),
            scores=tuple(self._output.scores),
        )


def answer_limit(model: RuntimeModel, prompt_tokens: int, request: DecodeRequest) -> int:
    """The most tokens that an answer may have: what was asked for, or what is left of the context."""
    if model.context_tokens is None:
        return request.max_tokens
    return min(request.max_tokens, model.context_tokens - prompt_tokens)


class OutputProcessor:
    """Chooses one sequence's tokens, and turns them into text, JSON or tool calls.

    Text is unconstrained, up to a stop string. Once the model starts a tool call, a grammar keeps it valid.
    """

    def __init__(self, request: DecodeRequest, detokenizer: Detokenizer, sink: OutputSink | None) -> None:
        self.request = request
        self.tool_calls: list[ToolCall] = []
        self.scores = sink.scores if sink else []
        self._detokenizer, self._sink = detokenizer, sink
        self._sample = Sampler(request.sampling)
        self._text = ""
        self._stops = StopChecker(request.stop)
        may_call_in_text = request.tool_grammar is not None and request.grammar is None
        self._call_start = StopChecker([TOOL_START_TAG] if may_call_in_text else [])
        self._incremental = IncrementalDetokenizer(
            detokenizer,
            self._add_text if sink or request.is_chat else None,
            # Text that continues an answer prefix keeps its first space.
            is_verbatim=bool(request.grammar or request.prompt.answer_prefix),
            strips_end=not request.is_chat,
        )
        self._matcher = GrammarMatcher(detokenizer.vocabulary, request.grammar) if request.grammar else None
        self._forced_tokens: list[int] = []
        self._call_index: int | None = None
        """The token at which the current tool call began, or the gap after one. None before any call."""
        if request.must_call:
            self._start_call()

    @property
    def tokens(self) -> list[int]:
        return self._incremental.tokens

    def choose(self, logits: Logits) -> int:
        """Samples a token that the request's grammar allows."""
        is_undecided = not self.tokens and self._call_index is None
        if is_undecided and self.request.tool_grammar and self.request.grammar:
            # JSON cannot begin as a tool call does, so the most likely first token decides between them.
            start = self._detokenizer.decode([int(logits.argmax())]).strip()
            if start and TOOL_START_TAG.startswith(start):
                self._forced_tokens = self._detokenizer.encode(TOOL_START_TAG)
                self._start_call(tokens_ahead=len(self._forced_tokens))
        if self._forced_tokens:
            return self._forced_tokens.pop(0)
        return self._matcher.sample(logits, self._sample) if self._matcher else self._sample(logits)

    def add(self, token: int, logits: Logits | None) -> bool:
        """Adds a token, and returns whether the answer is now complete. A greedy request needs no logits."""
        self._incremental.add(token)
        if (count := self.request.top_logprobs) is not None:
            assert logits is not None
            self.scores.append(score_token(logits, token, count, self._detokenizer.token_bytes))
        if self._call_index is not None:
            return self._continue_calls(self._call_index)
        if self._call_start.found and not self._stops.found:
            self._start_call()
        return bool(self._stops.found or (self._matcher and self._matcher.is_complete))

    def finish(self) -> str:
        """Sends out any text that was held back, and returns the whole answer."""
        whole = self._incremental.finish()
        self._emit(self._stops.add(self._call_start.finish()) + self._stops.finish())
        return self._text if self.request.is_chat else whole

    def _continue_calls(self, index: int) -> bool:
        """Ends a complete tool call, or starts another. Returns whether there will be no more."""
        if self._matcher and not self._matcher.is_complete:
            return False
        text = self._detokenizer.decode(self.tokens[index:])
        if self._matcher:
            self.tool_calls.append(parse_tool_call(text))
            self._matcher, self._call_index = None, len(self.tokens)
            return len(self.tool_calls) >= self.request.max_tool_calls
        gap = "".join(text.split())
        if gap.startswith(_BETWEEN_CALLS):
            self._start_call()
            return False
        return not _BETWEEN_CALLS.startswith(gap) or len(self.tokens) - index > _MAX_TOKENS_BETWEEN_CALLS

    def _start_call(self, tokens_ahead: int = 0) -> None:
        assert self.request.tool_grammar
        self._matcher = GrammarMatcher(self._detokenizer.vocabulary, self.request.tool_grammar)
        self._call_index = len(self.tokens) + tokens_ahead

    def _add_text(self, piece: str) -> None:
        if self._call_index is None:
            self._emit(self._stops.add(self._call_start.add(piece)))

    def _emit(self, piece: str) -> None:
        self._text += piece
        if piece and self._sink:
            self._sink.on_text(piece)


class RequestMeter:
    """Counts only while the model works for this request. A batched step counts for every request in it."""

    def __init__(self, experts: ExpertCache | None, trace: Trace | None = None) -> None:
        if trace and not experts:
            raise ModelError("A trace shows streamed experts, and this model streams none")
        self._experts, self._trace = experts, trace
        self._is_running = False
        self._spent_s, self._used = 0.0, ExpertUse()  # The totals before the current `running` block.
        self._start_s, self._start_use = 0.0, ExpertUse()

    def seconds(self) -> float:
        """The time spent on the request so far."""
        return self._spent_s + (job_clock_s() - self._start_s if self._is_running else 0)

    def expert_use(self) -> ExpertUse | None:
        """What streaming has cost the request so far, or None if no experts are streamed."""
        if self._experts is None:
            return None
        return self._used + (self._experts.use - self._start_use) if self._is_running else self._used

    @contextmanager
    def running(self) -> Iterator[None]:
        """Counts the work done inside the block. Blocks may be nested."""
        if self._is_running:
            yield
            return
        self._is_running, self._start_s = True, job_clock_s()
        if self._experts:
            self._start_use = self._experts.use
            self._experts.trace = self._trace or self._experts.trace
        try:
            yield
        finally:
            self._spent_s, self._used = self.seconds(), self.expert_use() or self._used
            self._is_running = False
            if self._experts and self._trace:
                self._experts.trace = None

    def measure(self, steps: Steps[T]) -> Steps[T]:
        """Runs `steps`, counting each step but not the pauses between them."""
        with closing(steps):
            while True:
                with self.running():
                    try:
                        next(steps)
                    except StopIteration as end:
                        result: T = end.value
                        return result
                yield
