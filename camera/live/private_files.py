"""Files that only their owner can read, and that several processes may change."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from camera.durable import sync_to_disk


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """For a writer. Readers need no lock, because the file is only ever replaced whole."""
    with open(path.with_suffix(".lock"), "ab", opener=_owner_only) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def replace_json(path: Path, content: BaseModel) -> None:
    draft = path.with_suffix(".new")
    with open(draft, "wb", opener=_owner_only) as file:
        file.write(content.model_dump_json(indent=2).encode() + b"\n")
        file.flush()
        sync_to_disk(file.fileno())
    draft.replace(path)


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
