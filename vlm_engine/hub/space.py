"""Tells whether the disks can hold what is about to be written."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Need:
    folder: Path
    """It may not exist yet."""
    num_bytes: int
    is_reserve: bool = False
    """Room that has to stay free. It counts only on a disk that something is written to."""


def shortage(needs: Iterable[Need]) -> str | None:
    """What is lacking, in words. Needs on one disk add up."""
    by_disk: dict[int, list[Need]] = defaultdict(list)
    for need in needs:
        by_disk[nearest(need.folder).stat().st_dev].append(need)
    for on_disk in by_disk.values():
        writes = [need for need in on_disk if need.num_bytes and not need.is_reserve]
        written = sum(need.num_bytes for need in writes)
        reserve = sum(need.num_bytes for need in on_disk if need.is_reserve)
        free = shutil.disk_usage(nearest(on_disk[0].folder)).free
        if writes and written + reserve > free:
            kept = f", of which {reserve / 1e9:,.2f} GB is to stay free" if reserve else ""
            return (
                f"it takes {written / 1e9:,.2f} GB, and the disk of {writes[0].folder} "
                f"has {free / 1e9:,.2f} GB{kept}"
            )
    return None


def nearest(folder: Path) -> Path:
    return next(each for each in (folder, *folder.absolute().parents) if each.exists())
