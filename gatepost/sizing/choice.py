"""The model that the owner chose with `gatepost models use`, kept in the data folder."""

import os
from pathlib import Path

from camera.live.data_folder import make_private
from gatepost.errors import FAILED, CommandError

FILE_NAME = "model.txt"


def chosen_model(data: Path) -> str | None:
    """A hub name or an absolute folder. None leaves the choice to the planner."""
    path = data / FILE_NAME
    try:
        return os.fsdecode(path.read_bytes()).rstrip("\r\n") or None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}", FAILED) from error


def chosen_at(data: Path) -> int | None:
    """It changes with each choice, even of the same model."""
    path = data / FILE_NAME
    return path.stat().st_mtime_ns if os.access(path, os.F_OK) else None


def choose_model(data: Path, model: str | None) -> None:
    """Readers need no lock, because the file is only ever replaced whole."""
    path = data / FILE_NAME
    try:
        if model is None:
            path.unlink(missing_ok=True)
            return
        make_private(data)
        draft = path.with_suffix(f".{os.getpid()}.new")
        with draft.open("wb") as file:
            file.write(os.fsencode(model) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}", FAILED) from error
