"""Model calls as values, and the interfaces through which they are made.

To add a kind of call, write its class here and its handler in `handlers.py`. A request holds only JSON
values and encoded images, so it can be run in this process, in the engine process or on a worker.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, ClassVar, Generic, Protocol, TypeVar, get_args
from uuid import UUID

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, ConfigDict, GetPydanticSchema, PlainSerializer

from vlm_engine import Chat, Choice, Generation, ModelError, Question, TokenScore

ResultT = TypeVar("ResultT")


class Priority(IntEnum):
    """Lower goes first. The numbers are stored with jobs, so the gaps leave room for new levels."""

    ALERT = 10
    INTERACTIVE = 20
    DESCRIPTION = 30
    SCHEDULED = 40


class NoWorkerAvailable(ModelError):
    """No worker could be reached, so the request was not tried."""


def _parse_unit_vectors(rows: list[list[float]]) -> NDArray[np.float32]:
    """Checks vectors that arrive as JSON, because one bad vector in the store would spoil every search."""
    vectors = np.array(rows, np.float32)
    if rows and not np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=0.01):
        raise ValueError("the vectors are not of unit length")
    return vectors


@dataclass(frozen=True, slots=True)
class Embeddings:
    """One vector of unit length for each input. Only vectors from the same model can be compared."""

    model: str
    vectors: Annotated[
        NDArray[np.float32],
        GetPydanticSchema(lambda _, handler: handler(list[list[float]])),
        AfterValidator(_parse_unit_vectors),
        PlainSerializer(lambda rows: rows.tolist()),
    ]


@dataclass(frozen=True, kw_only=True)
class InferenceRequest(Generic[ResultT]):
    """One call to a model."""

    __pydantic_config__: ClassVar = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    priority: int

    @classmethod
    def result_type(cls) -> Any:
        """Returns the type in the brackets of the class's base, for reading a worker's JSON."""
        [base] = vars(cls)["__orig_bases__"]
        return get_args(base)[0]


@dataclass(frozen=True)
class EmbedImages(InferenceRequest[Embeddings]):
    images: Sequence[bytes]


@dataclass(frozen=True)
class EmbedText(InferenceRequest[Embeddings]):
    text: str


@dataclass(frozen=True)
class FindNearestSentences(InferenceRequest[list[tuple[str, float]]]):
    """Fills in English patterns to mean most nearly what `text` does, in whatever language that is.

    Each slot lists options, and each option gives the words for some of the patterns' fields. The result has
    each pattern's sentence and its similarity, the nearest first.
    """

    text: str
    patterns: Sequence[str]
    slots: Sequence[Sequence[Mapping[str, str]]]


@dataclass(frozen=True, kw_only=True)
class VlmRequest(InferenceRequest[ResultT]):
    """A call to a vision-language model. Only these can be routed to a remote engine."""

    images: Sequence[bytes] = ()


@dataclass(frozen=True)
class Generate(VlmRequest[Generation]):
    prompt: str
    max_tokens: int


@dataclass(frozen=True)
class GenerateEach(VlmRequest[list[Generation]]):
    """Answers several prompts about the same images, which the built-in engine encodes only once."""

    prompts: Sequence[str]
    max_tokens: int


@dataclass(frozen=True)
class GenerateJson(VlmRequest[str | None]):
    """Writes JSON that fits a schema. The result is None if the model is too small for the task."""

    prompt: str
    schema: Mapping[str, Any]
    max_tokens: int
    min_parameters: int = 10**9
    """Below the default, a model does not follow instructions. A remote model counts as large enough."""


@dataclass(frozen=True)
class Choose(VlmRequest[list[Choice]]):
    """Answers yes/no or multiple-choice questions."""

    questions: Sequence[Question]


class InferenceClient(Protocol):
    def submit(self, request: InferenceRequest[ResultT]) -> ResultT:
        """Runs a request and waits for it. Any thread may call this. A failure raises `ModelError`."""
        ...


@dataclass(frozen=True)
class ChatRefusal:
    """Why a chat failed, as an HTTP status and the fields of OpenAI's error object."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None


@dataclass(frozen=True)
class ChatHandle:
    """Identifies a running chat."""

    id: UUID
    model: str


@dataclass(frozen=True)
class ChatCursor:
    """How many characters and token scores of a reply the caller already has."""

    chars: int = 0
    scores: int = 0


@dataclass(frozen=True)
class ChatUpdate:
    """What a chat has produced after a cursor. `result` is set once it has finished."""

    text: str
    scores: tuple[TokenScore, ...]
    result: Generation | None


class ChatService(Protocol):
    """Streams chats for `/v1`. Failures are returned, not raised, so they can come from another process."""

    def models(self) -> list[str] | ChatRefusal: ...

    def begin(self, model: str, chat: Chat) -> ChatHandle | ChatRefusal: ...

    def read(self, handle: ChatHandle, cursor: ChatCursor | None) -> ChatUpdate | ChatRefusal:
        """Waits briefly, then returns what follows `cursor`. With no cursor, only the final result is set."""

    def end(self, handle: ChatHandle) -> None:
        """Forgets the chat, and cancels it if it is still running."""
