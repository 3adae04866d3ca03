"""Answers and errors, in OpenAI's shapes."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vlm_engine import Generation, TokenScore
from web.v1.chats import Refusal

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


def error_of(refusal: Refusal) -> Json:
    status = refusal.status
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = refusal.code or _CODES.get(status)
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": code}}


def event(value: Json) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


@dataclass(frozen=True)
class Envelope:
    model: str
    created: int
    has_scores: bool
    has_usage: bool
    """Whether a stream ends with it."""
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")

    def whole(self, written: Generation) -> bytes:
        message: Json = {"role": "assistant", "content": written.text, "refusal": None}
        if calls := _calls(written):
            message |= {"content": written.text or None, "tool_calls": calls}
        choice = self._choice({"message": message}, written.scores, _finish(written))
        return json.dumps(self._wrapped("chat.completion", [choice]) | {"usage": _usage(written)}).encode()

    def chunk(self, delta: Json, scores: Sequence[TokenScore] = (), finish: str | None = None) -> bytes:
        chunk = self._wrapped("chat.completion.chunk", [self._choice({"delta": delta}, scores, finish)])
        return event(chunk | {"usage": None} if self.has_usage else chunk)

    def ending(self, written: Generation) -> bytes:
        calls = [self.chunk({"tool_calls": [{"index": n, **each}]}) for n, each in enumerate(_calls(written))]
        usage = event(self._wrapped("chat.completion.chunk", []) | {"usage": _usage(written)})
        last = self.chunk({}, (), _finish(written))
        return b"".join([*calls, last, usage * self.has_usage, b"data: [DONE]\n\n"])

    def _wrapped(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _choice(self, content: Json, scores: Sequence[TokenScore], finish: str | None) -> Json:
        listed = [_score(each) | {"top_logprobs": [*map(_score, each.rivals)]} for each in scores]
        logprobs = {"content": listed, "refusal": None} if self.has_scores else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish}


def _score(score: TokenScore) -> Json:
    text, logprob = score.spelling.decode(errors="replace"), max(score.logprob, LEAST_LOGPROB)
    return {"token": text, "logprob": logprob, "bytes": list(score.spelling)}


def _calls(written: Generation) -> list[Json]:
    functions = ({"name": each.name, "arguments": each.arguments} for each in written.tool_calls)
    return [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": f} for f in functions]


def _finish(written: Generation) -> str:
    return "tool_calls" if written.tool_calls and written.finish == "stop" else written.finish


def _usage(written: Generation) -> Json:
    return {
        "prompt_tokens": written.prompt_tokens,
        "completion_tokens": written.written_tokens,
        "total_tokens": written.prompt_tokens + written.written_tokens,
        "prompt_tokens_details": {"cached_tokens": written.cached_tokens},
    }
