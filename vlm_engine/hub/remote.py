"""Requests to the model hub, tried again while a failure may pass."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import httpx2

from vlm_engine.errors import DownloadFailed, ModelError
from vlm_engine.hub import layout
from vlm_engine.hub.backoff import Backoff, Setback, retry_after_s

T = TypeVar("T")

log = logging.getLogger(__name__)

_PASSING = (408, 425, 429, 500, 502, 503, 504)
_MAX_PAGES = 100


class Refusal(Exception):
    """A failure that trying again now would not mend."""


class _NoSuchModel(Refusal):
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
class Listing:
    """The files that a model needs, at one revision."""

    repo: str
    commit: str
    files: tuple[RemoteFile, ...]

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for file in self.files if file.name.endswith(".safetensors"))

    def url(self, file: RemoteFile) -> str:
        return str(layout.client().hf_hub_url(self.repo, file.name, revision=self.commit))


@contextmanager
def downloading(repo: str) -> Iterator[None]:
    """Turns a failure into a `ModelError` that names the model."""
    try:
        yield
    except (Refusal, OSError) as error:
        kind = ModelError if isinstance(error, _NoSuchModel) else DownloadFailed
        raise kind(f"Cannot download model {repo!r}: {error}") from error


def list_files(repo: str) -> Listing:
    """Refuses a repository that holds no model, before any of it is downloaded."""
    with downloading(repo):
        if not layout.is_repo(repo):
            raise _NoSuchModel("that is neither a folder nor a name such as owner/model")
        try:
            listing = _read_listing(repo)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Refusal(f"what answered does not seem to be a model hub ({error!r})") from error
        if not any(file.name == "config.json" for file in listing.files):
            raise _NoSuchModel("it has no config.json")
        if not any(file.name.endswith(".safetensors") for file in listing.files):
            raise _NoSuchModel("it has no safetensors weights")
        return listing


def read_config(listing: Listing) -> dict[str, Any]:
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
                raise Refusal(f"{setback}; try again {when}, and it will resume") from setback
            log.warning("Downloading %s: %s. Trying again in %.0f s", what, setback, pause_s)
            time.sleep(pause_s)


@contextmanager
def request(url: str, start: int = 0) -> Iterator[httpx2.Response]:
    """A successful response, whose body is yet to be read. It may ignore `start`."""
    hub = layout.client()
    if hub.constants.is_offline_mode():
        raise Refusal("HF_HUB_OFFLINE is set, which forbids it")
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
        raise Refusal(str(error) or type(error).__name__) from error


def _check(response: httpx2.Response) -> None:
    status = response.status_code
    if status in _PASSING:
        wait_s = retry_after_s(response.headers.get("Retry-After", ""), datetime.now(UTC))
        limit = layout.client().utils.parse_ratelimit_headers(response.headers)
        if limit and not limit.remaining:
            wait_s = max(wait_s, limit.reset_in_seconds)
        raise Setback(f"the model hub is busy or failing (HTTP {status})", wait_s)
    if status in (401, 403, 404):
        raise _NoSuchModel(f"the model hub has no such model, or it needs a login (HTTP {status})")
    if not response.is_success:
        raise Refusal(f"the model hub answered HTTP {status}")


def _get(url: str) -> httpx2.Response:
    with request(url) as response:
        response.read()
        return response


def _read_listing(repo: str) -> Listing:
    def get(url: str) -> httpx2.Response:
        try:
            return _get(url)
        except _Unreachable as error:  # A machine with no network should hear so at once.
            raise Refusal(f"{error}; the first use needs a network") from error

    api = f"{layout.client().constants.ENDPOINT}/api/models/{repo}"
    commit = persist(repo, lambda: get(f"{api}/revision/main")).json()["sha"]
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise ValueError("no commit")
    url, files = f"{api}/tree/{commit}", list[RemoteFile]()
    for _ in range(_MAX_PAGES):
        page = persist(repo, partial(get, url))
        entries = (each for each in page.json() if each["type"] == "file" and layout.is_wanted(each["path"]))
        files += [RemoteFile(e["path"], int(e["size"]), (e.get("lfs") or {}).get("oid")) for e in entries]
        if "next" not in page.links:
            return Listing(repo, commit, tuple(files))
        url = f"{api}/tree/{commit}?{httpx2.URL(page.links['next']['url']).query.decode()}"
    raise ValueError("the listing has no end")
