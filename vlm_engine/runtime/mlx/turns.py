"""Lets several runs of mlx-vlm's own loop take turns on one model.

That loop keeps part of a request's state in attributes of the model (M-RoPE's positions, a drafter's cache),
and each architecture names its own. So all attributes are put aside when a run is interrupted by another.
"""

import weakref
from collections.abc import Generator
from typing import Any

from mlx_vlm.generate.ar import generate_step

from vlm_engine.runtime.prompts import Prompt

# A module is a dict of its arrays and containers, and keeps its other attributes in the usual place.
_Attributes = list[tuple[Any, dict[str, Any], dict[str, Any]]]


class Run:
    """One greedy generation."""

    def __init__(self, turns: "Turns", steps: Generator[Any, None, None]) -> None:
        self._turns = turns
        self._steps = steps
        self.put_aside: _Attributes = []

    def __iter__(self) -> "Run":
        return self

    def __next__(self) -> int:
        self._turns.give_to(self)
        token, _ = next(self._steps)
        return int(token)

    def close(self) -> None:
        self._steps.close()


class Turns:
    def __init__(self, network: Any, draft: Any = None) -> None:
        self.network = network
        self._models = [network] if draft is None else [network, draft]
        self._holder: weakref.ref[Run] | None = None

    def start(self, prompt: Prompt, **settings: Any) -> Run:
        """`settings` are those of `generate_step`. Nothing is computed until the first token is asked for."""
        steps = generate_step(
            prompt.ids, self.network, prompt.pixels, prompt.mask, temperature=0, **settings, **prompt.extras
        )
        return Run(self, steps)

    def give_to(self, run: Run) -> None:
        holder = self._holder() if self._holder else None
        if holder is run:
            return
        if holder is not None:
            modules = (module for model in self._models for module in model.modules())
            holder.put_aside = [(module, dict(module), dict(vars(module))) for module in modules]
        for module, items, others in run.put_aside:
            _refill(module, items)
            _refill(module.__dict__, others)
        run.put_aside = []
        self._holder = weakref.ref(run)


def _refill(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    dict.clear(attributes)  # A module has methods of its own by these names.
    dict.update(attributes, saved)
