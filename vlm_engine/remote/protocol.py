"""Builds chat completion requests and parses their responses.

Servers differ in what they accept. Each difference is a "quirk", named by one of the strings below. The names
are stored, so they cannot change.
"""

import base64
import json
import re
import time
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, JsonValue, ValidationError

from vlm_engine.reasoning import strip_reasoning
from vlm_engine.remote.endpoint import AttemptError, RequestRejected, RetryableError, read_error
from vlm_engine.types import Chat, Generation, Sampling, TokenScore, ToolCall, Turn

THINKING_TOKENS = 2048
"""Added to the token limit for a model whose reasoning cannot be turned off."""

NO_MAX_TOKENS = "max_tokens"
NO_SCHEMAS = "json_schema"
NO_JSON_MODE = "response_format"
NO_LOGPROBS = "logprobs"
IGNORES_LOGPROBS = "ignores_logprobs"
THINKS = "thinks"
MUST_THINK = "must_think"
MIN_EFFORTS = {"minimal": "effort_minimal", "low": "effort_low"}
NO_EFFORT = "reasoning_effort"

OPTIONAL_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("seed", "stop", "parallel_tool_calls", "stream_options", "stream"),
)
"""Fields that a request can do without. The quirk of rejecting one has the field's name."""

_DESCRIPTIONS = {
    NO_MAX_TOKENS: "it takes max_completion_tokens in place of max_tokens",
    NO_SCHEMAS: "it follows no JSON schema, so the schema is put in the prompt",
    NO_JSON_MODE: "it has no JSON mode",
    NO_LOGPROBS: "it gives no logprobs, so a yes or no comes with no measure of doubt",
    IGNORES_LOGPROBS: "it gives no logprobs, so a yes or no comes with no measure of doubt",
    THINKS: "its model thinks before it answers, and is asked not to",
    MUST_THINK: f"its model thinks regardless, and gets {THINKING_TOKENS:,} more tokens for that",
    **{quirk: f"the least reasoning that it allows is {effort}" for effort, quirk in MIN_EFFORTS.items()},
}

MAX_STOP_STRINGS = 4
"""OpenAI's limit. Any others are applied to the response here."""
MAX_TOOL_CALLS = 128
_SIGNATURES = {b"\x89PNG": "png", b"GIF8": "gif", b"RIFF": "webp"}

_Count = Annotated[int, Field(ge=0, le=10**9)]

NOT_A_COMPLETION = "its answer is not a chat completion"


def describe_quirk(quirk: str) -> str:
    """Describes a quirk for the owner."""
    return _DESCRIPTIONS.get(quirk, f"it refuses {quirk}, which is left out")


def guess_quirk(error: RequestRejected, fields: Collection[str], quirks: Collection[str]) -> str | None:
    """Returns the quirk that would explain why a request with these fields was rejected."""
    message = str(error).lower()
    if "output limit was reached" in message:  # OpenAI's way to say that thinking took every token.
        return next_thinking_quirk(quirks)
    words = set(re.findall(r"\w+", error.param.lower() or message))
    if (
        "max_tokens" in fields
        and "max_completion_tokens" in message
        and not re.search("too large|context", message)
    ):
        return NO_MAX_TOKENS
    if "reasoning_effort" in fields and words & {"reasoning_effort", "reasoning", "think", "thinking"}:
        offered = (quirk for effort, quirk in MIN_EFFORTS.items() if re.search(rf"\b{effort}\b", message))
        return next((quirk for quirk in offered if quirk not in quirks), NO_EFFORT)
    if "logprobs" in fields and words & {"logprobs", "top_logprobs"}:
        return NO_LOGPROBS
    if "response_format" in fields and words & {"response_format", "json_schema", "schema", "grammar"}:
        return NO_JSON_MODE if NO_SCHEMAS in quirks else NO_SCHEMAS
    return next((name for name in OPTIONAL_FIELDS if name in fields and name in words), None)


def next_thinking_quirk(quirks: Collection[str]) -> str | None:
    """Returns the next quirk to try for a model that has been seen to reason."""
    return next((quirk for quirk in (THINKS, MUST_THINK) if quirk not in quirks), None)


def is_about_one_schema(error: RequestRejected) -> bool:
    """Returns whether only this schema was rejected. OpenAI accepts some schemas and not others."""
    return "invalid schema" in str(error).lower()


