"""The vision and text encoders of SigLIP2 (base, 16-pixel patches, 224 pixels) as ONNX graphs."""

from pathlib import Path

import numpy as np

from vlm_engine.graphs.builder import GraphBuilder, cached_graph

MODEL = "google/siglip2-base-patch16-224"
IMAGE_SIDE = 224
TEXT_TOKENS = 64
WIDTH = 768
TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"

_LAYERS, _HEADS, _PATCH = 12, 12, 16
_EPSILON = 1e-6


def vision_onnx(model: Path) -> Path:
    """Returns the vision encoder's file, built on first use.

    It takes RGB from -1 to 1 as [1, 3, IMAGE_SIDE, IMAGE_SIDE], and gives [1, 1, WIDTH].
    """
    return cached_graph("siglip2-vision", model, _build_vision)


def text_onnx(model: Path) -> Path:
    """Returns the text encoder's file, built on first use.

    It takes rows of the token table as [1, TEXT_TOKENS, WIDTH], and gives [1, 1, WIDTH]. The table is left
    out of the graph, because it is twice the size of the rest and a text needs only 64 of its rows.
    """
    return cached_graph("siglip2-text", model, _build_text)


def _build_vision(model: Path, target: Path) -> None:
    with GraphBuilder(model / "model.safetensors", target) as g:
        pixels = g.input("input", [1, 3, IMAGE_SIDE, IMAGE_SIDE])
        kernel, bias = (
            g.weight(f"vision_model.embeddings.patch_embedding.{part}") for part in ("weight", "bias")
        )
        patches = g.tokens(g.op("Conv", pixels, kernel, bias, strides=[_PATCH] * 2))
        x = g.layer_norm(_encoder(g, patches, "vision_model"), "vision_model.post_layernorm", _EPSILON)
        g.output("embedding", _pool(g, x, "vision_model.head"), [1, 1, WIDTH])
        g.save()


def _build_text(model: Path, target: Path) -> None:
    with GraphBuilder(model / "model.safetensors", target) as g:
        x = _encoder(g, g.input("input", [1, TEXT_TOKENS, WIDTH]), "text_model")
        # The model was trained to pool from the last position, even if that is padding.
        last = g.layer_norm(
            g.op("Gather", x, [TEXT_TOKENS - 1], axis=1), "text_model.final_layer_norm", _EPSILON
        )
        g.output("embedding", g.linear(last, "text_model.head"), [1, 1, WIDTH])
        g.save()


def _encoder(g: GraphBuilder, x: str, prefix: str) -> str:
    x = g.op("Add", x, g.weight(f"{prefix}.embeddings.position_embedding.weight"))
    for layer in range(_LAYERS):
        name = f"{prefix}.encoder.layers.{layer}"
        normed = g.layer_norm(x, f"{name}.layer_norm1", _EPSILON)
        x = g.op("Add", x, g.attention(normed, normed, normed, f"{name}.self_attn", _HEADS))
        x = g.op("Add", x, _mlp(g, g.layer_norm(x, f"{name}.layer_norm2", _EPSILON), name))
    return x


def _pool(g: GraphBuilder, x: str, name: str) -> str:
    """Attention pooling: one learned query attends to all the patches."""
    weights = np.split(g.weight(f"{name}.attention.in_proj_weight"), 3)
    biases = np.split(g.weight(f"{name}.attention.in_proj_bias"), 3)
    probe = g.constant(g.weight(f"{name}.probe"))
    query, keys, values = map(g.affine, (probe, x, x), weights, biases)
    pooled = g.linear(g.attend(query, keys, values, _HEADS, WIDTH // _HEADS), f"{name}.attention.out_proj")
    return g.op("Add", pooled, _mlp(g, g.layer_norm(pooled, f"{name}.layernorm", _EPSILON), name))


def _mlp(g: GraphBuilder, x: str, name: str) -> str:
    return g.linear(g.op("Gelu", g.linear(x, f"{name}.mlp.fc1"), approximate="tanh"), f"{name}.mlp.fc2")
