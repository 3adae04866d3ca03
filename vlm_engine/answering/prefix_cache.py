"""Remembers what prompts began with, within a bound in bytes. It is policy only, and touches no tensor."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlm_engine.runtime.backend import Context

Key = tuple[int | bytes, ...]
"""A prompt's tokens, with the digest of its pictures in place of their first token."""

LEAST_TOKENS = 16
"""A shorter prefix saves less than it costs to keep."""
MOST_ENTRIES = 256


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class PrefixCache:
    """Where contexts do not rewind, each is a checkpoint, only for prompts that begin with all of it."""

    def __init__(self, limit_bytes: int, *, rewinds: bool) -> None:
        self.limit_bytes = limit_bytes
        self.rewinds = rewinds
        self.nbytes = 0
        self._entries: OrderedDict[Key, Context] = OrderedDict()  # The least recently used first.

    def find(self, key: Key, pictures: range) -> Context | None:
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

    def keep(self, key: Key, context: Context) -> None:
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
