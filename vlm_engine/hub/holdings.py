"""Measures, examines and frees what a model has on disk. An owner's folder is never counted or touched."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from stat import S_ISREG

from vlm_engine.errors import ModelError
from vlm_engine.hub import builds, layout
from vlm_engine.hub.fetching import own_folder


@dataclass(frozen=True, slots=True)
class Holding:
    downloaded_bytes: int
    """Unfinished downloads count too."""
    built_bytes: int

    @property
    def num_bytes(self) -> int:
        return self.downloaded_bytes + self.built_bytes


def held_models() -> list[str]:
    """The downloads that this package has used, and the owner's folders that something was built from."""
    folders = {each for each in builds.sources().values() if not each.parent.match("models--*/snapshots")}
    return [repo for repo in layout.registered() if _download_of(repo)] + sorted(map(str, folders))


def holding(model: str) -> Holding:
    download = _download_of(model)
    return Holding(_size(download) if download else 0, sum(map(_built_size, _builds_of(model))))


def damaged_builds(model: str) -> dict[Path, str]:
    """Reads all that was built from the model, and tells what is wrong in each folder of builds."""
    return {folder: fault for folder in _builds_of(model) if (fault := builds.find_damage(folder))}


def remove(model: str) -> Holding:
    """Returns what it held. A process that has the model loaded keeps working, and keeps that space."""
    from vlm_engine.hub.download import locked  # Slow to import.

    held = holding(model)
    try:
        for folder in _builds_of(model):
            builds.discard(folder)
        if download := _download_of(model):
            with locked(model):
                _delete(download)
            layout.unregister(model)
    except OSError as error:
        raise ModelError(f"Cannot remove model {model}: {error}") from error
    return held


def _download_of(model: str) -> Path | None:
    if own_folder(model) or not layout.is_repo(model):
        return None
    folder = layout.repo_folder(model)
    return folder if folder.is_dir() else None


def _builds_of(model: str) -> list[Path]:
    sources, own = builds.sources(), own_folder(model)
    if own is None and layout.is_repo(model):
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
