"""Keeps model downloads from taking the disk space that footage needs."""

from agent.store.media import media_folder
from gatepost.settings import Settings, WorkerSettings
from vlm_engine.hub import space


def footage_reserve(settings: Settings) -> space.Reserve:
    """Below this much free space, retention removes footage. Each of the folders may be a disk of its own."""
    if isinstance(settings, WorkerSettings):
        return space.Reserve()
    media = media_folder(settings.data)
    return space.Reserve((settings.data, media, media / "recordings"), settings.min_free)


def reserve_space_for_footage(settings: Settings) -> None:
    """Call it in each process that may download a model."""
    space.set_reserve(footage_reserve(settings))
