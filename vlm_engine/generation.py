"""What is asked of a model, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vlm_engine.experts.use import ExpertUse

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """As JSON."""
    id: str = ""


@dataclass(frozen=True)
class TokenScore:
    """The model's own, before any temperature, penalty or schema."""

    spelling: bytes
    logprob: float
    rivals: tuple["TokenScore", ...] = ()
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
