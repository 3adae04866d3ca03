"""Tells whether a download fits on its disk, and leaves enough for whatever else is written there."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

MAX_HEADROOM_BYTES = 10 * 10**9


@dataclass(frozen=True, slots=True)
class Reserve:
    """Free space that the program needs on the disks of `folders`, which may not exist yet."""

    folders: tuple[Path, ...] = ()
    num_bytes: int = 0

    def on_disk_of(self, folder: Path) -> int:
        disk = nearest(folder).stat().st_dev
        return self.num_bytes if any(nearest(each).stat().st_dev == disk for each in self.folders) else 0


_reserve = Reserve()


def set_reserve(reserve: Reserve) -> None:
    """Applies to every later download in this process."""
    global _reserve
    _reserve = reserve


def reserved_bytes(folder: Path) -> int:
    return _reserve.on_disk_of(folder)


def required_bytes(download_bytes: int, reserve_bytes: int) -> int:
    """The free space that a download needs.

    Beyond a reserve it leaves as much as it takes, up to a limit, so that the reserve is not reached at once.
    """
    headroom = min(download_bytes, MAX_HEADROOM_BYTES) if reserve_bytes else 0
    return download_bytes + reserve_bytes + headroom


def shortage(folder: Path, download_bytes: int, reserve_bytes: int) -> str | None:
    """What is lacking, in words."""
    free, required = shutil.disk_usage(nearest(folder)).free, required_bytes(download_bytes, reserve_bytes)
    if not download_bytes or required <= free:
        return None
    kept = f"must leave {(required - download_bytes) / 1e9:,.2f} GB free, " if reserve_bytes else ""
    return (
        f"it takes {download_bytes / 1e9:,.2f} GB, {kept}and the disk of {folder} "
        f"has {free / 1e9:,.2f} GB. Free some space, or set HF_HOME to a folder on another disk"
    )


def nearest(folder: Path) -> Path:
    return next(each for each in (folder, *folder.absolute().parents) if os.access(each, os.F_OK))
