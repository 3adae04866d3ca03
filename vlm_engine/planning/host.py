"""Reads the host's memory, GPU, kernels and free disk space."""

from __future__ import annotations

import logging
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from vlm_engine.diagnosis import kernels_in_use
from vlm_engine.hub import cache

log = logging.getLogger(__name__)

_NO_LIMIT = 2**60  # cgroup v1 writes "no limit" as a huge number.

_MAX_SMALL_MAC_BYTES = 32 * 2**30


@dataclass(frozen=True)
class CgroupLimit:
    limit_bytes: int
    spare_bytes: int


@dataclass(frozen=True)
class _CgroupFiles:
    mount: str
    limits: tuple[str, ...]
    usage: str
    reclaimable: str


_V2 = _CgroupFiles("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "inactive_file")
_V1 = _CgroupFiles(
    "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"
)


def cgroup_limits(root: Path = Path("/")) -> list[CgroupLimit]:
    """Returns the memory limits of this process's cgroup and its parents, since any may be the tightest."""
    found = []
    for version, group in _own_cgroups(root):
        for each in (group, *group.parents):
            if limit := _read_limit(root / version.mount / each, version):
                found.append(limit)
    return found


def _own_cgroups(root: Path) -> Iterator[tuple[_CgroupFiles, Path]]:
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            yield _V1 if controllers else _V2, Path(path.lstrip("/"))


def _read_limit(folder: Path, version: _CgroupFiles) -> CgroupLimit | None:
    texts = (_read_text(folder / name) for name in version.limits)
    limit = min((int(text) for text in texts if text.isdecimal()), default=_NO_LIMIT)
    if limit >= _NO_LIMIT:
        return None
    counts = dict(line.split() for line in _read_text(folder / "memory.stat").splitlines())
    used = int(_read_text(folder / version.usage) or 0) - int(counts.get(version.reclaimable, 0))
    return CgroupLimit(limit, max(0, limit - used))


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError as error:  # Not Linux, or a group that a container cannot see.
        log.debug("Cannot read %s: %s", path, error)
        return ""


@dataclass(frozen=True)
class HostResources:
    """What a machine has available for a model."""

    memory_bytes: int
    gpu_bytes: int | None
    """Metal's working set: the part of the memory that the GPU may hold. None where there is no GPU."""
    threads: int
    kernels: str | None
    """The variant of the CPU kernels that it runs, if any."""
    free_disk_bytes: int
    disk_reserve_bytes: int = 0
    """The free disk space that the program needs for itself."""
    gpu_reserve_bytes: int = 0
    """The part of the working set that is left to other programs, unless a model cannot run without it."""

    def with_memory(self, memory_bytes: int) -> HostResources:
        return replace(
            self, memory_bytes=memory_bytes, gpu_bytes=self.gpu_bytes and _working_set(memory_bytes)
        )

    def as_mac(self) -> HostResources:
        return replace(self, gpu_bytes=self.gpu_bytes or _working_set(self.memory_bytes), kernels=None)

    def as_linux(self) -> HostResources:
        return replace(self, gpu_bytes=None, kernels="avx2") if self.gpu_bytes else self


def read_host() -> HostResources:
    memory = min([psutil.virtual_memory().total, *(each.limit_bytes for each in cgroup_limits())])
    kernels, threads = kernels_in_use()
    free_disk = shutil.disk_usage(cache.nearest_existing(cache.downloads_folder())).free
    return HostResources(memory, _metal_working_set(), threads, kernels, free_disk)


def _metal_working_set() -> int | None:
    if sys.platform != "darwin":
        return None
    import mlx.core as mx

    return int(mx.device_info().get("max_recommended_working_set_size", 0)) or None


def _working_set(memory_bytes: int) -> int:
    """Estimates Metal's default working set on macOS 14 and 15. A Mac that is sold with 16 GB has 16 GiB."""
    if memory_bytes % 10**9 == 0:
        memory_bytes = memory_bytes // 10**9 * 2**30
    return memory_bytes * 3 // 4 if memory_bytes > _MAX_SMALL_MAC_BYTES else memory_bytes * 2 // 3
