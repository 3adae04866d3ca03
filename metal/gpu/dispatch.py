"""Uses the Metal kernels only after they have agreed with plain MLX on this GPU."""

import functools
import logging

import mlx.core as mx

from metal import reference
from metal.codec import BLOCK_TOKENS, KVCodec
from metal.gpu.launch import Launcher
from metal.libraries import KernelsUnavailable

log = logging.getLogger(__name__)

_TOLERANCE = 2e-3


def has_metal() -> bool:
    return mx.metal.is_available() and mx.default_device().type == mx.DeviceType.gpu


@functools.cache
def launcher_for(codec: KVCodec, queries: int, dtype: mx.Dtype) -> Launcher | None:
    """Returns verified kernels, or None if plain MLX must do the work.

    Each set of arguments is compiled separately.
    """
    if not has_metal():
        return None
    try:
        return verify_kernels(codec, queries, dtype)
    except KernelsUnavailable as error:
        log.warning("TurboQuant is running on plain MLX, which is slower: %s", error)
        return None


def verify_kernels(codec: KVCodec, queries: int, dtype: mx.Dtype) -> Launcher:
    """Runs the kernels on random input. Raises `KernelsUnavailable` if one fails to compile or is wrong."""
    shapes = [(2, count, codec.size) for count in (queries, *[9 * BLOCK_TOKENS] * 2, 11, 11)]
    query, keys, values, *unpacked_kv = (
        mx.random.normal(s, key=mx.random.key(n)).astype(dtype) for n, s in enumerate(shapes)
    )
    query = query.astype(mx.float32) * (2 * codec.size**-0.5)
    packed = reference.pack(codec, keys + 1, values)
    try:
        launcher = Launcher(codec, mx.fast.metal_kernel, mx)
        repacked = reference.PackedBlocks(*launcher.pack(keys + 1, values))
        attended = launcher.attend(query, packed, *unpacked_kv)
        mx.eval(repacked, attended)
    except (RuntimeError, ValueError) as error:
        raise KernelsUnavailable(
            f"its Metal kernels do not run: {' '.join(str(error).split())[:300]}"
        ) from error
    unpacked = (mx.stack(list(reference.unpack(codec, each))) for each in (repacked, packed))
    # A number on the boundary of two levels may round either way, so packing has a wider tolerance.
    _compare("pack", *unpacked, tolerance=10 * _TOLERANCE)
    _compare("attend", attended, reference.attend(codec, query, packed, *unpacked_kv), tolerance=_TOLERANCE)
    return launcher


def _compare(name: str, *pair: mx.array, tolerance: float) -> None:
    got, expected = pair
    error = float(mx.linalg.norm(got - expected) / mx.linalg.norm(expected))
    if not error < tolerance:
        raise KernelsUnavailable(f"its Metal kernel {name!r} differs from the reference by {error:.2g}")
