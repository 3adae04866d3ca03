"""Prefills prompts, with a prefix cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from PIL.Image import Image

from vlm_engine.backends.base import KVCache, Logits, PrefixReuse
from vlm_engine.backends.model import RuntimeModel
from vlm_engine.backends.prompts import EncodedPrompt, PromptText
from vlm_engine.errors import BadRequest, PromptTooLong
from vlm_engine.scheduler import Steps

Key = tuple[int | bytes, ...]
"""A prompt's tokens, with the digest of its pictures in place of their first token."""

LEAST_TOKENS = 16
"""A shorter prefix saves less than it costs to keep."""
MOST_ENTRIES = 256

MOST_BRANCHES = 16
BATCH_TOKENS = 256
_LEAST_BRANCH_BYTES = 128 * 10**6
_SLICE_CHARS = 50_000

# MERGED
# Remembers what prompts began with, within a bound in bytes. It is policy only, and touches no tensor.


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class PrefixCache:
    """Where contexts do not rewind, each is a checkpoint, only for prompts that begin with all of it."""

    def __init__(self, limit_bytes: int, *, rewinds: bool) -> None:
        self.limit_bytes = limit_bytes
        self.rewinds = rewinds
        self.nbytes = 0
        self._entries: OrderedDict[Key, KVCache] = OrderedDict()  # The least recently used first.

    def find(self, key: Key, pictures: range) -> KVCache | None:
        """A new context that has read as much of `key` as any that is kept, but no part of a picture."""

        def usable(known: Key) -> int:
            length = shared_length(key, known)
            length = pictures.start if length in pictures else length
            return length if self.rewinds or length == len(known) else 0

        best = max(self._entries, key=usable, default=None)
        if best is None or usable(best) < LEAST_TOKENS:
            return None
        # The checkpoints that it grew from are touched too: the next new picture will need one.
        for known in sorted(self._entries, key=len, reverse=True):
            if known == best or known == key[: len(known)]:
                self._entries.move_to_end(known)
        return self._entries[best].fork(usable(best))

    def parting(self, key: Key) -> int:
        """How far `key` agrees with any earlier prompt. Others are likely to part from it there too."""
        return max((shared_length(key, known) for known in self._entries), default=0)

    def keep(self, key: Key, context: KVCache) -> None:
        """Keeps a fork of the context, which has read the start of `key`."""
        key = key[: context.length]
        if len(key) < LEAST_TOKENS or key in self._entries or not self.limit_bytes:
            return
        if self.rewinds and any(key == known[: len(key)] for known in self._entries):
            return
        kept = context.shelve()
        if kept.nbytes > self.limit_bytes:
            return
        for known in [known for known in self._entries if self.rewinds and known == key[: len(known)]]:
            self._forget(known)
        self._entries[key] = kept
        self.nbytes += kept.nbytes
        while self.nbytes > self.limit_bytes or len(self._entries) > MOST_ENTRIES:
            self._forget(next(iter(self._entries)))

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0

    def _forget(self, key: Key) -> None:
        self.nbytes -= self._entries.pop(key).nbytes


# MERGED
# Gets prompts into contexts, reading nothing twice that it can help.


@dataclass(frozen=True)
class PrefillResult:
    """A context that has read a whole prompt."""

    context: KVCache
    logits: Logits
    cached_tokens: int


@dataclass(frozen=True)
class SharedPrefix:
    """Prompts that are the same for `trunk` tokens, pictures included, and then each have their own tail."""

    message: PromptText
    prompt: EncodedPrompt
    trunk: int
    tails: list[list[int]]


