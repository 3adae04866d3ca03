"""A JSON file that only its owner can read, and that several processes may change."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from agent.errors import StoreError
from camera.live.data_folder import make_private
from camera.live.private_files import locked, parse_json, replace_json

T = TypeVar("T", bound=BaseModel)


class Document(Generic[T]):
    """Readers need no lock, because the file is only ever replaced whole."""

    def __init__(self, path: Path, shape: type[T]) -> None:
        self._path, self._shape = path, shape

    def read(self) -> T:
        try:
            content = parse_json(self._path.read_bytes(), self._shape)
        except (FileNotFoundError, NotADirectoryError):
            return self._shape()
        except OSError as error:
            raise StoreError(f"cannot read {self._path}: {error.strerror}") from error
        if isinstance(content, str):
            raise StoreError(f"{self._path} is damaged ({content}); mend it or move it away")
        return content

    @contextmanager
    def editing(self) -> Iterator[T]:
        path = self._path
        try:
            if not path.parent.is_dir():
                make_private(path.parent)
            with locked(path):
                yield (content := self.read())
                replace_json(path, content)
        except OSError as error:
            raise StoreError(f"cannot write {path}: {error.strerror}") from error
