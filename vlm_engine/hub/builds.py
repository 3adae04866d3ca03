"""Keeps what is built from models, such as quantized weights and graphs, in Gatepost's cache folder."""

import fcntl
import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from common.files import fsync_path
from vlm_engine.errors import ModelError
from vlm_engine.hub.seal import Seal

log = logging.getLogger(__name__)

_SOURCE, _SEAL = "source", "seal"


def cache_folder() -> Path:
    """Where built artefacts live. It may not exist yet, and deleting it loses nothing."""
    chosen = os.environ.get("GATEPOST_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("gatepost")


def build_once(
    name: str, build: Callable[[Path], None], key: str = "", *, source: Path | None = None
) -> Path:
    """A cached folder, which `build` fills the first time that any process asks, and again if it is damaged.

    `key` stands for everything that the result depends on. A new key rebuilds, and the new build
    replaces the old, so the cache does not grow with each upgrade. `source` is the folder of the model
    that it is built from, so that removing the model removes this too.
    """
    folder = cache_folder() / name / hashlib.sha256(key.encode()).hexdigest()[:16]
    if source is not None:
        _note_source(folder.parent, source)
    if folder.is_dir() and not _fault(folder):
        return folder
    try:
        with _locked(folder.parent):
            if not folder.is_dir():
                log.info("Building %s in %s", name, folder)
                _build(folder, build)
            elif fault := _fault(folder):
                log.warning("Building %s again, because it is damaged: %s", name, fault)
                _build(folder, build)
    except OSError as error:
        raise ModelError(f"Cannot build {name} in {folder.parent}: {error}") from error
    return folder


def sources() -> dict[Path, Path]:
    """For each folder of builds, the folder of the model that they came from."""
    return {note.parent: Path(os.fsdecode(note.read_bytes())) for note in cache_folder().glob(f"*/{_SOURCE}")}


def find_damage(builds: Path) -> str | None:
    """Reads all of the build that is there. What this finds, the next `build_once` mends."""
    finished = (each for each in builds.iterdir() if each.is_dir() and not each.suffix)
    return next(filter(None, (_fault(folder, is_thorough=True) for folder in finished)), None)


def discard(builds: Path) -> None:
    """Waits for a build under way. The lock's file stays, since another process may be waiting on it."""
    with _locked(builds):
        _clear(builds)
        (builds / _SOURCE).unlink(missing_ok=True)


@contextmanager
def _locked(builds: Path) -> Iterator[None]:
    builds.mkdir(parents=True, exist_ok=True)
    with (builds / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _fault(folder: Path, *, is_thorough: bool = False) -> str | None:
    seal = Seal(folder, folder / _SEAL)
    if not seal.exists:
        return "its checksums are lost"
    return next(iter(seal.faults(is_thorough=is_thorough).values()), None)


def _note_source(builds: Path, source: Path) -> None:
    note, text = builds / _SOURCE, os.fsencode(source.resolve())
    try:
        if not note.is_file() or note.read_bytes() != text:
            builds.mkdir(parents=True, exist_ok=True)
            note.write_bytes(text)
    except OSError as error:  # A read-only cache still serves, and a new build reports the fault itself.
        log.debug("Cannot note the source of %s: %s", builds, error)


def _clear(builds: Path) -> None:
    for folder in filter(Path.is_dir, list(builds.iterdir())):
        # Renamed first, or being killed here would leave half a build under a finished name.
        shutil.rmtree(folder.rename(builds / f"{uuid.uuid4().hex}.old"))


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    """Call with the lock held: any other folder here is then outdated, or was left by a killed build."""
    _clear(folder.parent)
    draft = folder.with_suffix(".draft")
    draft.mkdir()
    try:
        build(draft)
        files = list(filter(Path.is_file, draft.rglob("*")))
        Seal(draft, draft / _SEAL).add(str(path.relative_to(draft)) for path in files)
        for path in [*files, draft / _SEAL, draft]:
            fsync_path(path)  # Or a power cut could leave a finished name on hollow files.
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
