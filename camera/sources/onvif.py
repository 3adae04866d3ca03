"""Finds ONVIF cameras on the network, and asks one for the URLs of its streams."""

import errno
import logging
import selectors
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from copy import copy
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, Literal
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import httpx2
import psutil
from onvif import CacheMode, ONVIFOperationException
from onvif.services import Device, Media, Media2

from camera import errors
from camera.errors import CameraUrlError, SourceError
from camera.sources.certificates import CertificateChecker
from camera.sources.url import DEVICE_PATH, CameraUrl, parse_camera_url

log = logging.getLogger(__name__)
# Below this level zeep logs every message whole, and a stream's address may hold the password.
logging.getLogger("zeep").setLevel(logging.INFO)

MULTICAST = ("239.255.255.250", 3702)
EVERY_INTERFACE = "0.0.0.0"
MAX_CAMERAS = 1024
_PROBE_ROUNDS = 2  # A multicast packet is easily lost, above all on Wi-Fi.
_MAX_DATAGRAM_BYTES = 1 << 16
_INTERFACE_FLAGS = {"up", "multicast", "loopback", "pointopoint"}
# Some cameras answer only to the first type, and some only to the second.
_PROBE_TYPES = ("dn:NetworkVideoTransmitter", "tds:Device")
_PROBE = (
    '<?xml version="1.0" encoding="UTF-8"?>'
    '<s:Envelope xmlns:s="http://www.w3.org/2003/05/soap-envelope"'
    ' xmlns:a="http://schemas.xmlsoap.org/ws/2004/08/addressing"'
    ' xmlns:d="http://schemas.xmlsoap.org/ws/2005/04/discovery"'
    ' xmlns:dn="http://www.onvif.org/ver10/network/wsdl" xmlns:tds="http://www.onvif.org/ver10/device/wsdl">'
    "<s:Header><a:MessageID>urn:uuid:{id}</a:MessageID>"
    "<a:To>urn:schemas-xmlsoap-org:ws:2005:04:discovery</a:To>"
    "<a:Action>http://schemas.xmlsoap.org/ws/2005/04/discovery/Probe</a:Action></s:Header>"
    "<s:Body><d:Probe><d:Types>{type}</d:Types></d:Probe></s:Body></s:Envelope>"
)

_MAX_REPLY_BYTES = 8 << 20
_LOGIN_ERRORS = ("notauthorized", "not authorized", "unauthorized", "failedauthentication")
# The login goes in the SOAP message as a token or, for some cameras, in HTTP as a digest.
_Login = Literal["none", "token", "digest"]

_DEVICE = "http://www.onvif.org/ver10/device/wsdl"
_MEDIA, _MEDIA2 = "http://www.onvif.org/ver10/media/wsdl", "http://www.onvif.org/ver20/media/wsdl"
_MIN_SUBSTREAM_WIDTH = 480  # Below this, someone at the gate is too few pixels to recognise.
_MALFORMED = (CameraUrlError, AttributeError, TypeError, ValueError)  # Any part of a reply may be missing.

_Streams = tuple[CameraUrl, CameraUrl | None]


class DiscoveryError(OSError):
    """The network could not be searched. The message is one line that says why, and what to do."""


@dataclass(frozen=True, slots=True)
class DiscoveredCamera:
    url: str
    name: str | None
    model: str | None


def discover(seconds: float, interface: str, destination: tuple[str, int]) -> list[DiscoveredCamera]:
    """Lists the cameras that answer WS-Discovery. No address in a reply is contacted.

    Raises `DiscoveryError` if none answers and a probe could not be sent.
    """
    networks = _interface_addresses() if interface == EVERY_INTERFACE else [interface]
    addresses = networks or ["127.0.0.1"]  # A program on this machine may serve cameras too.
    found: dict[str, DiscoveredCamera] = {}
    failures: dict[str, OSError] = {}
    with ExitStack() as stack:
        selector, sockets = stack.enter_context(selectors.DefaultSelector()), {}
        for address in addresses:
            try:
                sockets[address] = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
                _bind(sockets[address], address)
                selector.register(sockets[address], selectors.EVENT_READ, address)
            except OSError as error:
                failures[address] = error
        for _ in range(_PROBE_ROUNDS):
            for address in sockets.keys() - failures.keys():
                try:
                    for kind in _PROBE_TYPES:
                        probe = _PROBE.format(id=uuid.uuid4(), type=kind)
                        sockets[address].sendto(probe.encode(), destination)
                except OSError as error:
                    failures[address] = error
            deadline = time.monotonic() + seconds / _PROBE_ROUNDS
            while len(failures) < len(addresses) and (left_s := deadline - time.monotonic()) > 0:
                for key, _events in selector.select(left_s):
                    if len(found) < MAX_CAMERAS:
                        found |= {camera.url: camera for camera in _receive(sockets[key.data])}
    if not networks and not found:
        raise DiscoveryError("this machine is not connected to a local network")
    causes = [explain_failure(address, error) for address, error in failures.items()]
    if causes and not found:
        others = "; no camera answered on the other networks" if len(failures) < len(addresses) else ""
        raise DiscoveryError(causes[0] + others)
    for cause in causes:
        log.warning("Some cameras may be missing: %s", cause)
    return [found[url] for url in sorted(found)]


