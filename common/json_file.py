"""A private JSON file that several processes may change, and that an owner may edit by hand."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from common.files import make_private_folder, write_private
from common.locks import file_lock

Model = TypeVar("Model", bound=BaseModel)

_BETWEEN_VALUES = re.compile(r"[\s,:]*")


class JsonFile(Generic[Model]):
    """Readers need no lock, because the file is only ever replaced whole.

    Every failure raises `error`, with a message that names the file and the cause.
    """

    def __init__(self, path: Path, model: type[Model], error: Callable[[str], Exception]) -> None:
        self.path = path
        self._model = model
        self._error = error

    def read(self) -> Model:
        """Returns the content, or the model's defaults if there is no file."""
        try:
            content = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return self._model()
        except OSError as error:
            raise self._error(f"cannot read {self.path}: {error.strerror}") from error
        return self.parse(content)

    def parse(self, content: bytes) -> Model:
        value = _parse_json(content, self._model)
        if isinstance(value, str):
            raise self._error(f"{self.path} is damaged ({value}); correct it or move it away")
        return value

    @contextmanager
    def edit(self) -> Iterator[Model]:
        """Yields the content to be changed in place, and then saves it."""
        with self.locked():
            value = self.read()
            yield value
            self.write(value)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out between a `read` and a `write`."""
        try:
            if not self.path.parent.is_dir():
                make_private_folder(self.path.parent)
            with file_lock(self.path.with_suffix(".lock")):
                yield
        except OSError as error:
            raise self._error(f"cannot write {self.path}: {error.strerror}") from error

    def write(self, value: Model) -> None:
        """Replaces the content. Call it inside `locked`."""
        write_private(self.path, value.model_dump_json(indent=2).encode() + b"\n")


def _parse_json(content: bytes, model: type[Model]) -> Model | str:
    """Returns the value, or else what is wrong and on which line. A byte-order mark is allowed.

    The cause is returned, not raised, because the parser's own error quotes the file, passwords and all.
    """
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        return f"line {line}: the text is not UTF-8"
    if not text.strip():
        return "it is empty"
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        # A misspelt key is also a missing one, but only the first has a line of its own.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    cause = first["msg"].removeprefix("Value error, ")
    if syntax := re.fullmatch(r"Invalid JSON: (.*) at line (\d+) column (\d+)", cause):
        return f"line {syntax[2]}, column {syntax[3]}: {syntax[1].replace('EOF', 'the file ends')}"
    if not first["loc"]:
        return cause
    cause = {"extra_forbidden": "there is no such key", "missing": "it is missing"}.get(first["type"], cause)
    return f"line {_line_of(text, first['loc'])}, {'.'.join(map(str, first['loc']))}: {cause}"


def _line_of(text: str, path: Sequence[int | str]) -> int:
    """Finds the line of a value in valid JSON, or of the nearest value that should hold it."""
    at = len(text) - len(text.lstrip())
    for step in path:
        at = dict(_members(text, at)).get(step, at)
    return text.count("\n", 0, at) + 1


def _members(text: str, start: int) -> Iterator[tuple[int | str, int]]:
    """Yields the key or index, and the offset, of each member of the object or list at `start`."""

    def skip(at: int) -> int:
        between = _BETWEEN_VALUES.match(text, at)
        return between.end() if between else at

    if text[start] not in "[{":
        return
    decode, at, index = json.JSONDecoder(parse_int=str).raw_decode, skip(start + 1), 0
    while text[at] not in "]}":
        key, at = decode(text, at) if text[start] == "{" else (index, at)
        yield key, skip(at)
        at, index = skip(decode(text, skip(at))[1]), index + 1
