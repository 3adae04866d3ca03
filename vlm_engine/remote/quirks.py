"""The ways in which servers differ, and which of them a refusal points to."""

import re
from collections.abc import Collection

from vlm_engine.remote.failures import Refusal

THINKING_TOKENS = 2048

NEW_LIMIT = "max_tokens"
NO_SCHEMAS = "json_schema"
NO_JSON_MODE = "response_format"
NO_LOGPROBS = "logprobs"
IGNORES_LOGPROBS = "ignores_logprobs"
THINKS = "thinks"
MUST_THINK = "must_think"
LEAST_EFFORTS = {"minimal": "effort_minimal", "low": "effort_low"}
NO_EFFORT = "reasoning_effort"

OPTIONAL = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("seed", "stop", "parallel_tool_calls", "stream_options", "stream"),
)
"""Fields that a request can do without. Each is also the name of the quirk of refusing it."""

_MEANINGS = {
    NEW_LIMIT: "it takes max_completion_tokens in place of max_tokens",
    NO_SCHEMAS: "it follows no JSON schema, so the schema is put in the prompt",
    NO_JSON_MODE: "it has no JSON mode",
    NO_LOGPROBS: "it gives no logprobs, so a yes or no comes with no measure of doubt",
    IGNORES_LOGPROBS: "it gives no logprobs, so a yes or no comes with no measure of doubt",
    THINKS: "its model thinks before it answers, and is asked not to",
    MUST_THINK: f"its model thinks regardless, and gets {THINKING_TOKENS:,} more tokens for that",
    **{quirk: f"the least reasoning that it allows is {effort}" for effort, quirk in LEAST_EFFORTS.items()},
}


def meaning(quirk: str) -> str:
    return _MEANINGS.get(quirk, f"it refuses {quirk}, which is left out")


def lesson(refusal: Refusal, sent: Collection[str], known: Collection[str]) -> str | None:
    """The quirk that would explain the refusal of a request with these fields."""
    said = str(refusal).lower()
    if "output limit was reached" in said:  # OpenAI's way to say that thinking took every token.
        return about_thinking(known)
    words = set(re.findall(r"\w+", refusal.param.lower() or said))
    if "max_tokens" in sent and "max_completion_tokens" in said and not re.search("too large|context", said):
        return NEW_LIMIT
    if "reasoning_effort" in sent and words & {"reasoning_effort", "reasoning", "think", "thinking"}:
        offered = (quirk for effort, quirk in LEAST_EFFORTS.items() if re.search(rf"\b{effort}\b", said))
        return next((quirk for quirk in offered if quirk not in known), NO_EFFORT)
    if "logprobs" in sent and words & {"logprobs", "top_logprobs"}:
        return NO_LOGPROBS
    if "response_format" in sent and words & {"response_format", "json_schema", "schema", "grammar"}:
        return NO_JSON_MODE if NO_SCHEMAS in known else NO_SCHEMAS
    return next((name for name in OPTIONAL if name in sent and name in words), None)


def about_thinking(known: Collection[str]) -> str | None:
    """What to try next with a model that has been seen to think."""
    return next((quirk for quirk in (THINKS, MUST_THINK) if quirk not in known), None)


def is_about_one_schema(refusal: Refusal) -> bool:
    """OpenAI takes only some schemas, and refusing one says nothing of the next."""
    return "invalid schema" in str(refusal).lower()
