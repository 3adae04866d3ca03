"""Reads each process's memory, threads and file descriptors."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import Installation, memory_mb

GAUGES = {
    "PSS in MB": memory_mb,
    "threads": psutil.Process.num_threads,
    "descriptors": psutil.Process.num_fds,
}
MAX_GROWTH = 0.05
TOLERANCE = 2
"""Threads, descriptors or MB. Growth by this much is noise, whatever its percentage."""


class ResourceMonitor:
    def __init__(self, site: Installation) -> None:
        self._site = site
        self._readings: dict[str, dict[str, list[float]]] = {gauge: defaultdict(list) for gauge in GAUGES}
        self._open: dict[str, list[Counter[str]]] = defaultdict(list)

    def read(self) -> None:
        server = psutil.Process(self._site.server.pid)
        for process in (server, *server.children()):
            try:
                # A child's name is on its command line, which a dead one lacks.
                name = "server" if process is server else "".join(process.cmdline()[-2:-1])
                now = {gauge: read(process) for gauge, read in GAUGES.items()}
                self._open[name].append(_open_by_kind(process))
            except (psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError, PermissionError):
                continue
            for gauge, value in now.items() if name in ("server", "recorder", "perception", "engine") else ():
                self._readings[gauge][name].append(value)

    def rows(self) -> dict[str, str]:
        return {
            gauge: ", ".join(
                f"{name} {_thirds(name, each)[0]:.0f} to {_thirds(name, each)[1]:.0f}"
                for name, each in by_name.items()
            )
            for gauge, by_name in self._readings.items()
        }

    def growth(self) -> list[str]:
        problems = []
        for gauge, by_name in self._readings.items():
            for name, readings in by_name.items():
                before, after = _thirds(name, readings)
                if after > before * (1 + MAX_GROWTH) + TOLERANCE:
                    problems.append(f"the {name}'s {gauge} grew from {before:.0f} to {after:.0f}")
                    problems += self._opened(name) if gauge == "descriptors" else []
        return problems

    def _opened(self, name: str) -> list[str]:
        readings = self._open[name]
        kinds = sorted(set[str]().union(*readings))
        thirds = {kind: _thirds(name, [each[kind] for each in readings]) for kind in kinds}
        return [f"{kind}: {old:.0f} to {new:.0f}" for kind, (old, new) in thirds.items() if new > old]


def _open_by_kind(process: psutil.Process) -> Counter[str]:
    """A kind is a file's name without its numbers, or a word such as `socket`."""
    kinds: Counter[str] = Counter()
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # It has just been closed.
            kinds[re.sub(r"[\d:\[\]]", "", link.readlink().name)] += 1
    return kinds


def _thirds(name: str, readings: list[float]) -> tuple[float, float]:
    """The middle third and the last. In the first, models and caches are still filling.

    The engine is judged by its highest, since each kill empties it.
    """
    third, summary = max(len(readings) // 3, 1), max if name == "engine" else median
    return summary(readings[-2 * third : -third] or readings), summary(readings[-third:])
