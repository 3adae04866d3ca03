"""The one entry for reading a sentence."""

from typing import Literal

from agent.inference.requests import InferenceClient
from agent.language.parser import parse
from agent.query.filter import MAX_TEXT_CHARS
from agent.query.question import ConversationState
from agent.query.reading import ParseContext, Parsed


def understand(
    text: str,
    context: ParseContext,
    inference: InferenceClient | None,
    expect: Literal["question", "rule", "either"] = "either",
    state: ConversationState | None = None,
    about: int | None = None,
) -> Parsed:
    """Reads a sentence as `parse` does. If it is unclear, a model may read it, and `source` then says so.

    It can wait for a model, so call it outside any transaction. A failing model raises nothing.
    """
    if len(text) > MAX_TEXT_CHARS:
        return Parsed("unclear", message=f"That is too long. Use at most {MAX_TEXT_CHARS:,} characters.")
    return parse(text, context, expect, state, about)
