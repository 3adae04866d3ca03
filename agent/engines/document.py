"""A JSON file that only its owner can read, and that several processes may change."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from agent.errors import StoreError
from camera.live.data_folder import make_private
from camera.live.private_files import locked, replace_json

T = TypeVar("T", bound=BaseModel)


class Document(Generic[T]):
    """Readers need no lock, because the file is only ever replaced whole."""

    def __init__(self, path: Path, shape: type[T]) -> None:
        self._path, self._shape = path, shape

    def read(self) -> T:
        try:
            return self._shape.model_validate_json(self._path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return self._shape()
        except OSError as error:
            raise StoreError(f"cannot read {self._path}: {error.strerror}") from error
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
        # Raised out here so as not to carry pydantic's error along, which holds the file, keys and all.
        raise StoreError(f"{self._path} is damaged ({cause}); mend it or move it away")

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
