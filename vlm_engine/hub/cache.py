"""The two caches on disk: downloaded models, and what is built from them."""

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
from common.locks import file_lock, is_locked
from common.text import GB, format_size
from vlm_engine.errors import ModelError
from vlm_engine.hub.files import IGNORED_PATTERNS, NEEDED_PATTERNS, Checksums
from vlm_engine.process_settings import cache_setting

log = logging.getLogger(__name__)

_SOURCE_NAME, _CHECKSUMS_NAME = "source", "seal"

MAX_HEADROOM_BYTES = 10 * GB


def cache_folder() -> Path:
    """Returns the folder for what is built from models. It may not exist yet, and is safe to delete."""
    return cache_setting() or platformdirs.user_cache_path("gatepost")


def build_once(
    name: str, build: Callable[[Path], None], key: str = "", *, source: Path | None = None
) -> Path:
    """Returns a cached folder, which `build` fills on first use in any process, and again if it is damaged.

    `key` stands for everything that the result depends on. A new key causes a new build, which replaces the
    old one, so the cache does not grow with each upgrade. `source` is the folder of the model that it is
    built from, so that removing the model also removes the build.
    """
    folder = cache_folder() / name / hashlib.sha256(key.encode()).hexdigest()[:16]
    if source is not None:
        _record_source(folder.parent, source)
    if folder.is_dir() and not _check_build(folder):
        return folder
    try:
        with _builds_lock(folder.parent):
            if not folder.is_dir():
                log.info("Building %s in %s", name, folder)
                _build(folder, build)
            elif damage := _check_build(folder):
                log.warning("Building %s again, because it is damaged: %s", name, damage)
                _build(folder, build)
    except OSError as error:
        raise ModelError(f"Cannot build {name} in {folder.parent}: {error}") from error
    return folder


def build_sources() -> dict[Path, Path]:
    """Maps each folder of builds to the folder of the model that they were built from."""
    return {
        marker.parent: Path(os.fsdecode(marker.read_bytes()))
        for marker in cache_folder().glob(f"*/{_SOURCE_NAME}")
    }


def find_build_damage(builds: Path) -> str | None:
    """Reads every byte of a build, and returns what is wrong. The next `build_once` then rebuilds it."""
    finished = (each for each in builds.iterdir() if each.is_dir() and not each.suffix)
    return next(filter(None, (_check_build(folder, is_thorough=True) for folder in finished)), None)


def delete_builds(builds: Path) -> None:
    """Deletes a folder's builds, after any that is in progress.

    The lock file stays, as others may wait on it.
    """
    with _builds_lock(builds):
        _clear(builds)
        (builds / _SOURCE_NAME).unlink(missing_ok=True)


@contextmanager
def _builds_lock(builds: Path) -> Iterator[None]:
    builds.mkdir(parents=True, exist_ok=True)
    with file_lock(builds / "lock"):
        yield


def _check_build(folder: Path, *, is_thorough: bool = False) -> str | None:
    checksums = Checksums(folder, folder / _CHECKSUMS_NAME)
    if not checksums.exists:
        return "its checksums are missing"
    return next(iter(checksums.find_damage(is_thorough=is_thorough).values()), None)


def _record_source(builds: Path, source: Path) -> None:
    marker, text = builds / _SOURCE_NAME, os.fsencode(source.resolve())
    try:
        if not marker.is_file() or marker.read_bytes() != text:
            builds.mkdir(parents=True, exist_ok=True)
            marker.write_bytes(text)
    except OSError as error:  # A read-only cache is still usable, and a new build reports its own error.
        log.debug("Cannot record the source of %s: %s", builds, error)


def _clear(builds: Path) -> None:
    for folder in filter(Path.is_dir, list(builds.iterdir())):
        # Renamed first, so that a kill cannot leave half a build under a finished build's name.
        shutil.rmtree(folder.rename(builds / f"{uuid.uuid4().hex}.old"))


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    """Builds into `folder`. The caller holds the lock, so any other folder beside it is stale."""
    _clear(folder.parent)
    draft = folder.with_suffix(".draft")
    draft.mkdir()
    try:
        build(draft)
        files = list(filter(Path.is_file, draft.rglob("*")))
        Checksums(draft, draft / _CHECKSUMS_NAME).add(str(path.relative_to(draft)) for path in files)
        for path in [*files, draft / _CHECKSUMS_NAME, draft]:
            fsync_path(path)  # Otherwise a power cut could leave a finished build with empty files.
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def client() -> ModuleType:
    """Returns the `huggingface_hub` module, with telemetry off."""
    import huggingface_hub.constants  # Slow to import.
    import huggingface_hub.utils

    # In case it was imported before this package set the variable.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return huggingface_hub


