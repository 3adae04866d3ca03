"""Downloads a model from the Hugging Face Hub."""

import fcntl
import hashlib
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from io import BufferedRandom
from pathlib import Path
from typing import Any, TypeVar

import httpx2

from common.files import fsync_path
from vlm_engine.errors import DownloadFailed, ModelError, NoDiskSpace
from vlm_engine.hub import cache, files
from vlm_engine.hub import files as files_module
from vlm_engine.retry import Backoff, Setback, retry_after_s

log = logging.getLogger(__name__)

T = TypeVar("T")

_PASSING = (408, 425, 429, 500, 502, 503, 504)
_MAX_PAGES = 100

_LINE_EVERY_S = 10

# MERGED
# Requests to the model hub, tried again while a failure may pass.


class _DownloadError(Exception):
    """A failure that trying again now would not mend."""


class _NoSuchModel(_DownloadError):
    """The name gives no usable model, however good the network is."""


class _Unreachable(Setback):
    pass


@dataclass(frozen=True, slots=True)
class RemoteFile:
    name: str
    size: int
    sha256: str | None
    """The hub gives one for each large file."""


@dataclass(frozen=True, slots=True)
class RepoListing:
    """The files that a model needs, at one revision."""

    repo: str
    commit: str
    files: tuple[RemoteFile, ...]

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for file in self.files if file.name.endswith(".safetensors"))

    def url(self, file: RemoteFile) -> str:
        return str(cache.client().hf_hub_url(self.repo, file.name, revision=self.commit))


@contextmanager
def downloading(repo: str) -> Iterator[None]:
    """Turns a failure into a `ModelError` that names the model."""
    try:
        yield
    except (_DownloadError, OSError) as error:
        kind = ModelError if isinstance(error, _NoSuchModel) else DownloadFailed
        raise kind(f"Cannot download model {repo!r}: {error}") from error


def list_files(repo: str) -> RepoListing:
    """Refuses a repository that holds no model, before any of it is downloaded."""
    with downloading(repo):
        if not cache.is_repo_id(repo):
            raise _NoSuchModel("that is neither a folder nor a name such as owner/model")
        try:
            listing = _read_listing(repo)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _DownloadError(f"what answered does not seem to be a model hub ({error!r})") from error
        if not any(file.name == "config.json" for file in listing.files):
            raise _NoSuchModel("it has no config.json")
        if not any(file.name.endswith(".safetensors") for file in listing.files):
            raise _NoSuchModel("it has no safetensors weights")
        return listing


def read_config(listing: RepoListing) -> dict[str, Any]:
    """The model's config.json, which is not kept."""
    url = listing.url(next(file for file in listing.files if file.name == "config.json"))
    with downloading(listing.repo):
        try:
            return dict(json.loads(persist(listing.repo, lambda: _get(url)).content))
        except (ValueError, TypeError) as error:
            raise _NoSuchModel(f"its config.json is damaged ({error})") from error


def persist(what: str, attempt: Callable[[], T], reached: Callable[[], int] = lambda: 0) -> T:
    """`reached` tells how far the attempts have come."""
    backoff = Backoff(reached())
    while True:
        try:
            return attempt()
        except Setback as setback:
            pause_s = backoff.pause_s(setback, reached())
            if pause_s is None:
                when = f"in {setback.wait_s:,.0f} s" if setback.wait_s else "later"
                raise _DownloadError(f"{setback}; try again {when}, and it will resume") from setback
            log.warning("Downloading %s: %s. Trying again in %.0f s", what, setback, pause_s)
            time.sleep(pause_s)


@contextmanager
def request(url: str, start: int = 0) -> Iterator[httpx2.Response]:
    """A successful response, whose body is yet to be read. It may ignore `start`."""
    hub = cache.client()
    if hub.constants.is_offline_mode():
        raise _DownloadError("HF_HUB_OFFLINE is set, which forbids it")
    # The session drops the owner's token when it is redirected to another host.
    headers = hub.utils.build_hf_headers() | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    timeout_s = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    try:
        with hub.get_session().stream("GET", url, headers=headers, timeout=timeout_s) as response:
            _check(response)
            yield response
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
        raise _Unreachable(f"the model hub cannot be reached ({error})") from error
    except httpx2.TimeoutException as error:
        raise Setback(f"nothing came for {timeout_s} s") from error
    except (httpx2.NetworkError, httpx2.RemoteProtocolError) as error:
        raise Setback("the connection was cut") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise _DownloadError(str(error) or type(error).__name__) from error


def _check(response: httpx2.Response) -> None:
    status = response.status_code
    if status in _PASSING:
        wait_s = retry_after_s(response.headers.get("Retry-After", ""), datetime.now(UTC))
        limit = cache.client().utils.parse_ratelimit_headers(response.headers)
        if limit and not limit.remaining:
            wait_s = max(wait_s, limit.reset_in_seconds)
        raise Setback(f"the model hub is busy or failing (HTTP {status})", wait_s)
    if status in (401, 403, 404):
        raise _NoSuchModel(f"the model hub has no such model, or it needs a login (HTTP {status})")
    if not response.is_success:
        raise _DownloadError(f"the model hub answered HTTP {status}")


def _get(url: str) -> httpx2.Response:
    with request(url) as response:
        response.read()
        return response


