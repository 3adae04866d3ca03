"""Finds, measures and removes models on disk."""

import hashlib
import json
import logging
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from stat import S_ISREG
from typing import TypeVar

from vlm_engine.errors import ModelError
from vlm_engine.hub import cache, files
from vlm_engine.hub import cache as builds
from vlm_engine.hub import cache as layout
from vlm_engine.hub.cache import build_once
from vlm_engine.hub.files import missing_shard

log = logging.getLogger(__name__)

T = TypeVar("T")

# MERGED
# Finds a model's folder: the owner's own, one in the hub's cache, or a new download.


def fetch(repo_or_folder: str) -> Path:
    """The folder that holds a model, downloaded or mended if need be. A sound one needs no network."""
    source = local_folder(repo_or_folder)
    if source is None:
        if is_folder_name(repo_or_folder):
            raise ModelError(f"Model folder {repo_or_folder} does not exist")
        source = find(repo_or_folder) or _download(repo_or_folder)
        cache.register(repo_or_folder)
    if lacking := _missing_part(source):
        raise ModelError(f"Model {repo_or_folder} has no {lacking}")
    if local_folder(repo_or_folder) and (fault := find_damage(repo_or_folder)):
        raise ModelError(f"Model {repo_or_folder} is damaged: {fault}. {repair_advice(repo_or_folder)}")
    return source


def find(repo_or_folder: str) -> Path | None:
    """What `fetch` would give, if it needs no network for that."""
    folder = _complete_folder(repo_or_folder)
    return folder if folder and not _damage(repo_or_folder, folder, is_thorough=False) else None


def is_cached(repo_or_folder: str) -> bool:
    return find(repo_or_folder) is not None


def is_downloaded(repo: str) -> bool:
    """Whether all its files are here. Unlike `is_cached` it reads none, so they may be damaged."""
    return _complete_folder(repo) is not None


def was_downloaded_since(repo: str, since_s: float) -> bool:
    """Whether any process has finished a download or a repair of it since that time."""
    try:
        return since_s < cache.ref_file(repo).stat().st_mtime <= time.time()
    except (OSError, ValueError) as error:
        log.debug("%s is not cached: %s", repo, error)
        return False


def find_damage(repo_or_folder: str, *, is_thorough: bool = False) -> str | None:
    """What is wrong with a model that is here. Only `is_thorough` reads large files that seem unchanged."""
    folder = _complete_folder(repo_or_folder)
    return _damage(repo_or_folder, folder, is_thorough=is_thorough) if folder else None


def repair_advice(repo_or_folder: str) -> str:
    """For a damaged model."""
    if is_folder_name(repo_or_folder):
        return "Replace its files with sound copies."
    return f"With a network, run: gatepost models pull {shlex.quote(repo_or_folder)}"


@contextmanager
def explain_damage(repo: str) -> Iterator[None]:
    """For a request to the hub that only damage may have made necessary."""
    try:
        yield
    except ModelError as error:
        if fault := find_damage(repo):
            raise type(error)(f"Model {repo} is damaged: {fault}. {error}. {repair_advice(repo)}") from error
        raise


