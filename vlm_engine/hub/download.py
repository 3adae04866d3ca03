"""Downloads models from the Hugging Face Hub, with `huggingface_hub`.

The library transfers each file. Its `snapshot_download` is not used, because that restarts a file after a
kill or Ctrl-C, gives up on a 5xx, checks no hash, and only warns of a full disk. So this module
keeps each partial file under a fixed name, checks it, and then moves it into the library's cache.
"""

import errno
import hashlib
import io
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import httpx2
from huggingface_hub import HfApi, constants, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # Public, but it has no __all__.
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
    tqdm,
)

from common.files import fsync_folder, fsync_path
from common.text import format_size
from vlm_engine.errors import DownloadFailed, ModelError, NoDiskSpace
from vlm_engine.hub import cache
from vlm_engine.hub.files import check_download, download_checksums, is_needed, sha256_of
from vlm_engine.retry import TemporaryError, call_with_retries, retry_after_s

T = TypeVar("T")

PAUSES_S = (1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
"""Between retries. The library's own retries cover only an outage of a few seconds."""
MAX_PAUSE_S = 300.0
"""The length of the hub's rate-limit window."""
_TEMPORARY_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_CONNECT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
_MAX_PAGES = 100
_PROGRESS_INTERVAL_S = 10

log = logging.getLogger(__name__)
# The library's warnings also reach the program's log, so its own handler would print each one twice.
logging.getLogger("huggingface_hub").handlers.clear()
# An unfinished chunk is lost with its connection. With the default of 10 MB, a poor link would never advance.
constants.DOWNLOAD_CHUNK_SIZE = 2**18


@dataclass(frozen=True, slots=True)
class RemoteFile:
    name: str
    size: int
    sha256: str | None
    """The hub gives it only for large files."""


@dataclass(frozen=True, slots=True)
class RepoListing:
    """The files that a model needs, at one revision."""

    repo: str
    commit: str
    files: tuple[RemoteFile, ...]

    @property
    def total_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for file in self.files if file.name.endswith(".safetensors"))

    @property
    def snapshot(self) -> Path:
        return cache.repo_folder(self.repo) / "snapshots" / self.commit

    def missing_files(self) -> list[RemoteFile]:
        return [file for file in self.files if _size(self.snapshot / file.name) != file.size]

    def partial_path(self, file: RemoteFile) -> Path:
        """Returns where a file is downloaded to. Named by its hash, it can be resumed at a later revision."""
        identity = file.sha256 or f"{self.commit}/{file.name}"
        name = hashlib.sha256(identity.encode()).hexdigest()
        return cache.repo_folder(self.repo) / "blobs" / f"{name}.incomplete"


def missing_bytes(listing: RepoListing) -> int:
    """Returns how much is still to download, not counting what partial files already hold."""
    files = listing.missing_files()
    return sum(max(0, file.size - (_size(listing.partial_path(file)) or 0)) for file in files)


def list_files(repo: str) -> RepoListing:
    """Lists a model's files on the hub. Raises `ModelError` if the repository holds no model."""
    with _as_model_error(repo):
        if not cache.is_repo_id(repo):
            raise ModelError("that is neither a folder nor a name such as owner/model")
        try:
            listing = _retry(repo, partial(_request_listing, repo))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DownloadFailed(f"the server does not seem to be a model hub ({error!r})") from error
        if not any(file.name == "config.json" for file in listing.files):
            raise ModelError("it has no config.json")
        if not any(file.name.endswith(".safetensors") for file in listing.files):
            raise ModelError("it has no safetensors weights")
        if any(file.size > constants.MAX_HTTP_DOWNLOAD_SIZE for file in listing.files):
            raise ModelError("one of its files is too large to download over HTTP")
        return listing


def read_config(listing: RepoListing) -> dict[str, Any]:
    """Fetches the model's config.json without storing it."""
    file, content = next(file for file in listing.files if file.name == "config.json"), io.BytesIO()
    with _as_model_error(listing.repo):
        _transfer(listing, file, content, None)
        try:
            return dict(json.loads(content.getvalue()))
        except (ValueError, TypeError) as error:
            raise ModelError(f"its config.json is damaged ({error})") from error


