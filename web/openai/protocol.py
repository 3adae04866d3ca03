"""OpenAI's chat completion requests and responses."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from agent.inference.requests import ChatRefusal
from agent.validation import sanitize_text
from vlm_engine import Chat, Generation, Sampling, TokenScore, Tool, ToolCall, Turn
from vlm_engine.types import MAX_IMAGES

DEFAULT_MAX_TOKENS = 1024
"""KV cache for the whole completion is reserved at its start. With no limit, no two could share a batch."""

Text = Annotated[str, AfterValidator(sanitize_text)]
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1, le=2**31)]

JsonObject = dict[str, Any]

MIN_LOGPROB = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class OpenAIModel(BaseModel):
    """A part of a request. Null counts as absent, and unknown fields are ignored, since clients send many."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return (
            {key: each for key, each in value.items() if each is not None} if type(value) is dict else value
        )


class ImageURL(OpenAIModel):
    url: str


class ChatCompletionContentPart(OpenAIModel):
    type: Literal["text", "image_url", "refusal"]
    text: Text = ""
    image_url: Annotated[ImageURL | None, BeforeValidator(lambda u: {"url": u} if type(u) is str else u)] = (
        None
    )

    @model_validator(mode="after")
    def _check_image_url(self) -> Self:
        if (self.type == "image_url") != bool(self.image_url):
            raise ValueError("a part has an image_url if, and only if, that is its type")
        return self


class FunctionCall(OpenAIModel):
    name: Name
    arguments: Text = "{}"


class ChatCompletionMessageToolCall(OpenAIModel):
    id: str = ""
    function: FunctionCall


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatCompletionMessage(OpenAIModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        tuple[ChatCompletionContentPart, ...], BeforeValidator(_as_parts), Field(max_length=256)
    ] = ()
    tool_calls: tuple[ChatCompletionMessageToolCall, ...] = Field((), max_length=128)
    tool_call_id: str = ""

    def as_turn(self, load_image: Callable[[str], bytes]) -> Turn:
        return Turn(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content if part.text),
            tuple(load_image(part.image_url.url) for part in self.content if part.image_url),
            tuple(ToolCall(each.function.name, each.function.arguments, each.id) for each in self.tool_calls),
            self.tool_call_id,
        )


class FunctionDefinition(OpenAIModel):
    name: Name
    description: Text = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"properties": {}})


class ChatCompletionTool(OpenAIModel):
    type: Literal["function"]
    function: FunctionDefinition


