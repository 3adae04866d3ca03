"""The results of a benchmark. Their JSON is public, and includes no address, folder or image."""

import platform
import subprocess
import sys
from datetime import date
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel

from common.cpu import usable_cores


class TimingStats(BaseModel):
    median: float
    least: float
    most: float


class SpeedResult(BaseModel):
    first_token_s: TimingStats
    prefill_tps: TimingStats | None
    """None if the engine does not count its tokens."""
    decode_tps: TimingStats | None
    frame_s: TimingStats | None
    """None if the engine takes no images, or may not be sent any."""
    frame_prompt_tokens: int | None
    frame_written_tokens: int | None


class CaseResult(BaseModel):
    passed: bool
    said: str
    failed: bool = False
    """Whether the request itself failed. `said` is then the reason."""


class TaskScore(BaseModel):
    task: str
    passed: int
    cases: int
    baseline: int
    """How many cases the best constant answer would pass."""
    marks: list[CaseResult]


class EngineResult(BaseModel):
    name: str
    model: str
    place: Literal["built in", "this machine", "elsewhere"]
    setup: str = ""
    speed: SpeedResult | None = None
    peak_mb: int | None = None
    tasks: list[TaskScore] = []
    notes: list[str] = []
    fault: str | None = None


class BenchReport(BaseModel):
    version: str
    suite: int
    day: date
    hardware: str
    rounds: int
    entries: list[EngineResult]
    notes: list[str]


def describe_hardware() -> str:
    """Describes the machine in one line, to go with its timings."""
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
