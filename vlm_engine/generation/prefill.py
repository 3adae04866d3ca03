"""Runs prompts through the model to fill their KV caches, computing shared and cached tokens only once."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from PIL.Image import Image

from vlm_engine.backends.base import KVCache, Logits, PrefixReuse, RuntimeModel
from vlm_engine.backends.prompts import EncodedPrompt
from vlm_engine.errors import BadRequest, PromptTooLong
from vlm_engine.scheduler import Steps
from vlm_engine.types import PromptText

CacheKey = tuple[int | bytes, ...]
"""A prompt's tokens, with the digest of its images in place of their first token."""

MIN_PREFIX_TOKENS = 16
"""A shorter prefix saves less than it costs to keep."""
MAX_ENTRIES = 256
MAX_FORKS = 16
"""The most prompts with a shared prefix that are in memory at once."""
_SUFFIX_BATCH_TOKENS = 256
"""The most tokens of their suffixes that go through the model in one step."""
_MIN_FORK_BUDGET_BYTES = 128 * 10**6
_SLICE_CHARS = 50_000


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class PrefixCache:
    """An LRU cache of the KV caches of recent prompts, bounded in bytes. It touches no tensor.

    If KV caches `can_rewind`, any prefix of an entry can be reused. Otherwise an entry is a checkpoint,
    which serves only prompts that begin with all of it.
    """

    def __init__(self, limit_bytes: int, *, can_rewind: bool) -> None:
        self.limit_bytes = limit_bytes
        self.can_rewind = can_rewind
        self.nbytes = 0
        self._entries: OrderedDict[CacheKey, KVCache] = OrderedDict()  # The least recently used first.

    def find(self, key: CacheKey, image_span: range) -> KVCache | None:
        """Returns a new KV cache for the longest stored prefix of `key`. It never ends inside the images."""

        def usable_length(stored: CacheKey) -> int:
            length = _common_length(key, stored)
            length = image_span.start if length in image_span else length
            return length if self.can_rewind or length == len(stored) else 0

        best = max(self._entries, key=usable_length, default=None)
        if best is None or usable_length(best) < MIN_PREFIX_TOKENS:
            return None
        # Its shorter checkpoints count as used too, since the next prompt with a new image will need one.
        for stored in sorted(self._entries, key=len, reverse=True):
            if stored == best or stored == key[: len(stored)]:
                self._entries.move_to_end(stored)
        return self._entries[best].fork(usable_length(best))

    def longest_match(self, key: CacheKey) -> int:
        """How many tokens `key` shares with the closest stored prompt, whether or not they can be reused."""
        return max((_common_length(key, stored) for stored in self._entries), default=0)

    def put(self, key: CacheKey, cache: KVCache) -> None:
        """Stores a snapshot of `cache`, which holds a prefix of `key`."""
        key = key[: cache.length]
        if len(key) < MIN_PREFIX_TOKENS or key in self._entries or not self.limit_bytes:
            return
        if self.can_rewind and any(key == stored[: len(key)] for stored in self._entries):
            return
        snapshot = cache.snapshot()
        if snapshot.nbytes > self.limit_bytes:
            return
        for stored in [each for each in self._entries if self.can_rewind and each == key[: len(each)]]:
            self._evict(stored)
        self._entries[key] = snapshot
        self.nbytes += snapshot.nbytes
        while self.nbytes > self.limit_bytes or len(self._entries) > MAX_ENTRIES:
            self._evict(next(iter(self._entries)))

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0

    def _evict(self, key: CacheKey) -> None:
        self.nbytes -= self._entries.pop(key).nbytes


@dataclass(frozen=True)
class PrefillResult:
    """The KV cache of a whole prompt, and the logits for the token after it."""

    cache: KVCache
    logits: Logits
    cached_tokens: int
    """The number of its tokens that came from the prefix cache."""


@dataclass(frozen=True)
class SharedPrefix:
    """Prompts that share their first `length` tokens, images included, and then each have a suffix."""

    text: PromptText
    prompt: EncodedPrompt
    """The first of the prompts, encoded from `text`."""
    length: int
    suffixes: list[list[int]]


