"""Finds a model's folder: the owner's own, one in the hub's cache, or a new download."""

import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlm_engine.errors import ModelError
from vlm_engine.hub import damage, layout
from vlm_engine.hub.tensors import missing_shard

log = logging.getLogger(__name__)


def fetch(repo_or_folder: str) -> Path:
    """The folder that holds a model, downloaded or mended if need be. A sound one needs no network."""
    source = own_folder(repo_or_folder)
    if source is None:
        if is_folder_name(repo_or_folder):
            raise ModelError(f"Model folder {repo_or_folder} does not exist")
        source = find(repo_or_folder) or _download(repo_or_folder)
        layout.register(repo_or_folder)
    if lacking := _lacking(source):
        raise ModelError(f"Model {repo_or_folder} has no {lacking}")
    if own_folder(repo_or_folder) and (fault := find_damage(repo_or_folder)):
        raise ModelError(f"Model {repo_or_folder} is damaged: {fault}. {remedy(repo_or_folder)}")
    return source


def find(repo_or_folder: str) -> Path | None:
    """What `fetch` would give, if it needs no network for that."""
    folder = _whole(repo_or_folder)
    return folder if folder and not _damage(repo_or_folder, folder, is_thorough=False) else None


def is_cached(repo_or_folder: str) -> bool:
    return find(repo_or_folder) is not None


def is_downloaded(repo: str) -> bool:
    """Whether all its files are here. Unlike `is_cached` it reads none, so they may be damaged."""
    return _whole(repo) is not None


def was_downloaded_since(repo: str, since_s: float) -> bool:
    """Whether any process has finished a download or a repair of it since that time."""
    try:
        return since_s < layout.ref_file(repo).stat().st_mtime <= time.time()
    except (OSError, ValueError) as error:
        log.debug("%s is not cached: %s", repo, error)
        return False


def find_damage(repo_or_folder: str, *, is_thorough: bool = False) -> str | None:
    """What is wrong with a model that is here. Only `is_thorough` reads large files that seem unchanged."""
    folder = _whole(repo_or_folder)
    return _damage(repo_or_folder, folder, is_thorough=is_thorough) if folder else None


def remedy(repo_or_folder: str) -> str:
    """For a damaged model."""
    if is_folder_name(repo_or_folder):
        return "Replace its files with sound copies."
    return f"With a network, run: gatepost models pull {shlex.quote(repo_or_folder)}"


@contextmanager
def naming_damage(repo: str) -> Iterator[None]:
    """For a request to the hub that only damage may have made necessary."""
    try:
        yield
    except ModelError as error:
        if fault := find_damage(repo):
            raise type(error)(f"Model {repo} is damaged: {fault}. {error}. {remedy(repo)}") from error
        raise


def is_folder_name(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or own_folder(name) is not None


def own_folder(name: str) -> Path | None:
    try:
        folder = Path(name).expanduser()
        return folder.resolve() if name and folder.is_dir() else None
    except (OSError, RuntimeError) as error:  # An overlong name, or the home of an unknown user.
        log.debug("%s is not a folder: %s", name, error)
        return None


def _lacking(folder: Path) -> str | None:
    """The first thing that keeps a folder from being a whole model."""
    if not (folder / "config.json").is_file():
        return "config.json"
    if not any(path.is_file() for path in folder.glob("*.safetensors")):
        return "safetensors weights"
    return missing_shard(folder)


def _whole(repo_or_folder: str) -> Path | None:
    folder = own_folder(repo_or_folder) or _snapshot(repo_or_folder)
    # The client checks against the repository's listing, which only some downloads leave in the cache.
    return folder if folder and not _lacking(folder) else None


def _damage(name: str, folder: Path, *, is_thorough: bool) -> str | None:
    examine = damage.in_own_folder if own_folder(name) else damage.in_download
    return next(iter(examine(folder, is_thorough=is_thorough).values()), None)


def _snapshot(repo: str) -> Path | None:
    try:
        return layout.snapshot(repo)
    except (OSError, ValueError) as error:
        log.debug("%s is not cached: %s", repo, error)
        return None


def _download(repo: str) -> Path:
    from vlm_engine.hub.download import download  # Slow to import.

    with naming_damage(repo):
        return download(repo)
