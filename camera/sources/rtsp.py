"""RTSP and RTSPS cameras.

FFmpeg connects directly where it can. It can neither pin a certificate nor answer a SHA-256 digest, so for
those cameras it gets a secret address on loopback and no password, and `RtspProxy` connects and logs in. The
proxy answers Basic and Digest challenges (RFC 7616) itself, because HTTP libraries cannot do that for RTSP.
"""

import base64
import errno
import hashlib
import logging
import re
import secrets
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal, Self
from urllib.parse import urlsplit

import av
from av.container import InputContainer

from camera import errors
from camera.errors import SourceError
from camera.sources import certificates
from camera.sources.certificates import CertificateChecker
from camera.sources.stream import (
    LONG_PROBE_S,
    CameraStream,
    open_container,
    probe_attempts,
    stream_of,
    video_of,
)
from camera.sources.url import CameraUrl

log = logging.getLogger(__name__)

_MAX_LOGIN_BYTES = 127  # FFmpeg would cut a longer one short, and the camera would call it wrong.

# Strongest first.
_HASHES = {"SHA-512-256": "sha512_256", "SHA-256": "sha256", "MD5": "md5"}
_CHALLENGE_PART = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')

_READ_BYTES = 1 << 18
_MAX_MESSAGE_BYTES = 1 << 17
_MAX_UNANSWERED = 16
_MEDIA_MARK, _MEDIA_HEADER_BYTES = ord("$"), 4
_END_OF_HEADERS = re.compile(rb"\r?\n\r?\n")


@contextmanager
def open_rtsp(
    address: CameraUrl,
    transport: Literal["tcp", "udp"],
    timeout_s: float,
    checker: CertificateChecker,
    *,
    audio: bool,
) -> Iterator[CameraStream]:
    options = {
        "rtsp_transport": transport,
        "allowed_media_types": "video+audio" if audio else "video",
        "timeout": str(round(timeout_s * 1e6)),
    }
    for probe, wait_s in probe_attempts(timeout_s):
        with ExitStack() as stack:
            opened = _Connector(address, options | probe, timeout_s, wait_s).open(checker, stack)
            if video_of(stack.enter_context(opened), address.display_name).width:
                yield stream_of(opened, address.display_name, timeout_s, has_timestamps=True)
                return
    raise errors.no_frames_error(address.display_name, LONG_PROBE_S)


@dataclass(frozen=True, slots=True)
class _Connector:
    """One attempt to open a stream. `wait_s` limits the opening, and `timeout_s` each later read."""

    address: CameraUrl
    options: dict[str, str]
    timeout_s: float
    wait_s: float

    def open(self, checker: CertificateChecker, stack: ExitStack) -> InputContainer:
        """Opens the stream directly, which costs least, or else through a proxy that `stack` will close."""
        address, is_encrypted = self.address, self.address.scheme == "rtsps"
        if not is_encrypted:
            opened = self._open_directly()
            if isinstance(opened, InputContainer):
                return opened
            if opened.kind != "password" or address.password is None:
                raise opened
        camera = self._connect(checker if is_encrypted else None)
        proxy = stack.enter_context(RtspProxy(camera, address, self.timeout_s, skip_md5=not is_encrypted))
        opened = self._open_url(proxy.url, {"rtsp_transport": "tcp"}, "tcp")
        if isinstance(opened, SourceError):
            raise proxy.failure or opened
        return opened

    def _open_directly(self) -> InputContainer | SourceError:
        url = self.address.secret_url(with_login=True)
        if len(url) - len(self.address.secret_url(with_login=False)) - len("@") > _MAX_LOGIN_BYTES:
            limit = f"{_MAX_LOGIN_BYTES} characters once encoded"
            return SourceError(
                "unsupported", f"the user name and password are over the RTSP limit of {limit}"
            )
        # Without "tls", no redirect can take the login to a certificate that was not checked.
        return self._open_url(url, {}, "tcp,udp,rtp")

    def _open_url(self, url: str, options: dict[str, str], protocols: str) -> InputContainer | SourceError:
        deadline = time.monotonic() + self.wait_s
        options = self.options | options
        opened = open_container(url, "rtsp", options, self.timeout_s, protocols, open_s=self.wait_s)
        if isinstance(opened, InputContainer):
            return opened
        is_late = time.monotonic() >= deadline  # FFmpeg reports a wait that ran out as bad data.
        return (
            errors.no_answer_error(self.address.display_name, self.wait_s)
            if is_late
            else _source_error(opened, self.address)
        )

    def _connect(self, checker: CertificateChecker | None) -> socket.socket:
        host, port = self.address.host, self.address.port
        try:
            if checker:
                return checker.connect(host, port, self.timeout_s)
            return socket.create_connection((host, port), self.timeout_s)
        except OSError as error:
            failure = certificates.connection_error(self.address.display_name, error, self.timeout_s)
        raise failure


