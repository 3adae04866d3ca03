"""Finds a model's folder: the owner's own, one in the hub's cache, or a new download."""

import json
import logging
from pathlib import Path

from vlm_engine.errors import ModelError
from vlm_engine.hub import layout

log = logging.getLogger(__name__)


def fetch(repo_or_folder: str) -> Path:
    """The folder that holds a model, downloaded if need be. A cached model costs no network request."""
    source = own_folder(repo_or_folder)
    if source is None:
        if is_folder_name(repo_or_folder):
            raise ModelError(f"Model folder {repo_or_folder} does not exist")
        source = _cached(repo_or_folder) or _download(repo_or_folder)
        layout.register(repo_or_folder)
    if lacking := _lacking(source):
        raise ModelError(f"Model {repo_or_folder} has no {lacking}")
    return source


def find(repo_or_folder: str) -> Path | None:
    """What `fetch` would give, if it needs no network for that."""
    if folder := own_folder(repo_or_folder):
        return None if _lacking(folder) else folder
    return _cached(repo_or_folder)


def is_cached(repo_or_folder: str) -> bool:
    return find(repo_or_folder) is not None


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
    index = folder / "model.safetensors.index.json"
    # Converted models often keep the index of their sharded original beside a single file.
    if not index.is_file() or (folder / "model.safetensors").is_file():
        return None
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return f"readable {index.name}"
    return next((shard for shard in sorted(shards) if not (folder / shard).is_file()), None)


def _cached(repo: str) -> Path | None:
    try:
        folder = layout.snapshot(repo)
    except (OSError, ValueError) as error:
        log.debug("%s is not cached: %s", repo, error)
        return None
    # The client checks against the repository's listing, which only some downloads leave in the cache.
    return None if _lacking(folder) else folder


def _download(repo: str) -> Path:
    from vlm_engine.hub.download import download  # Slow to import.

    return download(repo)
