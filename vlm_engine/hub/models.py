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
from vlm_engine.hub import cache
from vlm_engine.hub.files import check_download, check_local_folder, missing_shard

log = logging.getLogger(__name__)

T = TypeVar("T")


def fetch(repo_or_folder: str) -> Path:
    """Returns the folder that holds a model, after downloading or repairing it if needed.

    An intact model needs no network.
    """
    source = local_folder(repo_or_folder)
    if source is None:
        if is_folder_name(repo_or_folder):
            raise ModelError(f"Model folder {repo_or_folder} does not exist")
        source = find(repo_or_folder) or _download(repo_or_folder)
        cache.register(repo_or_folder)
    if missing := _missing_part(source):
        raise ModelError(f"Model {repo_or_folder} has no {missing}")
    if local_folder(repo_or_folder) and (damage := find_damage(repo_or_folder)):
        raise ModelError(f"Model {repo_or_folder} is damaged: {damage}. {repair_advice(repo_or_folder)}")
    return source


def find(repo_or_folder: str) -> Path | None:
    """Returns a model's folder if it is on disk and intact. It never uses the network."""
    folder = _complete_folder(repo_or_folder)
    return folder if folder and not _first_damage(repo_or_folder, folder, is_thorough=False) else None


def is_cached(repo_or_folder: str) -> bool:
    return find(repo_or_folder) is not None


def is_downloaded(repo: str) -> bool:
    """Returns whether all of a model's files are present. Unlike `is_cached`, it does not check them."""
    return _complete_folder(repo) is not None


def was_downloaded_since(repo: str, since_s: float) -> bool:
    """Returns whether any process has finished downloading or repairing a model since that time."""
    try:
        return since_s < cache.ref_file(repo).stat().st_mtime <= time.time()
    except (OSError, ValueError) as error:
        log.debug("%s is not cached: %s", repo, error)
        return False


def find_damage(repo_or_folder: str, *, is_thorough: bool = False) -> str | None:
    """Returns what is wrong with a model on disk. Only `is_thorough` reads large files that look intact."""
    folder = _complete_folder(repo_or_folder)
    return _first_damage(repo_or_folder, folder, is_thorough=is_thorough) if folder else None


def repair_advice(repo_or_folder: str) -> str:
    """Tells the owner how to repair a damaged model."""
    if is_folder_name(repo_or_folder):
        return "Replace its files with undamaged copies."
    return f"With a network, run: gatepost models pull {shlex.quote(repo_or_folder)}"


@contextmanager
def explain_damage(repo: str) -> Iterator[None]:
    """Adds a model's damage to the error of a hub request, since the damage is why the hub was needed."""
    try:
        yield
    except ModelError as error:
        if damage := find_damage(repo):
            raise type(error)(f"Model {repo} is damaged: {damage}. {error}. {repair_advice(repo)}") from error
        raise


def is_folder_name(name: str) -> bool:
    """Returns whether a model's name means a folder, existing or not, and not a hub repository."""
    return name.startswith(("/", ".", "~")) or local_folder(name) is not None


def local_folder(name: str) -> Path | None:
    """Returns the existing folder that a model's name refers to, if any."""
    try:
        folder = Path(name).expanduser()
        return folder.resolve() if name and folder.is_dir() else None
    except (OSError, RuntimeError) as error:  # An overlong name, or the home of an unknown user.
        log.debug("%s is not a folder: %s", name, error)
        return None


def _missing_part(folder: Path) -> str | None:
    """Names the first thing that a folder lacks to be a complete model."""
    if not (folder / "config.json").is_file():
        return "config.json"
    if not any(path.is_file() for path in folder.glob("*.safetensors")):
        return "safetensors weights"
    return missing_shard(folder)


def _complete_folder(repo_or_folder: str) -> Path | None:
    folder = local_folder(repo_or_folder) or cache.cached_snapshot(repo_or_folder)
    # huggingface_hub notices missing files only if it has cached the repository's listing.
    return folder if folder and not _missing_part(folder) else None


def _first_damage(name: str, folder: Path, *, is_thorough: bool) -> str | None:
    check = check_local_folder if local_folder(name) else check_download
    return next(iter(check(folder, is_thorough=is_thorough).values()), None)


