"""Keeps a process of many threads from holding on to what they have freed."""

import ctypes

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Call before any thread starts.

    glibc gives threads up to eight heaps a core. Each keeps as much as 64 MB of freed pictures at its end,
    which `malloc_trim` does not return. Small blocks still come from each thread's own cache, with no lock.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)
