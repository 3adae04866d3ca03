"""Turns tokens into text as they arrive, and finds stop strings in it."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from vlm_engine.reasoning import REASONING_TAGS, ReasoningFilter, strip_reasoning

OnText = Callable[[str], None]

CALL_TAGS = ("<tool_call>", "</tool_call>")
_MOST_HELD_TOKENS = 8

# MERGED
# Turns an answer's tokens into its text, whole or as it grows.


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        # Special tokens are dropped from text, but these must stay until thoughts and calls are found.
        kept = (*REASONING_TAGS, *REASONING_TAGS.values(), *CALL_TAGS)
        self._markers = {added[text]: text for text in kept if text in added}

    def spell(self, tokens: list[int]) -> str:
        return "".join(
            "".join(self._markers[token] for token in run)
            if is_marker
            else self._tokenizer.decode(list(run), skip_special_tokens=True)
            for is_marker, run in groupby(tokens, self._markers.__contains__)
        )


class IncrementalDetokenizer:
    """`is_data` is for constrained JSON, which has no thoughts, and whose strings may hold anything."""

    def __init__(
        self,
        speller: Detokenizer,
        on_text: OnText | None = None,
        *,
        is_data: bool = False,
        trims: bool = True,
    ) -> None:
        self.tokens: list[int] = []
        self._spell = speller.spell
        self._on_text = on_text
        self._sieve = None if is_data else ReasoningFilter(trims=trims)
        self._before = self._told = 0

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if self._on_text:
            self._tell(is_last=False)

    def finish(self) -> str:
        if self._on_text:
            self._tell(is_last=True)
        text = self._spell(self.tokens)
        return strip_reasoning(text) if self._sieve else text

    def _tell(self, *, is_last: bool) -> None:
        # A token's spelling depends on the one before it, and a character may take several tokens.
        old, new = (
            self._spell(self.tokens[self._before : self._told]),
            self._spell(self.tokens[self._before :]),
        )
        is_cut = (
            new.endswith("\N{REPLACEMENT CHARACTER}") and len(self.tokens) - self._told < _MOST_HELD_TOKENS
        )
        if not is_last and (is_cut or new == old):
            return
        self._before, self._told = self._told, len(self.tokens)
        piece = new[len(old) :]
        if self._sieve:
            piece = self._sieve.add(piece) + (self._sieve.finish() if is_last else "")
        if piece and self._on_text:
            self._on_text(piece)


# MERGED
# Ends a growing text at the first of some strings.


class StopChecker:
    """It holds back what may be the start of one, so that no part of it is ever passed on."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [each for each in stops if each]
        self._held = ""
        self.found: str | None = None

    def add(self, piece: str) -> str:
        if self.found:
            return ""
        text = self._held + piece
        if hit := min(((text.find(each), each) for each in self._stops if each in text), default=None):
            self._held, self.found = "", hit[1]
            return text[: hit[0]]
        starts = (at for at in range(len(text)) if any(each.startswith(text[at:]) for each in self._stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
