"""Takes the password out of an address as it was typed, and puts it back to connect."""

import re
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from urllib.parse import quote, unquote, unquote_plus, urlsplit

from camera.errors import CameraUrlError

PLACEHOLDER = "{password}"
"""Stands in a stored URL where a camera wants its password in the path or query."""
MAX_URL_CHARS = 2000
DEVICE_PATH = "/onvif/device_service"
ONVIF_SCHEMES = ("onvif", "onvifs")

_USUAL_PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443, "onvif": 80, "onvifs": 443}
_SCHEMES = tuple(_USUAL_PORTS)
_NUMERIC_HOST = r"(?:\d+\.\d+\.\d+\.\d+|\[[0-9a-fA-F:.]+\]|localhost)"
_PLACE = re.compile(rf"(?P<host>{_NUMERIC_HOST}|[\w-]+(?:\.[\w-]+)*\.?)(?::(?P<port>[0-9]+))?(?=[/?]|$)")
# Such as "?user=a&pwd=b", and the "/user=a_password=b_channel=1" of some recorders.
_SECRET = re.compile(
    r"(?<=[?&;/_])(?P<key>(?:password|passwd|pass|pwd|pw|psw|loginpass?|token|auth|secret|(?:api)?key)=)"
    r"(?P<value>.*?)(?=[&;][\w.-]+=|_channel=|$)",
    re.IGNORECASE,
)
_WELL_ENCODED = re.compile(r"(?:[^%@#/? ]|%[0-9a-fA-F]{2})*")
_LEFT_AS_TYPED = "%/:?@!$&'()*+,;=[]{}"


@dataclass(frozen=True, slots=True)
class CameraUrl:
    url: str
    """Holds no password."""
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]

    @property
    def place(self) -> str:
        """What messages call the camera: its host and port."""
        return urlsplit(self.url).netloc or self.url

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or _USUAL_PORTS[self.scheme]

    def with_port(self) -> "CameraUrl":
        """The same address, with its port written out even if it is the usual one."""
        if urlsplit(self.url).port:
            return self
        return replace(self, url=self.url.replace(f"//{self.place}", f"//{self.place}:{self.port}", 1))

    def secret_url(self, *, with_login: bool) -> str:
        """The URL to connect to. This is the one place where a password is encoded."""
        password = quote(self.password or "", safe="")
        url = self.url.replace(PLACEHOLDER, password)
        if with_login and (self.user or self.password):
            return url.replace("://", f"://{quote(self.user or '', safe='')}:{password}@", 1)
        return url


def parse_camera_url(typed: str, user: str | None = None, password: str | None = None) -> list[CameraUrl]:
    """What the address may mean, likeliest first: only the camera knows if "%41" in a password is an "A".

    `user` and `password` take the place of any in the address. All the readings have the same URL.
    """
    for text in (typed, user or "", password or ""):
        if len(text) > MAX_URL_CHARS:
            raise CameraUrlError(
                f"an address, user or password may have at most {MAX_URL_CHARS:,} characters"
            )
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", text):
            raise CameraUrlError(
                "the address, user or password holds a control character or is not valid text"
            )
    if match := re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", typed.strip()):
        return _read_url(match[1].lower(), match[2], user, password)
    return [CameraUrl(_read_local(typed))]


def hide_password(url: str) -> str:
    return _SECRET.sub(lambda match: match["key"] + (match["value"] and PLACEHOLDER), url)


def _read_local(typed: str) -> str:
    if re.fullmatch(r"webcam:([^:]+|/dev/v4l/.+)", typed):
        return typed
    if re.fullmatch(r"/dev/(video\d+|v4l/.+)", typed):
        return f"webcam:{typed}"
    name = typed.removeprefix("folder:")
    try:
        folder = Path(name).expanduser().absolute()
        # A share that is not mounted yet is still a folder, if it is plainly written as one.
        is_awaited = not folder.exists() and (name != typed or name.startswith(("/", "~/", "./", "../")))
        if name and (folder.is_dir() or is_awaited):
            return f"folder:{folder.resolve()}"
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or "its path leads nowhere"
        problem = f"the folder cannot be used: {cause}"
    else:
        problem = "the address is neither a folder nor a URL such as rtsp://HOST/PATH or webcam:0"
    raise CameraUrlError(problem)


def _read_url(scheme: str, rest: str, user: str | None, password: str | None) -> list[CameraUrl]:
    if scheme not in _SCHEMES:
        raise CameraUrlError(f"a camera's URL begins with one of {', '.join(f'{s}://' for s in _SCHEMES)}")
    login, rest = _split_login(rest)
    place = _PLACE.match(rest)
    if place is None or not _is_valid(place):
        raise CameraUrlError("the URL has no valid host and port; it should look like rtsp://HOST:554/PATH")
    tail = rest[place.end() :]
    url = f"{scheme}://{place[0]}{quote(hide_password(tail), safe=_LEFT_AS_TYPED)}"
    typed_user, _, typed_password = login.partition(":")
    passwords = _spellings(password) if password is not None else _passwords_in(typed_password, tail)
    name = user if user is not None else unquote(typed_user)
    return [CameraUrl(url, name or None, spelling or None) for spelling in passwords]


def _is_valid(place: re.Match[str]) -> bool:
    try:
        place["host"].encode("idna")
        return urlsplit(f"//{place[0]}").port != 0
    except ValueError:
        return False


def _split_login(rest: str) -> tuple[str, str]:
    """Finds the "@" that ends the login, though the password and the path may both hold others.

    The camera cannot be asked about this: a wrong guess would send part of the password to another host.
    """
    signs = [match.start() for match in re.finditer("@", rest)]
    if secret := _SECRET.search(rest):
        before = [sign for sign in signs if sign < secret.start()]
        signs = before if before or _PLACE.match(rest) else signs
    if not signs:
        return "", rest
    if place := _PLACE.match(rest):
        # "name:123/x@y" is either a host, port and path, or a user, password and host.
        ends_in_file_name = "." in place["host"] and not re.search("[/:]", rest[signs[-1] :])
        if not place["port"] or re.fullmatch(_NUMERIC_HOST, place["host"]) or ends_in_file_name:
            return "", rest
    sure = (sign for sign in signs if re.match(rf"{_NUMERIC_HOST}(:\d+)?/", rest[sign + 1 :]))
    sign = next(sure, signs[-1])
    return rest[:sign], rest[sign + 1 :]


def _passwords_in(login: str, tail: str) -> list[str]:
    in_tail = [match["value"] for match in _SECRET.finditer(tail) if match["value"] != PLACEHOLDER]
    written = [text for text in (login, *in_tail) if text]
    if not written:
        return [""]
    if any(unquote(one) != unquote(other) for one, other in product(written, written)):
        raise CameraUrlError("the URL holds two different passwords or tokens; a camera can have only one")
    spellings = _spellings(written[0])
    if _WELL_ENCODED.fullmatch(written[0]):
        spellings.reverse()
    return spellings if login else list(dict.fromkeys([*spellings, unquote_plus(written[0])]))


def _spellings(text: str) -> list[str]:
    """As typed, and then decoded if that gives other, readable text."""
    decoded = unquote(text)
    is_other = decoded != text and decoded.isprintable() and "\N{REPLACEMENT CHARACTER}" not in decoded
    return [text, decoded] if is_other else [text]
