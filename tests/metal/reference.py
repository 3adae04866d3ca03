"""Random weights, and what the kernels should compute from them, in plain MLX."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal.cpu.weights import Layer, Matrix, Mlp, Norm


def noise(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_matrix(rng, outputs, inputs, bits=8, group=32, bias=False):
    weight = mx.array(noise(rng, outputs, inputs) / inputs**0.5).astype(mx.float16)
    parts = map(np.array, mx.quantize(weight, group, bits))
    return Matrix(*parts, bits, noise(rng, outputs) if bias else None)


def random_norm(rng, width, bias):
    return Norm(1 + noise(rng, width) / 4, noise(rng, width) / 4 if bias else None, 1e-5)


def random_layer(rng, width, queries, keys, hidden, gated, bits=8):
    """Gated layers are shaped like Llama's, and the others like SigLIP's."""

    def matrix(outputs, inputs):
        return random_matrix(rng, outputs, inputs, bits, bias=not gated)

    return Layer(
        attention_norm=random_norm(rng, width, bias=not gated),
        mlp_norm=random_norm(rng, width, bias=not gated),
        query=matrix(queries, width),
        key=matrix(keys, width),
        value=matrix(keys, width),
        output=matrix(width, queries),
        mlp=Mlp(matrix(hidden, width) if gated else None, matrix(hidden, width), matrix(width, hidden)),
    )


def dequantize(matrix):
    scales, offsets = (mx.array(part).astype(mx.float32) for part in (matrix.scales, matrix.offsets))
    return mx.dequantize(mx.array(matrix.codes), scales, offsets, matrix.group, matrix.bits)


def linear(matrix, x):
    y = mx.array(x) @ dequantize(matrix).T
    return matrix.gain * (y if matrix.bias is None else y + mx.array(matrix.bias))


def normalize(norm, x):
    if norm.bias is None:
        return mx.fast.rms_norm(mx.array(x), mx.array(norm.weight), norm.epsilon)
    return mx.fast.layer_norm(mx.array(x), mx.array(norm.weight), mx.array(norm.bias), norm.epsilon)


def attention(layer, x, head_size, rope_base, causal):
    q, k, v = (
        linear(matrix, x).reshape(1, len(x), -1, head_size).transpose(0, 2, 1, 3)
        for matrix in (layer.query, layer.key, layer.value)
    )
    if rope_base:
        q, k = (
            mx.fast.rope(t, head_size, traditional=False, base=rope_base, scale=1, offset=0) for t in (q, k)
        )
    out = mx.fast.scaled_dot_product_attention(
        q, k, v, scale=head_size**-0.5, mask="causal" if causal else None
    )
    return linear(layer.output, out.transpose(0, 2, 1, 3).reshape(len(x), -1))


def mlp(block, x):
    up, activation = linear(block.up, x), nn.gelu_approx if block.uses_gelu else nn.silu
    return linear(block.down, activation(linear(block.gate, x)) * up if block.gate else nn.gelu_approx(up))


def mixture(router, experts, active, x):
    scores = linear(router, x)
    is_picked = scores >= mx.sort(scores, axis=-1)[:, -active, None]
    shares = mx.softmax(mx.where(is_picked, scores, -mx.inf), axis=-1)
    return sum(shares[:, index, None] * mlp(expert, x) for index, expert in enumerate(experts))


def transform(layers, x, head_size, rope_base=0, causal=False, experts=None, active=0):
    x = mx.array(x)
    for index, layer in enumerate(layers):
        x = x + attention(layer, normalize(layer.attention_norm, x), head_size, rope_base, causal)
        normal = normalize(layer.mlp_norm, x)
        x = x + (mixture(layer.mlp, experts[index], active, normal) if experts else mlp(layer.mlp, normal))
    return x


def worst_error(got, expected):
    """The largest difference, relative to the typical size of its row."""
    expected = np.array(expected)
    assert got.shape == expected.shape
    return (np.abs(got - expected) / np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))).max()