def build_body(chat: Chat, model: str, quirks: Collection[str]) -> dict[str, Any]:
    """Builds the JSON body of a request, for a server with these quirks."""
    # Ollama ignores max_completion_tokens and would never stop, so the old name is tried first.
    limit = "max_completion_tokens" if NO_MAX_TOKENS in quirks else "max_tokens"
    optional = {"stream": True, **_sampling(chat.sampling)}
    if "stream" not in quirks:
        optional["stream_options"] = {"include_usage": True}
    if chat.stop:
        optional["stop"] = list(chat.stop[:MAX_STOP_STRINGS])
    if chat.tools and chat.max_tool_calls == 1:
        optional["parallel_tool_calls"] = False
    return {
        "model": model,
        "messages": [_message(turn) for turn in _turns(chat, quirks)],
        limit: chat.max_tokens + (THINKING_TOKENS if MUST_THINK in quirks else 0),
        **{name: value for name, value in optional.items() if name not in quirks},
        **_reasoning(quirks),
        **_scores(chat, quirks),
        **_format(chat, quirks),
        **_tools(chat),
    }


def _sampling(sampling: Sampling) -> dict[str, Any]:
    """Returns the sampling fields. Temperature is always sent, since a server's default is seldom 0."""
    defaults = asdict(Sampling())
    changed = {name: value for name, value in vars(sampling).items() if value != defaults[name]}
    if sampling.logit_bias:
        changed["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    return {"temperature": sampling.temperature, **changed}


def _reasoning(quirks: Collection[str]) -> dict[str, Any]:
    """Asks a reasoning model to reason as little as it can. OpenAI rejects this field for other models."""
    if THINKS not in quirks or NO_EFFORT in quirks:
        return {}
    allowed = [effort for effort, quirk in MIN_EFFORTS.items() if quirk in quirks]
    return {"reasoning_effort": allowed[-1] if allowed else "none"}


def _scores(chat: Chat, quirks: Collection[str]) -> dict[str, Any]:
    # llama.cpp refuses to stream them together with tools.
    if chat.top_logprobs is None or chat.tools or NO_LOGPROBS in quirks:
        return {}
    return {"logprobs": True, "top_logprobs": chat.top_logprobs}


def _format(chat: Chat, quirks: Collection[str]) -> dict[str, Any]:
    if chat.schema is None or NO_JSON_MODE in quirks:
        return {}
    if NO_SCHEMAS in quirks:
        return {"response_format": {"type": "json_object"}}
    named = {"name": "answer", "schema": dict(chat.schema)}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _tools(chat: Chat) -> dict[str, Any]:
    if not chat.tools:
        return {}
    functions = [vars(tool) | {"parameters": dict(tool.parameters)} for tool in chat.tools]
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": "required" if chat.must_call else "auto",
    }


def _turns(chat: Chat, quirks: Collection[str]) -> tuple[Turn, ...]:
    if chat.schema is None or NO_SCHEMAS not in quirks:
        return chat.turns
    instruction = f"Answer only with JSON that fits this schema: {json.dumps(dict(chat.schema))}"
    *earlier, last = chat.turns
    if last.role != "user":
        return (*chat.turns, Turn("user", instruction))
    return (*earlier, replace(last, text=f"{last.text}\n{instruction}"))


def _message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text}
    if turn.images:
        images = [{"type": "image_url", "image_url": {"url": _data_url(each)}} for each in turn.images]
        message["content"] = [*images, {"type": "text", "text": turn.text}]
    if turn.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.tool_calls
        ]
    if turn.tool_call_id:
        message["tool_call_id"] = turn.tool_call_id
    return message


def _data_url(image: bytes) -> str:
    return f"data:image/{_SIGNATURES.get(image[:4], 'jpeg')};base64,{base64.b64encode(image).decode()}"


class _Logprob(BaseModel):
    token: str = ""
    token_bytes: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    logprob: Annotated[float, Field(allow_inf_nan=False)] | None = None
    top_logprobs: list["_Logprob"] | None = None

    def read(self) -> TokenScore:
        """Converts to a `TokenScore`. JSON has no minus infinity, so llama.cpp may send null for it."""
        token_bytes = bytes(self.token_bytes) if self.token_bytes else self.token.encode()
        logprob = -9999.0 if self.logprob is None else min(self.logprob, 0.0)
        return TokenScore(token_bytes, logprob, tuple(each.read() for each in self.top_logprobs or ()))


class _Logprobs(BaseModel):
    content: list[_Logprob] | None = None


class _Function(BaseModel):
    name: str | None = None
    arguments: str | dict[str, JsonValue] | None = None


class _ToolCallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function = _Function()


class _Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: JsonValue = None
    """llama.cpp's name."""
    reasoning: JsonValue = None
    """Ollama's."""
    tool_calls: list[_ToolCallDelta] | None = None


class _Choice(BaseModel):
    delta: _Delta | None = Field(None, validation_alias=AliasChoices("delta", "message"))
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _TokenDetails(BaseModel):
    cached_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None