def _download(repo: str) -> Path:
    from vlm_engine.hub.download import download  # Slow to import.

    with explain_damage(repo):
        return download(repo)


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on disk, and what is derived from them and cached."""

    name: str
    """A hub id or a folder, as the caller gave it."""
    folder: Path

    def fingerprint(self) -> list[tuple[str, int, int]]:
        """Returns the names, sizes and times of the model's files, which change when the model does."""
        files = sorted([*self.folder.glob("*.safetensors"), self.folder / "config.json"])
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def build_name(self, kind: str) -> str:
        """Returns a name that is the same for every revision, so that a new build replaces the old."""
        origin = str(local_folder(self.name) or self.name)
        digest = hashlib.sha256(origin.encode(errors="surrogateescape")).hexdigest()
        return f"{kind}-{Path(origin).name}-{digest[:8]}"

    def derive(self, kind: str, key: object, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
        """Runs `build` unless its result is cached, and returns what `read` makes of that result.

        `key` holds, as JSON values, everything besides the model that the result depends on.
        """

        def built() -> Path:
            return cache.build_once(
                self.build_name(kind), build, json.dumps([key, self.fingerprint()]), source=self.folder
            )

        folder = built()
        try:
            return read(folder)
        except (OSError, ValueError, RuntimeError) as error:  # Damage that changed no file's size or time.
            log.warning("Rebuilding the damaged weights in %s: %s", folder, error)
            shutil.rmtree(folder, ignore_errors=True)
            return read(built())


@dataclass(frozen=True, slots=True)
class ModelDiskUsage:
    """The disk space of a model. An owner's own folder is never counted."""

    downloaded_bytes: int
    """Includes unfinished downloads."""
    built_bytes: int

    @property
    def num_bytes(self) -> int:
        return self.downloaded_bytes + self.built_bytes


def stored_models() -> list[str]:
    """Lists the downloads that this package has used, and the local folders that it has built from."""
    folders = {
        each for each in cache.build_sources().values() if not each.parent.match("models--*/snapshots")
    }
    return [repo for repo in cache.registered() if _download_of(repo)] + sorted(map(str, folders))


def disk_usage(model: str) -> ModelDiskUsage:
    download = _download_of(model)
    builds = (each for folder in _builds_of(model) for each in folder.iterdir() if each.is_dir())
    return ModelDiskUsage(_size(download) if download else 0, sum(map(_size, builds)))


def find_damaged_builds(model: str) -> dict[Path, str]:
    """Reads everything built from a model, and returns what is wrong in each folder of builds."""
    return {folder: damage for folder in _builds_of(model) if (damage := cache.find_build_damage(folder))}


def remove_model(model: str) -> ModelDiskUsage:
    """Deletes a model's download and builds, but never a local folder, and returns their size.

    A process that has the model loaded keeps working, and holds that space until it unloads the model.
    """
    usage = disk_usage(model)
    try:
        for folder in _builds_of(model):
            cache.delete_builds(folder)
        if download := _download_of(model):
            with cache.repo_lock(model):
                _delete(download)
            cache.unregister(model)
    except OSError as error:
        raise ModelError(f"Cannot remove model {model}: {error}") from error
    return usage


def _download_of(model: str) -> Path | None:
    if local_folder(model) or not cache.is_repo_id(model):
        return None
    folder = cache.repo_folder(model)
    return folder if folder.is_dir() else None


def _builds_of(model: str) -> list[Path]:
    sources, local = cache.build_sources(), local_folder(model)
    if local is None and cache.is_repo_id(model):
        snapshots = cache.repo_folder(model).resolve() / "snapshots"
        return [folder for folder, source in sources.items() if source.parent == snapshots]
    # The owner's folder may have been deleted since.
    return [folder for folder, source in sources.items() if source == (local or Path(model))]


def _delete(download: Path) -> None:
    if download.is_symlink():  # The owner keeps the files elsewhere.
        download.unlink()
        return
    # huggingface_hub may share files between models, and only it knows which can be deleted.
    scanned = cache.client().scan_cache_dir(download.parent)
    for repo in scanned.repos:
        if repo.repo_path == download:
            # Limited to this repository, since a copy under another name has the same commits.
            only_this = replace(scanned, repos=frozenset({repo}))
            only_this.delete_revisions(*(revision.commit_hash for revision in repo.revisions)).execute()
    if download.exists():  # What an unfinished download left.
        shutil.rmtree(download)


def _size(folder: Path) -> int:
    """Returns a folder's size, counting each file once however many links lead to it."""
    sizes = {}
    for path in folder.rglob("*"):
        try:
            status = path.stat()
        except FileNotFoundError:  # A broken link, or a download that has just finished.
            continue
        if S_ISREG(status.st_mode):
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())
