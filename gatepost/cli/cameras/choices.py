"""Reads what only the command line takes about a camera: a name or an address, and an asked-for password."""

import getpass
import ipaddress
import sys
from dataclasses import replace
from pathlib import Path

from agent.cameras.choices import Choices, read_name
from camera.live.config import CameraConfig
from camera.live.roster import Roster
from camera.sources.address import MAX_CHARS
from gatepost.errors import CommandError

__all__ = ["Choices", "read_interface", "read_name", "read_password", "read_target"]


def read_target(target: str, chosen: Choices, data: Path) -> list[CameraConfig]:
    """A camera by its name, or else one at that address."""
    roster = Roster(data)
    if camera := roster.find(target):
        return chosen.applied_to(camera, data)
    if not any(sign in target for sign in ":/@") and not Path(target[:255]).is_dir():
        roster.get(read_name(target))
    return replace(chosen, url=target).applied_to(CameraConfig(name="The camera", url=""), data)


def read_interface(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise CommandError(f"--interface: {text!r} is not an address such as 192.168.1.10") from None


def read_password(typed: str | None) -> str | None:
    if typed != "-":
        return typed
    return getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline(MAX_CHARS + 2).rstrip("\r\n")
