"""Turns tokens into text, whole or as they arrive, and finds stop strings in it."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from vlm_engine.generation.request import TOOL_END_TAG, TOOL_START_TAG
from vlm_engine.reasoning import REASONING_TAGS, ReasoningFilter, strip_reasoning

_MAX_HELD_TOKENS = 8
"""How long to wait for the rest of a character whose bytes are split over several tokens."""


class Detokenizer:
    """A model's tokenizer, as decoding needs it."""

    def __init__(self, tokenizer: Any, end_tokens: list[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._vocabulary: LLTokenizer | None = None
        added = tokenizer.get_added_vocab()
        tags = (*REASONING_TAGS, *REASONING_TAGS.values(), TOOL_START_TAG, TOOL_END_TAG)
        self._tags = {added[tag]: tag for tag in tags if tag in added}

    def decode(self, tokens: list[int]) -> str:
        """Returns the text without special tokens, except for the tags of reasoning and tool calls."""
        return "".join(
            "".join(self._tags[token] for token in run)
            if is_tag
            else self._tokenizer.decode(list(run), skip_special_tokens=True)
            for is_tag, run in groupby(tokens, self._tags.__contains__)
        )

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        return self.vocabulary.decode_bytes([token]) if token < self.vocabulary.vocab_size else b""

    @property
    def vocabulary(self) -> LLTokenizer:
        """llguidance's index of the tokens. It is large, so it is built on first use and can be dropped."""
        if self._vocabulary is None:
            self._vocabulary = from_tokenizer(self._tokenizer, eos_token=self._end_tokens)
        return self._vocabulary

    @property
    def has_vocabulary(self) -> bool:
        return self._vocabulary is not None

    def drop_vocabulary(self) -> None:
        self._vocabulary = None


class IncrementalDetokenizer:
    """Collects one sequence's tokens, and passes each new piece of text to `on_text`.

    Reasoning and surrounding spaces are removed, unless the text `is_verbatim`. That is for JSON, which has
    no reasoning and whose strings may hold anything.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        on_text: Callable[[str], None] | None = None,
        *,
        is_verbatim: bool = False,
        strips_end: bool = True,
    ) -> None:
        self.tokens: list[int] = []
        self._decode = detokenizer.decode
        self._on_text = on_text
        self._filter = None if is_verbatim else ReasoningFilter(strips_end=strips_end)
        self._prefix_offset = self._read_offset = 0  # The tokens of the last piece lie between these.

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if self._on_text:
            self._emit(is_last=False)

    def finish(self) -> str:
        """Passes on any text that was held back, and returns the whole text."""
        if self._on_text:
            self._emit(is_last=True)
        text = self._decode(self.tokens)
        return strip_reasoning(text) if self._filter else text

    def _emit(self, *, is_last: bool) -> None:
        # A token's text depends on the token before it, so the last piece is decoded again with it.
        old = self._decode(self.tokens[self._prefix_offset : self._read_offset])
        new = self._decode(self.tokens[self._prefix_offset :])
        num_held = len(self.tokens) - self._read_offset
        is_mid_character = new.endswith("\N{REPLACEMENT CHARACTER}") and num_held < _MAX_HELD_TOKENS
        if not is_last and (is_mid_character or new == old):
            return
        self._prefix_offset, self._read_offset = self._read_offset, len(self.tokens)
        piece = new[len(old) :]
        if self._filter:
            piece = self._filter.add(piece) + (self._filter.finish() if is_last else "")
        if piece and self._on_text:
            self._on_text(piece)


class StopChecker:
    """Cuts a stream of text at the first stop string. Text that may be the start of one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [each for each in stops if each]
        self._held = ""
        self.found: str | None = None

    def add(self, piece: str) -> str:
        """Returns the text that is now safe to pass on."""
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
        """Returns the text that was held back."""
        held, self._held = self._held, ""
        return held
