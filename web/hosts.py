"""Parses host names, and lists those of this machine. `serve` needs it before FastAPI is loaded."""

import ipaddress
import socket
from urllib.parse import urlsplit


def own_names() -> list[str]:
    name = socket.gethostname()
    return list(dict.fromkeys(["localhost", name, f"{name.partition('.')[0]}.local"]))


def hostname_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").rstrip(".")
    except ValueError:
        return ""


def parse_ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
