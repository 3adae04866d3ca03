"""The engine's request and result types, and the limits on a request.

The types hold only values, so they can be sent to another process.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from vlm_engine.errors import BadRequest
from vlm_engine.moe.stats import ExpertUse

if TYPE_CHECKING:
    from PIL.Image import Image

Role = Literal["system", "user", "assistant", "tool"]
Finish = Literal["stop", "length"]

MAX_IMAGE_SIDE = 8192
MAX_IMAGES = 32
MAX_OPTIONS = 26


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    """The JSON schema of its arguments."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object, as text."""
    id: str = ""


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: Role
    text: str = ""
    images: tuple[bytes, ...] = ()
    """JPEG, PNG, WebP or GIF files. Only a user's turn may have any."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """In a tool's turn, the call that it answers."""


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. The default is greedy: always the most likely token."""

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
    """A conversation, and how to generate its next turn."""

    turns: tuple[Turn, ...]
    max_tokens: int = 128
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    """Whether the model must call a tool. Otherwise it chooses between a tool and a text answer."""
    max_tool_calls: int = 8
    top_logprobs: int | None = None
    """If set, each token comes with its log probability, and with this many of the most likely tokens."""

    @property
    def images(self) -> list[bytes]:
        return [image for turn in self.turns for image in turn.images]


@dataclass(frozen=True)
class TokenScore:
    """A token's log probability, before any temperature, penalty or schema is applied."""

    token_bytes: bytes
    logprob: float
    top_logprobs: tuple[TokenScore, ...] = ()
    """The most likely tokens at this position, which may include this one."""


@dataclass(frozen=True)
class Generation:
    """A generated answer, and what it cost."""

    text: str
    """The answer, without any reasoning that came before it."""
    tokens: list[int]
    """The ids of all the generated tokens, without the end token."""
    prompt_tokens: int
    """The prompt's length, with the tokens of its images and of the chat template."""
    prefill_tps: float
    """Prompt tokens computed per second, up to the first new token. The time includes the vision encoder."""
    decode_tps: float
    """Tokens per second after the first new token; 0 if there was no second."""
    total_s: float
    """The time from preparing the images to the last token, without loading or waiting for other requests."""
    kv_bytes: int
    """The size of the KV cache at the end."""
    cached_tokens: int = 0
    """The number of prompt tokens that came from the prefix cache."""
    finish: Finish = "stop"
    """Whether the model ended the answer, or `max_tokens` or the context cut it short."""
    experts: ExpertUse | None = None
    """What streaming cost after the first new token. None if no experts are streamed."""
    prompt_experts: ExpertUse | None = None
    """What streaming cost up to the first new token."""
    first_token_s: float = 0
    """The part of `total_s` up to the first new token."""
    tool_calls: tuple[ToolCall, ...] = ()
    scores: tuple[TokenScore, ...] = ()
    """One for each token, if they were asked for and the engine has them."""
    unlisted_tokens: int = 0
    """Generated tokens that are not in `tokens`: a remote engine gives their number, but not their ids."""

    @property
    def written_tokens(self) -> int:
        """The number of generated tokens."""
        return len(self.tokens) + self.unlisted_tokens


@dataclass(frozen=True)
class Question:
    """A closed question, for `choose`."""

    text: str
    options: Sequence[str] = ()
    """If there are none, the answer is "yes" or "no"."""


@dataclass(frozen=True)
class Choice:
    """The answer to a closed question."""

    answer: str
    probabilities: dict[str, float]
    """The model's probability for each option. They add up to 1, and are not calibrated."""
    coverage: float
    """The probability that the model would answer with any option. It is low for an open question."""

    @property
    def probability(self) -> float:
        return self.probabilities[self.answer]


@dataclass(frozen=True)
class PromptTurn:
    """An earlier turn of a prompt, in a form that every chat template accepts."""

    role: Literal["user", "assistant"]
    text: str
    num_images: int = 0


@dataclass(frozen=True)
class PromptText:
    """The input of a chat template. It is internal: every request becomes one before it is encoded."""

    text: str
    """The user's last message. It gets those of the request's images that `history` does not use."""
    system: str | None = None
    answer_prefix: str = ""
    """Text that the answer is made to begin with."""
    history: tuple[PromptTurn, ...] = ()

    @property
    def all_text(self) -> str:
        history = (turn.text for turn in self.history)
        return "".join((self.system or "", *history, self.text, self.answer_prefix))


class Responder(Protocol):
    """What `Engine` and `RemoteEngine` have in common.

    Any thread may call it. Every failure is a `ModelError`.
    """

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


def check_request(images: Sequence[Image], max_tokens: int = 1) -> None:
    """Raises `BadRequest` if a request is past a limit. It needs no model."""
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
    """Refuses one string where a list is expected, since it would be taken for a list of characters."""
    if isinstance(items, str):
        raise TypeError(f"Expected a sequence of {what}, not one string")


def validate_questions(questions: Sequence[str | Question]) -> list[Question]:
    """Checks closed questions, and returns them all as `Question`s."""
    check_list(questions, "questions")
    validated = [Question(each) if isinstance(each, str) else each for each in questions]
    for question in validated:
        options = question.options
        check_list(options, "options")
        if not question.text.strip() or not all(option.strip() for option in options):
            raise BadRequest("A question or one of its options is empty")
        if len(options) == 1 or len(options) > MAX_OPTIONS or len(set(options)) < len(options):
            raise BadRequest(f"A question takes from 2 to {MAX_OPTIONS} options, all different")
    return validated
