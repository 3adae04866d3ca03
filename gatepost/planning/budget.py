"""Divides memory among Gatepost's processes, and reserves disk space for footage."""

from dataclasses import dataclass

from agent.db.media_folder import media_folder
from common.text import GB, MB
from gatepost.settings import Settings, WorkerSettings
from vlm_engine.hub import cache

MIN_CAMERAS = 2
"""Memory is always reserved for this many, so that adding the first cameras does not change the model."""

GPU_RESERVE_SHARE = 1 / 5
"""The share of Metal's working set that is left for the display, video decoding and other programs."""
MAX_DEFAULT_DOWNLOAD = 6 * GB
"""The limit for all the models together, unless the owner chooses a larger model."""
OTHER_MODELS_DOWNLOAD = 1710 * MB
"""The size of the detector and the embedder."""
MAX_FALLBACK_DOWNLOAD = 2100 * MB
"""The largest model that is downloaded as a fallback for one that fails."""

# Measured by benchmarks/memory.py, and for a camera by benchmarks/soak.
_SERVER = 210 * MB
_RECORDER = 60 * MB
_DETECTOR = 480 * MB
_EACH_CAMERA = 40 * MB


@dataclass(frozen=True)
class MemoryBudget:
    """The memory of each process, in bytes. The engine gets what the others leave."""

    usable: int
    server: int
    recorder: int
    detector: int
    """The perception process. Its crop classifier uses the engine's SigLIP2, so that is not counted here."""
    cameras: int

    @property
    def outside_engine(self) -> int:
        return self.server + self.recorder + self.detector + self.cameras

    @property
    def engine(self) -> int:
        return self.usable - self.outside_engine


def divide_memory(memory_bytes: int, num_cameras: int) -> MemoryBudget:
    """Divides the memory. The rest of the system keeps 3 GB, but at least a quarter and at most half."""
    usable = memory_bytes - min(max(3 * GB, memory_bytes // 4), memory_bytes // 2)
    return MemoryBudget(usable, _SERVER, _RECORDER, _DETECTOR, _EACH_CAMERA * num_cameras)


def footage_reserve(settings: Settings) -> cache.DiskReserve:
    """Returns the free space below which retention deletes footage. Its folders may be on different disks."""
    if isinstance(settings, WorkerSettings):
        return cache.DiskReserve()
    media = media_folder(settings.data)
    return cache.DiskReserve((settings.data, media, media / "recordings"), settings.min_free)


def reserve_space_for_footage(settings: Settings) -> None:
    """Stops downloads from taking that space. Call it in each process that may download a model."""
    cache.set_disk_reserve(footage_reserve(settings))
