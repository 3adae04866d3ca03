"""What is stored of the engines, and what is shown of them."""

import os
from datetime import date
from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from agent.results import Moment, Result
from vlm_engine.errors import ModelError
from vlm_engine.remote import Endpoint

Task = Literal["describe", "check", "ask", "review"]
TASKS: tuple[Task, ...] = get_args(Task)
PICTURES_ONLY: tuple[Task, ...] = ("describe", "check")
LOCAL = "local"
USUAL_CAP = 1000


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    url: str
    model: str
    key: str | None = Field(None, repr=False)
    key_variable: str | None = None
    sends_pictures: bool = False
    daily_cap: int = Field(0, ge=0)
    """0 is none."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        try:
            Endpoint(self.url, self.model, self.key)
        except ModelError as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def place(self) -> Endpoint:
        """With no key."""
        return Endpoint(self.url, self.model, None, self.sends_pictures)

    def endpoint(self) -> Endpoint:
        key = os.environ.get(self.key_variable, "").strip() if self.key_variable else self.key
        if self.key_variable and not key:
            raise ModelError(
                f"{self.model} at {self.url}: its key is to be in {self.key_variable}, which is not set"
            )
        return Endpoint(self.url, self.model, key, self.sends_pictures)


class Route(Result):
    engine: str = LOCAL
    fallback: bool = True
    """Whether the built-in engine steps in when that one fails."""


class Choices(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    version: Literal[1] = 1
    engines: dict[str, Entry] = {}
    tasks: dict[Task, Route] = {}

    @model_validator(mode="after")
    def _routes_lead_somewhere(self) -> Self:
        if any(route.engine not in self.engines for route in self.tasks.values()):
            raise ValueError("a task names an engine that is not listed")
        return self

    @property
    def needs_local_model(self) -> bool:
        return any(self.tasks.get(task, Route()).fallback for task in TASKS)


class Use(BaseModel):
    day: date | None = None
    """Of the counts."""
    requests: int = 0
    failures: int = 0
    fallbacks: int = 0
    last_fault: str | None = None
    failed_at: Moment | None = None
    quirks: list[str] = []


class Uses(BaseModel):
    engines: dict[str, Use] = {}


class EngineState(Result):
    name: str
    url: str
    model: str
    has_key: bool
    key_variable: str | None
    on_this_machine: bool
    may_see_pictures: bool
    tasks: list[Task]
    daily_cap: int | None
    requests_today: int
    failures_today: int
    fallbacks_today: int
    last_fault: str | None
    failed_at: Moment | None
    quirks: list[str]
    """How its server differs from the usual, in words."""


class EngineList(Result):
    engines: list[EngineState]
    tasks: dict[Task, Route]


class Outflow(Result):
    """Work that leaves this machine."""

    host: str
    tasks: list[Task]
    pictures: bool
