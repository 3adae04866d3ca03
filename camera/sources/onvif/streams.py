"""Asks an ONVIF camera for the addresses of its streams."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from onvif.services import Device, Media, Media2

from camera.sources.address import DEVICE_PATH, Address, read_address
from camera.sources.certificates import CertificateChecker, PinStore
from camera.sources.errors import AddressError, SourceError
from camera.sources.onvif.client import OnvifClient

log = logging.getLogger(__name__)

_DEVICE = "http://www.onvif.org/ver10/device/wsdl"
_MEDIA, _MEDIA2 = "http://www.onvif.org/ver10/media/wsdl", "http://www.onvif.org/ver20/media/wsdl"
_LEAST_SUBSTREAM_WIDTH = 480  # Below this, someone at the gate is too few pixels to recognise.
_MALFORMED = (AddressError, AttributeError, TypeError, ValueError)  # Any part of a reply may be missing.

_Streams = tuple[Address, Address | None]


@dataclass(frozen=True, slots=True)
class _Profile:
    token: str
    lens: str | None
    width: int


def find_streams(address: Address, timeout_s: float, checker: CertificateChecker | None = None) -> _Streams:
    """The largest stream, and a smaller one of the same picture if there is one."""
    checker = checker or CertificateChecker(PinStore(), address.place)
    with closing(OnvifClient(address, timeout_s, checker)) as client:
        try:
            return _StreamFinder(address, client).find()
        except _MALFORMED:
            failure = _malformed(address)
    raise failure


class _StreamFinder:
    def __init__(self, address: Address, client: OnvifClient) -> None:
        self._address, self._client = address, client
        url = urlsplit(address.url)
        self._scheme = "https" if url.scheme == "onvifs" or url.port == 443 else "http"
        self._origin = f"{self._scheme}://{url.netloc}"
        self._device_url = self._origin + (url.path if url.path.strip("/") else DEVICE_PATH)

    def find(self) -> _Streams:
        self._read_clock()
        failures = []
        for service, url in self._media_services():
            try:
                return self._streams_of(service, url)
            except SourceError as error:
                failures.append(error)
            except _MALFORMED:
                failures.append(_malformed(self._address))
            if failures[-1].kind == "certificate":
                raise failures[-1]
            log.debug("ONVIF %s failed: %s", service.__name__, failures[-1])
        if not failures:
            raise SourceError("unsupported", f"{self._address.place} is an ONVIF device without video")
        raise min(failures, key=lambda each: (each.kind != "password", each.kind != "unsupported"))

    def _read_clock(self) -> None:
        """If the camera does not tell its time, this machine's has to do."""
        try:
            now = self._client.call(
                Device, self._device_url, "GetSystemDateAndTime", log_in=False
            ).UTCDateTime
            date, time = now.Date, now.Time
            self._client.set_camera_time(
                datetime(date.Year, date.Month, date.Day, time.Hour, time.Minute, time.Second, tzinfo=UTC)
            )
        except (SourceError, *_MALFORMED) as error:
            if isinstance(error, SourceError) and error.kind in ("unreachable", "certificate"):
                raise
            log.debug("%s does not tell its time: %s", self._address.place, error)

    def _media_services(self) -> Iterator[tuple[Any, str]]:
        """Each service and URL worth trying. Media2 is first, because only it knows H.265."""
        stated = self._ask_device("GetServices", IncludeCapability=False) or ()
        urls = {service.Namespace: service.XAddr for service in stated}
        if urls.get(_MEDIA2):
            yield from ((Media2, url) for url in self._candidates(urls[_MEDIA2], urls.get(_DEVICE)))
        if not urls.get(_MEDIA):  # ONVIF 1 has only this call, and some cameras list Media nowhere else.
            found = self._ask_device("GetCapabilities", is_needed=not urls, Category="Media")
            urls[_MEDIA] = found.Media.XAddr if found and found.Media else None
        if urls[_MEDIA]:
            yield from ((Media, url) for url in self._candidates(urls[_MEDIA], urls.get(_DEVICE)))

    def _ask_device(self, operation: str, *, is_needed: bool = False, **arguments: Any) -> Any:
        """None if the camera lacks that operation."""
        try:
            return self._client.call(Device, self._device_url, operation, **arguments)
        except SourceError as error:
            if is_needed or error.kind in ("password", "certificate"):
                raise
            log.debug("ONVIF %s failed: %s", operation, error)
            return None

    def _candidates(self, stated_url: str, stated_device_url: str | None) -> list[str]:
        """Where a service may be, always on the host that was asked, and never without TLS if that had it.

        Behind a router's port forwarding, a camera states its own host and port, which cannot be reached.
        """
        stated = urlsplit(stated_url.strip())
        on_asked_port = self._origin + stated.path
        shares_port = stated_device_url and urlsplit(stated_device_url.strip())[:2] == stated[:2]
        if shares_port or stated.scheme not in ("https", self._scheme):
            return [on_asked_port]
        on_stated_port = f"{stated.scheme}://{self._place(stated.port)}{stated.path}"
        urls = [on_stated_port, on_asked_port]
        return list(dict.fromkeys(urls if stated.hostname == self._address.host else reversed(urls)))

    def _streams_of(self, service: Any, url: str) -> _Streams:
        def ask(operation: str, **arguments: Any) -> Any:
            return self._client.call(service, url, operation, **arguments)

        def locate(profile: _Profile) -> Address:
            if service is Media2:
                return self._stream_address(ask("GetStreamUri", Protocol="RTSP", ProfileToken=profile.token))
            setup = {"Stream": "RTP-Unicast", "Transport": {"Protocol": "RTSP"}}
            return self._stream_address(
                ask("GetStreamUri", StreamSetup=setup, ProfileToken=profile.token).Uri
            )

        if service is Media2:
            profiles = _media2_profiles(ask("GetProfiles", Type=["VideoSource", "VideoEncoder"]))
        else:
            profiles = _media_profiles(ask("GetProfiles"))
        if not profiles:
            raise SourceError("unsupported", f"{self._address.place} has no video stream set up")
        main, sub = _choose(profiles)
        return locate(main), locate(sub) if sub else None

    def _stream_address(self, uri: str) -> Address:
        """On the host that was asked: behind a router or after a move, a camera misstates its own."""
        if not uri.strip().lower().startswith(("rtsp://", "rtsps://", "http://", "https://")):
            raise ValueError("not a stream")
        stated = read_address(uri)[0]
        parts = urlsplit(stated.url)
        url = parts._replace(netloc=self._place(parts.port)).geturl()
        if stated.password is None:
            return replace(self._address, url=url)
        return Address(url, stated.user or self._address.user, stated.password)

    def _place(self, port: int | None) -> str:
        host = self._address.host
        return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def _media_profiles(profiles: Any) -> list[_Profile]:
    return [
        _profile(profile.token, profile.VideoSourceConfiguration, profile.VideoEncoderConfiguration)
        for profile in profiles
        if profile.VideoEncoderConfiguration
    ]


def _media2_profiles(profiles: Any) -> list[_Profile]:
    return [
        _profile(profile.token, profile.Configurations.VideoSource, profile.Configurations.VideoEncoder)
        for profile in profiles
        if profile.Configurations and profile.Configurations.VideoEncoder
    ]


def _profile(token: str, source: Any, encoder: Any) -> _Profile:
    return _Profile(token, source.SourceToken if source else None, encoder.Resolution.Width)


def _choose(profiles: list[_Profile]) -> tuple[_Profile, _Profile | None]:
    """A recorder lists the streams of all its cameras; these two are of its first."""
    of_lens = [profile for profile in profiles if profile.lens == profiles[0].lens]
    main = max(of_lens, key=lambda profile: profile.width)
    smaller = sorted((p for p in of_lens if p.width < main.width), key=lambda profile: profile.width)
    enough = [profile for profile in smaller if profile.width >= _LEAST_SUBSTREAM_WIDTH]
    return main, next(iter(enough or smaller[-1:]), None)


def _malformed(address: Address) -> SourceError:
    return SourceError("unsupported", f"{address.place} gave an ONVIF reply that makes no sense")