def _source_error(error: av.FFmpegError, address: CameraUrl) -> SourceError:
    source = address.display_name
    match error:
        case av.HTTPUnauthorizedError() | av.HTTPForbiddenError():
            return errors.login_error(source, has_password=address.password is not None)
        case av.HTTPNotFoundError() | av.HTTPBadRequestError() | av.HTTPOtherClientError():
            return errors.wrong_path_error(source)
        case av.InvalidDataError() | EOFError():
            return SourceError("unsupported", f"{source} does not offer video over RTSP; check the port")
        case _ if error.errno == errno.EPROTONOSUPPORT:
            return SourceError("unsupported", f"{source} refuses this transport; try the other")
        case _ if error.errno == errno.EINVAL:  # FFmpeg says no more than this of a redirect that it refuses.
            return SourceError(
                "unsupported",
                f"{source} redirects elsewhere, or its reply is not valid; add the stream's own address",
            )
        case _ if error.errno == errno.EIO:
            return errors.unreachable_error(source, "its name is unknown, or the connection broke")
    return errors.unreachable_error(source, str(error.strerror).lower())


@dataclass(frozen=True, slots=True)
class _Challenge:
    scheme: str
    parameters: dict[str, str]

    @property
    def algorithm(self) -> str:
        """The name of a digest's hash, without any "-sess"."""
        name = self.parameters.get("algorithm", "MD5").upper().removesuffix("-SESS")
        return re.sub(r"^SHA(?=\d)", "SHA-", name)

    @property
    def is_supported(self) -> bool:
        qops = re.findall(r"[\w-]+", self.parameters.get("qop", "").lower()) or ["auth"]
        is_known = _HASHES.get(self.algorithm) in hashlib.algorithms_available and "auth" in qops
        return self.scheme == "basic" or (self.scheme == "digest" and is_known)


def _parse_challenges(headers: Iterable[str]) -> list[_Challenge]:
    """Parses `WWW-Authenticate` values, each of which may hold several challenges."""
    challenges: list[_Challenge] = []
    for header in headers:
        for part in _CHALLENGE_PART.finditer(header):
            name, quoted, plain = part[1].lower(), part[2], part[3]
            if quoted is None and plain is None:
                challenges.append(_Challenge(name, {}))
            elif challenges:
                challenges[-1].parameters[name] = plain if quoted is None else re.sub(r"\\(.)", r"\1", quoted)
    return challenges


def _choose_challenge(challenges: list[_Challenge]) -> _Challenge | None:
    """Returns the strongest supported challenge. Basic reveals the password, so any Digest rules it out."""
    digests = [each for each in challenges if each.scheme == "digest"]
    usable = [each for each in digests or challenges if each.is_supported]
    return min(usable, key=lambda each: list(_HASHES).index(each.algorithm) if digests else 0, default=None)


class _Authorizer:
    """Makes the `Authorization` value of each request that follows one challenge."""

    def __init__(self, challenge: _Challenge, user: str, password: str) -> None:
        self._challenge, self._user, self._password = challenge, user, password
        self._count = 0
        self._cnonce = secrets.token_hex(8)

    def header(self, method: str, uri: str) -> str:
        if self._challenge.scheme == "basic":
            return "Basic " + base64.b64encode(f"{self._user}:{self._password}".encode()).decode()
        given = self._challenge.parameters
        realm, nonce = given.get("realm", ""), given.get("nonce", "")
        secret = self._hash(self._user, realm, self._password)
        quoted = {"username": self._user, "realm": realm, "nonce": nonce, "uri": uri}
        plain = {"algorithm": given["algorithm"]} if "algorithm" in given else {}
        if given.get("algorithm", "").lower().endswith("-sess"):
            secret, quoted["cnonce"] = self._hash(secret, nonce, self._cnonce), self._cnonce
        counted: tuple[str, ...] = ()
        if given.get("qop"):
            self._count += 1
            plain |= {"qop": "auth", "nc": f"{self._count:08x}"}
            counted, quoted["cnonce"] = (plain["nc"], self._cnonce, "auth"), self._cnonce
        quoted["response"] = self._hash(secret, nonce, *counted, self._hash(method, uri))
        if "opaque" in given:
            quoted["opaque"] = given["opaque"]
        fields = {name: '"' + re.sub(r'(["\\])', r"\\\1", value) + '"' for name, value in quoted.items()}
        return "Digest " + ", ".join(f"{name}={value}" for name, value in (fields | plain).items())

    def _hash(self, *parts: str) -> str:
        text = ":".join(parts).encode(errors="surrogateescape")
        return hashlib.new(_HASHES[self._challenge.algorithm], text).hexdigest()


