"""The lines of JSON that answer a request: any number with progress, then one with its outcome."""

from typing import Generic, Self, cast

from pydantic import BaseModel

from agent.errors import BadInput
from agent.results import Progress
from gatepost.errors import CommandError, explain
from gatepost.requests.base import Result


class Failure(BaseModel):
    message: str
    status: int
    bad_input: bool

    @classmethod
    def of(cls, error: Exception) -> Self:
        explained = explain(error)
        return cls(
            message=str(explained).encode(errors="replace").decode(),
            status=explained.status,
            bad_input=isinstance(error, BadInput),
        )

    def as_error(self) -> Exception:
        return BadInput(self.message) if self.bad_input else CommandError(self.message, self.status)


class Reply(BaseModel, Generic[Result]):
    """With nothing set, it says only that the work goes on, or waits for its turn."""

    progress: Progress | None = None
    result: Result | None = None
    failure: Failure | None = None

    @classmethod
    def holding(cls, result: type[Result]) -> "type[Reply[Result]]":
        return cast("type[Reply[Result]]", cls.__class_getitem__(result))
