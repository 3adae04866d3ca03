"""Files that only their owner can read, and that several processes may change."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from camera.durable import sync_to_disk

Shape = TypeVar("Shape", bound=BaseModel)

_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def parse_json(content: bytes, shape: type[Shape]) -> Shape | str:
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
        return shape.model_validate_json(text)
    except ValidationError as error:
        # A misspelt key is also a missing one, but only the first has a line of its own.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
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