@dataclass(frozen=True, slots=True, repr=False)
class _RtspMessage:
    """A request or a reply."""

    first_line: str
    headers: tuple[str, ...]
    body: bytes = b""

    @property
    def is_reply(self) -> bool:
        return self.first_line.startswith("RTSP/")

    def values(self, name: str) -> list[str]:
        pairs = (header.partition(":") for header in self.headers)
        return [value.strip() for key, _, value in pairs if key.strip().lower() == name.lower()]

    def number(self, name: str) -> int:
        return next((int(value) for value in self.values(name) if re.fullmatch(r"[0-9]{1,10}", value)), 0)

    def with_header(self, name: str, value: object) -> "_RtspMessage":
        others = (header for header in self.headers if not header.lower().startswith(f"{name.lower()}:"))
        return replace(self, headers=(*others, f"{name}: {value}"))

    def encode(self) -> bytes:
        head = "\r\n".join((self.first_line, *self.headers, "", ""))
        return head.encode(errors="surrogateescape") + self.body


class _Splitter:
    """Splits one direction of a connection into messages and runs of whole media packets."""

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, received: bytes) -> Iterator[_RtspMessage | bytes]:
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

    def _take_message(self) -> _RtspMessage | None:
        data = self._unread
        if data.startswith(b"$") or not (gap := _END_OF_HEADERS.search(data)):
            return None
        first_line, *headers = re.split(r"\r?\n", data[: gap.start()].decode(errors="surrogateescape"))
        message = _RtspMessage(first_line, tuple(headers))
        end = gap.end() + message.number("Content-Length")
        if end > len(data):
            return None
        self._unread = data[end:]
        return replace(message, body=data[gap.end() : end])


class RtspProxy:
    """Relays the first client that asks for `url` to the socket `camera`, and closes that at the end."""

    def __init__(
        self, camera: socket.socket, address: CameraUrl, timeout_s: float, *, skip_md5: bool
    ) -> None:
        """With `skip_md5`, a login that FFmpeg has already tried is not repeated: cameras count failures."""
        self._camera, self._address, self._timeout_s, self._skip_md5 = camera, address, timeout_s, skip_md5
        self._camera_url = address.with_port().secret_url(with_login=False)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"rtsp://127.0.0.1:{self._listener.getsockname()[1]}/{secrets.token_hex(16)}"
        self.failure: SourceError | None = None
        """Why the login could not be tried, if that is known."""
        self._authorizer: _Authorizer | None = None
        self._sequence = 0
        # By the number that the camera was sent: FFmpeg's request, and whether this is its second try.
        self._unanswered: dict[int, tuple[_RtspMessage, bool]] = {}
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
                log.debug("The connection to %s ended: %s", self._address.display_name, error)

    def _accept(self) -> socket.socket | None:
        """Waits for a client that knows the secret path. Any user of this machine can connect to the port."""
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
        """Reads without blocking, because a readable TLS socket may hold no application data."""
        self._camera.setblocking(False)
        try:
            if received := self._camera.recv(_READ_BYTES):
                return received
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
            return b""
        raise ConnectionError("the camera closed it")

    def _send_to_camera(self, piece: _RtspMessage | bytes) -> None:
        if isinstance(piece, _RtspMessage) and not piece.is_reply:
            piece = self._prepare(piece, is_retry=False)
        self._camera.settimeout(self._timeout_s)
        self._camera.sendall(piece if isinstance(piece, bytes) else piece.encode())

    def _prepare(self, request: _RtspMessage, *, is_retry: bool) -> bytes:
        """Rewrites a request with the camera's URL, the next sequence number and the login."""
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

    def _handle_reply(self, reply: _RtspMessage) -> bytes:
        """Returns the reply to send to FFmpeg, or nothing if the request was repeated with a login."""
        # A camera numbers its own requests separately, so their numbers say nothing about ours.
        sent = self._unanswered.pop(reply.number("CSeq") or self._sequence, None) if reply.is_reply else None
        if sent is None:
            return reply.encode()
        request, was_retry = sent
        if reply.first_line.split()[1:2] == ["401"] and not was_retry and self._log_in(reply):
            self._send_to_camera(self._prepare(request, is_retry=True))
            return b""
        headers = tuple(each for each in reply.headers if not each.lower().startswith("www-authenticate"))
        return replace(reply, headers=headers).with_header("CSeq", request.number("CSeq")).encode()

    def _log_in(self, refusal: _RtspMessage) -> bool:
        """Prepares to answer the camera's challenge, and returns whether the request should be repeated."""
        user, password = self._address.user, self._address.password
        offered = _parse_challenges(refusal.values("WWW-Authenticate"))
        if not offered or not (user or password):
            return False
        if (challenge := _choose_challenge(offered)) is None:
            self.failure = SourceError(
                "unsupported",
                f"{self._address.display_name} asks for a kind of login that Gatepost does not know; in the "
                "camera's settings, set RTSP authentication to digest with MD5 or SHA-256",
            )
            return False
        if self._skip_md5 and all(map(_ffmpeg_answers, offered)):
            return False
        self._authorizer = _Authorizer(challenge, user or "", password or "")
        return True


def _ffmpeg_answers(challenge: _Challenge) -> bool:
    return challenge.parameters.get("algorithm", "MD5") in ("MD5", "MD5-sess")
