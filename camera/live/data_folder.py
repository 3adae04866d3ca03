"""Makes the data folder and its small files, closed to other users."""

import logging
import os
from pathlib import Path

from camera.drafts import draft_folder
from camera.durable import sync_to_disk

log = logging.getLogger(__name__)


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not folder.stat().st_mode & 0o077:
        return
    # A folder that already holds something may serve other people too, so its mode is not ours to change.
    if folder.stat().st_uid == os.getuid() and not any(folder.iterdir()):
        folder.chmod(0o700)
    else:
        log.warning("Other users can list the data folder %s; `chmod 700` would close it", folder)


def replace_privately(path: Path, content: bytes) -> None:
    """Whole or not at all, even across a power cut, so readers need no lock."""
    with draft_folder(path.parent) as folder:
        draft = folder / path.name
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            sync_to_disk(file.fileno())
        draft.replace(path)
