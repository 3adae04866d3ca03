"""The engine's request and result types, and the limits on a request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from vlm_engine.errors import BadRequest
from vlm_engine.moe.stats import ExpertUse

if TYPE_CHECKING:
    from PIL.Image import Image


Finish = Literal["stop", "length"]

Role = Literal["system", "user", "assistant", "tool"]

MAX_IMAGE_SIDE = 8192
MAX_IMAGES = 32
MAX_OPTIONS = 26

# MERGED
# What is asked of a model, and what comes back.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """As JSON."""
    id: str = ""


@dataclass(frozen=True)
class TokenScore:
    """The model's own, before any temperature, penalty or schema."""

    token_bytes: bytes
    logprob: float
    top_logprobs: tuple[TokenScore, ...] = ()
    """The likeliest tokens at its place, which may include it."""


@dataclass(frozen=True)
class Generation:
    text: str
    """The answer, without any thinking that came before it."""
    tokens: list[int]
    """All the ids that the model wrote, without the one that ended them."""
    prompt_tokens: int
    """Includes the pictures' tokens and the chat template's."""
    prefill_tps: float
    """The prompt tokens that were read, over the time to the first new token, the vision tower included."""
    decode_tps: float
    """The rate after the first new token; 0 if there was no second."""
    total_s: float
    """From preparing the pictures to the last token. Loading, and other requests' turns, are left out."""
    kv_bytes: int
    """What the key-value cache had allocated at the end."""
    cached_tokens: int = 0
    """The prompt tokens that came from the prefix cache, and were not read again."""
    finish: Finish = "stop"
    """Whether the model ended the answer, or `max_tokens` or the context cut it short."""
    experts: ExpertUse | None = None
    """What streaming cost after the first new token; None if no experts are streamed."""
    prompt_experts: ExpertUse | None = None
    """Likewise up to that token."""
    first_token_s: float = 0
    """The part of `total_s` up to the first new token."""
    tool_calls: tuple[ToolCall, ...] = ()
    scores: tuple[TokenScore, ...] = ()
    """For each token, if they were asked for and the engine has them."""
    unlisted_tokens: int = 0
    """A remote engine tells how many it wrote, but not their ids."""

    @property
    def written_tokens(self) -> int:
        return len(self.tokens) + self.unlisted_tokens


@dataclass(frozen=True)
class Question:
    text: str
    options: Sequence[str] = ()
    """With none, the answer is "yes" or "no"."""


@dataclass(frozen=True)
class Choice:
    answer: str
    probabilities: dict[str, float]
    """For each option. They add up to 1, and are the model's own: not calibrated."""
    coverage: float
    """The share of the model's belief that went to any option. Near 0, it wanted to say something else."""

    @property
    def probability(self) -> float:
        return self.probabilities[self.answer]


# MERGED
# A whole conversation, and how its next turn is to be written. It holds only values, so it can travel.


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str = ""
    images: tuple[bytes, ...] = ()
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
    max_tool_calls: int = 8
    top_logprobs: int | None = None
    """With a number, each token comes with its log probability and with that many of the likeliest."""

    @property
    def images(self) -> list[bytes]:
        return [picture for turn in self.turns for picture in turn.images]


# MERGED
# What the built-in engine and a remote one have in common.


class Responder(Protocol):
    """Any thread may ask. Every failure is a `ModelError`."""

    @property
    def model(self) -> str: ...

    def chat(self, chat: Chat, *, priority: int = 0) -> Generation: ...

    def generate(
        self,
        prompt: str,
        images: Sequence[Image] = (),
        max_tokens: int = 128,
        *,
        system: str | None = None,
        schema: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> Generation: ...

    def choose(
        self,
        questions: Sequence[str | Question],
        images: Sequence[Image] = (),
        *,
        system: str | None = None,
        priority: int = 0,
    ) -> list[Choice]: ...


# MERGED
# Refuses a bad request by name, before any model is loaded for it.


def check_request(images: Sequence[Image], max_tokens: int = 1) -> None:
    if max_tokens < 1:
        raise BadRequest(f"max_tokens must be at least 1, not {max_tokens}")
    if len(images) > MAX_IMAGES:
        raise BadRequest(f"A request may have {MAX_IMAGES} pictures, not {len(images)}")
    for image in images:
        if not all(1 <= side <= MAX_IMAGE_SIDE for side in image.size):
            raise BadRequest(
                f"A picture is {image.width} x {image.height} pixels; "
                f"each side must be from 1 to {MAX_IMAGE_SIDE}"
            )


def check_list(items: Sequence[object], what: str) -> None:
    if isinstance(items, str):
        raise TypeError(f"Expected a sequence of {what}, not one string")


def validate_questions(questions: Sequence[str | Question]) -> list[Question]:
    check_list(questions, "questions")
    checked = [Question(each) if isinstance(each, str) else each for each in questions]
    for question in checked:
        options = question.options
        check_list(options, "options")
        if not question.text.strip() or not all(option.strip() for option in options):
            raise BadRequest("A question or one of its options is empty")
        if len(options) == 1 or len(options) > MAX_OPTIONS or len(set(options)) < len(options):
            raise BadRequest(f"A question takes from 2 to {MAX_OPTIONS} options, all different")
    return checked
