"""Connects to cameras of every kind, and gives their packets in one form."""

from contextlib import AbstractContextManager

from camera.config import CameraConfig
from camera.errors import SourceError
from camera.sources.certificates import CertificateChecker, PinStore
from camera.sources.http import open_http
from camera.sources.rtsp import open_rtsp
from camera.sources.stream import TIMEOUT_S, CameraStream
from camera.sources.url import ONVIF_SCHEMES, CameraUrl
from camera.sources.webcam import find_device, open_webcam

__all__ = ["CameraStream", "SourceError", "open_stream"]


def open_stream(
    camera: CameraConfig,
    *,
    substream: bool = False,
    pins: PinStore | None = None,
    timeout_s: float = TIMEOUT_S,
) -> AbstractContextManager[CameraStream]:
    """Opens a camera. Raises `SourceError` if that fails, or if it later sends no frame for `timeout_s`.

    A TLS certificate is checked against `pins`. Without them, it is pinned only until the stream closes.
    """
    url = camera.substream_url if substream else camera.url
    if url is None:
        raise SourceError("unsupported", f"{camera.name} has no substream")
    address = CameraUrl(url, camera.user, camera.password)
    checker, audio = CertificateChecker(pins or PinStore(), camera.name), camera.audio and not substream
    if address.scheme in ONVIF_SCHEMES:  # It was added while it was off, so its streams are not known yet.
        from camera.sources.onvif import find_streams

        address, _ = find_streams(address, timeout_s, checker)
    match address.scheme:
        case "rtsp" | "rtsps":
            return open_rtsp(address, camera.transport, timeout_s, checker, audio=audio)
        case "http" | "https":
            return open_http(address, timeout_s, checker, audio=audio)
        case "webcam":
            return open_webcam(find_device(url.removeprefix("webcam:")), url, timeout_s)
        case "phone":
            raise SourceError("unsupported", f"{camera.name} is a phone: the dashboard shows what it sends")
    raise SourceError("unsupported", f"{camera.name} is not a kind of camera that streams")
