"""Gets prompts into contexts, reading nothing twice that it can help."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from PIL.Image import Image

from vlm_engine.answering.prefix_cache import LEAST_TOKENS, Key, PrefixCache, shared_length
from vlm_engine.errors import BadRequest, PromptTooLong
from vlm_engine.runtime.backend import Context, Logits, Reuse
from vlm_engine.runtime.model import Model
from vlm_engine.runtime.prompts import Message, Prompt
from vlm_engine.scheduler import Steps

MOST_BRANCHES = 16
BATCH_TOKENS = 256
_LEAST_BRANCH_BYTES = 128 * 10**6
_SLICE_CHARS = 50_000


@dataclass(frozen=True)
class Read:
    """A context that has read a whole prompt."""

    context: Context
    logits: Logits
    cached_tokens: int


@dataclass(frozen=True)
class Fork:
    """Prompts that are the same for `trunk` tokens, pictures included, and then each have their own tail."""

    message: Message
    prompt: Prompt
    trunk: int
    tails: list[list[int]]


class Reader:
    def __init__(self, model: Model, cache_bytes: int) -> None:
        self._model, self._backend = model, model.backend
        self.cache = PrefixCache(cache_bytes, rewinds=model.backend.reuse is Reuse.ANY_PREFIX)

    def prepare(self, messages: Sequence[Message], images: Sequence[Image]) -> Steps[list[Image]]:
        """Does in small steps what could otherwise take minutes and gigabytes. Returns pictures to encode."""
        if images and not self._model.prompter.takes_pictures:
            raise BadRequest(f"Model {self._model.name} reads text only, and was given a picture")
        for message in messages:
            yield from self._refuse_far_too_long(message.all_text)
        pictures = []
        for index in range(len(images)):  # So that no original is held while the next is decoded.
            try:
                pictures.append(self._model.prompter.prepare(images[index]))
            except (OSError, SyntaxError) as error:  # Pillow raises the second for a broken PNG.
                raise BadRequest(f"Picture {index + 1} cannot be read: {error}") from error
            yield
        return pictures

    def encode(self, message: Message, pictures: Sequence[Image]) -> Prompt:
        prompt = self._model.prompter.encode(message, pictures)
        self._check_length(prompt.ids.size)
        return prompt

    def read(self, message: Message, prompt: Prompt) -> Steps[Read]:
        if self._backend.reuse is Reuse.NOTHING:
            context = self._backend.new_context()
            return Read(context, (yield from self._backend.read(context, prompt, prompt.ids.size)), 0)
        # The last token is read in any case, for the scores that follow it.
        context, cached = yield from self._resume(message, prompt, prompt.ids.size - 1)
        logits = yield from self._backend.read(context, prompt, prompt.ids.size)
        if self.cache.rewinds:
            self.cache.keep(_key(prompt), context)
        return Read(context, logits, cached)

    def find_fork(self, messages: Sequence[Message], images: Sequence[Image]) -> Fork | None:
        """None if the model cannot branch, or if its template puts pictures after the words."""
        if self._backend.reuse is Reuse.NOTHING or len(messages) < 2:
            return None
        prompt = self.encode(messages[0], images)
        first, *_ = sketches = [self._model.prompter.sketch(each, len(images)) for each in messages]
        shared = min(shared_length(first[:-1], each[:-1]) for each in sketches)
        tails = [each[shared:] for each in sketches]
        trunk = prompt.ids.size - len(tails[0])
        if trunk < max(1, prompt.pictures.stop) or prompt.tokens[trunk:] != tails[0]:
            return None
        self._check_length(trunk + max(map(len, tails)))
        return Fork(messages[0], prompt, trunk, tails)

    def read_trunk(self, fork: Fork) -> Steps[tuple[Context, int]]:
        """Also returns how many of its tokens were cached."""
        context, cached = yield from self._resume(fork.message, fork.prompt, fork.trunk)
        if context.length < fork.trunk:
            yield from self._backend.read(context, fork.prompt, fork.trunk)
        self.cache.keep(_key(fork.prompt), context)
        return context, cached

    def most_branches(self, trunk: Context) -> int:
        """Where each needs its own copy of the trunk, they may take as much together as the prefix cache."""
        if self._backend.forks_share:
            return MOST_BRANCHES
        room = max(self.cache.limit_bytes, _LEAST_BRANCH_BYTES)
        return max(1, min(MOST_BRANCHES, room // trunk.nbytes))

    def read_tails(self, trunk: Context, tails: Sequence[list[int]], cached: int) -> Steps[list[Read]]:
        reads = []
        for group in _groups(tails):
            batch = self._backend.batch([trunk.fork(trunk.length) for _ in group])
            for start in range(0, len(group[0]), BATCH_TOKENS):  # More than once only for a long tail, alone.
                yield
                logits = batch.advance([tail[start : start + BATCH_TOKENS] for tail in group])
            reads += [Read(*pair, cached) for pair in zip(batch.close(), logits, strict=True)]
        return reads

    def _resume(self, message: Message, prompt: Prompt, most: int) -> Steps[tuple[Context, int]]:
        """A context with no more than `most` tokens, and how many of them were cached."""
        key = _key(prompt)[:most]
        context = self.cache.find(key, prompt.pictures) or self._model.new_context()
        cached = context.length
        if not self.cache.rewinds and self.cache.limit_bytes:
            for stop in sorted(self._checkpoints(message, prompt, key)):
                least = 1 if stop == prompt.pictures.stop else LEAST_TOKENS
                if context.length + least <= stop <= most:
                    yield from self._backend.read(context, prompt, stop)
                    self.cache.keep(key, context)
        return context, cached

    def _checkpoints(self, message: Message, prompt: Prompt, key: Key) -> set[int]:
        """Where a later prompt may part from this one: after the system prompt, and after the pictures."""
        if prompt.pictures:
            return {prompt.pictures.start, prompt.pictures.stop}
        preamble = self._model.prompter.sketch(replace(message, text="\N{REFERENCE MARK}"), 0)
        return {shared_length(preamble, key), self.cache.parting(key), len(key)}

    def _refuse_far_too_long(self, text: str) -> Steps[None]:
        most, tokens = self._model.context_tokens, 0
        for start in range(0, len(text) - _SLICE_CHARS, _SLICE_CHARS):
            yield
            tokens += len(self._model.prompter.tokenizer.encode(text[start : start + _SLICE_CHARS]))
            if most is not None and tokens > 2 * most:
                raise PromptTooLong(
                    f"The prompt is far longer than the context of {self._model.name}, which is {most}"
                )

    def _check_length(self, tokens: int) -> None:
        most = self._model.context_tokens
        if most is not None and tokens >= most:
            raise PromptTooLong(
                f"The prompt is {tokens} tokens long, which leaves no room for an answer: "
                f"the context of {self._model.name} is {most}"
            )


def _key(prompt: Prompt) -> Key:
    key: list[int | bytes] = list(prompt.tokens)
    if prompt.pictures:
        key[prompt.pictures.start] = prompt.digest
    return tuple(key)


def _groups(tails: Sequence[list[int]]) -> Iterator[list[list[int]]]:
    group: list[list[int]] = []
    for tail in tails:
        if group and sum(map(len, group)) + len(tail) > BATCH_TOKENS:
            yield group
            group = []
        group.append(tail)
    yield group
