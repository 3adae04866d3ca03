"""What the MLX path and the CPU path have in common."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

from vlm_engine.runtime.prompts import Prompt


@dataclass(frozen=True)
class Step:
    token: int
    kv_bytes: int


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def stream(self, prompt: Prompt, max_tokens: int) -> Generator[Step, None, None]:
        """The likeliest next token, `max_tokens` times over. Stopping earlier is the caller's job."""