def explain_failure(address: str, error: OSError, platform: str = sys.platform) -> str:
    """Says why no probe could be sent from that address of this machine, and what to do."""
    is_denied = error.errno in (errno.EPERM, errno.EACCES)
    # "No route to host" is how macOS refuses a program that lacks the Local Network permission.
    if platform == "darwin" and (is_denied or error.errno == errno.EHOSTUNREACH):
        return (
            f"macOS did not allow a search of the network of {address}. In System Settings, under "
            "Privacy & Security > Local Network, allow your terminal or Python, then try again"
        )
    if error.errno == errno.EADDRNOTAVAIL:
        return f"{address} is not an address of this machine"
    cause = "the system did not allow a search" if is_denied else "no search could be made"
    return (
        f"{cause} of the network of {address} ({str(error.strerror).lower()}). Check that this machine's "
        f"firewall or VPN lets UDP out to port {MULTICAST[1]}, or add the camera by its URL"
    )


def _interface_addresses() -> list[str]:
    """Returns this machine's IPv4 addresses on networks that are up and carry multicast, except VPNs."""
    flags = {name: set(stats.flags.split(",")) for name, stats in psutil.net_if_stats().items()}
    usable = {name for name, has in flags.items() if has & _INTERFACE_FLAGS == {"up", "multicast"}}
    return [
        each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name.partition(":")[0] in usable
    ]


def _bind(sock: socket.socket, address: str) -> None:
    sock.bind((address, 0))
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(address))
    sock.setblocking(False)


def _receive(sock: socket.socket) -> Iterator[DiscoveredCamera]:
    try:
        data, (sender, _) = sock.recvfrom(_MAX_DATAGRAM_BYTES)
        reply = ElementTree.fromstring(data.strip(b"\0 \r\n"))
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        log.debug("A discovery reply is skipped: %s", error)
        return
    for match in reply.iterfind(".//{*}ProbeMatch"):
        types, scopes, urls = (match.findtext(f"{{*}}{tag}") or "" for tag in ("Types", "Scopes", "XAddrs"))
        # Printers and Windows computers answer the same probes.
        is_onvif = "onvif" in (scopes + urls).lower() or "NetworkVideoTransmitter" in types
        if is_onvif and (url := _camera_url(urls.split(), sender)):
            yield DiscoveredCamera(url, _scope(scopes, "name"), _scope(scopes, "hardware"))


def _camera_url(stated: list[str], sender: str) -> str | None:
    """Picks a URL from a reply. It prefers the sender's address to link-local and IPv6 ones."""
    services = []
    for url in stated:
        try:
            if url.startswith(("http://", "https://")):
                services.append(urlsplit(parse_camera_url(url)[0].url))
        except CameraUrlError as error:
            log.debug("An address in a discovery reply is skipped: %s", error)
    if not services:
        return None
    service = min(services, key=lambda each: (each.hostname != sender, each.netloc.startswith("[")))
    host = service.hostname or ""
    if ":" in host or host == EVERY_INTERFACE or host.startswith("169.254."):
        host = sender
    scheme, default_port = ("onvifs", 443) if service.scheme == "https" else ("onvif", 80)
    port = "" if service.port in (None, default_port) else f":{service.port}"
    return f"{scheme}://{host}{port}{'' if service.path == DEVICE_PATH else service.path}"


def _scope(scopes: str, kind: str) -> str | None:
    prefix = f"onvif://www.onvif.org/{kind}/"
    return next((unquote(s.removeprefix(prefix)) for s in scopes.split() if s.startswith(prefix)), None)


