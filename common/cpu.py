"""Counts the cores that this process may use."""

import math
import os
import sys
from pathlib import Path

_CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """On Linux, this allows for the CPU affinity and for a container's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    if not os.access(_CPU_QUOTA_FILE, os.R_OK):
        return cores
    quota, period = _CPU_QUOTA_FILE.read_text().split()
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))
