"""The media folder: where an event's files go, and making them durable before a row names them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from agent.errors import StoreError
from camera.durable import sync_to_disk


def media_folder(data: Path) -> Path:
    return data.absolute() / "media"


def event_folder(start: datetime, media_token: str, number: int) -> PurePosixPath:
    """Nothing that a user typed goes into it, and a rerun of an import arrives at the same name."""
    start = start.astimezone(UTC)
    return PurePosixPath("events", f"{start:%Y-%m-%d}", f"{start:%Y%m%dT%H%M%SZ}-{media_token}-{number}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_to_disk(descriptor)
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    """Where `replace_text` writes first. The next write replaces one that a kill has left."""
    return path.with_name(f".{path.name}.part")


def replace_text(path: Path, text: str) -> None:
    """Whole or not at all, even across a power cut."""
    draft = draft_of(path)
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Media:
    """Files are named relative to the folder, so that the data folder can be moved."""

    def __init__(self, data: Path) -> None:
        self.data = data.absolute()
        self.root = media_folder(data)

    def path(self, file: str | PurePosixPath) -> Path:
        return self.root / file

    def name_of(self, path: Path) -> str:
        return str(path.absolute().relative_to(self.root))

    def read(self, file: str) -> bytes:
        return self.path(file).read_bytes()

    @contextmanager
    def filling(self, folder: PurePosixPath) -> Iterator[None]:
        """Makes `folder`. When the block ends, what was put there would survive a power cut."""
        path = self.path(folder)
        try:
            self.root.mkdir(mode=0o700, exist_ok=True)
            path.mkdir(parents=True, exist_ok=True)
            yield
            for entry in (*path.iterdir(), path, *(self.path(parent) for parent in folder.parents)):
                sync(entry)
        except OSError as error:
            raise StoreError(f"cannot write to {path}: {error.strerror}") from error
