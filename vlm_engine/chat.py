"""A whole conversation, and how its next turn is to be written. It holds only values, so it can travel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from vlm_engine.generation import ToolCall

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str = ""
    pictures: tuple[bytes, ...] = ()
    """Encoded, as JPEG, PNG, WebP or GIF. Only a user's turn has any."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """The call that a tool's turn answers."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})


@dataclass(frozen=True)
class Sampling:
    """As it stands, it takes the likeliest token."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Chat:
    turns: tuple[Turn, ...]
    max_tokens: int = 128
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    """Otherwise the model chooses between a tool and an answer in words."""
    most_calls: int = 8
    top_logprobs: int | None = None
    """With a number, each token comes with its log probability and with that many of the likeliest."""

    @property
    def pictures(self) -> list[bytes]:
        return [picture for turn in self.turns for picture in turn.pictures]
