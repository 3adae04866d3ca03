"""Builds the CPU backend for SmolVLM.

Its two stacks of layers and its large matrices run in the kernels. The rest stays mlx-vlm's own code: patch
embedding, pixel shuffle, and merging images into the text.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx
import numpy as np

from metal.cpu.kernels import Kernels
from metal.cpu.transformer import Transformer
from metal.cpu.weights import HEAD_SIZES, Floats, Layer, Mlp
from vlm_engine.backends.cpu.backend import CpuBackend, head_size
from vlm_engine.backends.cpu.weights import (
    KernelLayer,
    QuantizedWeights,
    paths_with_weights,
    quantized_weights,
    why_not_convertible,
)
from vlm_engine.backends.prompts import EncodedPrompt
from vlm_engine.config import Options
from vlm_engine.hub.models import Checkpoint
from vlm_engine.scheduler import Steps

_PARTS = ("vision_model.encoder", "connector", "language_model")


def why_unsupported(network: Any) -> str | None:
    """Returns why the kernels cannot run this model, or None if they can."""
    if network.vision_model is None:
        return "the checkpoint has no vision encoder"
    if network.config.text_config.rope_traditional:
        return "there is no CPU kernel for interleaved rotary positions"
    for config in (network.config.text_config, network.config.vision_config):
        if head_size(config) not in HEAD_SIZES:
            return f"there is no CPU kernel for attention heads of {head_size(config)}"
    return why_not_convertible(network, _paths(network))


def build_backend(
    checkpoint: Checkpoint, network: Any, kernels: Kernels, options: Options
) -> tuple[CpuBackend, None]:
    """Takes over a lazily loaded network. The weights that it replaces are never read."""
    weights = quantized_weights(checkpoint, _paths(network), options)
    text = network.config.text_config
    layers = [_text_layer(weights, index, text.rms_norm_eps) for index in range(text.num_hidden_layers)]
    backend = CpuBackend(
        kernels,
        _VisionEncoder(network, weights, kernels).embed,
        embeddings=weights.matrix("language_model.embed_tokens"),
        decoder=Transformer(kernels, layers, head_size(text), text.rope_theta),
        final_norm=weights.norm("language_model.norm", text.rms_norm_eps),
        head=weights.matrix("language_model.lm_head"),
    )
    return backend, None


def resize_once(processor: Any) -> None:
    """Turns off the processor's first resize, which serves only tiling and is a tenth of a frame's time."""
    processor.image_processor.do_resize = False


class _EncoderReached(Exception):
    """Stops mlx-vlm at the vision encoder, and carries the encoder's input."""


class _VisionEncoder:
    """Runs the vision encoder one layer at a time, so that a more urgent request can preempt it."""

    def __init__(self, network: Any, weights: QuantizedWeights, kernels: Kernels) -> None:
        vision = network.config.vision_config
        layers = (_vision_layer(weights, i, vision.layer_norm_eps) for i in range(vision.num_hidden_layers))
        self._layers = [Transformer(kernels, [layer], head_size(vision)) for layer in layers]
        self._network = network
        _replace_modules(network, weights, kernels)

    def embed(self, prompt: EncodedPrompt) -> Steps[Floats]:
        """Returns the embeddings of a prompt with images.

        mlx-vlm calls the encoder from the middle of a function, which cannot pause. So that function is run
        up to the encoder for each image, and then to its end with the encoder's outputs. MLX computes only
        what is used.
        """
        outputs = []
        for index in range(prompt.pixels.shape[1] if prompt.pixels is not None else 0):
            rows = self._patches(prompt, index)
            for layer in self._layers:
                yield
                rows = layer.encode(rows)
            outputs.append(rows)
        merged = np.array(self._merge(prompt, lambda _: mx.array(np.stack(outputs)))[0])
        mx.clear_cache()
        return merged

    def _patches(self, prompt: EncodedPrompt, index: int) -> Floats:
        def stop(x: mx.array) -> mx.array:
            raise _EncoderReached(np.asarray(x)[0])

        assert prompt.pixels is not None
        one = slice(index, index + 1)
        extras = {
            name: each[:, one] for name, each in prompt.extras.items() if name == "pixel_attention_mask"
        }
        try:
            self._merge(replace(prompt, pixels=prompt.pixels[:, one], extras=extras), stop)
        except _EncoderReached as reached:
            return cast(Floats, reached.args[0])
        raise AssertionError("mlx-vlm did not call the encoder")

    def _merge(self, prompt: EncodedPrompt, encoder: Callable[[mx.array], mx.array]) -> Any:
        self._network.vision_model.encoder = lambda x, **_: (encoder(x), None)
        try:
            return self._network.get_input_embeddings(
                prompt.ids, prompt.pixels, **prompt.extras
            ).inputs_embeds
        finally:
            self._network.vision_model.encoder = None


def _replace_modules(network: Any, weights: QuantizedWeights, kernels: Kernels) -> None:
    projection = weights.matrix("connector.modality_projection.proj")
    table = weights.matrix("language_model.embed_tokens")
    network.vision_model.encoder = None
    network.connector.modality_projection = KernelLayer(kernels, projection)
    network.language_model.embed_tokens = KernelLayer(kernels, table)
    network.vision_model.set_dtype(mx.float32)
    mx.eval(network.vision_model.parameters())


def _text_layer(weights: QuantizedWeights, index: int, epsilon: float) -> Layer:
    at = f"language_model.layers.{index}"
    gate, up, down = (weights.matrix(f"{at}.mlp.{name}_proj") for name in ("gate", "up", "down"))
    return weights.llama_layer(at, epsilon, Mlp(gate, up, down))


def _vision_layer(weights: QuantizedWeights, index: int, epsilon: float) -> Layer:
    at = f"vision_model.encoder.layers.{index}"
    return Layer(
        attention_norm=weights.norm(f"{at}.layer_norm1", epsilon),
        mlp_norm=weights.norm(f"{at}.layer_norm2", epsilon),
        query=weights.matrix(f"{at}.self_attn.q_proj"),
        key=weights.matrix(f"{at}.self_attn.k_proj"),
        value=weights.matrix(f"{at}.self_attn.v_proj"),
        output=weights.matrix(f"{at}.self_attn.out_proj"),
        mlp=Mlp(None, weights.matrix(f"{at}.mlp.fc1"), weights.matrix(f"{at}.mlp.fc2")),
    )


def _paths(network: Any) -> list[str]:
    return [path for path in paths_with_weights(network) if path.startswith(_PARTS)]
