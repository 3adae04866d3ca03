"""Finds ONVIF cameras on the network, and asks one for the addresses of its streams."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote, urlsplit

from onvif import CacheMode, ONVIFDiscovery, ONVIFOperationException
from onvif.services import Device, Media, Media2

from camera.sources import errors
from camera.sources.address import Address, read_address
from camera.sources.errors import AddressError, SourceError

MULTICAST = ("239.255.255.250", 3702)
EVERY_INTERFACE = "0.0.0.0"
_DEVICE_PATH = "/onvif/device_service"
_MEDIA, _MEDIA2 = "http://www.onvif.org/ver10/media/wsdl", "http://www.onvif.org/ver20/media/wsdl"
_LEAST_SUBSTREAM_WIDTH = 480  # Below this, someone at the gate is too few pixels to recognise.

# Below this level zeep logs every message whole, and a stream's address may hold the password.
logging.getLogger("zeep").setLevel(logging.INFO)


@dataclass(frozen=True, slots=True)
class Discovered:
    url: str
    name: str | None
    model: str | None


@dataclass(frozen=True, slots=True)
class _Profile:
    token: str
    lens: str | None
    width: int


class _Probe(ONVIFDiscovery):  # type: ignore[misc]
    def _process_device(self, discovered_devices: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The library would go on to call whichever address each reply names."""
        return discovered_devices


def discover(seconds: float, interface: str, destination: tuple[str, int]) -> list[Discovered]:
    # Given no interface, the library would pick one by routing to a public server.
    probe = _Probe(timeout=seconds, interface=interface)
    probe.WS_DISCOVERY_ADDRESS_IPV4, probe.WS_DISCOVERY_PORT = destination
    found = {camera.url: camera for camera in map(_discovered, probe.discover())}
    return [found[url] for url in sorted(found)]


def _discovered(reply: dict[str, Any]) -> Discovered:
    def scope(kind: str) -> str | None:
        prefix = f"onvif://www.onvif.org/{kind}/"
        return next((unquote(s.removeprefix(prefix)) for s in reply["scopes"] if s.startswith(prefix)), None)

    service = urlsplit(reply["xaddrs"][0])
    port = "" if reply["port"] == 80 else f":{reply['port']}"
    path = "" if service.path == _DEVICE_PATH else service.path
    return Discovered(f"onvif://{_bracketed(reply['host'])}{port}{path}", scope("name"), scope("hardware"))


def find_streams(address: Address, timeout_s: float) -> tuple[Address, Address | None]:
    """The largest stream, and a smaller one of the same picture if there is one."""
    for digest in (False, True):  # The login goes in the SOAP message or, for some cameras, in HTTP.
        try:
            with ExitStack() as sessions:
                return _Conversation(address, timeout_s, sessions, digest=digest).streams()
        except ONVIFOperationException as error:
            failure = _explain(error.original_exception, address)
        except (AddressError, AttributeError, TypeError, ValueError):  # Parts of a reply may be missing.
            failure = SourceError("unsupported", f"{address.place} gave an ONVIF reply that makes no sense")
        if failure.kind != "password" or address.password is None:
            break
    raise failure


