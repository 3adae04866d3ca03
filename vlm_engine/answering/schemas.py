"""Holds an answer to a JSON schema, by forbidding every token that would break it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from vlm_engine.errors import BadRequest, ModelError
from vlm_engine.runtime.backend import Logits
from vlm_engine.runtime.prompts import Prompter


def compile_schema(schema: Mapping[str, Any]) -> str:
    # Left free to indent, a small model can spend all its tokens on white space.
    layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=layout)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"The schema cannot be used: {error}") from error
    if fault := LLMatcher.validate_grammar(grammar):
        raise BadRequest(f"The schema cannot be used: {fault[:300]}")
    return grammar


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
            raise ModelError(f"The answer cannot be held to the schema: {self._matcher.get_error()[:300]}")
        return token