def is_repo_id(name: str) -> bool:
    """Returns whether a name has the form of a hub repository, and so is safe in a path or a URL."""
    try:
        client().utils.validate_repo_id(name)
    except ValueError:
        return False
    return name == name.strip()


def downloads_folder() -> Path:
    """Returns the Hugging Face cache, which other programs share."""
    return Path(client().constants.HF_HUB_CACHE).expanduser().resolve()


def repo_folder(repo: str) -> Path:
    return downloads_folder() / f"models--{repo.replace('/', '--')}"


def ref_file(repo: str) -> Path:
    """Returns the file that names the cached revision. A download or a repair writes it last."""
    return repo_folder(repo) / "refs" / "main"


def cached_snapshot(repo: str) -> Path | None:
    """Returns the folder of the cached revision, if there is one."""
    patterns = {"allow_patterns": NEEDED_PATTERNS, "ignore_patterns": IGNORED_PATTERNS}
    try:
        return Path(client().snapshot_download(repo, local_files_only=True, **patterns))
    except (OSError, ValueError) as error:
        log.debug("%s is not cached: %s", repo, error)
        return None


@contextmanager
def repo_lock(repo: str) -> Iterator[None]:
    """Lets one process at a time download or remove a model."""
    path = downloads_folder() / ".locks" / repo_folder(repo).name / "gatepost.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_locked(path):
        log.warning("Waiting for another download of %s", repo)
    with file_lock(path):
        yield


def register(repo: str) -> None:
    """Records that this package uses a model, to tell it from other programs' downloads."""
    marker = _marker_file(repo)
    try:
        if not marker.exists():
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    except OSError as error:  # A read-only cache is still usable.
        log.debug("Cannot record that %s is used: %s", repo, error)


def unregister(repo: str) -> None:
    _marker_file(repo).unlink(missing_ok=True)


def registered() -> list[str]:
    """Lists the hub models that this package has used or begun to download."""
    return sorted(unquote(marker.stem) for marker in (cache_folder() / "fetched").glob("*.repo"))


def _marker_file(repo: str) -> Path:
    return cache_folder() / "fetched" / f"{quote(repo, safe='')}.repo"


@dataclass(frozen=True, slots=True)
class DiskReserve:
    """Free space that downloads must leave on the disks of `folders`, which need not exist yet."""

    folders: tuple[Path, ...] = ()
    num_bytes: int = 0

    def on_disk_of(self, folder: Path) -> int:
        """Returns the bytes reserved on the disk that holds `folder`."""
        disk = nearest_existing(folder).stat().st_dev
        is_reserved = any(nearest_existing(each).stat().st_dev == disk for each in self.folders)
        return self.num_bytes if is_reserved else 0


_reserve = DiskReserve()


def set_disk_reserve(reserve: DiskReserve) -> None:
    """Sets the reserve for every later download in this process."""
    global _reserve
    _reserve = reserve


def reserved_bytes(folder: Path) -> int:
    return _reserve.on_disk_of(folder)


def required_bytes(download_bytes: int, reserve_bytes: int) -> int:
    """Returns the free space that a download needs.

    Where there is a reserve, this includes headroom of the download's own size, up to a limit, so that the
    disk does not reach the reserve right afterwards.
    """
    headroom = min(download_bytes, MAX_HEADROOM_BYTES) if reserve_bytes else 0
    return download_bytes + reserve_bytes + headroom


def describe_shortage(folder: Path, download_bytes: int, reserve_bytes: int) -> str | None:
    """Returns why a download does not fit on the disk, or None if it fits."""
    free = shutil.disk_usage(nearest_existing(folder)).free
    required = required_bytes(download_bytes, reserve_bytes)
    if not download_bytes or required <= free:
        return None
    kept = f"must leave {format_size(required - download_bytes)} free, " if reserve_bytes else ""
    return (
        f"it takes {format_size(download_bytes)}, {kept}and the disk of {folder} "
        f"has {format_size(free)}. Free some space, or set HF_HOME to a folder on another disk"
    )


def nearest_existing(folder: Path) -> Path:
    """Returns `folder`, or its nearest parent that exists."""
    return next(each for each in (folder, *folder.absolute().parents) if os.access(each, os.F_OK))
