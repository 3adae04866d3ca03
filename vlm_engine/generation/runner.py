"""The kinds of request, each as steps for the scheduler."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, TypeVar

from llguidance import LLTokenizer
from PIL.Image import Image

from vlm_engine.backends.model import RuntimeModel
from vlm_engine.backends.prompts import PromptText
from vlm_engine.generation import sampling, sequence
from vlm_engine.generation.batch import BatchScheduler
from vlm_engine.generation.detokenizer import Detokenizer, IncrementalDetokenizer, OnText
from vlm_engine.generation.prefill import Prefiller, PrefillResult
from vlm_engine.generation.request import DecodeRequest
from vlm_engine.generation.sequence import (
    ChatSequence,
    DecodeProgress,
    Kit,
    OutputSink,
    RequestMeter,
    WallMeter,
)
from vlm_engine.moe.stats import Trace
from vlm_engine.scheduler import Steps
from vlm_engine.types import Choice, Generation, Question

T = TypeVar("T")

_UNSTATED_CONTEXT_TOKENS = 8192


class ModelRunner:
    def __init__(self, model: RuntimeModel, cache_bytes: int) -> None:
        self.model = model
        self.reader = Prefiller(model, cache_bytes)
        self._speller = Detokenizer(model.prompt_encoder.tokenizer)
        self._crowds: dict[int, BatchScheduler] = {}

    def generate(
        self,
        prompt: str,
        system: str | None,
        images: Sequence[Image],
        max_tokens: int,
        schema: Mapping[str, Any] | None,
        on_text: OnText | None,
        trace: Trace | None = None,
    ) -> Steps[Generation]:
        constraint = None
        if schema is not None:
            grammar = sampling.compile_schema(schema)
            constraint = sampling.GrammarMatcher(self._vocabulary, grammar)
        transcript, meter = (
            IncrementalDetokenizer(self._speller, on_text, is_data=schema is not None),
            RequestMeter(self.model.experts, trace),
        )
        steps = self._generate(PromptText(prompt, system), images, max_tokens, constraint, transcript, meter)
        return (yield from meter.measure(steps))

    def chat(self, script: DecodeRequest, listener: OutputSink, priority: int) -> Steps[Generation]:
        model, message = self.model, script.message
        fresh = BatchScheduler(model.backend, model.context_tokens or _UNSTATED_CONTEXT_TOKENS)
        crowd, meter = self._crowds.setdefault(priority, fresh), WallMeter()
        with crowd.seat() as seat:
            yield from crowd.wait_in_line(seat)
            prompt = self.reader.encode(message, (yield from self.reader.prepare([message], script.pictures)))
            kit = Kit(model, self._speller, lambda: self._vocabulary)
            reply = ChatSequence(kit, script, prompt.ids.size, meter, listener)
            yield from crowd.wait_for_room(seat, prompt.ids.size + reply.answer.room)
            encoded_s, read = meter.seconds(), (yield from self.reader.read(message, prompt))
            del prompt
            kv_bytes = yield from crowd.write(read.context, read.logits, reply.take)
        return reply.result(encoded_s, read.cached_tokens, kv_bytes)

    def generate_each(
        self, prompts: Sequence[str], system: str | None, images: Sequence[Image], max_tokens: int
    ) -> Steps[list[Generation]]:
        meter = RequestMeter(self.model.experts)
        messages = [PromptText(prompt, system) for prompt in prompts]
        return meter.measure(self._branch(messages, images, partial(self._write_each, max_tokens, meter)))

    def choose(
        self, questions: Sequence[Question], system: str | None, images: Sequence[Image]
    ) -> Steps[list[Choice]]:
        unanswered, tokenizer = iter(questions), self.model.prompt_encoder.tokenizer

        def decide(reads: list[PrefillResult]) -> Steps[list[Choice]]:
            yield
            return [sampling.read_choice(next(unanswered), read.logits, tokenizer) for read in reads]

        return self._branch([sampling.word(question, system) for question in questions], images, decide)

    @property
    def has_caches(self) -> bool:
        return bool(self.reader.cache.nbytes) or "_vocabulary" in vars(self)

    def drop_caches(self) -> None:
        self.reader.cache.clear()
        vars(self).pop("_vocabulary", None)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return sampling.index_vocabulary(self.model.prompt_encoder)

    def _generate(
        self,
        message: PromptText,
        images: Sequence[Image],
        max_tokens: int,
        constraint: sampling.GrammarMatcher | None,
        transcript: IncrementalDetokenizer,
        meter: RequestMeter,
    ) -> Steps[Generation]:
        prompt = self.reader.encode(message, (yield from self.reader.prepare([message], images)))
        encoded_s, answer = (
            meter.seconds(),
            DecodeProgress(self.model, transcript, meter, prompt.ids.size, max_tokens),
        )
        if self.model.drafter and not constraint:
            run, caches = self.model.drafter.speculate(prompt, answer.room)
            with closing(run):
                yield from sequence.write_from(run, answer)
            return answer.result(encoded_s, 0, sum(cache.nbytes for cache in caches))
        read = yield from self.reader.read(message, prompt)
        if constraint:
            yield from sequence.write_within(constraint, self.model, read, answer)
        else:
            yield from sequence.write_greedily(self.model, read, answer)
        return answer.result(encoded_s, read.cached_tokens, read.context.nbytes)

    def _branch(
        self,
        messages: Sequence[PromptText],
        images: Sequence[Image],
        use: Callable[[list[PrefillResult]], Steps[list[T]]],
    ) -> Steps[list[T]]:
        """Reads what the messages share once, and hands `use` a few at a time, which bounds their memory."""
        results, images = [], (yield from self.reader.prepare(messages, images))
        if fork := self.reader.find_fork(messages, images):
            trunk, cached = yield from self.reader.read_trunk(fork)
            most = self.reader.most_branches(trunk)
            for start in range(0, len(messages), most):
                tails = fork.tails[start : start + most]
                results += yield from use((yield from self.reader.read_tails(trunk, tails, cached)))
        else:
            for message in messages:
                read = yield from self.reader.read(message, self.reader.encode(message, images))
                results += yield from use([read])
        return results

    def _write_each(
        self, max_tokens: int, meter: RequestMeter, reads: list[PrefillResult]
    ) -> Steps[list[Generation]]:
        answers = [
            DecodeProgress(
                self.model, IncrementalDetokenizer(self._speller), meter, read.context.length, max_tokens
            )
            for read in reads
        ]
        sizes = yield from sequence.write_together(self.model, reads, answers)
        return [
            a.result(0, read.cached_tokens, size) for a, read, size in zip(answers, reads, sizes, strict=True)
        ]
