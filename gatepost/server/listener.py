"""Opens the dashboard's listening socket, and works out its URL and certificate."""

from __future__ import annotations

import ipaddress
import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from gatepost.errors import CommandError

if TYPE_CHECKING:
    from gatepost.server.tls import ServerCertificate


IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_VIRTUAL_INTERFACES = ("docker", "br-", "veth", "virbr", "bridge", "utun", "tun", "vmnet", "tailscale")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class BindOptions:
    """The command-line options that say where and how to listen."""

    host: str
    port: int
    names: tuple[str, ...] = ()
    tls: bool = False
    certificate: Path | None = None
    key: Path | None = None

    def as_arguments(self) -> list[str]:
        """Returns them as arguments, with absolute paths, for a `serve` in another working folder."""
        files = {"--tls-cert": self.certificate, "--tls-key": self.key}
        return [
            *(f"--host={self.host}", f"--port={self.port}"),
            *(f"--name={name}" for name in self.names),
            *(["--tls"] if self.tls else []),
            *(f"{option}={file.absolute()}" for option, file in files.items() if file),
        ]


@dataclass(frozen=True, slots=True)
class Listener:
    sock: socket.socket
    url: str
    names: tuple[str, ...] = ()
    certificate: ServerCertificate | None = None

    @property
    def ca_pem(self) -> bytes | None:
        return self.certificate.ca_pem if self.certificate else None

    def startup_info(self, path: str = "", setup_url: str | None = None) -> StartupInfo:
        if self.certificate is None:
            return StartupInfo(self.url + path, setup_url, None)
        return StartupInfo(
            self.url + path, setup_url, self.certificate.fingerprint, self.certificate.ca_fingerprint
        )


@dataclass(frozen=True, slots=True)
class StartupInfo:
    """What the owner is told once the dashboard is up."""

    url: str
    setup_url: str | None
    """The link that creates the first user. None once there is one."""
    fingerprint: str | None
    ca_fingerprint: str | None = None


@contextmanager
def open_listener(options: BindOptions, data: Path) -> Iterator[Listener]:
    ip, names = parse_host(options.host), tuple(map(_parse_name, options.names))
    hosts = [*names, *(network_addresses() if ip.is_unspecified else [str(ip)]), "127.0.0.1"]
    certificate = _certificate(options, data, hosts)
    if not (ip.is_loopback or certificate):
        log.warning("Passwords and video will cross the network unencrypted. Add --tls to prevent that.")
    with _listen(ip, options.port) as sock:
        host = f"[{hosts[0]}]" if ":" in hosts[0] else hosts[0]
        url = f"{'https' if certificate else 'http'}://{host}:{sock.getsockname()[1]}"
        yield Listener(sock, url, names, certificate)


def parse_host(host: str) -> IpAddress:
    try:
        return ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host.strip("[]"))
    except ValueError:
        raise CommandError(
            f"--host: {host!r} is not an address such as 127.0.0.1, or 0.0.0.0 for all"
        ) from None


def network_addresses() -> list[str]:
    """Returns this machine's IPv4 network addresses, those of physical interfaces first."""
    states, found = psutil.net_if_stats(), []
    for name, addresses in sorted(
        psutil.net_if_addrs().items(), key=lambda each: each[0].startswith(_VIRTUAL_INTERFACES)
    ):
        if name in states and states[name].isup:
            ips = (ipaddress.ip_address(each.address) for each in addresses if each.family == socket.AF_INET)
            found += [str(ip) for ip in ips if not (ip.is_loopback or ip.is_link_local)]
    return found


def _parse_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?", name.lower()):
        raise CommandError(f"--name: {name!r} is not a host name such as gatepost.example.net")
    return name.lower()


def _certificate(options: BindOptions, data: Path, hosts: list[str]) -> ServerCertificate | None:
    if options.key and not options.certificate:
        raise CommandError("--tls-key needs --tls-cert")
    if not (options.tls or options.certificate):
        return None
    from gatepost.server import tls  # These are slow to import, and needed only with TLS.
    from web.hosts import own_names

    if options.certificate:
        return tls.load_certificate(options.certificate, options.key)
    # Only the first address is covered, because the others come and go with each container and VPN.
    names = [*map(_parse_name, options.names)]
    return tls.ensure_certificate(data, [hosts[0], *names], [hosts[len(names)], *own_names(), "127.0.0.1"])


def _listen(ip: IpAddress, port: int) -> socket.socket:
    is_ipv6 = ip.version == 6
    try:
        return socket.create_server(
            (str(ip), port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=is_ipv6 and ip.is_unspecified and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise CommandError(
            f"Cannot listen on {ip} port {port}: {cause}. Try another --port or --host."
        ) from error
