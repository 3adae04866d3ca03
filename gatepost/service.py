"""What commands ask for, in a form that is the same in this process and through a running `serve`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Protocol
from urllib.parse import quote, unquote

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from agent.results import Analysis, Answer, Matches, Progress

OnProgress = Callable[[Progress], None]

# A file's name is bytes, which need not be the UTF-8 that JSON demands, so it travels percent-encoded.
AnyPath = Annotated[
    Path,
    PlainSerializer(lambda path: quote(os.fsencode(path)), return_type=str, when_used="json"),
    BeforeValidator(lambda path: unquote(path, errors="surrogateescape") if isinstance(path, str) else path),
]


class Message(BaseModel):
    """Paths are absolute, since `serve` has a working folder of its own."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class AnalyzeOptions(Message):
    camera: str | None = None
    start: AwareDatetime | None = None
    describe: bool = True
    detector: AnyPath | None = None


class AnalyzeRequest(Message):
    path: AnyPath
    options: AnalyzeOptions


class SearchRequest(Message):
    text: str
    limit: int


class AskRequest(Message):
    text: str
    now: AwareDatetime | None = None


class GenerateRequest(Message):
    prompt: str
    max_tokens: int
    pictures: tuple[bytes, ...] = ()
    model: str | None = None


class Generated(Message):
    text: str
    tokens: list[int]
    prompt_tokens: int
    prefill_tps: float
    decode_tps: float
    total_s: float
    kv_bytes: int
    peak_rss_mb: float


class Service(Protocol):
    """A file or text that cannot be used raises `BadInput`, wherever the work is done."""

    def analyze(self, request: AnalyzeRequest, on_progress: OnProgress) -> Analysis: ...

    def search(self, request: SearchRequest) -> Matches: ...

    def ask(self, request: AskRequest) -> Answer: ...

    def generate(self, request: GenerateRequest) -> Generated: ...
