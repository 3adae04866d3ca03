"""Runs requests on one loaded model. Every kind of request takes the same path, `ModelRunner._run`."""

from collections import abc
from collections.abc import Callable
from typing import TypeVar

from PIL.Image import Image

from vlm_engine.backends.base import RuntimeModel
from vlm_engine.generation.batch import BatchScheduler
from vlm_engine.generation.detokenizer import Detokenizer
from vlm_engine.generation.prefill import Prefiller, PromptQueue
from vlm_engine.generation.request import DecodeRequest
from vlm_engine.generation.sampling import question_prompt, score_options
from vlm_engine.generation.sequence import OutputProcessor, OutputSink, RequestMeter, Sequence, answer_limit
from vlm_engine.moe.stats import Trace
from vlm_engine.scheduler import Steps
from vlm_engine.types import Choice, Generation, Question

T = TypeVar("T")

MAX_SPECULATIVE_CHAT_TOKENS = 2048
"""A longer chat does not use the drafter, which skips the prefix cache and so prefills every turn again."""
_DEFAULT_CONTEXT_TOKENS = 8192  # For a model whose config states none.


class ModelRunner:
    """Turns requests into steps for the scheduler. It has one batch for each priority."""

    def __init__(self, model: RuntimeModel, prefix_cache_bytes: int) -> None:
        self.model = model
        self.prefiller = Prefiller(model, prefix_cache_bytes)
        self._detokenizer = Detokenizer(model.prompt_encoder.tokenizer, model.prompt_encoder.end_tokens)
        self._batches: dict[int, BatchScheduler] = {}

    def generate(
        self,
        requests: list[DecodeRequest],
        images: abc.Sequence[Image],
        priority: int,
        sink: OutputSink | None = None,
        trace: Trace | None = None,
    ) -> Steps[list[Generation]]:
        """Generates an answer for each request. They all see the same images."""
        if priority not in self._batches:
            self._batches[priority] = self._new_batch()
        meter = RequestMeter(self.model.experts, trace)
        return meter.measure(
            self._run(requests, images, self._batches[priority], meter, sink, Sequence.result)
        )

    def choose(
        self, questions: list[Question], system: str | None, images: abc.Sequence[Image]
    ) -> Steps[list[Choice]]:
        """Answers closed questions, as requests for no tokens at all: only the logits are needed."""
        requests = [DecodeRequest(question_prompt(each, system), max_tokens=0) for each in questions]
        unanswered, tokenizer = iter(questions), self.model.prompt_encoder.tokenizer

        def choice(sequence: Sequence) -> Choice:
            assert sequence.prompt_logits is not None
            return score_options(next(unanswered), sequence.prompt_logits, tokenizer)

        # They finish with their prefill, so they need not wait for room in the shared batch.
        return self._run(requests, images, self._new_batch(), RequestMeter(None), None, choice)

    @property
    def has_caches(self) -> bool:
        return bool(self.prefiller.prefix_cache.nbytes) or self._detokenizer.has_vocabulary

    def drop_caches(self) -> None:
        self.prefiller.prefix_cache.clear()
        self._detokenizer.drop_vocabulary()

    def _new_batch(self) -> BatchScheduler:
        return BatchScheduler(self.model.backend, self.model.context_tokens or _DEFAULT_CONTEXT_TOKENS)

    def _run(
        self,
        requests: list[DecodeRequest],
        images: abc.Sequence[Image],
        batch: BatchScheduler,
        meter: RequestMeter,
        sink: OutputSink | None,
        result_of: Callable[[Sequence], T],
    ) -> Steps[list[T]]:
        """Waits for room, prefills and decodes. Many prompts go a group at a time, to bound their memory."""
        results: list[T] = []
        texts = [request.prompt for request in requests]
        with batch.slot() as slot:
            # Only the first request in the queue decodes its images, which bounds their memory.
            yield from batch.wait_until_first(slot)
            prompts = PromptQueue(self.prefiller, texts, (yield from self.prefiller.prepare(texts, images)))
            while pending := requests[len(results) :]:
                group = list(zip(pending, prompts.encode_next(), strict=False))
                yield from batch.reserve(slot, [n + answer_limit(self.model, n, each) for each, n in group])
                may_speculate = len(requests) == 1 and batch.num_requests == 1
                sequences = yield from self._start(prompts, group, meter, sink, may_speculate=may_speculate)
                yield from batch.decode(sequences)
                results += map(result_of, sequences)
                del sequences  # Frees their caches before the next group is prefilled.
        return results

    def _start(
        self,
        prompts: PromptQueue,
        group: list[tuple[DecodeRequest, int]],
        meter: RequestMeter,
        sink: OutputSink | None,
        *,
        may_speculate: bool,
    ) -> Steps[list[Sequence]]:
        """Prefills as many of the group's prompts as fit in memory, and gives each its first token.

        Speculation speeds up one greedy sequence, and batching is better for several. So the drafter is used
        for a request that has the batch to itself when it starts.
        """
        start_s, drafter = meter.seconds(), self.model.drafter

        def new_sequence(request: DecodeRequest, length: int) -> Sequence:
            output = OutputProcessor(request, self._detokenizer, sink)
            return Sequence(self.model, output, meter, prompt_tokens=length, prefill_start_s=start_s)

        request, length = group[0]
        is_long_chat = request.is_chat and length > MAX_SPECULATIVE_CHAT_TOKENS
        if drafter and may_speculate and request.is_greedy and request.max_tokens and not is_long_chat:
            sequence = new_sequence(request, length)
            sequence.start_speculating(drafter.speculate(prompts.pop_encoded(), sequence.max_tokens))
            return [sequence]
        sequences = []
        for (request, length), prefill in zip(group, (yield from prompts.prefill_next()), strict=False):
            sequences.append(new_sequence(request, length))
            sequences[-1].start(prefill)
        return sequences
