"""HTTP cameras. A reply is FLV, MPEG-TS or MJPEG video, or one JPEG, which is then asked for again."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import av
import httpx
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

SNAPSHOT_STEP_S = 0.5
MAX_PICTURE_BYTES = 32 * 2**20
_TS_PACKET_BYTES, _TS_MARK = 188, b"G"


def _conceal_urls(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            hide_password(str(arg)) if isinstance(arg, httpx.URL) else arg for arg in record.args
        )
    return True


# httpx logs the URL of every request, query and all.
logging.getLogger("httpx").addFilter(_conceal_urls)


@contextmanager
def open_http(
    address: CameraUrl, timeout_s: float, checker: CertificateChecker, *, audio: bool
) -> Iterator[CameraStream]:
    place = address.place
    with closing(_HttpCamera(address, timeout_s, checker)) as camera:
        for probe, wait_s in probe_attempts(timeout_s):
            with closing(camera.fetch()) as body:
                demuxer, chunks = _identify(body)
                if demuxer is None:
                    with (
                        closing(camera.pictures(chunks)) as pictures,
                        open_jpeg_stream(pictures, place, timeout_s) as stream,
                    ):
                        yield stream
                    return
                reader = _BodyReader(chunks, place, wait_s)
                opened = open_container(reader, demuxer, probe, timeout_s, open_s=wait_s)
                if not isinstance(opened, InputContainer):
                    raise reader.failure or SourceError("unsupported", f"{place} sends damaged video")
                with opened:
                    if opened.streams.video and video_of(opened, place).width:
                        stream = stream_of(opened, place, timeout_s, has_timestamps=True, with_audio=audio)
                        yield reader.watching(stream, timeout_s)
                        return
    raise reader.failure or errors.no_frames_error(place, LONG_PROBE_S)


def _identify(body: Iterator[bytes]) -> tuple[str | None, Iterator[bytes]]:
    """FFmpeg's name for the container, or None for JPEGs, and the whole body. Content types mislead."""
    start = b""
    for chunk in body:
        start += chunk
        if len(start) > 2 * _TS_PACKET_BYTES:
            break
    is_ts = start[::_TS_PACKET_BYTES].startswith(_TS_MARK * 3)
    return "flv" if start.startswith(b"FLV") else "mpegts" if is_ts else None, chain([start], body)


class _BodyReader:
    """A reply as a file for FFmpeg. It ends at a failure, or if bytes keep coming without any picture."""

    def __init__(self, chunks: Iterator[bytes], place: str, timeout_s: float) -> None:
        self._chunks, self._place, self._timeout_s = chunks, place, timeout_s
        self._since_s = time.monotonic()
        self._unread = b""
        self.failure: SourceError | None = None

    def read(self, size: int) -> bytes:
        if time.monotonic() - self._since_s > self._timeout_s:
            self.failure = errors.no_frames_error(self._place, self._timeout_s)
            return b""
        try:
            self._unread = self._unread or next(filter(None, self._chunks), b"")
        except SourceError as error:
            self.failure = error
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken

    def watching(self, stream: CameraStream, timeout_s: float) -> CameraStream:
        """The same stream, with this reader's timeout restarted by each picture."""

        def packets() -> Iterator["av.Packet[Any]"]:
            self._since_s, self._timeout_s = time.monotonic(), timeout_s
            for packet in stream.packets():
                is_picture = packet.stream is stream.video
                yield packet
                if is_picture:
                    self._since_s = time.monotonic()

        return replace(stream, packets=packets)


class _HttpCamera:
    def __init__(self, address: CameraUrl, timeout_s: float, checker: CertificateChecker) -> None:
        self._address, self._place, self._timeout_s = address, address.place, timeout_s
        self._auth: httpx.Auth | None = None
        self._has_answered = False
        self._client = httpx.Client(
            trust_env=False,
            verify=checker.context(address.host),
            timeout=timeout_s,
            headers={"Accept-Encoding": "identity"},
            follow_redirects=True,
            event_hooks={"request": [self._stay_on_host], "response": [_drop_unwanted_body]},
        )

    def close(self) -> None:
        self._client.close()

    def fetch(self) -> Generator[bytes, None, None]:
        """The body of one reply, as it arrives. Raises `SourceError`."""
        try:
            with closing(self._get()) as reply:
                yield from reply.iter_raw()
            return
        except (httpx.HTTPError, httpx.InvalidURL, NotImplementedError, KeyError) as error:
            # The last two are how httpx meets a digest challenge that it does not know.
            failure = self._explain(error)
        raise failure

    def pictures(self, first_body: Iterator[bytes]) -> Generator[Jpeg, None, None]:
        """The JPEGs of that reply and, for as long as each reply holds exactly one, of further replies."""
        next_s = time.monotonic() + SNAPSHOT_STEP_S
        count = yield from self._read(first_body)
        if not count:
            kinds = "JPEG pictures, or FLV or MPEG-TS video"
            raise SourceError("unsupported", f"{self._place} answered, but not with {kinds}")
        while count == 1:
            time.sleep(max(next_s - time.monotonic(), 0))
            next_s = time.monotonic() + SNAPSHOT_STEP_S
            with closing(self.fetch()) as body:
                count = yield from self._read(body)
        raise errors.stream_ended_error(self._place)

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
            raise errors.login_error(self._place, has_password=has_password)
        if reply.status_code in (400, 404, 405, 410):
            raise errors.wrong_path_error(self._place)
        if reply.status_code != 200:
            raise errors.unreachable_error(self._place, f"it answered with HTTP status {reply.status_code}")
        return reply

    def _read(self, body: Iterator[bytes]) -> Generator[Jpeg, None, int]:
        """Returns how many pictures there were."""
        splitter, since, size, count = JpegSplitter(), time.monotonic(), 0, 0
        for chunk in body:
            size += len(chunk)
            for picture in splitter.feed(chunk):
                check_size(self._place, picture.width, picture.height)
                self._has_answered = True
                yield picture
                since, size, count = time.monotonic(), 0, count + 1
            if size > MAX_PICTURE_BYTES:
                limit = f"{MAX_PICTURE_BYTES // 2**20} MB"
                raise SourceError("unsupported", f"{self._place} sent over {limit} without a whole JPEG")
            if time.monotonic() - since > self._timeout_s:
                raise errors.no_frames_error(self._place, self._timeout_s)
        return count

    def _stay_on_host(self, request: httpx.Request) -> None:
        if request.url.host != httpx.URL(self._address.url).host:
            raise SourceError("path", f"{self._place} redirects to another host; add that one instead")

    def _explain(self, error: Exception) -> SourceError:
        match error:
            case httpx.ConnectError():
                return errors.unreachable_error(self._place, str(error).rpartition("] ")[2].lower())
            case httpx.ConnectTimeout():
                return errors.no_answer_error(self._place, self._timeout_s)
            case httpx.TimeoutException():
                return errors.no_frames_error(self._place, self._timeout_s)
            case _ if self._has_answered:
                return errors.stream_ended_error(self._place)
        return SourceError("unsupported", f"{self._place} gave no usable HTTP reply ({type(error).__name__})")


def _drop_unwanted_body(reply: httpx.Response) -> None:
    """httpx would read a redirect or a challenge to its end, however long that is."""
    if reply.status_code != 200 and isinstance(reply.stream, httpx.SyncByteStream):
        reply.stream.close()
        reply.stream = httpx.ByteStream(b"")