class JSONSchema(OpenAIModel):
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(OpenAIModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JSONSchema | None = None

    @model_validator(mode="after")
    def _check_json_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("json_schema is missing")
        return self

    def as_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return self.json_schema.json_schema if self.json_schema else {"type": "object"}


class ChatCompletionStreamOptions(OpenAIModel):
    include_usage: bool = False


class ChatCompletionRequest(OpenAIModel):
    model: str = Field("default", max_length=500)
    messages: tuple[ChatCompletionMessage, ...] = Field(min_length=1, max_length=2048)
    stream: bool = False
    stream_options: ChatCompletionStreamOptions = ChatCompletionStreamOptions()
    max_tokens: Count = DEFAULT_MAX_TOKENS
    max_completion_tokens: Count | None = None
    stop: Annotated[
        tuple[Annotated[str, Field(max_length=256)], ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(max_length=16),
    ] = ()
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat()
    tools: tuple[ChatCompletionTool, ...] = Field((), max_length=128)
    tool_choice: Literal["none", "auto", "required"] | ChatCompletionTool = "auto"
    parallel_tool_calls: bool = True
    n: Literal[1] = 1
    modalities: tuple[Literal["text"], ...] = ()
    functions: tuple[object, ...] = Field((), max_length=0, description="Use `tools`.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        names = [each.function.name for each in self.tools]
        if sum(bool(part.image_url) for each in self.messages for part in each.content) > MAX_IMAGES:
            raise ValueError(f"a request may have at most {MAX_IMAGES} pictures")
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if isinstance(self.tool_choice, ChatCompletionTool) and self.tool_choice.function.name not in names:
            raise ValueError("tool_choice names a function that is not among the tools")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        return self

    def as_chat(self, load_image: Callable[[str], bytes]) -> Chat:
        forced_name = (
            self.tool_choice.function.name if isinstance(self.tool_choice, ChatCompletionTool) else None
        )
        functions = [each.function for each in self.tools if self.tool_choice != "none"]
        penalties = self.presence_penalty, self.frequency_penalty, self.logit_bias
        return Chat(
            tuple(each.as_turn(load_image) for each in self.messages),
            self.max_completion_tokens or self.max_tokens,
            Sampling(self.temperature, self.top_p, max(self.top_k, 0), self.min_p, *penalties, self.seed),
            self.stop,
            self.response_format.as_schema(),
            tuple(
                Tool(f.name, f.description, f.parameters) for f in functions if forced_name in (None, f.name)
            ),
            must_call=self.tool_choice not in ("none", "auto"),
            max_tool_calls=Chat.max_tool_calls if self.parallel_tool_calls and not forced_name else 1,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )


class ChatRejected(Exception):
    def __init__(self, refusal: ChatRefusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


def error_body(refusal: ChatRefusal) -> JsonObject:
    status = refusal.status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = refusal.code or _ERROR_CODES.get(status)
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": code}}


def sse_event(value: JsonObject) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


@dataclass(frozen=True)
class ChatCompletionEncoder:
    """Encodes one response, as a `chat.completion` or as a stream of `chat.completion.chunk`."""

    model: str
    created: int
    include_logprobs: bool
    include_usage: bool
    """Whether a stream ends with a usage chunk."""
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")

    def completion(self, generation: Generation) -> bytes:
        message: JsonObject = {"role": "assistant", "content": generation.text, "refusal": None}
        if calls := _tool_calls(generation):
            message |= {"content": generation.text or None, "tool_calls": calls}
        choice = self._choice({"message": message}, generation.scores, _finish_reason(generation))
        return json.dumps(self._object("chat.completion", [choice]) | {"usage": _usage(generation)}).encode()

    def chunk(self, delta: JsonObject, scores: Sequence[TokenScore] = (), finish: str | None = None) -> bytes:
        chunk = self._object("chat.completion.chunk", [self._choice({"delta": delta}, scores, finish)])
        return sse_event(chunk | {"usage": None} if self.include_usage else chunk)

    def last_chunks(self, generation: Generation) -> bytes:
        calls = [
            self.chunk({"tool_calls": [{"index": n, **each}]})
            for n, each in enumerate(_tool_calls(generation))
        ]
        usage = sse_event(self._object("chat.completion.chunk", []) | {"usage": _usage(generation)})
        last = self.chunk({}, (), _finish_reason(generation))
        return b"".join([*calls, last, usage if self.include_usage else b"", b"data: [DONE]\n\n"])

    def _object(self, kind: str, choices: list[JsonObject]) -> JsonObject:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _choice(self, content: JsonObject, scores: Sequence[TokenScore], finish: str | None) -> JsonObject:
        listed = [
            _token_logprob(each) | {"top_logprobs": [*map(_token_logprob, each.top_logprobs)]}
            for each in scores
        ]
        logprobs = {"content": listed, "refusal": None} if self.include_logprobs else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish}


def _token_logprob(score: TokenScore) -> JsonObject:
    text, logprob = score.token_bytes.decode(errors="replace"), max(score.logprob, MIN_LOGPROB)
    return {"token": text, "logprob": logprob, "bytes": list(score.token_bytes)}


def _tool_calls(generation: Generation) -> list[JsonObject]:
    functions = ({"name": each.name, "arguments": each.arguments} for each in generation.tool_calls)
    return [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": f} for f in functions]


def _finish_reason(generation: Generation) -> str:
    return "tool_calls" if generation.tool_calls and generation.finish == "stop" else generation.finish


def _usage(generation: Generation) -> JsonObject:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.written_tokens,
        "total_tokens": generation.prompt_tokens + generation.written_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
