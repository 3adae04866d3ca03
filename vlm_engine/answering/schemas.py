"""Holds an answer to a JSON schema, by forbidding every token that would break it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from vlm_engine.errors import BadRequest
from vlm_engine.runtime.backend import Logits
from vlm_engine.runtime.prompts import Prompter

MOST_CHARS = 256_000
MOST_NESTING = 1500
"""The number of references, times the depth. Far past this, llguidance's stack overflows."""


def compile_schema(schema: Mapping[str, Any], *, is_lenient: bool = False) -> str:
    """If it `is_lenient`, a keyword that cannot be enforced is passed over, and not refused."""
    # Left free to indent, a small model can spend all its tokens on white space.
    layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    layout |= {"lenient": is_lenient, "coerce_one_of": is_lenient}
    try:
        text, targets = json.dumps(schema), set[str]()
        if len(text) > MOST_CHARS:
            raise ValueError(f"it has more than {MOST_CHARS:,} characters")
        if _depth(schema, targets) * (len(targets) + 1) > MOST_NESTING:
            raise ValueError("it has too many references")
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=layout)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"The schema cannot be used: {error}") from error
    if fault := LLMatcher.validate_grammar(grammar):
        raise BadRequest(f"The schema cannot be used: {fault[:300]}")
    return grammar


def _depth(part: object, targets: set[str]) -> int:
    """On the way, it adds each reference to `targets`."""
    if isinstance(part, Mapping):
        targets.update([str(part["$ref"])] if "$ref" in part else [])
        part = list(part.values())
    return (
        1 + max((_depth(each, targets) for each in part), default=0) if isinstance(part, list | tuple) else 0
    )


def index_vocabulary(prompter: Prompter) -> LLTokenizer:
    return from_tokenizer(prompter.tokenizer, eos_token=prompter.end_tokens)


class Constraint:
    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def pick(self, logits: Logits, choose: Callable[[Logits], Any] = np.argmax) -> int:
        """Chooses among the tokens that the schema allows."""
        allowed = np.flatnonzero(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)])
        masked = np.full_like(logits, -np.inf)
        masked[allowed] = logits[allowed]
        token = int(choose(masked)) if allowed.size else None
        if token is None or not self._matcher.consume_token(token) or self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:200]
            raise BadRequest(f"The answer cannot be held to the schema: {cause}")
        return token