def is_folder_name(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or local_folder(name) is not None


def local_folder(name: str) -> Path | None:
    try:
        folder = Path(name).expanduser()
        return folder.resolve() if name and folder.is_dir() else None
    except (OSError, RuntimeError) as error:  # An overlong name, or the home of an unknown user.
        log.debug("%s is not a folder: %s", name, error)
        return None


def _missing_part(folder: Path) -> str | None:
    """The first thing that keeps a folder from being a whole model."""
    if not (folder / "config.json").is_file():
        return "config.json"
    if not any(path.is_file() for path in folder.glob("*.safetensors")):
        return "safetensors weights"
    return missing_shard(folder)


def _complete_folder(repo_or_folder: str) -> Path | None:
    folder = local_folder(repo_or_folder) or _snapshot(repo_or_folder)
    # The client checks against the repository's listing, which only some downloads leave in the cache.
    return folder if folder and not _missing_part(folder) else None


def _damage(name: str, folder: Path, *, is_thorough: bool) -> str | None:
    examine = files.check_local_folder if local_folder(name) else files.check_download
    return next(iter(examine(folder, is_thorough=is_thorough).values()), None)


def _snapshot(repo: str) -> Path | None:
    try:
        return cache.cached_snapshot(repo)
    except (OSError, ValueError) as error:
        log.debug("%s is not cached: %s", repo, error)
        return None


def _download(repo: str) -> Path:
    from vlm_engine.hub.download import download  # Slow to import.

    with explain_damage(repo):
        return download(repo)


# MERGED
# A model's files on disk, and what is derived from them once and kept in the cache.


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """As it was asked for: a hub id, or a folder."""
    folder: Path

    def fingerprint(self) -> list[tuple[str, int, int]]:
        """They change when the model does."""
        files = sorted([*self.folder.glob("*.safetensors"), self.folder / "config.json"])
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def build_name(self, kind: str) -> str:
        """The same for each revision of a model, so that a new build replaces the old."""
        origin = str(local_folder(self.name) or self.name)
        digest = hashlib.sha256(origin.encode(errors="surrogateescape")).hexdigest()
        return f"{kind}-{Path(origin).name}-{digest[:8]}"

    def derive(self, kind: str, key: object, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
        """Reads what `build` once made. `key` is JSON for all else that it depends on."""

        def built() -> Path:
            return build_once(
                self.build_name(kind), build, json.dumps([key, self.fingerprint()]), source=self.folder
            )

        folder = built()
        try:
            return read(folder)
        except (OSError, ValueError, RuntimeError) as error:  # Damage that left a file's size and time alone.
            log.warning("Rebuilding the damaged weights in %s: %s", folder, error)
            shutil.rmtree(folder, ignore_errors=True)
            return read(built())


# MERGED
# Measures, examines and frees what a model has on disk. An owner's folder is never counted or touched.


@dataclass(frozen=True, slots=True)
class ModelDiskUsage:
    downloaded_bytes: int
    """Unfinished downloads count too."""
    built_bytes: int

    @property
    def num_bytes(self) -> int:
        return self.downloaded_bytes + self.built_bytes


def stored_models() -> list[str]:
    """The downloads that this package has used, and the owner's folders that something was built from."""
    folders = {
        each for each in builds.build_sources().values() if not each.parent.match("models--*/snapshots")
    }
    return [repo for repo in layout.registered() if _download_of(repo)] + sorted(map(str, folders))


def disk_usage(model: str) -> ModelDiskUsage:
    download = _download_of(model)
    return ModelDiskUsage(_size(download) if download else 0, sum(map(_built_size, _builds_of(model))))


def find_damaged_builds(model: str) -> dict[Path, str]:
    """Reads all that was built from the model, and tells what is wrong in each folder of builds."""
    return {folder: fault for folder in _builds_of(model) if (fault := builds.find_build_damage(folder))}


def remove_model(model: str) -> ModelDiskUsage:
    """Returns what it held. A process that has the model loaded keeps working, and keeps that space."""
    from vlm_engine.hub.download import locked  # Slow to import.

    held = disk_usage(model)
    try:
        for folder in _builds_of(model):
            builds.delete_builds(folder)
        if download := _download_of(model):
            with locked(model):
                _delete(download)
            layout.unregister(model)
    except OSError as error:
        raise ModelError(f"Cannot remove model {model}: {error}") from error
    return held


def _download_of(model: str) -> Path | None:
    if local_folder(model) or not layout.is_repo_id(model):
        return None
    folder = layout.repo_folder(model)
    return folder if folder.is_dir() else None


def _builds_of(model: str) -> list[Path]:
    sources, own = builds.build_sources(), local_folder(model)
    if own is None and layout.is_repo_id(model):
        snapshots = layout.repo_folder(model).resolve() / "snapshots"
        return [folder for folder, source in sources.items() if source.parent == snapshots]
    # The owner's folder may have been deleted since.
    return [folder for folder, source in sources.items() if source == (own or Path(model))]


def _delete(download: Path) -> None:
    if download.is_symlink():  # The owner keeps the files elsewhere.
        download.unlink()
        return
    # The client may have stored files once for several models, and only it knows which can go.
    cache = layout.client().scan_cache_dir(download.parent)
    for repo in cache.repos:
        if repo.repo_path == download:
            # By the repository alone, since a copy of it under another name has the same commits.
            alone = replace(cache, repos=frozenset({repo}))
            alone.delete_revisions(*(revision.commit_hash for revision in repo.revisions)).execute()
    if download.exists():  # What an unfinished download left.
        shutil.rmtree(download)


def _built_size(folder: Path) -> int:
    return sum(_size(each) for each in folder.iterdir() if each.is_dir())


def _size(folder: Path) -> int:
    """Each file once, however many links lead to it."""
    sizes = {}
    for path in folder.rglob("*"):
        try:
            status = path.stat()
        except FileNotFoundError:  # A broken link, or a download that has just finished.
            continue
        if S_ISREG(status.st_mode):
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())
