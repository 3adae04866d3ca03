"""Injects faults, one at a time, in a seeded order."""

import errno
import math
import os
import random
import shutil
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Installation

PAUSE_S = (30, 90)
LAST_PAUSE_S = 60
RECOVERY_S = 45
"""After a fault, its effects may go on this long. The recorder's pause between tries grows to 30 s."""


@dataclass
class Fault:
    kind: str
    start_s: float
    end_s: float = math.inf
    camera: str | None = None

    def covers(self, start_s: float, end_s: float) -> bool:
        return self.start_s - 3 <= start_s and end_s <= self.end_s + RECOVERY_S


class FaultInjector:
    def __init__(self, site: Installation, videos: dict[str, Path], disk: Path, rng: random.Random) -> None:
        self.done: list[Fault] = []
        self.videos = videos
        self._site, self._disk, self._chance = site, disk, rng

    def cause_until(self, end_s: float) -> None:
        """Each kind comes once in every four."""
        while True:
            for cause in self._chance.sample([self._drop, self._kill, self._lock, self._fill], 4):
                calm_s, length_s = self._chance.uniform(*PAUSE_S), self._chance.uniform(15, 75)
                if time.time() + calm_s + length_s + LAST_PAUSE_S > end_s:
                    time.sleep(max(end_s - time.time(), 0))
                    return
                time.sleep(calm_s)
                cause(length_s)

    @contextmanager
    def _noted(self, kind: str, camera: str | None = None) -> Iterator[None]:
        print(time.strftime("%H:%M:%S"), kind, camera or "", file=sys.stderr)
        self.done.append(fault := Fault(kind, time.time(), camera=camera))
        yield
        fault.end_s = time.time()

    def _drop(self, seconds: float) -> None:
        with self._noted("camera drop", name := self._chance.choice(sorted(self.videos))):
            self._site.rtsp.unpublish(name)
            time.sleep(seconds)
            self._site.rtsp.publish(name, self.videos[name])

    def _kill(self, _: float) -> None:
        with self._noted("engine kill"):
            self._site.processes()["engine"].kill()

    def _lock(self, seconds: float) -> None:
        """Locks the database, sometimes for longer than the minute that the store waits."""
        file = self._site.data / "gatepost.db"
        with (
            self._noted("locked database"),
            closing(sqlite3.connect(file, 60, isolation_level=None)) as other,
        ):
            other.execute("BEGIN EXCLUSIVE")
            time.sleep(seconds)

    def _fill(self, seconds: float) -> None:
        """Fills the disk to the last byte, and again whenever retention frees some."""
        filler, end_s = self._disk / "filler", time.time() + seconds
        with self._noted("full disk"):
            with filler.open("wb") as file:
                while time.time() < end_s:
                    try:
                        if size := min(shutil.disk_usage(self._disk).free, 2**28):
                            os.posix_fallocate(file.fileno(), filler.stat().st_size, size)
                    except OSError as error:
                        if error.errno != errno.ENOSPC:
                            raise
                    time.sleep(0.02)
            filler.unlink()
