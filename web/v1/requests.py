"""OpenAI's request, and its meaning as a `Chat`. Unknown fields are ignored, since clients send many."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from agent.limits import storable
from vlm_engine import Chat, Sampling, Tool, ToolCall, Turn
from vlm_engine.answering.limits import MAX_PICTURES

DEFAULT_TOKENS = 1024
"""Room for a whole answer is set aside as it begins, so with no limit no two could share a batch."""

Text = Annotated[str, AfterValidator(storable)]
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1, le=2**31)]


class Shape(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _take_null_as_absent(cls, given: Any) -> Any:
        return (
            {key: each for key, each in given.items() if each is not None} if type(given) is dict else given
        )


class Address(Shape):
    url: str


class Part(Shape):
    type: Literal["text", "image_url", "refusal"]
    text: Text = ""
    image_url: Annotated[Address | None, BeforeValidator(lambda u: {"url": u} if type(u) is str else u)] = (
        None
    )

    @model_validator(mode="after")
    def _has_its_address(self) -> Self:
        if (self.type == "image_url") != bool(self.image_url):
            raise ValueError("a part has an image_url if, and only if, that is its type")
        return self


class Called(Shape):
    name: Name
    arguments: Text = "{}"


class Call(Shape):
    id: str = ""
    function: Called


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[tuple[Part, ...], BeforeValidator(_as_parts), Field(max_length=256)] = ()
    tool_calls: tuple[Call, ...] = Field((), max_length=128)
    tool_call_id: str = ""

    def as_turn(self, fetch: Callable[[str], bytes]) -> Turn:
        return Turn(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content if part.text),
            tuple(fetch(part.image_url.url) for part in self.content if part.image_url),
            tuple(ToolCall(each.function.name, each.function.arguments, each.id) for each in self.tool_calls),
            self.tool_call_id,
        )


class Function(Shape):
    name: Name
    description: Text = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"properties": {}})


class OfferedTool(Shape):
    type: Literal["function"]
    function: Function


class NamedSchema(Shape):
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("json_schema is missing")
        return self

    def as_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return self.json_schema.json_schema if self.json_schema else {"type": "object"}


class StreamOptions(Shape):
    include_usage: bool = False


class Completion(Shape):
    model: str = Field("default", max_length=500)
    messages: tuple[Message, ...] = Field(min_length=1, max_length=2048)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count = DEFAULT_TOKENS
    max_completion_tokens: Count | None = None
    stop: Annotated[
        tuple[Annotated[str, Field(max_length=256)], ...],
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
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
    tools: tuple[OfferedTool, ...] = Field((), max_length=128)
    tool_choice: Literal["none", "auto", "required"] | OfferedTool = "auto"
    parallel_tool_calls: bool = True
    n: Literal[1] = 1
    modalities: tuple[Literal["text"], ...] = ()
    functions: tuple[object, ...] = Field((), max_length=0, description="Use `tools`.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = [each.function.name for each in self.tools]
        if sum(bool(part.image_url) for each in self.messages for part in each.content) > MAX_PICTURES:
            raise ValueError(f"a request may have at most {MAX_PICTURES} pictures")
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if isinstance(self.tool_choice, OfferedTool) and self.tool_choice.function.name not in names:
            raise ValueError("tool_choice names a function that is not among the tools")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        return self

    def as_chat(self, fetch: Callable[[str], bytes]) -> Chat:
        only = self.tool_choice.function.name if isinstance(self.tool_choice, OfferedTool) else None
        offered = [each.function for each in self.tools if self.tool_choice != "none"]
        penalties = self.presence_penalty, self.frequency_penalty, self.logit_bias
        return Chat(
            tuple(each.as_turn(fetch) for each in self.messages),
            self.max_completion_tokens or self.max_tokens,
            Sampling(self.temperature, self.top_p, max(self.top_k, 0), self.min_p, *penalties, self.seed),
            self.stop,
            self.response_format.as_schema(),
            tuple(Tool(f.name, f.description, f.parameters) for f in offered if only in (None, f.name)),
            must_call=self.tool_choice not in ("none", "auto"),
            most_calls=Chat.most_calls if self.parallel_tool_calls and not only else 1,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )
