"""The models that the owner chose with `gatepost models use`, kept in the data folder."""

import codecs
import os
from pathlib import Path

from common.files import make_private_folder, write_private
from gatepost.errors import FAILED, CommandError

FILE_NAME = "model.txt"
LARGE_FILE_NAME = "large-model.txt"


def chosen_model(data: Path, *, is_large: bool = False) -> str | None:
    """A hub name or an absolute folder. None leaves the choice to the planner, which picks no large one."""
    path = data / (LARGE_FILE_NAME if is_large else FILE_NAME)
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}", FAILED) from error
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        text = os.fsdecode(content.removeprefix(codecs.BOM_UTF8))
    line = text.strip("\r\n")
    is_folder = line.startswith("/") and os.access(line, os.F_OK)  # Its name may end in a space.
    return line if is_folder else line.strip() or None


def chosen_at(data: Path) -> tuple[int | None, ...]:
    """It changes with each choice, even of the same model."""
    paths = (data / name for name in (FILE_NAME, LARGE_FILE_NAME))
    return tuple(path.stat().st_mtime_ns if os.access(path, os.F_OK) else None for path in paths)


def choose_model(data: Path, model: str | None, *, is_large: bool = False) -> None:
    path = data / (LARGE_FILE_NAME if is_large else FILE_NAME)
    try:
        if model is None:
            path.unlink(missing_ok=True)
            return
        make_private_folder(data)
        write_private(path, os.fsencode(model) + b"\n")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}", FAILED) from error
