"""Runs any mlx-vlm model on MLX. This is what a Mac uses, and the reference for the CPU path."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import mlx.core as mx
from mlx_vlm.generate.ar import generate_step
from mlx_vlm.generate.common import generation_stream, wired_limit
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.models.granitemoe.language import GraniteMoEModel

from vlm_engine.runtime.backend import Step
from vlm_engine.runtime.prompts import Prompt


class MlxPath:
    name = "mlx"

    def __init__(self, network: Any) -> None:
        if mx.default_device().type == mx.DeviceType.cpu:
            network.set_dtype(mx.float32)  # Only fp32 reaches BLAS, and bf16 experts crash on a CPU.
        for module in network.modules():
            if type(module) is GraniteMoEModel:
                module.__class__ = _ScaledGranite
        mx.eval(network.parameters())
        mx.clear_cache()
        self._network = network

    def stream(self, prompt: Prompt, max_tokens: int) -> Generator[Step, None, None]:
        caches = make_prompt_cache(self._network.language_model)
        steps = generate_step(
            prompt.ids,
            self._network,
            prompt.pixels,
            prompt.mask,
            max_tokens=max_tokens,
            temperature=0,
            prompt_cache=caches,
            **prompt.extras,
        )
        stream: Any = generation_stream  # mlx-vlm passes it here too, though its annotation disagrees.
        try:
            with (
                wired_limit(self._network, [stream]),
                mx.stream(stream),
                closing(steps),
            ):
                for token, _ in steps:
                    yield Step(token, sum(cache.nbytes for cache in caches))
        finally:
            mx.clear_cache()


class _ScaledGranite(GraniteMoEModel):
    """mlx-vlm 0.8 scales only embeddings that are passed in, so from token ids Granite talks nonsense."""

    def __call__(self, inputs: mx.array, cache: Any = None, inputs_embeds: mx.array | None = None) -> Any:
        embeddings = self.embed_tokens(inputs) if inputs_embeds is None else inputs_embeds
        return super().__call__(inputs, cache, embeddings)
