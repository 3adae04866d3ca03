"""HTTP cameras. A reply that goes on is MJPEG; one that ends after a picture is a snapshot to poll."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

import httpx

from camera.sources import errors
from camera.sources.address import Address, conceal
from camera.sources.errors import SourceError
from camera.sources.jpegs import Jpeg, JpegSplitter
from camera.sources.stills import as_stream
from camera.sources.stream import Stream, check_size

SNAPSHOT_STEP_S = 0.5
MAX_PICTURE_BYTES = 32 * 2**20


def _conceal_urls(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(conceal(str(arg)) if isinstance(arg, httpx.URL) else arg for arg in record.args)
    return True


# httpx logs the URL of every request, query and all.
logging.getLogger("httpx").addFilter(_conceal_urls)


@contextmanager
def open_http(address: Address, timeout_s: float) -> Iterator[Stream]:
    with (
        closing(_HttpCamera(address, timeout_s)) as camera,
        closing(camera.pictures()) as pictures,
        as_stream(pictures, address.place, timeout_s) as stream,
    ):
        yield stream


class _HttpCamera:
    def __init__(self, address: Address, timeout_s: float) -> None:
        self._address, self._place, self._timeout_s = address, address.place, timeout_s
        self._auth: httpx.Auth | None = None
        self._has_answered = False
        self._client = httpx.Client(
            trust_env=False,
            verify=False,  # Cameras sign their own certificates.
            timeout=timeout_s,
            headers={"Accept-Encoding": "identity"},
            follow_redirects=True,
            event_hooks={"request": [self._stay_on_host], "response": [_drop_unwanted_body]},
        )

    def close(self) -> None:
        self._client.close()

    def pictures(self) -> Generator[Jpeg, None, None]:
        try:
            yield from self._poll()
            failure = errors.ended(self._place)
        except (httpx.HTTPError, httpx.InvalidURL, NotImplementedError, KeyError) as error:
            # The last two are how httpx meets a digest challenge that it does not know.
            failure = self._explain(error)
        raise failure

    def _poll(self) -> Iterator[Jpeg]:
        while True:
            next_s, count = time.monotonic() + SNAPSHOT_STEP_S, 0
            with closing(self._get()) as reply:
                for picture in self._read(reply):
                    count += 1
                    yield picture
            if not count and not self._has_answered:
                raise SourceError("unsupported", f"{self._place} answered, but not with JPEG pictures")
            if count != 1:
                return
            time.sleep(max(next_s - time.monotonic(), 0))

    def _get(self) -> httpx.Response:
        request = self._client.build_request("GET", self._address.secret_url(with_login=False))
        reply = self._client.send(request, auth=self._auth, stream=True)
        has_password = self._address.password is not None
        if reply.status_code == 401 and self._auth is None and (has_password or self._address.user):
            # Only now, so that a camera which offers digest never gets the password in the clear.
            is_digest = "digest " in reply.headers.get("WWW-Authenticate", "").lower()
            scheme = httpx.DigestAuth if is_digest else httpx.BasicAuth
            self._auth = scheme(self._address.user or "", self._address.password or "")
            reply = self._client.send(reply.request, auth=self._auth, stream=True)
        if reply.status_code in (401, 403):
            raise errors.refused_login(self._place, has_password=has_password)
        if reply.status_code in (400, 404, 405, 410):
            raise errors.wrong_path(self._place)
        if reply.status_code != 200:
            raise errors.unreachable(self._place, f"it answered with HTTP status {reply.status_code}")
        return reply

    def _read(self, reply: httpx.Response) -> Iterator[Jpeg]:
        splitter, since, size = JpegSplitter(), time.monotonic(), 0
        for chunk in reply.iter_raw():
            size += len(chunk)
            for picture in splitter.feed(chunk):
                check_size(self._place, picture.width, picture.height)
                self._has_answered = True
                yield picture
                since, size = time.monotonic(), 0
            if size > MAX_PICTURE_BYTES:
                limit = f"{MAX_PICTURE_BYTES // 2**20} MB"
                raise SourceError("unsupported", f"{self._place} sent over {limit} without a whole JPEG")
            if time.monotonic() - since > self._timeout_s:
                raise errors.silent(self._place, self._timeout_s)

    def _stay_on_host(self, request: httpx.Request) -> None:
        if request.url.host != httpx.URL(self._address.url).host:
            raise SourceError("path", f"{self._place} redirects to another host; add that one instead")

    def _explain(self, error: Exception) -> SourceError:
        match error:
            case httpx.ConnectError():
                return errors.unreachable(self._place, str(error).rpartition("] ")[2].lower())
            case httpx.ConnectTimeout():
                return errors.no_answer(self._place, self._timeout_s)
            case httpx.TimeoutException():
                return errors.silent(self._place, self._timeout_s)
            case _ if self._has_answered:
                return errors.ended(self._place)
        return SourceError("unsupported", f"{self._place} gave no usable HTTP reply ({type(error).__name__})")


def _drop_unwanted_body(reply: httpx.Response) -> None:
    """httpx would read a redirect or a challenge to its end, however long that is."""
    if reply.status_code != 200 and isinstance(reply.stream, httpx.SyncByteStream):
        reply.stream.close()
        reply.stream = httpx.ByteStream(b"")
