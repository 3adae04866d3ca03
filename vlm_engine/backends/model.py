"""A loaded model."""

from dataclasses import dataclass

from vlm_engine.backends.base import KVCache, ModelBackend
from vlm_engine.backends.mlx.generic import Drafter
from vlm_engine.backends.prompts import PromptEncoder
from vlm_engine.config import KvBits
from vlm_engine.moe.cache import ExpertCache


@dataclass(frozen=True)
class RuntimeModel:
    name: str
    prompt_encoder: PromptEncoder
    backend: ModelBackend
    context_tokens: int | None
    drafter: Drafter | None = None
    kv: KvBits | None = None
    experts: ExpertCache | None = None
    """Set if they are streamed."""

    def new_cache(self) -> KVCache:
        return self.backend.new_cache(self.kv.widths(self.backend.full_attention_layers) if self.kv else ())