class Prefiller:
    """Encodes and prefills prompts for one model, and owns its prefix cache."""

    def __init__(self, model: RuntimeModel, prefix_cache_bytes: int) -> None:
        self._model, self._backend, self._encoder = model, model.backend, model.prompt_encoder
        can_rewind = model.backend.prefix_reuse is PrefixReuse.ANY_PREFIX
        self.prefix_cache = PrefixCache(prefix_cache_bytes, can_rewind=can_rewind)

    def prepare(self, texts: Sequence[PromptText], images: Sequence[Image]) -> Steps[list[Image]]:
        """Refuses huge texts, and returns the images decoded and resized.

        It works in small steps, since a large request could otherwise take minutes and gigabytes.
        """
        if images and not self._encoder.takes_images:
            raise BadRequest(f"Model {self._model.name} reads text only, and was given a picture")
        for text in texts:
            yield from self._refuse_far_too_long(text.all_text)
        prepared = []
        for index in range(len(images)):  # By index, so that no original is held while the next is decoded.
            try:
                prepared.append(self._encoder.prepare_image(images[index]))
            except (OSError, SyntaxError) as error:  # Pillow raises SyntaxError for a broken PNG.
                raise BadRequest(f"Picture {index + 1} cannot be read: {error}") from error
            yield
        return prepared

    def encode(self, text: PromptText, images: Sequence[Image]) -> EncodedPrompt:
        prompt = self._encoder.encode(text, images)
        self._check_length(prompt.ids.size)
        return prompt

    def prefill(self, text: PromptText, prompt: EncodedPrompt) -> Steps[PrefillResult]:
        """Prefills one whole prompt, starting from its longest cached prefix."""
        length = prompt.ids.size
        if self._backend.prefix_reuse is PrefixReuse.NONE:
            cache = self._backend.new_cache()
            return PrefillResult(cache, (yield from self._backend.prefill(cache, prompt, length)), 0)
        # The last token is always computed, because its logits are needed.
        cache, cached = yield from self._resume(text, prompt, length - 1)
        logits = yield from self._backend.prefill(cache, prompt, length)
        if self.prefix_cache.can_rewind:
            self.prefix_cache.put(_cache_key(prompt), cache)
        return PrefillResult(cache, logits, cached)

    def find_shared_prefix(self, texts: Sequence[PromptText], images: Sequence[Image]) -> SharedPrefix | None:
        """Returns None if the model cannot fork a cache, or if its template puts images after the text."""
        if self._backend.prefix_reuse is PrefixReuse.NONE or len(texts) < 2:
            return None
        prompt = self.encode(texts[0], images)
        first, *_ = tokenized = [self._encoder.tokenize(each, len(images)) for each in texts]
        shared = min(_common_length(first[:-1], each[:-1]) for each in tokenized)
        suffixes = [each[shared:] for each in tokenized]
        length = prompt.ids.size - len(suffixes[0])
        if length < max(1, prompt.image_span.stop) or prompt.tokens[length:] != suffixes[0]:
            return None
        self._check_length(length + max(map(len, suffixes)))
        return SharedPrefix(texts[0], prompt, length, suffixes)

    def prefill_prefix(self, shared: SharedPrefix) -> Steps[tuple[KVCache, int]]:
        """Returns the shared prefix's KV cache, and how many of its tokens came from the prefix cache."""
        cache, cached = yield from self._resume(shared.text, shared.prompt, shared.length)
        if cache.length < shared.length:
            yield from self._backend.prefill(cache, shared.prompt, shared.length)
        self.prefix_cache.put(_cache_key(shared.prompt), cache)
        return cache, cached

    def max_forks(self, prefix: KVCache) -> int:
        """How many forks may exist at once. Copies get as much memory in all as the prefix cache."""
        if self._backend.forks_share_memory:
            return MAX_FORKS
        budget = max(self.prefix_cache.limit_bytes, _MIN_FORK_BUDGET_BYTES)
        return max(1, min(MAX_FORKS, budget // prefix.nbytes))

    def prefill_suffixes(
        self, prefix: KVCache, suffixes: Sequence[list[int]], cached: int
    ) -> Steps[list[PrefillResult]]:
        """Prefills each suffix on its own fork of `prefix`, several at a time."""
        results = []
        for group in _group_suffixes(suffixes):
            batch = self._backend.batch([prefix.fork(prefix.length) for _ in group])
            # Only a long suffix, which is a group by itself, takes more than one step.
            for start in range(0, len(group[0]), _SUFFIX_BATCH_TOKENS):
                yield
                logits = batch.advance([suffix[start : start + _SUFFIX_BATCH_TOKENS] for suffix in group])
            results += [PrefillResult(*pair, cached) for pair in zip(batch.close(), logits, strict=True)]
        return results

    def _resume(self, text: PromptText, prompt: EncodedPrompt, limit: int) -> Steps[tuple[KVCache, int]]:
        """Returns a KV cache with at most `limit` of the prompt's tokens, and how many were cached.

        For a model whose caches cannot be rewound, it also prefills and stores the prompt's checkpoints.
        """
        key = _cache_key(prompt)[:limit]
        cache = self.prefix_cache.find(key, prompt.image_span) or self._model.new_cache()
        cached = cache.length
        if not self.prefix_cache.can_rewind and self.prefix_cache.limit_bytes:
            for stop in sorted(self._checkpoints(text, prompt, key)):
                min_gain = 1 if stop == prompt.image_span.stop else MIN_PREFIX_TOKENS
                if cache.length + min_gain <= stop <= limit:
                    yield from self._backend.prefill(cache, prompt, stop)
                    self.prefix_cache.put(key, cache)
        return cache, cached

    def _checkpoints(self, text: PromptText, prompt: EncodedPrompt, key: CacheKey) -> set[int]:
        """Where a later prompt is likely to diverge: after the system prompt, and after the images."""
        if prompt.image_span:
            return {prompt.image_span.start, prompt.image_span.stop}
        preamble = self._encoder.tokenize(replace(text, text="\N{REFERENCE MARK}"), 0)
        return {_common_length(preamble, key), self.prefix_cache.longest_match(key), len(key)}

    def _refuse_far_too_long(self, text: str) -> Steps[None]:
        limit, tokens = self._model.context_tokens, 0
        for start in range(0, len(text) - _SLICE_CHARS, _SLICE_CHARS):
            yield
            tokens += len(self._encoder.tokenizer.encode(text[start : start + _SLICE_CHARS]))
            if limit is not None and tokens > 2 * limit:
                raise PromptTooLong(
                    f"The prompt is far longer than the context of {self._model.name}, which is {limit}"
                )

    def _check_length(self, tokens: int) -> None:
        limit = self._model.context_tokens
        if limit is not None and tokens >= limit:
            raise PromptTooLong(
                f"The prompt is {tokens} tokens long, which leaves no room for an answer: "
                f"the context of {self._model.name} is {limit}"
            )


class PromptQueue:
    """The prompts of one request that are not prefilled yet. Call `encode_next`, then `prefill_next`.

    If they share a prefix, it is prefilled once and they go in groups. Otherwise they go one at a time.
    The images are freed as soon as no prompt needs them.
    """

    def __init__(self, prefiller: Prefiller, texts: Sequence[PromptText], images: list[Image]) -> None:
        self._prefiller, self._texts, self._images = prefiller, deque(texts), images
        self._shared = prefiller.find_shared_prefix(texts, images)
        self._prefix: tuple[KVCache, int] | None = None
        self._encoded: EncodedPrompt | None = None

    def encode_next(self) -> list[int]:
        """Returns the length, in tokens, of each prompt that the next prefill may take."""
        if self._shared:
            return [self._shared.length + len(suffix) for suffix in self._next_suffixes(MAX_FORKS)]
        self._encoded = self._prefiller.encode(self._texts[0], self._images)
        if len(self._texts) == 1:
            self._images = []
        return [self._encoded.ids.size]

    def prefill_next(self) -> Steps[list[PrefillResult]]:
        """Prefills the next prompts, as many as fit in memory, and removes them from the queue."""
        if self._shared is None:
            return [(yield from self._prefiller.prefill(self._texts[0], self.pop_encoded()))]
        self._images = []
        if self._prefix is None:
            self._prefix = yield from self._prefiller.prefill_prefix(self._shared)
        prefix, cached = self._prefix
        suffixes = self._next_suffixes(self._prefiller.max_forks(prefix))
        for _ in suffixes:
            self._texts.popleft()
        return (yield from self._prefiller.prefill_suffixes(prefix, suffixes, cached))

    def pop_encoded(self) -> EncodedPrompt:
        """Removes the next prompt without prefilling it. Only for prompts with no shared prefix."""
        prompt, self._encoded = self._encoded, None
        assert prompt
        self._texts.popleft()
        return prompt

    def _next_suffixes(self, count: int) -> list[list[int]]:
        assert self._shared
        return self._shared.suffixes[-len(self._texts) :][:count]


def _cache_key(prompt: EncodedPrompt) -> CacheKey:
    key: list[int | bytes] = list(prompt.tokens)
    if prompt.image_span:
        key[prompt.image_span.start] = prompt.image_digest
    return tuple(key)


def _group_suffixes(suffixes: Sequence[list[int]]) -> Iterator[list[list[int]]]:
    group: list[list[int]] = []
    for suffix in suffixes:
        if group and sum(map(len, group)) + len(suffix) > _SUFFIX_BATCH_TOKENS:
            yield group
            group = []
        group.append(suffix)
    yield group
