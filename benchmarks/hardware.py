"""Names the machine, since a timing means nothing without it."""

import os
import platform
import resource
import subprocess
import sys
from pathlib import Path

import psutil


def describe_hardware() -> str:
    memory_gib = psutil.virtual_memory().total / 2**30
    return (
        f"{_processor()}, {_usable_cores()} cores, {memory_gib:.0f} GiB, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    )


def peak_rss_mb() -> float:
    """Of this process. Linux's `ru_maxrss` would count the one that started it too."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def report(rows: dict[str, str], target: str, *, met: bool) -> int:
    """Prints the figures, and returns the exit status."""
    rows = {"hardware": describe_hardware(), **rows, "target": f"{'met' if met else 'MISSED'}: {target}"}
    width = max(map(len, rows))
    for name, text in rows.items():
        print(f"{name:{width}}  {text}")
    return 0 if met else 1


def _usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _processor() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
