"""Tells MLX's allocator how much it may use."""

import mlx.core as mx

from vlm_engine.options import MlxLimits

_are_set = False


def set_limits(limits: MlxLimits | None) -> None:
    """Binds the whole process. With none given, it keeps those in force, or else wires as mlx-vlm would."""
    global _are_set
    if _are_set and limits is None:
        return
    _are_set = True
    mx.synchronize()  # The wired limit must not change under a paused request's last step.
    # Only Metal has a working set, and it refuses to wire more than that.
    working_set = int(mx.device_info().get("max_recommended_working_set_size", 0))
    if limits:
        mx.set_memory_limit(limits.memory)
        mx.set_cache_limit(limits.cache)
    if working_set:
        mx.set_wired_limit(min(limits.wired, working_set) if limits else working_set)
