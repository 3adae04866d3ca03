"""A loaded model."""

from dataclasses import dataclass

from vlm_engine.experts.cache import ExpertCache
from vlm_engine.options import KvBits
from vlm_engine.runtime.backend import Backend, Context
from vlm_engine.runtime.mlx.drafting import Drafter
from vlm_engine.runtime.prompts import Prompter


@dataclass(frozen=True)
class Model:
    name: str
    prompter: Prompter
    backend: Backend
    context_tokens: int | None
    drafter: Drafter | None = None
    kv: KvBits | None = None
    experts: ExpertCache | None = None
    """Set if they are streamed."""

    def new_context(self) -> Context:
        return self.backend.new_context(self.kv.widths(self.backend.growing_layers) if self.kv else ())
