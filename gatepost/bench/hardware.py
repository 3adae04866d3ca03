"""Names the machine, since a timing means nothing without it."""

import platform
import subprocess
import sys
from pathlib import Path

import psutil

from common.cpu import usable_cores


def describe_hardware() -> str:
    memory_gib = psutil.virtual_memory().total / 2**30
    return (
        f"{_processor()}, {usable_cores()} cores, {memory_gib:.0f} GiB, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    )


def _processor() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
