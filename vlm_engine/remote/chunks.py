"""The parts of a server's answer that are read. A streamed piece and a whole answer differ in one name."""

from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field, JsonValue

from vlm_engine.generation import TokenScore

Count = Annotated[int, Field(ge=0, le=10**9)]


class Score(BaseModel):
    token: str = ""
    spelling: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    logprob: Annotated[float, Field(allow_inf_nan=False)] | None = None
    top_logprobs: list["Score"] | None = None

    def read(self) -> TokenScore:
        """JSON has no minus infinity, so llama.cpp may write null for it."""
        spelling = bytes(self.spelling) if self.spelling else self.token.encode()
        logprob = -9999.0 if self.logprob is None else min(self.logprob, 0.0)
        return TokenScore(spelling, logprob, tuple(each.read() for each in self.top_logprobs or ()))


class Scores(BaseModel):
    content: list[Score] | None = None


class Function(BaseModel):
    name: str | None = None
    arguments: str | dict[str, JsonValue] | None = None


class Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: Function = Function()


class Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: JsonValue = None
    """llama.cpp's name."""
    reasoning: JsonValue = None
    """Ollama's."""
    tool_calls: list[Call] | None = None


class Alternative(BaseModel):
    delta: Delta | None = Field(None, validation_alias=AliasChoices("delta", "message"))
    logprobs: Scores | None = None
    finish_reason: str | None = None


class Details(BaseModel):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class Usage(BaseModel):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None


class Chunk(BaseModel):
    choices: list[Alternative] | None = None
    usage: Usage | None = None
    error: JsonValue = None
