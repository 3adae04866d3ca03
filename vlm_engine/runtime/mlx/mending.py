"""Works around what mlx-vlm 0.8 gets wrong."""

from typing import Any

import mlx.core as mx
from mlx_vlm.models.gemma4.language import Gemma4TextModel
from mlx_vlm.models.granitemoe.language import GraniteMoEModel
from mlx_vlm.models.qwen3_5.language import Qwen3_5GatedDeltaNet


def mend(network: Any) -> None:
    for module in network.modules():
        if type(module) in _MENDED:
            module.__class__ = _MENDED[type(module)]


class _ScaledGranite(GraniteMoEModel):
    """mlx-vlm scales only embeddings that are passed in, so from token ids Granite talks nonsense."""

    def __call__(self, inputs: mx.array, cache: Any = None, inputs_embeds: mx.array | None = None) -> Any:
        embeddings = self.embed_tokens(inputs) if inputs_embeds is None else inputs_embeds
        return super().__call__(inputs, cache, embeddings)


class _ResumingGemma(Gemma4TextModel):
    """mlx-vlm lets a picture's tokens see each other only if the cache is empty, and is silent otherwise."""

    def _apply_blockwise_bidirectional_overlay(
        self, base_mask: mx.array, mm_token_type_ids: mx.array
    ) -> mx.array:
        cached = base_mask.shape[-1] - base_mask.shape[-2]
        new = super()._apply_blockwise_bidirectional_overlay(base_mask[..., cached:], mm_token_type_ids)
        old = mx.broadcast_to(base_mask[..., :cached], (*new.shape[:-1], cached))
        return mx.concatenate([old, new], axis=-1)


class _SettlingDeltaNet(Qwen3_5GatedDeltaNet):
    """A state that stays lazy keeps its layer's inputs alive, for every layer, until the chunk ends."""

    def __call__(self, inputs: mx.array, mask: mx.array | None = None, cache: Any = None) -> mx.array:
        output = super().__call__(inputs, mask, cache)
        if cache is not None and inputs.shape[1] > 1:
            mx.async_eval(cache.state)  # type: ignore[no-untyped-call]
        return output


_MENDED: dict[type, type] = {
    GraniteMoEModel: _ScaledGranite,
    Gemma4TextModel: _ResumingGemma,
    Qwen3_5GatedDeltaNet: _SettlingDeltaNet,
}