def _read_listing(repo: str) -> RepoListing:
    def get(url: str) -> httpx2.Response:
        try:
            return _get(url)
        except _Unreachable as error:  # A machine with no network should hear so at once.
            raise _DownloadError(f"{error}; the first use needs a network") from error

    api = f"{cache.client().constants.ENDPOINT}/api/models/{repo}"
    commit = persist(repo, lambda: get(f"{api}/revision/main")).json()["sha"]
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise ValueError("no commit")
    url, files = f"{api}/tree/{commit}", list[RemoteFile]()
    for _ in range(_MAX_PAGES):
        page = persist(repo, partial(get, url))
        entries = (
            each for each in page.json() if each["type"] == "file" and files_module.is_needed(each["path"])
        )
        files += [RemoteFile(e["path"], int(e["size"]), (e.get("lfs") or {}).get("oid")) for e in entries]
        if "next" not in page.links:
            return RepoListing(repo, commit, tuple(files))
        url = f"{api}/tree/{commit}?{httpx2.URL(page.links['next']['url']).query.decode()}"
    raise ValueError("the listing has no end")


# MERGED
# Downloads a model into the hub's cache, going on from wherever an earlier try stopped.
#
# The hub's own client starts each file afresh in a new process, gives up on a 5xx, and checks no hash.


def download(repo: str) -> Path:
    """Only the files that are missing or damaged."""
    listing = list_files(repo)
    with downloading(repo), locked(repo):
        _delete_damaged(listing)
        require_space(listing)
        cache.register(repo)
        if missing := [file for file in listing.files if not _is_whole(listing, file)]:
            with closing(_Meter(listing)) as meter:
                for file in missing:
                    require_space(listing)  # Again, since other programs write to the disk meanwhile.
                    _download_file(listing, file, meter)
            fsync_path(_snapshot(listing))
        # Last, since this is what makes the revision count as cached.
        ref = cache.ref_file(listing.repo)
        ref.parent.mkdir(exist_ok=True)
        ref.write_text(listing.commit)
        fsync_path(ref)
    return _snapshot(listing)


def require_space(listing: RepoListing) -> None:
    """Raises `NoDiskSpace`. Replacing the damaged files of a finished download needs no reserve."""
    folder, ref = cache.downloads_folder(), cache.ref_file(listing.repo)
    is_repair = ref.is_file() and ref.read_bytes() == listing.commit.encode() and _snapshot(listing).is_dir()
    reserve_bytes = 0 if is_repair else cache.reserved_bytes(folder)
    if lack := cache.describe_shortage(folder, missing_bytes(listing), reserve_bytes):
        raise NoDiskSpace(f"Cannot download model {listing.repo!r}: {lack}")


def missing_bytes(listing: RepoListing) -> int:
    missing = (file for file in listing.files if not _is_whole(listing, file))
    return sum(max(0, file.size - _size(_partial(listing, file))) for file in missing)


@contextmanager
def locked(repo: str) -> Iterator[None]:
    """One process at a time downloads or removes a model."""
    path = cache.downloads_folder() / ".locks" / cache.repo_folder(repo).name / "gatepost.lock"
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

    def __init__(self, listing: RepoListing) -> None:
        self._repo, self._total = listing.repo, sum(file.size for file in listing.files)
        self._done = self._total - missing_bytes(listing)
        self._told_s = time.monotonic()
        how = f"resuming at {self._done / self._total:.0%}" if self._done else "first use only"
        print(f"Downloading {self._repo} ({self._total / 1e6:,.0f} MB, {how})", file=sys.stderr, flush=True)
        self._in_terminal = sys.stderr.isatty()
        self._bar = cache.client().utils.tqdm(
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


def _delete_damaged(listing: RepoListing) -> None:
    """Those that are to come again stay in the seal, so the model counts as damaged until they have."""
    snapshot = _snapshot(listing)
    faults = files.check_download(snapshot)
    for name, fault in faults.items():
        log.warning("Mending model %s, which is damaged: %s", listing.repo, fault)
        (snapshot / name).unlink(missing_ok=True)
    if strays := faults.keys() - {file.name for file in listing.files}:
        files.download_checksums(snapshot).drop(strays)


def _download_file(listing: RepoListing, file: RemoteFile, meter: _Meter) -> None:
    partial, what = _partial(listing, file), f"{file.name} of {listing.repo}"
    for folder in (partial.parent, _snapshot(listing)):
        folder.mkdir(parents=True, exist_ok=True)
    with partial.open("a+b") as held:
        for is_last_try in (False, True):
            persist(what, lambda: _receive(listing.url(file), file.size, held, meter), held.tell)
            if _is_intact(held, file):
                break
            _start_again(held, meter)
            if is_last_try:
                raise _DownloadError(f"{file.name} came damaged twice")
            log.warning("Downloading %s again, because it is damaged", what)
    fsync_path(partial)
    partial.replace(_snapshot(listing) / file.name)
    files.download_checksums(_snapshot(listing)).add([file.name])


def _receive(url: str, size: int, held: BufferedRandom, meter: _Meter) -> None:
    start = held.seek(0, os.SEEK_END)
    if start >= size:
        return
    with request(url, start) as response:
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


def _snapshot(listing: RepoListing) -> Path:
    return cache.repo_folder(listing.repo) / "snapshots" / listing.commit


def _partial(listing: RepoListing, file: RemoteFile) -> Path:
    """Named by its content where that is known, so that it outlasts a new revision of the other files."""
    identity = file.sha256 or f"{listing.commit}/{file.name}"
    name = hashlib.sha256(identity.encode()).hexdigest()
    return cache.repo_folder(listing.repo) / "blobs" / f"{name}.incomplete"


def _is_whole(listing: RepoListing, file: RemoteFile) -> bool:
    path = _snapshot(listing) / file.name
    return path.is_file() and _size(path) == file.size


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
