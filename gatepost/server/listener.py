"""Where the dashboard listens, and under which address and certificate it is reached."""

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


Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

_VIRTUAL = ("docker", "br-", "veth", "virbr", "bridge", "utun", "tun", "vmnet", "tailscale")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class BindOptions:
    """As the owner asked for it."""

    host: str
    port: int
    names: tuple[str, ...] = ()
    tls: bool = False
    certificate: Path | None = None
    key: Path | None = None

    def as_arguments(self) -> list[str]:
        """For a `serve` that runs in another working folder."""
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
    """While there is no user."""
    fingerprint: str | None
    ca_fingerprint: str | None = None


@contextmanager
def open_listener(asked: BindOptions, data: Path) -> Iterator[Listener]:
    ip, names = parse_host(asked.host), tuple(map(_read_name, asked.names))
    reached = [*names, *(network_addresses() if ip.is_unspecified else [str(ip)]), "127.0.0.1"]
    certificate = _certificate(asked, data, reached)
    if not (ip.is_loopback or certificate):
        log.warning("Passwords and video will cross the network unencrypted. Add --tls to prevent that.")
    with _listen(ip, asked.port) as listener:
        host = f"[{reached[0]}]" if ":" in reached[0] else reached[0]
        url = f"{'https' if certificate else 'http'}://{host}:{listener.getsockname()[1]}"
        yield Listener(listener, url, names, certificate)


def parse_host(host: str) -> Ip:
    try:
        return ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host.strip("[]"))
    except ValueError:
        raise CommandError(
            f"--host: {host!r} is not an address such as 127.0.0.1, or 0.0.0.0 for all"
        ) from None


def network_addresses() -> list[str]:
    """This machine's on its networks, those of real interfaces first."""
    states, found = psutil.net_if_stats(), []
    for name, addresses in sorted(
        psutil.net_if_addrs().items(), key=lambda each: each[0].startswith(_VIRTUAL)
    ):
        if name in states and states[name].isup:
            ips = (ipaddress.ip_address(each.address) for each in addresses if each.family == socket.AF_INET)
            found += [str(ip) for ip in ips if not (ip.is_loopback or ip.is_link_local)]
    return found


def _read_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?", name.lower()):
        raise CommandError(f"--name: {name!r} is not a host name such as gatepost.example.net")
    return name.lower()


def _certificate(asked: BindOptions, data: Path, reached: list[str]) -> ServerCertificate | None:
    if asked.key and not asked.certificate:
        raise CommandError("--tls-key needs --tls-cert")
    if not (asked.tls or asked.certificate):
        return None
    from gatepost.server import tls
    from web.hosts import own_names

    if asked.certificate:
        return tls.load_certificate(asked.certificate, asked.key)
    # Only the first address, for the others come and go with each container and VPN.
    names = [*map(_read_name, asked.names)]
    return tls.ensure_certificate(
        data, [reached[0], *names], [reached[len(names)], *own_names(), "127.0.0.1"]
    )


def _listen(ip: Ip, port: int) -> socket.socket:
    is_six = ip.version == 6
    try:
        return socket.create_server(
            (str(ip), port),
            family=socket.AF_INET6 if is_six else socket.AF_INET,
            dualstack_ipv6=is_six and ip.is_unspecified and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise CommandError(
            f"Cannot listen on {ip} port {port}: {cause}. Try another --port or --host."
        ) from error