class _Usage(BaseModel):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Chunk(BaseModel):
    """The fields that are read from one streamed chunk, or from a whole response."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: JsonValue = None


class ResponseParser:
    """Collects the chunks of one response, and times them."""

    def __init__(self) -> None:
        self.finish: str | None = None
        self.num_chunks = 0
        self._texts: list[str] = []
        self._scores: list[TokenScore] = []
        self._calls: list[tuple[int | None, ToolCall]] = []
        self._usage = _Usage()
        self._has_streamed_reasoning = False
        self._started_s = self._first_s = self._last_s = time.perf_counter()

    def add(self, data: bytes) -> None:
        try:
            chunk = _Chunk.model_validate_json(data)
        except ValidationError:
            raise AttemptError(NOT_A_COMPLETION) from None
        if chunk.error:
            raise RetryableError(f"it failed while answering: {read_error(chunk.error)[0]}")
        self._usage = chunk.usage or self._usage
        if chunk.choices:
            self._add_choice(chunk.choices[0])

    @property
    def has_reasoning(self) -> bool:
        text = "".join(self._texts).strip()
        return self._has_streamed_reasoning or self._reasoning_tokens > 0 or strip_reasoning(text) != text

    def generation(self, chat: Chat) -> Generation:
        """Returns the response so far, without its reasoning and cut at the first stop string."""
        usage, text = self._usage, strip_reasoning("".join(self._texts))
        cut_at = min((text.index(stop) for stop in chat.stop if stop and stop in text), default=None)
        prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or self.num_chunks
        cached = min((usage.prompt_tokens_details or _TokenDetails()).cached_tokens or 0, prompt)
        streamed = completion - (0 if self._has_streamed_reasoning else self._reasoning_tokens)
        first_s, decode_s = self._first_s - self._started_s, self._last_s - self._first_s
        calls = (
            replace(call, arguments=call.arguments or "{}") for _, call in self._calls[: chat.max_tool_calls]
        )
        return Generation(
            text=text[:cut_at],
            tokens=[],
            prompt_tokens=prompt,
            prefill_tps=(prompt - cached) / first_s if first_s else 0,
            decode_tps=max(streamed - 1, 0) / decode_s if self.num_chunks > 1 and decode_s else 0,
            total_s=self._last_s - self._started_s,
            kv_bytes=0,
            cached_tokens=cached,
            finish="length" if self.finish == "length" and cut_at is None else "stop",
            first_token_s=first_s,
            tool_calls=tuple(calls),
            scores=tuple(self._scores),
            unlisted_tokens=completion,
        )

    @property
    def _reasoning_tokens(self) -> int:
        return (self._usage.completion_tokens_details or _TokenDetails()).reasoning_tokens or 0

    def _add_choice(self, choice: _Choice) -> None:
        delta, now_s = choice.delta or _Delta(), time.perf_counter()
        if delta.refusal or choice.finish_reason == "content_filter":
            raise AttemptError("it declined to answer")
        is_reasoning = bool(delta.reasoning_content or delta.reasoning)
        has_content = bool(delta.content or delta.tool_calls or is_reasoning)
        if has_content or choice.finish_reason:
            self._first_s, self._last_s = self._first_s if self.num_chunks else now_s, now_s
        if has_content:
            self.num_chunks += 1
        self._has_streamed_reasoning |= is_reasoning
        self.finish = choice.finish_reason or self.finish
        self._texts.append(delta.content or "")
        if choice.logprobs and (delta.content or not is_reasoning):
            self._scores += [score.read() for score in choice.logprobs.content or ()]
        for call in delta.tool_calls or ():
            self._add_tool_call(call)

    def _add_tool_call(self, delta: _ToolCallDelta) -> None:
        """Extends a tool call or starts one. A new id also starts one, since some servers send no index."""
        arguments = delta.function.arguments
        more = json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""
        for at, (index, call) in reversed(list(enumerate(self._calls))):
            if index == delta.index and (delta.id == call.id if delta.id else not delta.function.name):
                name = call.name or delta.function.name or ""
                self._calls[at] = index, ToolCall(name, call.arguments + more, call.id)
                return
        if len(self._calls) >= MAX_TOOL_CALLS:
            raise AttemptError("it makes too many tool calls")
        self._calls.append((delta.index, ToolCall(delta.function.name or "", more, delta.id or "")))


def extract_json(text: str) -> str | None:
    """Returns the JSON in a text. Without a schema, models often put it in a fence or after a preamble."""
    opening = re.search(r"[{\[]", text)
    for start in (0, opening.start() if opening else 0):
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        if text[start] in "{[" or end == len(text):
            return text[start:end]
    return None
