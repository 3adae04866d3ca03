"""What a machine has to offer a model."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass, replace

import psutil

from vlm_engine.diagnosis import kernels_in_use
from vlm_engine.hub import layout, space
from vlm_engine.planning import cgroups

_MAX_SMALL_MAC_BYTES = 32 * 2**30


@dataclass(frozen=True)
class Host:
    memory_bytes: int
    gpu_bytes: int | None
    """Metal's working set: the part of the memory that the GPU may hold. None where there is no GPU."""
    threads: int
    kernels: str | None
    """The CPU kernels that it runs, if any."""
    free_disk_bytes: int
    disk_reserve_bytes: int = 0
    """Of the free disk, what the program needs for itself."""
    gpu_reserve_bytes: int = 0
    """Of the working set, what is left to other programs unless a model cannot run without it."""

    def with_memory(self, memory_bytes: int) -> Host:
        return replace(
            self, memory_bytes=memory_bytes, gpu_bytes=self.gpu_bytes and _working_set(memory_bytes)
        )

    def as_mac(self) -> Host:
        return replace(self, gpu_bytes=self.gpu_bytes or _working_set(self.memory_bytes), kernels=None)

    def as_linux(self) -> Host:
        return replace(self, gpu_bytes=None, kernels="avx2") if self.gpu_bytes else self


def read_host() -> Host:
    memory = min([psutil.virtual_memory().total, *(each.limit_bytes for each in cgroups.limits())])
    kernels, threads = kernels_in_use()
    free_disk = shutil.disk_usage(space.nearest(layout.downloads_folder())).free
    return Host(memory, _metal_working_set(), threads, kernels, free_disk)


def _metal_working_set() -> int | None:
    if sys.platform != "darwin":
        return None
    import mlx.core as mx

    return int(mx.device_info().get("max_recommended_working_set_size", 0)) or None


def _working_set(memory_bytes: int) -> int:
    """What macOS 14 and 15 grant by default. A Mac that is sold with 16 GB has 16 GiB."""
    if memory_bytes % 10**9 == 0:
        memory_bytes = memory_bytes // 10**9 * 2**30
    return memory_bytes * 3 // 4 if memory_bytes > _MAX_SMALL_MAC_BYTES else memory_bytes * 2 // 3