@cache
def _template(service: Any) -> Any:
    """Parses a service's WSDL once, since that is slow and the recorder retries a camera that is off."""
    # The library makes a token only if it is given some login.
    unused = {"host": "", "port": 0, "username": "unused", "password": "unused"}
    operator = service(**unused, cache=CacheMode.NONE, apply_patch=False).operator
    operator.client.transport.session.close()
    return operator


class _OnvifClient:
    """Calls one camera's ONVIF services. The library builds and parses the SOAP, and this class sends it."""

    def __init__(self, address: CameraUrl, timeout_s: float, checker: CertificateChecker) -> None:
        self._address, self._timeout_s = address, timeout_s
        self._http = checker.http_client(address.host, timeout_s)
        self._logins: list[_Login] = ["token", "digest"] if address.user and address.password else ["none"]
        self._login: _Login = "none"
        self._offers_digest = False
        self._clock = datetime.now(UTC), time.monotonic()
        self._services: dict[tuple[Any, str], tuple[Any, Any]] = {}

    def close(self) -> None:
        self._http.close()

    def set_camera_time(self, now: datetime) -> None:
        """Sets the clock that dates logins. A camera refuses a login that is not dated by its own clock."""
        self._clock = now, time.monotonic()

    def call(self, service: Any, url: str, operation: str, *, log_in: bool = True, **arguments: Any) -> Any:
        """Calls an operation of one of the library's service classes. Raises `SourceError`."""
        logins: list[_Login] = self._logins if log_in else ["none"]
        for login in logins:
            try:
                result = self._call(service, url, operation, login, arguments)
            except ONVIFOperationException as error:
                failure = self._source_error(error.original_exception)
            else:
                self._logins = sorted(self._logins, key=lambda other: other != login)
                return result
            if failure.kind != "password":
                raise failure
        if len(logins) > 1:  # Cameras lock an account after a few failures, so later calls try only one way.
            self._logins = ["digest" if self._offers_digest else "token"]
        raise failure

    def _call(self, service: Any, url: str, operation: str, login: _Login, arguments: dict[str, Any]) -> Any:
        if (service, url) not in self._services:
            self._services[service, url] = self._new_operator(service, url)
        operator, token = self._services[service, url]
        self._login, operator.client.wsse = login, token if login == "token" else None
        if login == "token":
            token.created = self._clock[0] + timedelta(seconds=time.monotonic() - self._clock[1])
        return operator.call(operation, **arguments)

    def _new_operator(self, service: Any, url: str) -> tuple[Any, Any]:
        """Returns the library's caller for a service at `url`, and its login token. It shares the WSDL."""
        operator = copy(_template(service))
        client = operator.client = copy(operator.client)
        client.transport, token = copy(client.transport), copy(client.wsse)
        client.transport.post = self._post
        token.username, token.password = self._address.user, self._address.password
        operator.service = client.create_service(operator.service._binding.name.text, url)
        return operator, token

    def _post(self, url: str, message: bytes, headers: dict[str, str]) -> httpx2.Response:
        """Replaces zeep's POST, which loses the status of a refusal that has an HTML body."""
        # A new object each time, because one that remembers a challenge sends a wrong password twice.
        digest = httpx2.DigestAuth(self._address.user or "", self._address.password or "")
        auth = digest if self._login == "digest" else None
        with self._http.stream("POST", url, content=message, headers=headers, auth=auth) as reply:
            if reply.status_code in (401, 403):
                self._offers_digest |= "digest " in reply.headers.get("WWW-Authenticate", "").lower()
                raise self._login_error()
            body = bytearray()
            for chunk in reply.iter_bytes():
                body += chunk
                if len(body) > _MAX_REPLY_BYTES:
                    raise self._not_onvif()
        kind = {"Content-Type": reply.headers.get("Content-Type", "text/xml")}
        return httpx2.Response(reply.status_code, headers=kind, content=bytes(body))

    def _source_error(self, cause: Exception) -> SourceError:
        if isinstance(cause, SourceError):
            return SourceError(cause.kind, str(cause))
        if isinstance(cause, httpx2.TimeoutException):
            return errors.no_answer_error(self._address.display_name, self._timeout_s)
        if isinstance(cause, httpx2.TransportError):
            return errors.unreachable_error(
                self._address.display_name, "no ONVIF service answers on that port"
            )
        codes = [getattr(cause, "code", ""), *(getattr(cause, "subcodes", None) or ())]
        text = " ".join(map(str, [cause, *codes])).lower()
        return self._login_error() if any(word in text for word in _LOGIN_ERRORS) else self._not_onvif()

    def _login_error(self) -> SourceError:
        return errors.login_error(self._address.display_name, has_password=self._address.password is not None)

    def _not_onvif(self) -> SourceError:
        source = self._address.display_name
        return SourceError("path", f"{source} answered, but not as an ONVIF camera; check the port")


