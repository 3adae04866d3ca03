"""Tells MLX's allocator how much it may use."""

import mlx.core as mx

from vlm_engine.options import MlxLimits


def set_limits(limits: MlxLimits | None) -> None:
    """Binds the whole process. With no limits given, wires as much as mlx-vlm would."""
    # Only Metal has a working set, and it refuses to wire more than that.
    working_set = int(mx.device_info().get("max_recommended_working_set_size", 0))
    if limits:
        mx.set_memory_limit(limits.memory)
        mx.set_cache_limit(limits.cache)
    if working_set:
        mx.set_wired_limit(min(limits.wired, working_set) if limits else working_set)
