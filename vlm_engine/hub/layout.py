"""Where things lie in the hub's cache, which other programs share, and which models in it are ours."""

import logging
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from urllib.parse import quote, unquote

from vlm_engine.hub.builds import cache_folder

log = logging.getLogger(__name__)

_WANTED = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
# These hold the same weights again, for other runtimes.
_UNWANTED = ["*/*", "consolidated*"]


def client() -> ModuleType:
    import huggingface_hub.constants  # Slow to import.
    import huggingface_hub.utils

    # In case the client was imported before this package.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return huggingface_hub


def is_wanted(file: str) -> bool:
    wanted, unwanted = (any(fnmatchcase(file, each) for each in kind) for kind in (_WANTED, _UNWANTED))
    return wanted and not unwanted


def is_repo(name: str) -> bool:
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


def snapshot(repo: str) -> Path:
    """The cached revision. Raises OSError or ValueError if there is none."""
    patterns = {"allow_patterns": _WANTED, "ignore_patterns": _UNWANTED}
    return Path(client().snapshot_download(repo, local_files_only=True, **patterns))


def register(repo: str) -> None:
    note = _note(repo)
    try:
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    except OSError as error:  # A read-only cache still serves.
        log.debug("Cannot note that %s is used: %s", repo, error)


def unregister(repo: str) -> None:
    _note(repo).unlink(missing_ok=True)


def registered() -> list[str]:
    """The hub's models that this package has fetched, or begun to."""
    return sorted(unquote(note.stem) for note in (cache_folder() / "fetched").glob("*.repo"))


def _note(repo: str) -> Path:
    return cache_folder() / "fetched" / f"{quote(repo, safe='')}.repo"
