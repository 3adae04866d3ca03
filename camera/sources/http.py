"""HTTP cameras. A reply is FLV, MPEG-TS or MJPEG video, or one JPEG, which is then polled."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import av
import httpx2
from av.container import InputContainer

from camera import errors
from camera.errors import SourceError
from camera.sources.certificates import CertificateChecker
from camera.sources.jpeg import Jpeg, JpegSplitter, open_jpeg_stream
from camera.sources.stream import (
    LONG_PROBE_S,
    CameraStream,
    check_size,
    open_container,
    probe_attempts,
    stream_of,
    video_of,
)
from camera.sources.url import CameraUrl, hide_password
from common.text import MB, format_size

SNAPSHOT_STEP_S = 0.5
MAX_JPEG_BYTES = 32 * MB
_TS_PACKET_BYTES, _TS_MARK = 188, b"G"


def _hide_passwords(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            hide_password(str(arg)) if isinstance(arg, httpx2.URL) else arg for arg in record.args
        )
    return True


# httpx2 logs the URL of every request, query and all.
logging.getLogger("httpx2").addFilter(_hide_passwords)


@contextmanager
def open_http(
    address: CameraUrl, timeout_s: float, checker: CertificateChecker, *, audio: bool
) -> Iterator[CameraStream]:
    source = address.display_name
    with closing(_HttpCamera(address, timeout_s, checker)) as camera:
        for probe, wait_s in probe_attempts(timeout_s):
            with closing(camera.fetch()) as body:
                demuxer, chunks = _identify(body)
                if demuxer is None:
                    with (
                        closing(camera.jpegs(chunks)) as jpegs,
                        open_jpeg_stream(jpegs, source, timeout_s) as stream,
                    ):
                        yield stream
                    return
                reader = _BodyReader(chunks, source, wait_s)
                opened = open_container(reader, demuxer, probe, timeout_s, open_s=wait_s)
                if not isinstance(opened, InputContainer):
                    raise reader.failure or SourceError("unsupported", f"{source} sends damaged video")
                with opened:
                    if opened.streams.video and video_of(opened, source).width:
                        stream = stream_of(opened, source, timeout_s, has_timestamps=True, with_audio=audio)
                        yield reader.with_timeout(stream, timeout_s)
                        return
    raise reader.failure or errors.no_frames_error(source, LONG_PROBE_S)


def _identify(body: Iterator[bytes]) -> tuple[str | None, Iterator[bytes]]:
    """Returns FFmpeg's name for the container, or None for JPEGs, and the whole body.

    It reads the first bytes, because cameras send wrong content types.
    """
    start = b""
    for chunk in body:
        start += chunk
        if len(start) > 2 * _TS_PACKET_BYTES:
            break
    is_ts = start[::_TS_PACKET_BYTES].startswith(_TS_MARK * 3)
    return "flv" if start.startswith(b"FLV") else "mpegts" if is_ts else None, chain([start], body)


class _BodyReader:
    """Presents a reply to FFmpeg as a file. It ends on a failure, or if bytes keep coming with no frame."""

    def __init__(self, chunks: Iterator[bytes], source: str, timeout_s: float) -> None:
        self._chunks, self._source, self._timeout_s = chunks, source, timeout_s
        self._since_s = time.monotonic()
        self._unread = b""
        self.failure: SourceError | None = None

    def read(self, size: int) -> bytes:
        if time.monotonic() - self._since_s > self._timeout_s:
            self.failure = errors.no_frames_error(self._source, self._timeout_s)
            return b""
        try:
            self._unread = self._unread or next(filter(None, self._chunks), b"")
        except SourceError as error:
            self.failure = error
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken

    def with_timeout(self, stream: CameraStream, timeout_s: float) -> CameraStream:
        """Returns the same stream, with each frame restarting this reader's timeout."""

        def packets() -> Iterator["av.Packet[Any]"]:
            self._since_s, self._timeout_s = time.monotonic(), timeout_s
            for packet in stream.packets():
                is_video = packet.stream is stream.video
                yield packet
                if is_video:
                    self._since_s = time.monotonic()

        return replace(stream, packets=packets)