@dataclass(frozen=True, slots=True)
class _Profile:
    token: str
    lens: str | None
    width: int


def find_streams(address: CameraUrl, timeout_s: float, checker: CertificateChecker) -> _Streams:
    """Returns the largest stream, and a smaller one of the same view if there is one."""
    with closing(_OnvifClient(address, timeout_s, checker)) as client:
        try:
            return _StreamFinder(address, client).find()
        except _MALFORMED:
            failure = _malformed(address)
    raise failure


class _StreamFinder:
    def __init__(self, address: CameraUrl, client: _OnvifClient) -> None:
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
            raise SourceError("unsupported", f"{self._address.display_name} is an ONVIF device without video")
        raise min(failures, key=lambda each: (each.kind != "password", each.kind != "unsupported"))

    def _read_clock(self) -> None:
        """Reads the camera's time. If it gives none, this machine's time is used."""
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
            log.debug("%s does not give its time: %s", self._address.display_name, error)

    def _media_services(self) -> Iterator[tuple[Any, str]]:
        """Yields each service and URL to try. Media2 is first, because only it lists H.265 streams."""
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
        """Calls the device service. Returns None if the camera lacks that operation."""
        try:
            return self._client.call(Device, self._device_url, operation, **arguments)
        except SourceError as error:
            if is_needed or error.kind in ("password", "certificate"):
                raise
            log.debug("ONVIF %s failed: %s", operation, error)
            return None

    def _candidates(self, stated_url: str, stated_device_url: str | None) -> list[str]:
        """Returns the URLs to try for a service. They keep the host that was asked, and TLS if that had it.

        Behind a router's port forwarding, a camera states its own host and port, which cannot be reached.
        """
        stated = urlsplit(stated_url.strip())
        on_asked_port = self._origin + stated.path
        shares_port = stated_device_url and urlsplit(stated_device_url.strip())[:2] == stated[:2]
        if shares_port or stated.scheme not in ("https", self._scheme):
            return [on_asked_port]
        on_stated_port = f"{stated.scheme}://{self._netloc(stated.port)}{stated.path}"
        urls = [on_stated_port, on_asked_port]
        return list(dict.fromkeys(urls if stated.hostname == self._address.host else reversed(urls)))

    def _streams_of(self, service: Any, url: str) -> _Streams:
        def ask(operation: str, **arguments: Any) -> Any:
            return self._client.call(service, url, operation, **arguments)

        def locate(profile: _Profile) -> CameraUrl:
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
            raise SourceError("unsupported", f"{self._address.display_name} has no video stream set up")
        main, sub = _choose(profiles)
        return locate(main), locate(sub) if sub else None

    def _stream_address(self, uri: str) -> CameraUrl:
        """Returns a stream's URL on the host that was asked. Behind a router, a camera states another."""
        if not uri.strip().lower().startswith(("rtsp://", "rtsps://", "http://", "https://")):
            raise ValueError("not a stream")
        stated = parse_camera_url(uri)[0]
        parts = urlsplit(stated.url)
        url = parts._replace(netloc=self._netloc(parts.port)).geturl()
        if stated.password is None:
            return replace(self._address, url=url)
        return CameraUrl(url, stated.user or self._address.user, stated.password)

    def _netloc(self, port: int | None) -> str:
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
    """Picks the main stream and a substream. A recorder lists all its cameras, and the first is used."""
    of_lens = [profile for profile in profiles if profile.lens == profiles[0].lens]
    main = max(of_lens, key=lambda profile: profile.width)
    smaller = sorted((p for p in of_lens if p.width < main.width), key=lambda profile: profile.width)
    enough = [profile for profile in smaller if profile.width >= _MIN_SUBSTREAM_WIDTH]
    return main, next(iter(enough or smaller[-1:]), None)


def _malformed(address: CameraUrl) -> SourceError:
    return SourceError("unsupported", f"{address.display_name} gave an ONVIF reply that cannot be understood")
