"""Whether the media folder is really there and has room, and keeping it out of Time Machine."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

from camera.recording.segments import recordings_folder

log = logging.getLogger(__name__)

TMUTIL = "/usr/bin/tmutil"
TMUTIL_TIMEOUT_S = 30
# Left for the database and the logs, should they share the disk.
RESERVE_BYTES = 128 << 20
_START_AFRESH = "gatepost reindex --forget-missing"
_MARKER = ".gatepost"
_WITNESS = "media.marked"


def mount_fault(data: Path) -> str | None:
    """Why nothing may be written to the media folder, or concluded from a file's absence there.

    A mount point whose disk has gone looks like a new, empty folder. So the first call leaves a marker
    inside the media folder and a witness beside it, and a witness without a marker means a missing disk.
    """
    recordings = recordings_folder(data)
    media, marker, witness = recordings.parent, recordings / _MARKER, data / _WITNESS
    try:
        if not marker.exists():
            for folder in (media, recordings):
                if folder.is_symlink() and not folder.exists():
                    return f"{folder} is a link to a folder that is not there; is its disk mounted?"
            if witness.exists() and media.exists():
                return f"{media} has lost its recordings; mount its disk, or run `{_START_AFRESH}`"
            forget_mount(data)
            media.mkdir(mode=0o700, exist_ok=True)
            recordings.mkdir(mode=0o700, exist_ok=True)
            marker.touch(mode=0o600)
        if not witness.exists():
            witness.touch(mode=0o600)
    except OSError as error:
        return f"cannot use {media}: {error.strerror}"
    return None


def forget_mount(data: Path) -> None:
    """Accepts the media folder as it is now, for a disk that is gone for good."""
    (data / _WITNESS).unlink(missing_ok=True)


def disk_fault(data: Path) -> str | None:
    """Why no video should be written now."""
    if fault := mount_fault(data):
        return fault
    folder = recordings_folder(data)
    try:
        is_full = shutil.disk_usage(folder).free < RESERVE_BYTES
    except OSError as error:
        return f"cannot use {folder}: {error.strerror}"
    return f"the disk that holds {folder} is full" if is_full else None


def exclude_from_time_machine(data: Path) -> None:
    """On a Mac, mark the recordings and the clip cache so that Time Machine does not back them up.

    Without `-p`, `tmutil` sets an attribute on each folder, which needs no root and moves with the folder.
    """
    if sys.platform == "darwin" and mount_fault(data) is None:
        try:
            (cache := data / "cache").mkdir(mode=0o700, exist_ok=True)
            command = [TMUTIL, "addexclusion", str(recordings_folder(data).resolve()), str(cache.resolve())]
            subprocess.run(command, check=True, capture_output=True, timeout=TMUTIL_TIMEOUT_S)
        except (OSError, subprocess.SubprocessError) as error:
            log.warning(
                "Time Machine may back up the recordings (%s). Exclude %s in its options.",
                error,
                recordings_folder(data),
            )
