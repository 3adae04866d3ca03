"""A loaded model: checks a request against it, runs it and times it."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from PIL.Image import Image

from vlm_engine.errors import ModelError
from vlm_engine.generation import Generation
from vlm_engine.runtime.backend import Backend
from vlm_engine.runtime.prompts import Prompt, Prompter


@dataclass(frozen=True)
class Model:
    name: str
    prompter: Prompter
    backend: Backend
    context_tokens: int | None

    def generate(
        self, message: str, images: Sequence[Image], max_tokens: int, abandoned: threading.Event
    ) -> Generation:
        if images and not self.prompter.takes_pictures:
            raise ModelError(f"Model {self.name} reads text only, and was given a picture")
        start = time.perf_counter()
        prompt = self.prompter.encode(message, images)
        tokens: list[int] = []
        times = [time.perf_counter()]
        with closing(self.backend.stream(prompt, self._room(prompt, max_tokens))) as steps:
            for step in steps:
                times.append(time.perf_counter())
                if abandoned.is_set() or self.prompter.ends_answer(step.token):
                    break
                tokens.append(step.token)
        encoded, first, *later = times
        return Generation(
            text=self.prompter.decode(tokens),
            tokens=tokens,
            prompt_tokens=prompt.ids.size,
            prefill_tps=prompt.ids.size / (first - encoded),
            decode_tps=len(later) / (later[-1] - first) if later else 0.0,
            total_s=time.perf_counter() - start,
            kv_bytes=step.kv_bytes,
        )

    def _room(self, prompt: Prompt, max_tokens: int) -> int:
        """How many tokens the answer may have."""
        if self.context_tokens is None:
            return max_tokens
        if prompt.ids.size >= self.context_tokens:
            raise ModelError(
                f"The prompt is {prompt.ids.size} tokens long, which leaves no room for an answer: "
                f"the context of {self.name} is {self.context_tokens}"
            )
        return min(max_tokens, self.context_tokens - prompt.ids.size)
