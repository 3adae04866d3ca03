"""What every request is, and who does it."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Generic, Protocol, TypeVar
from urllib.parse import quote, unquote

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from agent.results import Progress

if TYPE_CHECKING:
    from gatepost.local import LocalService

OnProgress = Callable[[Progress], None]
Result = TypeVar("Result", bound=BaseModel)

# A file's name is bytes, which need not be the UTF-8 that JSON demands, so it travels percent-encoded.
AnyPath = Annotated[
    Path,
    PlainSerializer(lambda path: quote(os.fsencode(path)), return_type=str, when_used="json"),
    BeforeValidator(lambda path: unquote(path, errors="surrogateescape") if isinstance(path, str) else path),
]


class Message(BaseModel):
    """Paths are absolute, since `serve` has a working folder of its own."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Done(Message):
    ok: bool = True


class Request(Message, Generic[Result]):
    """One kind of work. To add another, subclass this in one of the modules that `kinds` lists."""

    def do(self, service: "LocalService", on_progress: OnProgress) -> Result:
        raise NotImplementedError

    @classmethod
    def result_type(cls) -> type[Result]:
        kind: type[Result] = inspect.signature(cls.do).return_annotation
        return kind


class Service(Protocol):
    def call(self, request: Request[Result], on_progress: OnProgress | None = None) -> Result:
        """A file or text that cannot be used raises `BadInput`, wherever the work is done."""
        ...
