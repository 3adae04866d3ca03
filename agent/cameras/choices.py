"""Checks what was typed about a camera, and turns it into a set-up."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from agent.errors import BadInput
from agent.limits import checked_camera_name
from camera.live.config import CameraConfig
from camera.sources.address import ONVIF_SCHEMES, Address, read_address
from camera.sources.errors import AddressError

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
        password = self.password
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
        raise BadInput("that is a URL where the camera's name should be")
    return checked_camera_name(name)


def _read(typed: str | None, stored: str | None, user: str | None, password: str | None) -> list[Address]:
    if typed is None and stored and "://" not in stored:
        return [Address(stored)]  # A folder need not be there for its options to be changed.
    text = stored if typed is None else typed
    try:
        return [] if text is None else read_address(text, user, password)
    except AddressError as error:
        raise BadInput(str(error)) from error


def _check(main: Address, sub: Address | None, data: Path) -> None:
    if main.scheme == "folder" and Path(main.url.removeprefix("folder:")).is_relative_to(data.resolve()):
        raise BadInput("a watched folder cannot be inside the data folder")
    if sub is None:
        return
    if sub.scheme not in _STREAMS or main.scheme not in (*_STREAMS, *ONVIF_SCHEMES):
        raise BadInput("only a network camera can have a substream, and it must be an RTSP or HTTP URL")
    if any(
        one and other and one != other
        for one, other in ((main.user, sub.user), (main.password, sub.password))
    ):
        raise BadInput("the stream and the substream must have the same user and password")
