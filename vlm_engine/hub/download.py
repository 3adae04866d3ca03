"""Downloads a model into the hub's cache, going on from wherever an earlier try stopped.

The hub's own client starts each file afresh in a new process, gives up on a 5xx, and checks no hash.
"""

import fcntl
import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from io import BufferedRandom
from pathlib import Path

from common.files import fsync_path
from vlm_engine.errors import NoDiskSpace
from vlm_engine.hub import damage, layout, remote, space
from vlm_engine.hub.backoff import Setback
from vlm_engine.hub.remote import Listing, Refusal, RemoteFile

log = logging.getLogger(__name__)

_LINE_EVERY_S = 10


def download(repo: str) -> Path:
    """Only the files that are missing or damaged."""
    listing = remote.list_files(repo)
    with remote.downloading(repo), locked(repo):
        _delete_damaged(listing)
        require_space(listing)
        layout.register(repo)
        if missing := [file for file in listing.files if not _is_whole(listing, file)]:
            with closing(_Meter(listing)) as meter:
                for file in missing:
                    require_space(listing)  # Again, since other programs write to the disk meanwhile.
                    _download_file(listing, file, meter)
            fsync_path(_snapshot(listing))
        # Last, since this is what makes the revision count as cached.
        ref = layout.ref_file(listing.repo)
        ref.parent.mkdir(exist_ok=True)
        ref.write_text(listing.commit)
        fsync_path(ref)
    return _snapshot(listing)


def require_space(listing: Listing) -> None:
    """Raises `NoDiskSpace`. Replacing the damaged files of a finished download needs no reserve."""
    folder, ref = layout.downloads_folder(), layout.ref_file(listing.repo)
    is_repair = ref.is_file() and ref.read_bytes() == listing.commit.encode() and _snapshot(listing).is_dir()
    reserve_bytes = 0 if is_repair else space.reserved_bytes(folder)
    if lack := space.shortage(folder, missing_bytes(listing), reserve_bytes):
        raise NoDiskSpace(f"Cannot download model {listing.repo!r}: {lack}")


def missing_bytes(listing: Listing) -> int:
    missing = (file for file in listing.files if not _is_whole(listing, file))
    return sum(max(0, file.size - _size(_partial(listing, file))) for file in missing)


@contextmanager
def locked(repo: str) -> Iterator[None]:
    """One process at a time downloads or removes a model."""
    path = layout.downloads_folder() / ".locks" / layout.repo_folder(repo).name / "gatepost.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.warning("Waiting for another download of %s", repo)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class _Meter:
    """Shows progress on stderr: a bar in a terminal, and a line now and then in a log."""

    def __init__(self, listing: Listing) -> None:
        self._repo, self._total = listing.repo, sum(file.size for file in listing.files)
        self._done = self._total - missing_bytes(listing)
        self._told_s = time.monotonic()
        how = f"resuming at {self._done / self._total:.0%}" if self._done else "first use only"
        print(f"Downloading {self._repo} ({self._total / 1e6:,.0f} MB, {how})", file=sys.stderr, flush=True)
        self._in_terminal = sys.stderr.isatty()
        self._bar = layout.client().utils.tqdm(
            total=self._total, initial=self._done, unit="B", unit_scale=True, disable=not self._in_terminal
        )

    def add(self, num_bytes: int) -> None:
        self._done += num_bytes
        self._bar.update(num_bytes)
        if not self._in_terminal and time.monotonic() - self._told_s >= _LINE_EVERY_S:
            self._told_s = time.monotonic()
            print(f"Downloading {self._repo}: {self._done / self._total:.0%}", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()


def _delete_damaged(listing: Listing) -> None:
    """Those that are to come again stay in the seal, so the model counts as damaged until they have."""
    snapshot = _snapshot(listing)
    faults = damage.in_download(snapshot)
    for name, fault in faults.items():
        log.warning("Mending model %s, which is damaged: %s", listing.repo, fault)
        (snapshot / name).unlink(missing_ok=True)
    if strays := faults.keys() - {file.name for file in listing.files}:
        damage.seal_of(snapshot).drop(strays)


def _download_file(listing: Listing, file: RemoteFile, meter: _Meter) -> None:
    partial, what = _partial(listing, file), f"{file.name} of {listing.repo}"
    for folder in (partial.parent, _snapshot(listing)):
        folder.mkdir(parents=True, exist_ok=True)
    with partial.open("a+b") as held:
        for is_last_try in (False, True):
            remote.persist(what, lambda: _receive(listing.url(file), file.size, held, meter), held.tell)
            if _is_intact(held, file):
                break
            _start_again(held, meter)
            if is_last_try:
                raise Refusal(f"{file.name} came damaged twice")
            log.warning("Downloading %s again, because it is damaged", what)
    fsync_path(partial)
    partial.replace(_snapshot(listing) / file.name)
    damage.seal_of(_snapshot(listing)).add([file.name])


def _receive(url: str, size: int, held: BufferedRandom, meter: _Meter) -> None:
    start = held.seek(0, os.SEEK_END)
    if start >= size:
        return
    with remote.request(url, start) as response:
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            _start_again(held, meter)
        for chunk in response.iter_bytes():
            held.write(chunk)
            held.flush()
            meter.add(len(chunk))
            if held.tell() > size:
                return
    if held.tell() < size:
        raise Setback("the file ended early")


def _start_again(held: BufferedRandom, meter: _Meter) -> None:
    meter.add(-held.seek(0, os.SEEK_END))
    held.truncate(held.seek(0))


def _is_intact(held: BufferedRandom, file: RemoteFile) -> bool:
    if held.seek(0, os.SEEK_END) != file.size:
        return False
    held.seek(0)
    return file.sha256 is None or hashlib.file_digest(held, "sha256").hexdigest() == file.sha256


def _snapshot(listing: Listing) -> Path:
    return layout.repo_folder(listing.repo) / "snapshots" / listing.commit


def _partial(listing: Listing, file: RemoteFile) -> Path:
    """Named by its content where that is known, so that it outlasts a new revision of the other files."""
    identity = file.sha256 or f"{listing.commit}/{file.name}"
    name = hashlib.sha256(identity.encode()).hexdigest()
    return layout.repo_folder(listing.repo) / "blobs" / f"{name}.incomplete"


def _is_whole(listing: Listing, file: RemoteFile) -> bool:
    path = _snapshot(listing) / file.name
    return path.is_file() and _size(path) == file.size


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
