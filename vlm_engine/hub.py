"""Where models come from, and where what is built from them is kept."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import platformdirs

from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

# Set on import, so that it also binds libraries that load the hub's client themselves.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

_FILES = {
    "allow_patterns": [
        "*.safetensors",
        "*.json",
        "*.jinja",
        "*.model",
        "*.tiktoken",
        "merges.txt",
        "vocab.txt",
    ],
    # These hold the same weights again, for other runtimes.
    "ignore_patterns": ["*/*", "consolidated*"],
}


def fetch(repo_or_folder: str) -> Path:
    """The folder that holds a model, downloaded if need be. A cached model costs no network request."""
    source = _local(repo_or_folder)
    if source is None and repo_or_folder.startswith(("/", ".", "~")):
        raise ModelError(f"Model folder {repo_or_folder} does not exist")
    source = source or _cached(repo_or_folder) or _download(repo_or_folder)
    if lacking := _lacking(source):
        raise ModelError(f"Model {repo_or_folder} has no {lacking}")
    return source


def is_cached(repo: str) -> bool:
    """Whether `fetch` would succeed without the network."""
    if folder := _local(repo):
        return _lacking(folder) is None
    return _cached(repo) is not None


def cache_folder() -> Path:
    """Where built artefacts live. It may not exist yet, and deleting it loses nothing."""
    chosen = os.environ.get("GATEPOST_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("gatepost")


def build_once(name: str, build: Callable[[Path], None], key: str = "") -> Path:
    """A cached folder, which `build` fills the first time that any process asks for it.

    `key` stands for everything that the result depends on. A new key rebuilds, and the new build
    replaces the old, so the cache does not grow with each upgrade.
    """
    folder = cache_folder() / name / hashlib.sha256(key.encode()).hexdigest()[:16]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                log.info("Building %s in %s", name, folder)
                _build(folder, build)
    except OSError as error:
        raise ModelError(f"Cannot build {name} in {folder.parent}: {error}") from error
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    """Call with the lock held: any other folder here is then outdated, or was left by a killed build."""
    for leftover in folder.parent.iterdir():
        if leftover.is_dir():
            shutil.rmtree(leftover)
    draft = folder.with_suffix(".draft")
    draft.mkdir()
    try:
        build(draft)
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Or a power cut could leave a finished name on hollow files.
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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


def _local(name: str) -> Path | None:
    try:
        folder = Path(name).expanduser()
        return folder.resolve() if name and folder.is_dir() else None
    except (OSError, RuntimeError) as error:  # An overlong name, or the home of an unknown user.
        log.debug("%s is not a folder: %s", name, error)
        return None


def _cached(repo: str) -> Path | None:
    try:
        folder = Path(_client().snapshot_download(repo, local_files_only=True, **_FILES))
    except (OSError, ValueError) as error:
        log.debug("%s is not cached: %s", repo, error)
        return None
    # The client checks against the repository's listing, which a cache filled by an older client lacks.
    return None if _lacking(folder) else folder


def _download(repo: str) -> Path:
    client = _client()
    try:
        with client.utils.disable_progress_bars():
            files = client.snapshot_download(repo, dry_run=True, **_FILES)
        megabytes = sum(file.file_size or 0 for file in files if file.will_download) / 1e6
        # The client's own progress bars appear only in a terminal.
        print(f"Downloading {repo} ({megabytes:,.0f} MB, first use only)", file=sys.stderr, flush=True)
        return Path(client.snapshot_download(repo, **_FILES))
    except Exception as error:  # The client raises its own errors, its transports' and the disk's.
        raise ModelError(f"Cannot download model {repo!r}: {_explain(error)}") from error


def _client() -> ModuleType:
    import huggingface_hub.constants  # Slow to import.
    import huggingface_hub.utils

    # In case the client was imported before this module.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return huggingface_hub


def _explain(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        cause = error.__cause__
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE is set, and the model is not in the cache"
        if not isinstance(cause, errors.HfHubHTTPError):
            return f"the model hub cannot be reached ({cause}); the first use needs a network"
        error = cause
    if isinstance(error, errors.HFValidationError):
        return "that is neither a folder nor a name such as owner/model"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return f"the model hub has no such model, or it needs a login (HTTP {status})"
        return f"the model hub is busy or failing (HTTP {status}); try again later"
    return str(error) or type(error).__name__
