"""The two caches on disk: downloaded models, and what is built from them."""

import fcntl
import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from urllib.parse import quote, unquote

import platformdirs

from common.files import fsync_path
from vlm_engine.errors import ModelError
from vlm_engine.hub.files import IGNORED_PATTERNS, NEEDED_PATTERNS, Checksums
from vlm_engine.process_settings import cache_setting

log = logging.getLogger(__name__)

_SOURCE, _SEAL = "source", "seal"

MAX_HEADROOM_BYTES = 10 * 10**9

# MERGED
# Keeps what is built from models, such as quantized weights and graphs, in Gatepost's cache folder.


def cache_folder() -> Path:
    """Where built artefacts live. It may not exist yet, and deleting it loses nothing."""
    return cache_setting() or platformdirs.user_cache_path("gatepost")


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


def build_sources() -> dict[Path, Path]:
    """For each folder of builds, the folder of the model that they came from."""
    return {note.parent: Path(os.fsdecode(note.read_bytes())) for note in cache_folder().glob(f"*/{_SOURCE}")}


def find_build_damage(builds: Path) -> str | None:
    """Reads all of the build that is there. What this finds, the next `build_once` mends."""
    finished = (each for each in builds.iterdir() if each.is_dir() and not each.suffix)
    return next(filter(None, (_fault(folder, is_thorough=True) for folder in finished)), None)


def delete_builds(builds: Path) -> None:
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
    seal = Checksums(folder, folder / _SEAL)
    if not seal.exists:
        return "its checksums are lost"
    return next(iter(seal.find_damage(is_thorough=is_thorough).values()), None)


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
        Checksums(draft, draft / _SEAL).add(str(path.relative_to(draft)) for path in files)
        for path in [*files, draft / _SEAL, draft]:
            fsync_path(path)  # Or a power cut could leave a finished name on hollow files.
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


# MERGED
# Where things lie in the hub's cache, which other programs share, and which models in it are ours.


def client() -> ModuleType:
    import huggingface_hub.constants  # Slow to import.
    import huggingface_hub.utils

    # In case the client was imported before this package.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return huggingface_hub


def is_repo_id(name: str) -> bool:
    """Whether it has the form of a name on the hub, and so is safe in a path or a URL."""
    try:
        client().utils.validate_repo_id(name)
    except ValueError:
        return False
    return name == name.strip()


def downloads_folder() -> Path:
    return Path(client().constants.HF_HUB_CACHE).expanduser().resolve()


def repo_folder(repo: str) -> Path:
    return downloads_folder() / f"models--{repo.replace('/', '--')}"


def ref_file(repo: str) -> Path:
    """Names the cached revision. Each download or repair writes it last."""
    return repo_folder(repo) / "refs" / "main"


def cached_snapshot(repo: str) -> Path:
    """The cached revision. Raises OSError or ValueError if there is none."""
    patterns = {"allow_patterns": NEEDED_PATTERNS, "ignore_patterns": IGNORED_PATTERNS}
    return Path(client().snapshot_download(repo, local_files_only=True, **patterns))


def register(repo: str) -> None:
    note = _marker_file(repo)
    try:
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    except OSError as error:  # A read-only cache still serves.
        log.debug("Cannot note that %s is used: %s", repo, error)


def unregister(repo: str) -> None:
    _marker_file(repo).unlink(missing_ok=True)


def registered() -> list[str]:
    """The hub's models that this package has fetched, or begun to."""
    return sorted(unquote(note.stem) for note in (cache_folder() / "fetched").glob("*.repo"))


def _marker_file(repo: str) -> Path:
    return cache_folder() / "fetched" / f"{quote(repo, safe='')}.repo"


# MERGED
# Tells whether a download fits on its disk, and leaves enough for whatever else is written there.


@dataclass(frozen=True, slots=True)
class DiskReserve:
    """Free space that the program needs on the disks of `folders`, which may not exist yet."""

    folders: tuple[Path, ...] = ()
    num_bytes: int = 0

    def on_disk_of(self, folder: Path) -> int:
        disk = nearest_existing(folder).stat().st_dev
        return (
            self.num_bytes
            if any(nearest_existing(each).stat().st_dev == disk for each in self.folders)
            else 0
        )


_reserve = DiskReserve()


def set_disk_reserve(reserve: DiskReserve) -> None:
    """Applies to every later download in this process."""
    global _reserve
    _reserve = reserve


def reserved_bytes(folder: Path) -> int:
    return _reserve.on_disk_of(folder)


def required_bytes(download_bytes: int, reserve_bytes: int) -> int:
    """The free space that a download needs.

    Beyond a reserve it leaves as much as it takes, up to a limit, so that the reserve is not reached at once.
    """
    headroom = min(download_bytes, MAX_HEADROOM_BYTES) if reserve_bytes else 0
    return download_bytes + reserve_bytes + headroom


def describe_shortage(folder: Path, download_bytes: int, reserve_bytes: int) -> str | None:
    """What is lacking, in words."""
    free, required = (
        shutil.disk_usage(nearest_existing(folder)).free,
        required_bytes(download_bytes, reserve_bytes),
    )
    if not download_bytes or required <= free:
        return None
    kept = f"must leave {(required - download_bytes) / 1e9:,.2f} GB free, " if reserve_bytes else ""
    return (
        f"it takes {download_bytes / 1e9:,.2f} GB, {kept}and the disk of {folder} "
        f"has {free / 1e9:,.2f} GB. Free some space, or set HF_HOME to a folder on another disk"
    )


def nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.absolute().parents) if os.access(each, os.F_OK))
