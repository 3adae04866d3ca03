"""The media folder: where events' files go, and how they are synced before a row refers to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from agent.errors import StoreError
from common.files import fsync_path


def media_folder(data: Path) -> Path:
    return data.absolute() / "media"


def event_folder(start: datetime, media_token: str, number: int) -> PurePosixPath:
    """Returns an event's folder. It has no user input in it, and is the same if an import is repeated."""
    start = start.astimezone(UTC)
    return PurePosixPath("events", f"{start:%Y-%m-%d}", f"{start:%Y%m%dT%H%M%SZ}-{media_token}-{number}")


class MediaFolder:
    """Resolves the file names in rows. They are relative, so that the data folder can be moved."""

    def __init__(self, data: Path) -> None:
        self.data = data.absolute()
        self.root = media_folder(data)

    def path(self, file: str | PurePosixPath) -> Path:
        return self.root / file

    def relative_name(self, path: Path) -> str:
        return str(path.absolute().relative_to(self.root))

    def read(self, file: str) -> bytes:
        return self.path(file).read_bytes()

    @contextmanager
    def writing_folder(self, folder: PurePosixPath) -> Iterator[None]:
        """Creates `folder`, and syncs it and its files to the disk when the block ends."""
        path = self.path(folder)
        try:
            self.root.mkdir(mode=0o700, exist_ok=True)
            path.mkdir(parents=True, exist_ok=True)
            yield
            for entry in (*path.iterdir(), path, *(self.path(parent) for parent in folder.parents)):
                fsync_path(entry)
        except OSError as error:
            raise StoreError(f"cannot write to {path}: {error.strerror}") from error