class _Conversation:
    """Uses the library's services one by one, since its client would go through the environment's proxy."""

    def __init__(self, address: Address, timeout_s: float, sessions: ExitStack, *, digest: bool) -> None:
        self._address, self._timeout_s, self._sessions, self._digest = address, timeout_s, sessions, digest
        self._url = urlsplit(address.url)
        self._camera_time: datetime | None = None

    def streams(self) -> tuple[Address, Address | None]:
        path = self._url.path if self._url.path.strip("/") else _DEVICE_PATH
        self._camera_time = self._read_clock(self._service(Device, path, log_in=False))
        paths = self._media_paths(self._service(Device, path))
        # Only the newer media service knows H.265.
        is_new = _MEDIA2 in paths
        media = self._service(Media2, paths[_MEDIA2]) if is_new else self._service(Media, paths[_MEDIA])
        profiles = _new_profiles(media) if is_new else _old_profiles(media)
        if not profiles:
            raise SourceError("unsupported", f"{self._address.place} has no video stream set up")

        def locate(profile: _Profile) -> Address:
            if is_new:
                return self._stream_address(media.GetStreamUri("RTSP", profile.token))
            setup = {"Stream": "RTP-Unicast", "Transport": {"Protocol": "RTSP"}}
            return self._stream_address(media.GetStreamUri(setup, profile.token).Uri)

        main, sub = _choose(profiles)
        return locate(main), locate(sub) if sub else None

    def _service(self, kind: Any, path: str, *, log_in: bool = True) -> Any:
        scheme = "https" if self._url.port == 443 else "http"
        service = kind(
            xaddr=f"{scheme}://{self._url.netloc}{path}",
            host=self._url.hostname,
            port=self._url.port or 80,
            username=self._address.user if log_in else None,
            password=self._address.password,
            http_digest=self._digest,
            timeout=self._timeout_s,
            cache=CacheMode.NONE,
            apply_patch=False,
        )
        client = service.operator.client
        session = self._sessions.enter_context(client.transport.session)
        session.trust_env, session.max_redirects = False, 0
        if client.wsse:
            client.wsse.created = self._camera_time
        return service

    def _read_clock(self, device: Any) -> datetime | None:
        """A camera refuses a login dated far from its own clock, which is often wrong."""
        try:
            now = device.GetSystemDateAndTime().UTCDateTime
        except ONVIFOperationException as error:
            if isinstance(error.original_exception, OSError):
                raise
            return None  # Then this machine's clock has to do.
        if now is None:
            return None
        date, time = now.Date, now.Time
        return datetime(date.Year, date.Month, date.Day, time.Hour, time.Minute, time.Second, tzinfo=UTC)

    def _media_paths(self, device: Any) -> dict[str, str]:
        try:
            urls = {service.Namespace: service.XAddr for service in device.GetServices(False)}
        except ONVIFOperationException as error:
            if _is_refusal(error.original_exception):
                raise
            urls = {_MEDIA: device.GetCapabilities("Media").Media.XAddr}  # All that ONVIF 1 has.
        if not urls.keys() & {_MEDIA, _MEDIA2}:
            raise SourceError("unsupported", f"{self._address.place} is an ONVIF device without video")
        return {namespace: urlsplit(url).path for namespace, url in urls.items()}

    def _stream_address(self, uri: str) -> Address:
        """On the host that was asked: behind a router or after a move, a camera misstates its own."""
        if not uri.strip().lower().startswith(("rtsp://", "rtsps://", "http://", "https://")):
            raise ValueError("not a stream")
        stated = read_address(uri)[0]
        parts = urlsplit(stated.url)
        place = _bracketed(self._url.hostname or "") + (f":{parts.port}" if parts.port else "")
        url = parts._replace(netloc=place).geturl()
        if stated.password is None:
            return replace(self._address, url=url)
        return Address(url, stated.user or self._address.user, stated.password)


def _old_profiles(media: Any) -> list[_Profile]:
    return [
        _profile(profile.token, profile.VideoSourceConfiguration, profile.VideoEncoderConfiguration)
        for profile in media.GetProfiles()
        if profile.VideoEncoderConfiguration
    ]


def _new_profiles(media: Any) -> list[_Profile]:
    return [
        _profile(profile.token, profile.Configurations.VideoSource, profile.Configurations.VideoEncoder)
        for profile in media.GetProfiles(Type=["VideoSource", "VideoEncoder"])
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


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _is_refusal(cause: Exception) -> bool:
    said = " ".join(map(str, [cause, getattr(cause, "code", ""), *(getattr(cause, "subcodes", None) or ())]))
    words = ("notauthorized", "not authorized", "unauthorized", "failedauthentication")
    return getattr(cause, "status_code", None) in (401, 403) or any(word in said.lower() for word in words)


def _explain(cause: Exception, address: Address) -> SourceError:
    if isinstance(cause, OSError):
        return errors.unreachable(address.place, "no ONVIF service answers on that port")
    if _is_refusal(cause):
        return errors.refused_login(address.place, has_password=address.password is not None)
    return SourceError("path", f"{address.place} answered, but not as an ONVIF camera; check the port")