def download(repo: str) -> Path:
    """Downloads the files that are missing or damaged, and returns the model's folder."""
    listing = list_files(repo)
    with _as_model_error(repo), cache.repo_lock(repo):
        _delete_damaged(listing)
        _require_space(listing)
        cache.register(repo)
        if missing := listing.missing_files():
            with closing(_Progress(listing)) as progress:
                for file in missing:
                    _require_space(listing)  # Again, since other programs write to the disk meanwhile.
                    _download_file(listing, file, progress)
            fsync_folder(listing.snapshot)
        # Written last, because it is what makes the revision count as downloaded.
        ref = cache.ref_file(repo)
        ref.parent.mkdir(exist_ok=True)
        ref.write_text(listing.commit)
        fsync_path(ref)
    return listing.snapshot


class _Progress:
    """Shows a download's progress on stderr: a bar in a terminal, and an occasional line in a log."""

    def __init__(self, listing: RepoListing) -> None:
        self._listing, self._printed_s = listing, time.monotonic()
        total = listing.total_bytes
        done = total - missing_bytes(listing)
        how = f"resuming at {done / total:.0%}" if done else "first use only"
        print(f"Downloading {listing.repo} ({format_size(total)}, {how})", file=sys.stderr, flush=True)
        self._in_terminal = sys.stderr.isatty()
        self._bar = tqdm(  # type: ignore[no-untyped-call]
            total=total, initial=done, unit="B", unit_scale=True, disable=not self._in_terminal
        )

    def update(self, _num_bytes: int = 0) -> None:
        """Shows what is on disk. Adding up the chunks would go wrong when a file has to restart."""
        done = self._listing.total_bytes - missing_bytes(self._listing)
        if self._in_terminal:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._printed_s >= _PROGRESS_INTERVAL_S:
            self._printed_s = time.monotonic()
            share = done / self._listing.total_bytes
            print(f"Downloading {self._listing.repo}: {share:.0%}", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()


def _delete_damaged(listing: RepoListing) -> None:
    """Deletes damaged files. Their checksums stay, so the model counts as damaged until they are back."""
    damaged = check_download(listing.snapshot)
    for name, damage in damaged.items():
        log.warning("Repairing model %s, which is damaged: %s", listing.repo, damage)
        (listing.snapshot / name).unlink(missing_ok=True)
    if not_on_hub := damaged.keys() - {file.name for file in listing.files}:
        download_checksums(listing.snapshot).drop(not_on_hub)


def _require_space(listing: RepoListing) -> None:
    """Raises `NoDiskSpace` unless the rest fits. A repair may use the reserved space."""
    folder, ref = cache.downloads_folder(), cache.ref_file(listing.repo)
    is_repair = ref.is_file() and ref.read_bytes() == listing.commit.encode() and listing.snapshot.is_dir()
    reserve_bytes = 0 if is_repair else cache.reserved_bytes(folder)
    if shortage := cache.describe_shortage(folder, missing_bytes(listing), reserve_bytes):
        raise NoDiskSpace(shortage)


def _download_file(listing: RepoListing, file: RemoteFile, progress: _Progress) -> None:
    path = listing.partial_path(file)
    for folder in (path.parent, listing.snapshot):
        folder.mkdir(parents=True, exist_ok=True)
    for is_last_try in (False, True):
        with path.open("ab", buffering=0) as stream:
            _transfer(listing, file, stream, progress)
        if _size(path) == file.size and (file.sha256 is None or sha256_of(path) == file.sha256):
            break
        path.unlink()
        if is_last_try:
            raise DownloadFailed(f"{file.name} arrived damaged twice")
        log.warning("Downloading %s of %s again, because it is damaged", file.name, listing.repo)
    fsync_path(path)
    path.replace(listing.snapshot / file.name)
    download_checksums(listing.snapshot).add([file.name])
    progress.update()


def _transfer(listing: RepoListing, file: RemoteFile, stream: BinaryIO, progress: _Progress | None) -> None:
    """Appends the rest of a file to `stream`."""
    bar_factory: Any = (lambda **_: nullcontext(progress)) if progress else partial(tqdm, disable=True)

    def resume() -> None:
        try:
            http_get(
                hf_hub_url(listing.repo, file.name, revision=listing.commit),
                stream,
                resume_size=min(stream.tell(), file.size),
                expected_size=file.size,
                headers=build_hf_headers() | {"Accept-Encoding": "identity"},
                tqdm_class=bar_factory,
            )
        except OSError as error:
            if type(error) is not OSError or error.errno is not None:
                raise
            # The library's size check failed, so what arrived may be another page altogether.
            stream.truncate(stream.seek(0))
            raise TemporaryError("the file arrived with the wrong size") from error
        if stream.tell() < file.size:  # A write that fills the disk stops short. Only the next one raises.
            raise TemporaryError("the disk took only part of it")

    _retry(f"{file.name} of {listing.repo}", resume, stream.tell)


def _request_listing(repo: str) -> RepoListing:
    try:
        info = HfApi().model_info(repo, revision="main", timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    except _CONNECT_ERRORS as error:  # Not retried, so that a machine with no network says so at once.
        cause = f"the model hub cannot be reached ({error}); the first use needs a network"
        raise DownloadFailed(cause) from error
    if not re.fullmatch("[0-9a-f]{40}", commit := info.sha or ""):
        raise ValueError("no commit")
    files = (
        RemoteFile(entry["path"], int(entry["size"]), (entry.get("lfs") or {}).get("oid"))
        for entry in _request_tree(repo, commit)
        if entry["type"] == "file" and is_needed(entry["path"])
    )
    return RepoListing(repo, commit, tuple(files))


def _request_tree(repo: str, commit: str) -> Iterator[dict[str, Any]]:
    """Like `list_repo_tree`, which has no timeout and sends the token to any host that a page links to."""
    url = httpx2.URL(f"{constants.ENDPOINT}/api/models/{repo}/tree/{commit}")
    for _ in range(_MAX_PAGES):
        page = get_session().get(url, headers=build_hf_headers(), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hf_raise_for_status(page)
        yield from page.json()
        if "next" not in page.links:
            return
        url = url.copy_with(query=httpx2.URL(page.links["next"]["url"]).query)
    raise ValueError("the listing has no end")


def _retry(what: str, request: Callable[[], T], received_bytes: Callable[[], int] = lambda: 0) -> T:
    """Makes a request, with retries. It gives up after a whole series of them receives nothing new."""

    def log_retry(error: TemporaryError, pause_s: float) -> None:
        log.warning("Downloading %s: %s. Trying again in %.0f s", what, error, pause_s)

    while True:
        before = received_bytes()
        try:
            return call_with_retries(partial(_attempt, request), PAUSES_S, log_retry, max_pause_s=MAX_PAUSE_S)
        except TemporaryError as error:
            if received_bytes() <= before or error.wait_s > MAX_PAUSE_S:
                when = f"in {error.wait_s:,.0f} s" if error.wait_s else "later"
                raise DownloadFailed(f"{error}; try again {when}, and it will resume") from error


def _attempt(request: Callable[[], T]) -> T:
    """Makes a request, and turns the library's errors into temporary and permanent ones in plain words."""
    try:
        return request()
    except OfflineModeIsEnabled as error:
        raise DownloadFailed("HF_HUB_OFFLINE is set, which forbids it") from error
    except HfHubHTTPError as error:
        raise _error_from_response(error.response) from error
    except _CONNECT_ERRORS as error:
        raise TemporaryError(f"the model hub cannot be reached ({error})") from error
    except httpx2.TimeoutException as error:
        raise TemporaryError(f"nothing arrived for {constants.HF_HUB_DOWNLOAD_TIMEOUT} s") from error
    except (httpx2.NetworkError, httpx2.RemoteProtocolError) as error:
        raise TemporaryError("the connection was cut") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise DownloadFailed(str(error) or type(error).__name__) from error


def _error_from_response(response: httpx2.Response) -> Exception:
    status = response.status_code
    if status in _TEMPORARY_STATUSES:
        wait_s = retry_after_s(response.headers.get("Retry-After", ""), datetime.now(UTC))
        if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
            wait_s = max(wait_s, limit.reset_in_seconds)
        return TemporaryError(f"the model hub is busy or failing (HTTP {status})", wait_s)
    if status in (401, 403, 404):
        return ModelError(f"the model hub has no such model, or it needs a login (HTTP {status})")
    return DownloadFailed(f"the model hub answered HTTP {status}")


@contextmanager
def _as_model_error(repo: str) -> Iterator[None]:
    """Adds the model's name to an error, and turns an `OSError` into a `ModelError`."""
    try:
        yield
    except ModelError as error:
        raise type(error)(f"Cannot download model {repo!r}: {error}") from error
    except OSError as error:
        kind = NoDiskSpace if error.errno in (errno.ENOSPC, errno.EDQUOT) else DownloadFailed
        raise kind(f"Cannot download model {repo!r}: {error}") from error


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
