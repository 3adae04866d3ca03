"""Works out each kernel's grid and buffers. It imports no MLX, so a test can run it on other devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from metal.codec import BLOCK_TOKENS, KVCodec

_PACKED = ["means", "key_scales", "value_scales", "keys", "values"]
_PLAIN = ["plain_keys", "plain_values"]
_PARTS = ["sums", "peaks", "totals"]
_SIMD = 32
_MAX_QUERIES = 4
_MERGE_SIMDGROUPS = 8
_MIN_ELEMENTS = 8
"""MLX passes a smaller input in another address space."""


class Launcher:
    """Launches the TurboQuant kernels for one codec.

    `make_kernel` is `mx.fast.metal_kernel`, and `arrays` is `mlx.core`. Attention is spread over about
    `simdgroups` simdgroups, which should be enough to fill the GPU.
    """

    def __init__(
        self, codec: KVCodec, make_kernel: Callable[..., Any], arrays: ModuleType, simdgroups: int = 1024
    ) -> None:
        def kernel(name: str, inputs: list[str], outputs: list[str]) -> Any:
            header, source = (
                Path(__file__).with_name(f"{each}.metal").read_text() for each in ("format", name)
            )
            return make_kernel(
                name=f"turboquant_{name}",
                input_names=inputs,
                output_names=outputs,
                source=source,
                header=header,
            )

        self._codec, self._arrays, self._simdgroups = codec, arrays, simdgroups
        self._widths = [("D", codec.size), ("KEY_BITS", codec.key_bits), ("VALUE_BITS", codec.value_bits)]
        self._pack = kernel("pack", [*_PLAIN, "bounds", "levels"], _PACKED)
        self._attend = kernel("attend", ["queries", *_PACKED, *_PLAIN, "levels"], _PARTS)
        self._merge = kernel("merge", _PARTS, ["out"])
        books = (codec.keys, codec.values)
        self._bounds = arrays.array(np.concatenate([np.resize(book.bounds, 256) for book in books]))
        self._levels = arrays.array(np.concatenate([np.resize(book.levels, 256) for book in books]))
        self._few_levels = arrays.array(np.concatenate([np.resize(book.levels, 16) for book in books]))

    def pack(self, keys: Any, values: Any) -> list[Any]:
        """Like `reference.pack`."""
        codec, (H, tokens, D) = self._codec, keys.shape
        N = tokens // BLOCK_TOKENS
        rows = [
            (D,),
            (BLOCK_TOKENS,),
            (BLOCK_TOKENS,),
            (codec.key_words, BLOCK_TOKENS),
            (codec.value_words, D),
        ]
        return list(
            self._pack(
                inputs=[keys, values, self._bounds, self._levels],
                template=self._widths,
                grid=(H * N * BLOCK_TOKENS, 1, 1),
                threadgroup=(BLOCK_TOKENS, 1, 1),
                output_shapes=[(H, N, *row) for row in rows],
                output_dtypes=[self._arrays.float16] * 3 + [self._arrays.uint32] * 2,
            )
        )

    def attend(self, queries: Any, packed: Sequence[Any], keys: Any, values: Any) -> Any:
        """Like `reference.attend`, with no mask."""
        (H, Q, D), blocks = queries.shape, packed[0].shape[1]
        tiles = -(-Q // _MAX_QUERIES)
        blocks_each = -(-blocks * H * tiles // self._simdgroups)
        splits = max(_MIN_ELEMENTS, -(-blocks // blocks_each))
        parts = self._attend(
            inputs=[queries, *packed, keys, values, self._few_levels],
            template=[*self._widths, ("G", -(-Q // tiles))],
            grid=(splits * _SIMD, tiles, H),
            threadgroup=(_SIMD, 1, 1),
            output_shapes=[(H * Q, splits, D), (H * Q, splits), (H * Q, splits)],
            output_dtypes=[self._arrays.float32] * 3,
        )
        threads = _MERGE_SIMDGROUPS * _SIMD
        [out] = self._merge(
            inputs=list(parts),
            template=[("D", D), ("SIMDGROUPS", _MERGE_SIMDGROUPS)],
            grid=(-(-D // _SIMD) * threads, H * Q, 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[(H, Q, D)],
            output_dtypes=[self._arrays.float32],
        )
        return out
