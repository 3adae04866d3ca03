"""The kinds of request, each as steps for the scheduler."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, TypeVar

from llguidance import LLTokenizer
from PIL.Image import Image

from vlm_engine.answering import choices, schemas, writing
from vlm_engine.answering.meter import Meter, WallMeter
from vlm_engine.answering.reading import Read, Reader
from vlm_engine.answering.transcript import OnText, Speller, Transcript
from vlm_engine.answering.writing import Answer
from vlm_engine.chatting.crowd import Crowd
from vlm_engine.chatting.reply import Kit, Listener, Reply
from vlm_engine.chatting.script import Script
from vlm_engine.experts.trace import Trace
from vlm_engine.generation import Choice, Generation, Question
from vlm_engine.runtime.model import Model
from vlm_engine.runtime.prompts import Message
from vlm_engine.scheduler import Steps

T = TypeVar("T")

_UNSTATED_CONTEXT_TOKENS = 8192


class Answerer:
    def __init__(self, model: Model, cache_bytes: int) -> None:
        self.model = model
        self.reader = Reader(model, cache_bytes)
        self._speller = Speller(model.prompter.tokenizer)
        self._crowds: dict[int, Crowd] = {}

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
            grammar = schemas.compile_schema(schema)
            constraint = schemas.Constraint(self._vocabulary, grammar)
        transcript, meter = (
            Transcript(self._speller, on_text, is_data=schema is not None),
            Meter(self.model.experts, trace),
        )
        steps = self._generate(Message(prompt, system), images, max_tokens, constraint, transcript, meter)
        return (yield from meter.measure(steps))

    def chat(self, script: Script, listener: Listener, priority: int) -> Steps[Generation]:
        model, message = self.model, script.message
        fresh = Crowd(model.backend, model.context_tokens or _UNSTATED_CONTEXT_TOKENS)
        crowd, meter = self._crowds.setdefault(priority, fresh), WallMeter()
        with crowd.seat() as seat:
            yield from crowd.wait_in_line(seat)
            prompt = self.reader.encode(message, (yield from self.reader.prepare([message], script.pictures)))
            kit = Kit(model, self._speller, lambda: self._vocabulary)
            reply = Reply(kit, script, prompt.ids.size, meter, listener)
            yield from crowd.wait_for_room(seat, prompt.ids.size + reply.answer.room)
            encoded_s, read = meter.seconds(), (yield from self.reader.read(message, prompt))
            del prompt
            kv_bytes = yield from crowd.write(read.context, read.logits, reply.take)
        return reply.result(encoded_s, read.cached_tokens, kv_bytes)

    def generate_each(
        self, prompts: Sequence[str], system: str | None, images: Sequence[Image], max_tokens: int
    ) -> Steps[list[Generation]]:
        meter = Meter(self.model.experts)
        messages = [Message(prompt, system) for prompt in prompts]
        return meter.measure(self._branch(messages, images, partial(self._write_each, max_tokens, meter)))

    def choose(
        self, questions: Sequence[Question], system: str | None, images: Sequence[Image]
    ) -> Steps[list[Choice]]:
        unanswered, tokenizer = iter(questions), self.model.prompter.tokenizer

        def decide(reads: list[Read]) -> Steps[list[Choice]]:
            yield
            return [choices.read_choice(next(unanswered), read.logits, tokenizer) for read in reads]

        return self._branch([choices.word(question, system) for question in questions], images, decide)

    @property
    def has_caches(self) -> bool:
        return bool(self.reader.cache.nbytes) or "_vocabulary" in vars(self)

    def drop_caches(self) -> None:
        self.reader.cache.clear()
        vars(self).pop("_vocabulary", None)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return schemas.index_vocabulary(self.model.prompter)

    def _generate(
        self,
        message: Message,
        images: Sequence[Image],
        max_tokens: int,
        constraint: schemas.Constraint | None,
        transcript: Transcript,
        meter: Meter,
    ) -> Steps[Generation]:
        prompt = self.reader.encode(message, (yield from self.reader.prepare([message], images)))
        encoded_s, answer = (
            meter.seconds(),
            Answer(self.model, transcript, meter, prompt.ids.size, max_tokens),
        )
        if self.model.drafter and not constraint:
            run, caches = self.model.drafter.speculate(prompt, answer.room)
            with closing(run):
                yield from writing.write_from(run, answer)
            return answer.result(encoded_s, 0, sum(cache.nbytes for cache in caches))
        read = yield from self.reader.read(message, prompt)
        if constraint:
            yield from writing.write_within(constraint, self.model, read, answer)
        else:
            yield from writing.write_greedily(self.model, read, answer)
        return answer.result(encoded_s, read.cached_tokens, read.context.nbytes)

    def _branch(
        self,
        messages: Sequence[Message],
        images: Sequence[Image],
        use: Callable[[list[Read]], Steps[list[T]]],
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

    def _write_each(self, max_tokens: int, meter: Meter, reads: list[Read]) -> Steps[list[Generation]]:
        answers = [
            Answer(self.model, Transcript(self._speller), meter, read.context.length, max_tokens)
            for read in reads
        ]
        sizes = yield from writing.write_together(self.model, reads, answers)
        return [
            a.result(0, read.cached_tokens, size) for a, read, size in zip(answers, reads, sizes, strict=True)
        ]
