"""The errors for a camera that cannot be reached, and for an address that cannot be read."""

import ssl
from typing import Literal

Kind = Literal["unreachable", "password", "certificate", "path", "silent", "unsupported", "ended"]


class SourceError(Exception):
    """The message is one line with no password.

    Libraries quote the whole URL in their errors, so this is raised outside the `except` block that caught
    one. `from None` would only hide it from tracebacks, and leave it in `__context__`.
    """

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[1])


class AddressError(Exception):
    """The message never quotes the address: in a malformed one, any part may be the password."""


def refused_login(place: str, *, has_password: bool) -> SourceError:
    cause = "wrong user name or password for" if has_password else "a user name and password are needed for"
    return SourceError("password", f"{cause} {place}")


def wrong_path(place: str) -> SourceError:
    return SourceError("path", f"wrong path: {place} answered, but has no stream there")


def unreachable(place: str, cause: str) -> SourceError:
    return SourceError("unreachable", f"{place} is unreachable ({cause})")


def no_answer(place: str, seconds: float) -> SourceError:
    return unreachable(place, f"no answer in {seconds:g} s")


def cannot_connect(place: str, error: OSError, timeout_s: float) -> SourceError:
    if isinstance(error, TimeoutError):
        return no_answer(place, timeout_s)
    if isinstance(error, ssl.SSLError):
        return SourceError("unsupported", f"{place} does not offer an encrypted connection; check the port")
    return unreachable(place, str(error.strerror).lower())


def silent(place: str, seconds: float) -> SourceError:
    return SourceError("silent", f"{place} sent no picture for {seconds:g} s")


def ended(place: str) -> SourceError:
    return SourceError("ended", f"{place} ended the stream")
