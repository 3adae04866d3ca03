"""Checks what was typed about a camera, and turns it into a set-up."""

import getpass
import ipaddress
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from agent.limits import checked_camera_name
from camera.live.config import CameraConfig
from camera.live.roster import Roster
from camera.sources.address import MAX_CHARS, Address, read_address
from camera.sources.errors import AddressError
from gatepost.errors import CommandError

_STREAMS = ("rtsp", "rtsps", "http", "https")


@dataclass(frozen=True, slots=True, repr=False)
class Choices:
    """None leaves a thing as it is."""

    url: str | None = None
    user: str | None = None
    password: str | None = None
    substream: str | None = None
    record: Literal["continuous", "events"] | None = None
    audio: bool | None = None
    transport: Literal["tcp", "udp"] | None = None
    mask_recording: bool | None = None

    @property
    def changes_connection(self) -> bool:
        return replace(self, record=None, audio=None, mask_recording=None) != Choices()

    def applied_to(self, camera: CameraConfig, data: Path) -> list[CameraConfig]:
        """One set-up for each spelling of the password, likeliest first."""
        password = _ask_password() if self.password == "-" else self.password
        mains = _read(self.url, camera.url, self.user, password)
        subs = (
            _read(self.substream, camera.substream_url, self.user, password) if self.substream != "" else []
        )
        kept = None if password == "" else camera.password
        main = mains[0] if self.url else replace(mains[0], password=mains[0].password or kept)
        _check(main, subs[0] if subs else None, data)
        login = next((found for found in (mains, subs) if found and found[0].password), None)
        options = {name: getattr(self, name) for name in ("record", "audio", "transport", "mask_recording")}
        update = {name: value for name, value in options.items() if value is not None} | {
            "url": mains[0].url,
            "substream_url": subs[0].url if subs else None,
            "user": next(
                (a.user for a in (*mains, *subs) if a.user), None if self.user == "" else camera.user
            ),
        }
        spellings = [address.password for address in login] if login else [kept]
        return [camera.model_copy(update=update | {"password": spelling}) for spelling in spellings]


def read_name(name: str) -> str:
    if "://" in name:  # Names are shown everywhere, and this one may hold a password.
        raise CommandError("that is a URL where the camera's name should be")
    return checked_camera_name(name)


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


def _read(typed: str | None, stored: str | None, user: str | None, password: str | None) -> list[Address]:
    if typed is None and stored and "://" not in stored:
        return [Address(stored)]  # A folder need not be there for its options to be changed.
    text = stored if typed is None else typed
    try:
        return [] if text is None else read_address(text, user, password)
    except AddressError as error:
        raise CommandError(str(error)) from error


def _check(main: Address, sub: Address | None, data: Path) -> None:
    if main.scheme == "folder" and Path(main.url.removeprefix("folder:")).is_relative_to(data):
        raise CommandError("a watched folder cannot be inside the data folder")
    if sub is None:
        return
    if sub.scheme not in _STREAMS or main.scheme not in (*_STREAMS, "onvif"):
        raise CommandError("only a network camera can have a substream, and it must be an RTSP or HTTP URL")
    if any(
        one and other and one != other
        for one, other in ((main.user, sub.user), (main.password, sub.password))
    ):
        raise CommandError("the stream and the substream must have the same user and password")


def _ask_password() -> str:
    return getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline(MAX_CHARS + 2).rstrip("\r\n")