class Prefiller:
    def __init__(self, model: RuntimeModel, cache_bytes: int) -> None:
        self._model, self._backend = model, model.backend
        self.cache = PrefixCache(cache_bytes, rewinds=model.backend.reuse is PrefixReuse.ANY_PREFIX)

    def prepare(self, messages: Sequence[PromptText], images: Sequence[Image]) -> Steps[list[Image]]:
        """Does in small steps what could otherwise take minutes and gigabytes. Returns pictures to encode."""
        if images and not self._model.prompt_encoder.takes_pictures:
            raise BadRequest(f"Model {self._model.name} reads text only, and was given a picture")
        for message in messages:
            yield from self._refuse_far_too_long(message.all_text)
        pictures = []
        for index in range(len(images)):  # So that no original is held while the next is decoded.
            try:
                pictures.append(self._model.prompt_encoder.prepare(images[index]))
            except (OSError, SyntaxError) as error:  # Pillow raises the second for a broken PNG.
                raise BadRequest(f"Picture {index + 1} cannot be read: {error}") from error
            yield
        return pictures

    def encode(self, message: PromptText, pictures: Sequence[Image]) -> EncodedPrompt:
        prompt = self._model.prompt_encoder.encode(message, pictures)
        self._check_length(prompt.ids.size)
        return prompt

    def read(self, message: PromptText, prompt: EncodedPrompt) -> Steps[PrefillResult]:
        if self._backend.reuse is PrefixReuse.NOTHING:
            context = self._backend.new_cache()
            return PrefillResult(
                context, (yield from self._backend.read(context, prompt, prompt.ids.size)), 0
            )
        # The last token is read in any case, for the scores that follow it.
        context, cached = yield from self._resume(message, prompt, prompt.ids.size - 1)
        logits = yield from self._backend.read(context, prompt, prompt.ids.size)
        if self.cache.rewinds:
            self.cache.keep(_key(prompt), context)
        return PrefillResult(context, logits, cached)

    def find_fork(self, messages: Sequence[PromptText], images: Sequence[Image]) -> SharedPrefix | None:
        """None if the model cannot branch, or if its template puts pictures after the words."""
        if self._backend.reuse is PrefixReuse.NOTHING or len(messages) < 2:
            return None
        prompt = self.encode(messages[0], images)
        first, *_ = sketches = [self._model.prompt_encoder.sketch(each, len(images)) for each in messages]
        shared = min(shared_length(first[:-1], each[:-1]) for each in sketches)
        tails = [each[shared:] for each in sketches]
        trunk = prompt.ids.size - len(tails[0])
        if trunk < max(1, prompt.pictures.stop) or prompt.tokens[trunk:] != tails[0]:
            return None
        self._check_length(trunk + max(map(len, tails)))
        return SharedPrefix(messages[0], prompt, trunk, tails)

    def read_trunk(self, fork: SharedPrefix) -> Steps[tuple[KVCache, int]]:
        """Also returns how many of its tokens were cached."""
        context, cached = yield from self._resume(fork.message, fork.prompt, fork.trunk)
        if context.length < fork.trunk:
            yield from self._backend.read(context, fork.prompt, fork.trunk)
        self.cache.keep(_key(fork.prompt), context)
        return context, cached

    def most_branches(self, trunk: KVCache) -> int:
        """Where each needs its own copy of the trunk, they may take as much together as the prefix cache."""
        if self._backend.forks_share:
            return MOST_BRANCHES
        room = max(self.cache.limit_bytes, _LEAST_BRANCH_BYTES)
        return max(1, min(MOST_BRANCHES, room // trunk.nbytes))

    def read_tails(
        self, trunk: KVCache, tails: Sequence[list[int]], cached: int
    ) -> Steps[list[PrefillResult]]:
        reads = []
        for group in _groups(tails):
            batch = self._backend.batch([trunk.fork(trunk.length) for _ in group])
            for start in range(0, len(group[0]), BATCH_TOKENS):  # More than once only for a long tail, alone.
                yield
                logits = batch.advance([tail[start : start + BATCH_TOKENS] for tail in group])
            reads += [PrefillResult(*pair, cached) for pair in zip(batch.close(), logits, strict=True)]
        return reads

    def _resume(self, message: PromptText, prompt: EncodedPrompt, most: int) -> Steps[tuple[KVCache, int]]:
        """A context with no more than `most` tokens, and how many of them were cached."""
        key = _key(prompt)[:most]
        context = self.cache.find(key, prompt.pictures) or self._model.new_cache()
        cached = context.length
        if not self.cache.rewinds and self.cache.limit_bytes:
            for stop in sorted(self._checkpoints(message, prompt, key)):
                least = 1 if stop == prompt.pictures.stop else LEAST_TOKENS
                if context.length + least <= stop <= most:
                    yield from self._backend.read(context, prompt, stop)
                    self.cache.keep(key, context)
        return context, cached

    def _checkpoints(self, message: PromptText, prompt: EncodedPrompt, key: Key) -> set[int]:
        """Where a later prompt may part from this one: after the system prompt, and after the pictures."""
        if prompt.pictures:
            return {prompt.pictures.start, prompt.pictures.stop}
        preamble = self._model.prompt_encoder.sketch(replace(message, text="\N{REFERENCE MARK}"), 0)
        return {shared_length(preamble, key), self.cache.parting(key), len(key)}

    def _refuse_far_too_long(self, text: str) -> Steps[None]:
        most, tokens = self._model.context_tokens, 0
        for start in range(0, len(text) - _SLICE_CHARS, _SLICE_CHARS):
            yield
            tokens += len(self._model.prompt_encoder.tokenizer.encode(text[start : start + _SLICE_CHARS]))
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


def _key(prompt: EncodedPrompt) -> Key:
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