class _HttpCamera:
    def __init__(self, address: CameraUrl, timeout_s: float, checker: CertificateChecker) -> None:
        self._address, self._source, self._timeout_s = address, address.display_name, timeout_s
        self._auth: httpx2.Auth | None = None
        self._has_answered = False
        self._client = checker.http_client(address.host, timeout_s)
        self._client.follow_redirects = True
        self._client.event_hooks = {"request": [self._stay_on_host], "response": [_drop_unwanted_body]}

    def close(self) -> None:
        self._client.close()

    def fetch(self) -> Generator[bytes, None, None]:
        """Yields the body of one reply as it arrives. Raises `SourceError`."""
        try:
            with closing(self._get()) as reply:
                yield from reply.iter_raw()
            return
        except (httpx2.HTTPError, httpx2.InvalidURL, NotImplementedError, KeyError) as error:
            # The last two are what httpx2 raises for a digest challenge that it does not know.
            failure = self._source_error(error)
        raise failure

    def jpegs(self, first_body: Iterator[bytes]) -> Generator[Jpeg, None, None]:
        """Yields the JPEGs of a reply, and polls for more as long as each reply holds exactly one."""
        next_s = time.monotonic() + SNAPSHOT_STEP_S
        count = yield from self._read(first_body)
        if not count:
            kinds = "JPEG pictures, or FLV or MPEG-TS video"
            raise SourceError("unsupported", f"{self._source} answered, but not with {kinds}")
        while count == 1:
            time.sleep(max(next_s - time.monotonic(), 0))
            next_s = time.monotonic() + SNAPSHOT_STEP_S
            with closing(self.fetch()) as body:
                count = yield from self._read(body)
        raise errors.stream_ended_error(self._source)

    def _get(self) -> httpx2.Response:
        request = self._client.build_request("GET", self._address.secret_url(with_login=False))
        reply = self._client.send(request, auth=self._auth, stream=True)
        has_password = self._address.password is not None
        if reply.status_code == 401 and self._auth is None and (has_password or self._address.user):
            # The login waits for a challenge, so a camera that offers digest never gets a plain password.
            is_digest = "digest " in reply.headers.get("WWW-Authenticate", "").lower()
            scheme = httpx2.DigestAuth if is_digest else httpx2.BasicAuth
            self._auth = scheme(self._address.user or "", self._address.password or "")
            reply = self._client.send(reply.request, auth=self._auth, stream=True)
        if reply.status_code in (401, 403):
            raise errors.login_error(self._source, has_password=has_password)
        if reply.status_code in (400, 404, 405, 410):
            raise errors.wrong_path_error(self._source)
        if reply.status_code != 200:
            raise errors.unreachable_error(self._source, f"it answered with HTTP status {reply.status_code}")
        return reply

    def _read(self, body: Iterator[bytes]) -> Generator[Jpeg, None, int]:
        """Yields the JPEGs of one reply, and returns their number."""
        splitter, since, size, count = JpegSplitter(), time.monotonic(), 0, 0
        for chunk in body:
            size += len(chunk)
            for jpeg in splitter.feed(chunk):
                check_size(self._source, jpeg.width, jpeg.height)
                self._has_answered = True
                yield jpeg
                since, size, count = time.monotonic(), 0, count + 1
            if size > MAX_JPEG_BYTES:
                limit = format_size(MAX_JPEG_BYTES)
                raise SourceError("unsupported", f"{self._source} sent over {limit} without a whole JPEG")
            if time.monotonic() - since > self._timeout_s:
                raise errors.no_frames_error(self._source, self._timeout_s)
        return count

    def _stay_on_host(self, request: httpx2.Request) -> None:
        if request.url.host != httpx2.URL(self._address.url).host:
            raise SourceError("path", f"{self._source} redirects to another host; add that one instead")

    def _source_error(self, error: Exception) -> SourceError:
        match error:
            case httpx2.ConnectError():
                return errors.unreachable_error(self._source, str(error).rpartition("] ")[2].lower())
            case httpx2.ConnectTimeout():
                return errors.no_answer_error(self._source, self._timeout_s)
            case httpx2.TimeoutException():
                return errors.no_frames_error(self._source, self._timeout_s)
            case _ if self._has_answered:
                return errors.stream_ended_error(self._source)
        return SourceError(
            "unsupported", f"{self._source} gave no usable HTTP reply ({type(error).__name__})"
        )


def _drop_unwanted_body(reply: httpx2.Response) -> None:
    """Discards the body of a redirect or a challenge, which httpx2 would read however long it is."""
    if reply.status_code != 200 and isinstance(reply.stream, httpx2.SyncByteStream):
        reply.stream.close()
        reply.stream = httpx2.ByteStream(b"")
