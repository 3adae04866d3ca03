"""What every benchmark measures of its own process, and prints."""

import resource
import sys
from pathlib import Path

from gatepost.ops.bench.results import describe_hardware


def peak_rss_mb() -> float:
    """Returns this process's peak memory. Linux's `ru_maxrss` would count the one that started it too."""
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
