"""Carries one RTSP connection between FFmpeg and a camera, and logs in on FFmpeg's behalf.

FFmpeg can neither pin a certificate nor answer a SHA-256 digest. So it is given a secret address on loopback
and no password, and this module makes the camera's connection.
"""

import logging
import re
import secrets
import selectors
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import urlsplit

from camera.sources.address import Address
from camera.sources.authentication import Authorizer, Challenge, choose_challenge, parse_challenges
from camera.sources.errors import SourceError

log = logging.getLogger(__name__)

_READ_BYTES = 1 << 18
_MAX_MESSAGE_BYTES = 1 << 17
_MAX_UNANSWERED = 16
_MEDIA_MARK, _MEDIA_HEADER_BYTES = ord("$"), 4
_END_OF_HEADERS = re.compile(rb"\r?\n\r?\n")


@dataclass(frozen=True, slots=True, repr=False)
class _Message:
    """A request or a reply."""

    first_line: str
    headers: tuple[str, ...]
    body: bytes = b""

    def values(self, name: str) -> list[str]:
        pairs = (header.partition(":") for header in self.headers)
        return [value.strip() for key, _, value in pairs if key.strip().lower() == name.lower()]

    def number(self, name: str) -> int:
        return next((int(value) for value in self.values(name) if re.fullmatch(r"[0-9]{1,10}", value)), 0)

    def with_header(self, name: str, value: object) -> "_Message":
        others = (header for header in self.headers if not header.lower().startswith(f"{name.lower()}:"))
        return replace(self, headers=(*others, f"{name}: {value}"))

    def encode(self) -> bytes:
        head = "\r\n".join((self.first_line, *self.headers, "", ""))
        return head.encode(errors="surrogateescape") + self.body


class _Splitter:
    """Splits one direction of a connection into messages and runs of whole media packets."""

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, received: bytes) -> Iterator[_Message | bytes]:
        self._unread += received
        while piece := self._take_media() or self._take_message():
            yield piece
        if len(self._unread) > _MAX_MESSAGE_BYTES:
            raise ConnectionError("what it sends is not RTSP")

    def _take_media(self) -> bytes:
        data, whole = self._unread.lstrip(b"\r\n"), 0
        while whole + _MEDIA_HEADER_BYTES <= len(data) and data[whole] == _MEDIA_MARK:
            end = whole + _MEDIA_HEADER_BYTES + (data[whole + 2] << 8 | data[whole + 3])
            if end > len(data):
                break
            whole = end
        self._unread = data[whole:]
        return data[:whole]

    def _take_message(self) -> _Message | None:
        data = self._unread
        if data.startswith(b"$") or not (gap := _END_OF_HEADERS.search(data)):
            return None
        first_line, *headers = re.split(r"\r?\n", data[: gap.start()].decode(errors="surrogateescape"))
        message = _Message(first_line, tuple(headers))
        end = gap.end() + message.number("Content-Length")
        if end > len(data):
            return None
        self._unread = data[end:]
        return replace(message, body=data[gap.end() : end])


