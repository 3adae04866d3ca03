"""Divides memory among Gatepost's processes, and reserves disk space for footage."""

from dataclasses import dataclass

from agent.db.media_folder import media_folder
from gatepost.settings import Settings, WorkerSettings
from vlm_engine.hub import cache

MB = 10**6
GB = 10**9
MIN_CAMERAS = 2
"""Room is kept for this many, so that adding the first cameras does not change the model."""

GPU_RESERVE_SHARE = 1 / 5
"""Of Metal's working set. The display, video decoding and the owner's programs use the GPU too."""
MAX_DEFAULT_DOWNLOAD = 6 * GB
"""For all the models together, unless the owner chooses a larger one."""
OTHER_MODELS_DOWNLOAD = 1710 * MB
"""The detector and the embedder."""
MAX_FALLBACK_DOWNLOAD = 2100 * MB

# From benchmarks/memory.py, and for a camera, benchmarks/soak.py.
_SERVER = 210 * MB
_RECORDER = 60 * MB
_DETECTOR = 480 * MB
_EACH_CAMERA = 40 * MB

# MERGED
# Divides one budget among Gatepost's processes. The engine gets what watching and recording leave.


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes."""

    usable: int
    server: int
    recorder: int
    detector: int
    """The perception process. For second opinions it shares the engine's SigLIP2."""
    cameras: int

    @property
    def outside_engine(self) -> int:
        return self.server + self.recorder + self.detector + self.cameras

    @property
    def engine(self) -> int:
        return self.usable - self.outside_engine


def divide_memory(memory_bytes: int, num_cameras: int) -> MemoryBudget:
    return MemoryBudget(
        usable_memory(memory_bytes), _SERVER, _RECORDER, _DETECTOR, _EACH_CAMERA * num_cameras
    )


def usable_memory(memory_bytes: int) -> int:
    """The system and the owner's programs keep 3 GB, but no less than a quarter and no more than half."""
    return memory_bytes - min(max(3 * GB, memory_bytes // 4), memory_bytes // 2)


# MERGED
# Keeps model downloads from taking the disk space that footage needs.


def footage_reserve(settings: Settings) -> cache.DiskReserve:
    """Below this much free space, retention removes footage. Each of the folders may be a disk of its own."""
    if isinstance(settings, WorkerSettings):
        return cache.DiskReserve()
    media = media_folder(settings.data)
    return cache.DiskReserve((settings.data, media, media / "recordings"), settings.min_free)


def reserve_space_for_footage(settings: Settings) -> None:
    """Call it in each process that may download a model."""
    cache.set_disk_reserve(footage_reserve(settings))
