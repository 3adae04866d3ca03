"""RTSP and RTSPS cameras."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import av
from av.container import InputContainer

from camera.sources import errors
from camera.sources.address import Address
from camera.sources.demuxing import open_container, stream_of, video_of
from camera.sources.errors import SourceError
from camera.sources.stream import Stream

# Most cameras describe their video on connecting. The rest do so only with each keyframe.
_QUICK_PROBE_S, _LONG_PROBE_S = 0.5, 20.0
_BYTES_A_S = 4_000_000
_MAX_LOGIN_BYTES = 127  # FFmpeg would cut a longer one short, and the camera would call it wrong.


@contextmanager
def open_rtsp(
    address: Address, transport: Literal["tcp", "udp"], timeout_s: float, *, audio: bool
) -> Iterator[Stream]:
    url = address.secret_url(with_login=True)
    if len(url) - len(address.secret_url(with_login=False)) - len("@") > _MAX_LOGIN_BYTES:
        limit = f"{_MAX_LOGIN_BYTES} characters once encoded"
        raise SourceError("unsupported", f"the user name and password are over the RTSP limit of {limit}")
    options = {
        "rtsp_transport": transport,
        "allowed_media_types": "video+audio" if audio else "video",
        "timeout": str(round(timeout_s * 1e6)),
        "fpsprobesize": "5",
        "tls_verify": "0",  # Cameras sign their own certificates.
    }
    for probe_s, wait_s in ((_QUICK_PROBE_S, timeout_s), (_LONG_PROBE_S, _LONG_PROBE_S + timeout_s)):
        probe = {"analyzeduration": str(round(probe_s * 1e6)), "probesize": str(round(probe_s * _BYTES_A_S))}
        deadline = time.monotonic() + wait_s
        opened = open_container(url, "rtsp", options | probe, timeout_s, "tcp,tls,udp,rtp", open_s=wait_s)
        if not isinstance(opened, InputContainer):
            is_late = time.monotonic() >= deadline  # FFmpeg reports a wait that ran out as bad data.
            raise errors.no_answer(address.place, wait_s) if is_late else _explain(opened, address)
        with opened:
            if video_of(opened, address.place).width:
                yield stream_of(opened, address.place, timeout_s, has_timestamps=True)
                return
    raise errors.silent(address.place, _LONG_PROBE_S)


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
        case _ if error.errno == errno.EIO:
            return errors.unreachable(place, "its name is unknown, or the connection broke")
    return errors.unreachable(place, str(error.strerror).lower())
