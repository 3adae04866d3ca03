"""Private folders for files that are still being written, and removing those that a killed process left.

A draft folder has a random name of a fixed form, and holds a lock file that its process keeps locked.
The kernel releases the lock when the process dies. Only a folder that has that name, that file and no
lock on it is ever removed, so neither an owner's file nor a running command's draft is at risk.
"""

import errno
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from common.locks import lock_open_file

log = logging.getLogger(__name__)

PREFIX = ".gatepost-draft-"
LOCK_NAME = ".lock"
_NAME = re.compile(re.escape(PREFIX) + "[0-9a-f]{32}")


@contextmanager
def draft_folder(parent: Path, *, linked_from: Path | None = None) -> Iterator[Path]:
    """Makes a hidden folder in `parent` that lasts for the block, after removing the dead ones there.

    A link to it is kept in `linked_from`, the data folder. Through that link, a later run finds a dead
    draft even if it writes somewhere else.
    """
    for place in filter(None, (parent, linked_from)):
        remove_dead_drafts(place)
    with ExitStack() as stack:
        folder, lock = _create(parent.absolute())
        if linked_from and (link := _link(folder, linked_from)):
            stack.callback(link.unlink, missing_ok=True)
        stack.callback(_remove, folder, lock)
        yield folder


def remove_dead_drafts(parent: Path) -> None:
    """Removes the draft folders in `parent`, or linked from it, whose process has ended."""
    for path in parent.glob(f"{PREFIX}*"):
        if not _NAME.fullmatch(path.name):
            continue
        try:
            if not path.is_symlink():
                _remove_if_dead(path)
            elif path.lstat().st_uid == os.geteuid() and (folder := path.readlink()).name == path.name:
                _remove_if_dead(folder)
                if not os.path.lexists(folder):
                    path.unlink(missing_ok=True)
        except (FileNotFoundError, PermissionError) as error:
            log.debug("The draft %s has just gone, or is another user's: %s", path, error)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Otherwise it is new, and has just been given its lock file.
                log.warning("Could not remove the unfinished files in %s: %s", path, error.strerror)


def _create(parent: Path) -> tuple[Path, int]:
    """Makes a draft folder and locks it. Tries again if another process removes it before it is locked."""
    while True:
        (folder := parent / f"{PREFIX}{uuid.uuid4().hex}").mkdir(mode=0o700)
        try:
            lock = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError:
            if not folder.exists():
                continue
            folder.rmdir()
            raise
        try:
            lock_open_file(lock)
        except OSError as error:
            log.warning(
                "%s cannot be locked (%s). If it is left behind, delete it yourself.", folder, error.strerror
            )
        if (folder / LOCK_NAME).exists():
            return folder, lock
        os.close(lock)


def _link(folder: Path, place: Path) -> Path | None:
    link = place / folder.name
    try:
        link.symlink_to(folder)
    except OSError as error:
        log.debug("Only a later run in %s will find the draft there: %s", folder.parent, error)
        return None
    return link


def _remove_if_dead(folder: Path) -> None:
    if folder.is_symlink() or not folder.is_dir():
        return
    if not any(folder.iterdir()):
        folder.rmdir()
        return
    lock = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_NOFOLLOW)
    try:
        is_dead = lock_open_file(lock, wait=False)
    except OSError as error:
        log.debug("%s may still be in use: %s", folder, error)
        is_dead = False
    if is_dead:
        _remove(folder, lock)
    else:
        os.close(lock)


def _remove(folder: Path, lock: int) -> None:
    """The lock file goes last, so that a kill on the way leaves a folder that is still known as a draft."""
    try:
        try:
            for path in folder.iterdir():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                elif path.name != LOCK_NAME:
                    path.unlink()
            (folder / LOCK_NAME).unlink()
        finally:
            os.close(lock)  # Before `rmdir`, since a network share keeps a file for as long as it is open.
        folder.rmdir()
    except FileNotFoundError:
        log.debug("Another process removed %s first", folder)
    except OSError as error:
        log.warning("Could not remove the unfinished files in %s: %s", folder, error.strerror)