class RtspProxy:
    """Serves the first client that asks for `url`, over `camera`, which it closes at the end."""

    def __init__(self, camera: socket.socket, address: Address, timeout_s: float, *, skip_md5: bool) -> None:
        """With `skip_md5`, a login that FFmpeg has already tried is not repeated: cameras count failures."""
        self._camera, self._address, self._timeout_s, self._skip_md5 = camera, address, timeout_s, skip_md5
        self._camera_url = address.with_port().secret_url(with_login=False)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"rtsp://127.0.0.1:{self._listener.getsockname()[1]}/{secrets.token_hex(16)}"
        self.failure: SourceError | None = None
        """Why the login could not be tried, if that is known."""
        self._authorizer: Authorizer | None = None
        self._sequence = 0
        # By the number that the camera was sent: FFmpeg's request, and whether this is its second try.
        self._unanswered: dict[int, tuple[_Message, bool]] = {}
        self._closer, self._closed = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="rtsp proxy", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closer.close()
        self._thread.join()

    def _run(self) -> None:
        with self._camera, self._listener, self._closed:
            try:
                if client := self._accept():
                    with client:
                        self._listener.close()
                        self._relay(client)
            except OSError as error:  # FFmpeg sees the connection end, and that is reported.
                log.debug("The connection to %s ended: %s", self._address.place, error)

    def _accept(self) -> socket.socket | None:
        """Any user of this machine can connect, so only a client that knows the secret path is served."""
        secret = urlsplit(self.url).path.encode()
        with selectors.DefaultSelector() as selector:
            for each in (self._listener, self._closed):
                selector.register(each, selectors.EVENT_READ)
            while all(key.fileobj is not self._closed for key, _ in selector.select()):
                client = self._listener.accept()[0]
                client.settimeout(self._timeout_s)
                with suppress(OSError):
                    if secret in client.recv(_READ_BYTES, socket.MSG_PEEK):
                        client.settimeout(None)
                        return client
                log.debug("A client without the secret path was turned away")
                client.close()
        return None

    def _relay(self, client: socket.socket) -> None:
        from_client, from_camera = _Splitter(), _Splitter()
        with selectors.DefaultSelector() as selector:
            for each in (client, self._camera, self._closed):
                selector.register(each, selectors.EVENT_READ)
            while True:
                ready = [key.fileobj for key, _ in selector.select()]
                if client in ready:  # First, so that its TEARDOWN still reaches the camera.
                    if not (received := client.recv(_READ_BYTES)):
                        return
                    for piece in from_client.feed(received):
                        self._send_to_camera(piece)
                elif self._closed in ready:
                    return
                else:
                    for piece in from_camera.feed(self._read_camera()):
                        client.sendall(piece if isinstance(piece, bytes) else self._handle_reply(piece))

    def _read_camera(self) -> bytes:
        """It must not wait: what made a TLS socket readable may hold no data."""
        self._camera.setblocking(False)
        try:
            if received := self._camera.recv(_READ_BYTES):
                return received
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
            return b""
        raise ConnectionError("the camera closed it")

    def _send_to_camera(self, piece: _Message | bytes) -> None:
        if isinstance(piece, _Message) and not piece.first_line.startswith("RTSP/"):
            piece = self._prepare(piece, is_retry=False)
        self._camera.settimeout(self._timeout_s)
        self._camera.sendall(piece if isinstance(piece, bytes) else piece.encode())

    def _prepare(self, request: _Message, *, is_retry: bool) -> bytes:
        """The request as the camera must see it: with its own URL, the next number and the login."""
        self._sequence += 1
        self._unanswered[self._sequence] = request, is_retry
        self._unanswered.pop(self._sequence - _MAX_UNANSWERED, None)
        line = request.first_line.replace(self.url, self._camera_url, 1)
        outgoing = replace(request, first_line=line).with_header("CSeq", self._sequence)
        if self._authorizer:
            method, _, rest = line.partition(" ")
            login = self._authorizer.header(method, rest.rpartition(" ")[0])
            outgoing = outgoing.with_header("Authorization", login)
        return outgoing.encode()

    def _handle_reply(self, reply: _Message) -> bytes:
        """What FFmpeg is sent, which is nothing if the request is repeated with a login."""
        sent = self._unanswered.pop(reply.number("CSeq") or self._sequence, None)
        if sent is None or not reply.first_line.startswith("RTSP/"):
            return reply.encode()
        request, was_retry = sent
        if reply.first_line.split()[1:2] == ["401"] and not was_retry and self._log_in(reply):
            self._send_to_camera(self._prepare(request, is_retry=True))
            return b""
        headers = tuple(each for each in reply.headers if not each.lower().startswith("www-authenticate"))
        return replace(reply, headers=headers).with_header("CSeq", request.number("CSeq")).encode()

    def _log_in(self, refusal: _Message) -> bool:
        """Takes up the camera's challenge, and returns whether there is one to answer."""
        user, password = self._address.user, self._address.password
        offered = parse_challenges(refusal.values("WWW-Authenticate"))
        if not offered or not (user or password):
            return False
        if (challenge := choose_challenge(offered)) is None:
            self.failure = SourceError(
                "unsupported",
                f"{self._address.place} asks for a kind of login that Gatepost does not know; in the "
                "camera's settings, set RTSP authentication to digest with MD5 or SHA-256",
            )
            return False
        if self._skip_md5 and all(map(_ffmpeg_answers, offered)):
            return False
        self._authorizer = Authorizer(challenge, user or "", password or "")
        return True


def _ffmpeg_answers(challenge: Challenge) -> bool:
    return challenge.parameters.get("algorithm", "MD5") in ("MD5", "MD5-sess")
