"""Parses a camera's URL as it was typed, keeping the password apart so that the URL is safe to show."""

import re
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from urllib.parse import quote, unquote, unquote_plus, urlsplit

from camera.errors import CameraUrlError

PLACEHOLDER = "{password}"
"""Takes the password's place in a stored URL, for cameras that want it in the path or the query."""
MAX_URL_CHARS = 2000
DEVICE_PATH = "/onvif/device_service"
ONVIF_SCHEMES = ("onvif", "onvifs")

_DEFAULT_PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443, "onvif": 80, "onvifs": 443}
_SCHEMES = tuple(_DEFAULT_PORTS)
_NUMERIC_HOST = r"(?:\d+\.\d+\.\d+\.\d+|\[[0-9a-fA-F:.]+\]|localhost)"
_HOST_PORT = re.compile(rf"(?P<host>{_NUMERIC_HOST}|[\w-]+(?:\.[\w-]+)*\.?)(?::(?P<port>[0-9]+))?(?=[/?]|$)")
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
    def display_name(self) -> str:
        """The camera's host and port, for messages."""
        return urlsplit(self.url).netloc or self.url

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or _DEFAULT_PORTS[self.scheme]

    def with_port(self) -> "CameraUrl":
        """Returns the same URL with its port written out, even if it is the default."""
        if urlsplit(self.url).port:
            return self
        return replace(
            self, url=self.url.replace(f"//{self.display_name}", f"//{self.display_name}:{self.port}", 1)
        )

    def secret_url(self, *, with_login: bool) -> str:
        """Returns the URL to connect to. This is the only place where a password is encoded."""
        password = quote(self.password or "", safe="")
        url = self.url.replace(PLACEHOLDER, password)
        if with_login and (self.user or self.password):
            return url.replace("://", f"://{quote(self.user or '', safe='')}:{password}@", 1)
        return url


def parse_camera_url(typed: str, user: str | None = None, password: str | None = None) -> list[CameraUrl]:
    """Returns the possible readings of a typed URL, likeliest first. They differ only in the password.

    Only the camera knows whether "%41" in a password means "A". `user` and `password` replace any in the URL.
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
        return _parse_url(match[1].lower(), match[2], user, password)
    return [CameraUrl(_parse_local(typed))]


def hide_password(url: str) -> str:
    return _SECRET.sub(lambda match: match["key"] + (match["value"] and PLACEHOLDER), url)


def _parse_local(typed: str) -> str:
    if re.fullmatch(r"webcam:([^:]+|/dev/v4l/.+)", typed):
        return typed
    if re.fullmatch(r"/dev/(video\d+|v4l/.+)", typed):
        return f"webcam:{typed}"
    name = typed.removeprefix("folder:")
    try:
        folder = Path(name).expanduser().absolute()
        # A network share that is not mounted yet counts as a folder, if it is clearly written as a path.
        is_unmounted = not folder.exists() and (name != typed or name.startswith(("/", "~/", "./", "../")))
        if name and (folder.is_dir() or is_unmounted):
            return f"folder:{folder.resolve()}"
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or "its path leads nowhere"
        problem = f"the folder cannot be used: {cause}"
    else:
        problem = "the address is neither a folder nor a URL such as rtsp://HOST/PATH or webcam:0"
    raise CameraUrlError(problem)


def _parse_url(scheme: str, rest: str, user: str | None, password: str | None) -> list[CameraUrl]:
    if scheme not in _SCHEMES:
        raise CameraUrlError(f"a camera's URL begins with one of {', '.join(f'{s}://' for s in _SCHEMES)}")
    login, rest = _split_login(rest)
    host_port = _HOST_PORT.match(rest)
    if host_port is None or not _is_valid(host_port):
        raise CameraUrlError("the URL has no valid host and port; it should look like rtsp://HOST:554/PATH")
    tail = rest[host_port.end() :]
    url = f"{scheme}://{host_port[0]}{quote(hide_password(tail), safe=_LEFT_AS_TYPED)}"
    typed_user, _, typed_password = login.partition(":")
    passwords = _password_variants(password) if password is not None else _passwords_in(typed_password, tail)
    name = user if user is not None else unquote(typed_user)
    return [CameraUrl(url, name or None, variant or None) for variant in passwords]


def _is_valid(host_port: re.Match[str]) -> bool:
    try:
        host_port["host"].encode("idna")
        return urlsplit(f"//{host_port[0]}").port != 0
    except ValueError:
        return False


def _split_login(rest: str) -> tuple[str, str]:
    """Splits at the "@" that ends the login. The password and the path may both hold others.

    The alternatives cannot be tried, because a wrong guess would send part of the password to another host.
    """
    at_signs = [match.start() for match in re.finditer("@", rest)]
    if secret := _SECRET.search(rest):
        before = [sign for sign in at_signs if sign < secret.start()]
        at_signs = before if before or _HOST_PORT.match(rest) else at_signs
    if not at_signs:
        return "", rest
    if host_port := _HOST_PORT.match(rest):
        # "name:123/x@y" is either a host, port and path, or a user, password and host.
        ends_in_file_name = "." in host_port["host"] and not re.search("[/:]", rest[at_signs[-1] :])
        if not host_port["port"] or re.fullmatch(_NUMERIC_HOST, host_port["host"]) or ends_in_file_name:
            return "", rest
    sure = (sign for sign in at_signs if re.match(rf"{_NUMERIC_HOST}(:\d+)?/", rest[sign + 1 :]))
    sign = next(sure, at_signs[-1])
    return rest[:sign], rest[sign + 1 :]


def _passwords_in(login: str, tail: str) -> list[str]:
    in_tail = [match["value"] for match in _SECRET.finditer(tail) if match["value"] != PLACEHOLDER]
    written = [text for text in (login, *in_tail) if text]
    if not written:
        return [""]
    if any(unquote(one) != unquote(other) for one, other in product(written, written)):
        raise CameraUrlError("the URL holds two different passwords or tokens; a camera can have only one")
    variants = _password_variants(written[0])
    if _WELL_ENCODED.fullmatch(written[0]):
        variants.reverse()
    return variants if login else list(dict.fromkeys([*variants, unquote_plus(written[0])]))


def _password_variants(text: str) -> list[str]:
    """Returns the text as typed, and also percent-decoded if that gives different, printable text."""
    decoded = unquote(text)
    is_other = decoded != text and decoded.isprintable() and "\N{REPLACEMENT CHARACTER}" not in decoded
    return [text, decoded] if is_other else [text]
