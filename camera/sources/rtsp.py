"""RTSP and RTSPS cameras."""

import errno
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import av
from av.container import InputContainer

from camera.sources import errors
from camera.sources.address import Address
from camera.sources.certificates import CertificateChecker
from camera.sources.demuxing import LONG_PROBE_S, open_container, probe_attempts, stream_of, video_of
from camera.sources.errors import SourceError
from camera.sources.rtsp_proxy import RtspProxy
from camera.sources.stream import Stream

_MAX_LOGIN_BYTES = 127  # FFmpeg would cut a longer one short, and the camera would call it wrong.


@contextmanager
def open_rtsp(
    address: Address,
    transport: Literal["tcp", "udp"],
    timeout_s: float,
    checker: CertificateChecker,
    *,
    audio: bool,
) -> Iterator[Stream]:
    options = {
        "rtsp_transport": transport,
        "allowed_media_types": "video+audio" if audio else "video",
        "timeout": str(round(timeout_s * 1e6)),
    }
    for probe, wait_s in probe_attempts(timeout_s):
        with ExitStack() as stack:
            opened = _Connector(address, options | probe, timeout_s, wait_s).open(checker, stack)
            if video_of(stack.enter_context(opened), address.place).width:
                yield stream_of(opened, address.place, timeout_s, has_timestamps=True)
                return
    raise errors.silent(address.place, LONG_PROBE_S)


@dataclass(frozen=True, slots=True)
class _Connector:
    address: Address
    options: dict[str, str]
    timeout_s: float
    wait_s: float

    def open(self, checker: CertificateChecker, stack: ExitStack) -> InputContainer:
        """FFmpeg connects by itself where it can, which costs least. A proxy is left on `stack` to close."""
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
            errors.no_answer(self.address.place, self.wait_s) if is_late else _explain(opened, self.address)
        )

    def _connect(self, checker: CertificateChecker | None) -> socket.socket:
        host, port = self.address.host, self.address.port
        try:
            if checker:
                return checker.connect(host, port, self.timeout_s)
            return socket.create_connection((host, port), self.timeout_s)
        except OSError as error:
            failure = errors.cannot_connect(self.address.place, error, self.timeout_s)
        raise failure


def _explain(error: av.FFmpegError, address: Address) -> SourceError:
    place = address.place
    match error:
        case av.HTTPUnauthorizedError() | av.HTTPForbiddenError():
            return errors.refused_login(place, has_password=address.password is not None)
        case av.HTTPNotFoundError() | av.HTTPBadRequestError() | av.HTTPOtherClientError():
            return errors.wrong_path(place)
        case av.InvalidDataError() | EOFError():
            return SourceError("unsupported", f"{place} does not offer video over RTSP; check the port")
        case _ if error.errno == errno.EPROTONOSUPPORT:
            return SourceError("unsupported", f"{place} refuses this transport; try the other")
        case _ if error.errno == errno.EINVAL:  # FFmpeg says no more than this of a redirect that it refuses.
            return SourceError(
                "unsupported",
                f"{place} redirects elsewhere, or its reply is not valid; add the stream's own address",
            )
        case _ if error.errno == errno.EIO:
            return errors.unreachable(place, "its name is unknown, or the connection broke")
    return errors.unreachable(place, str(error.strerror).lower())
