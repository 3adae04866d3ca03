"""WS-Discovery: asks each local network for its ONVIF cameras. No address in a reply is contacted."""

import errno
import logging
import selectors
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import psutil

from camera.sources.address import DEVICE_PATH, read_address
from camera.sources.errors import AddressError

log = logging.getLogger(__name__)

MULTICAST = ("239.255.255.250", 3702)
EVERY_INTERFACE = "0.0.0.0"
MAX_CAMERAS = 1024
_ROUNDS = 2  # A multicast packet is easily lost, above all on Wi-Fi.
_MAX_REPLY_BYTES = 1 << 16
_FLAGS = {"up", "multicast", "loopback", "pointopoint"}
# Some cameras answer only to the first type, and some only to the second.
_TYPES = ("dn:NetworkVideoTransmitter", "tds:Device")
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


class DiscoveryError(OSError):
    """The network could not be searched. The message is one line that says why, and what to do."""


@dataclass(frozen=True, slots=True)
class Discovered:
    url: str
    name: str | None
    model: str | None


def discover(seconds: float, interface: str, destination: tuple[str, int]) -> list[Discovered]:
    """Lists the cameras that answer. Raises `DiscoveryError` if none does and a probe was not sent."""
    networks = _interface_addresses() if interface == EVERY_INTERFACE else [interface]
    addresses = networks or ["127.0.0.1"]  # A program on this machine may serve cameras too.
    found: dict[str, Discovered] = {}
    failures: dict[str, OSError] = {}
    with ExitStack() as stack:
        selector, channels = stack.enter_context(selectors.DefaultSelector()), {}
        for address in addresses:
            try:
                channels[address] = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
                _bind(channels[address], address)
                selector.register(channels[address], selectors.EVENT_READ, address)
            except OSError as error:
                failures[address] = error
        for _ in range(_ROUNDS):
            for address in channels.keys() - failures.keys():
                try:
                    for kind in _TYPES:
                        probe = _PROBE.format(id=uuid.uuid4(), type=kind)
                        channels[address].sendto(probe.encode(), destination)
                except OSError as error:
                    failures[address] = error
            deadline = time.monotonic() + seconds / _ROUNDS
            while len(failures) < len(addresses) and (left_s := deadline - time.monotonic()) > 0:
                for key, _events in selector.select(left_s):
                    if len(found) < MAX_CAMERAS:
                        found |= {camera.url: camera for camera in _receive(channels[key.data])}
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
    """This machine's IPv4 addresses on networks that are up and carry multicast. VPN links are left out."""
    flags = {name: set(stats.flags.split(",")) for name, stats in psutil.net_if_stats().items()}
    usable = {name for name, has in flags.items() if has & _FLAGS == {"up", "multicast"}}
    return [
        each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name.partition(":")[0] in usable
    ]


def _bind(channel: socket.socket, address: str) -> None:
    channel.bind((address, 0))
    channel.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(address))
    channel.setblocking(False)


def _receive(channel: socket.socket) -> Iterator[Discovered]:
    try:
        data, (sender, _) = channel.recvfrom(_MAX_REPLY_BYTES)
        reply = ElementTree.fromstring(data.strip(b"\0 \r\n"))
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        log.debug("A discovery reply is skipped: %s", error)
        return
    for match in reply.iterfind(".//{*}ProbeMatch"):
        types, scopes, urls = (match.findtext(f"{{*}}{tag}") or "" for tag in ("Types", "Scopes", "XAddrs"))
        # Printers and Windows computers answer the same probes.
        is_onvif = "onvif" in (scopes + urls).lower() or "NetworkVideoTransmitter" in types
        if is_onvif and (url := _camera_url(urls.split(), sender)):
            yield Discovered(url, _scope(scopes, "name"), _scope(scopes, "hardware"))


def _camera_url(stated: list[str], sender: str) -> str | None:
    """A camera may list link-local and IPv6 addresses too, so the one that it answered from is preferred."""
    services = []
    for url in stated:
        try:
            services += (
                [urlsplit(read_address(url)[0].url)] if url.startswith(("http://", "https://")) else []
            )
        except AddressError as error:
            log.debug("An address in a discovery reply is skipped: %s", error)
    if not services:
        return None
    service = min(services, key=lambda each: (each.hostname != sender, each.netloc.startswith("[")))
    host = service.hostname or ""
    if ":" in host or host == EVERY_INTERFACE or host.startswith("169.254."):
        host = sender
    scheme, usual_port = ("onvifs", 443) if service.scheme == "https" else ("onvif", 80)
    port = "" if service.port in (None, usual_port) else f":{service.port}"
    return f"{scheme}://{host}{port}{'' if service.path == DEVICE_PATH else service.path}"


def _scope(scopes: str, kind: str) -> str | None:
    prefix = f"onvif://www.onvif.org/{kind}/"
    return next((unquote(s.removeprefix(prefix)) for s in scopes.split() if s.startswith(prefix)), None)
