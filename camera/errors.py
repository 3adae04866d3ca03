"""This package's errors. The command line can import them without loading pydantic or FFmpeg."""

from pathlib import Path
from typing import Literal

SourceErrorKind = Literal["unreachable", "password", "certificate", "path", "silent", "unsupported", "ended"]

# MERGED
# The roster's error, apart from it so that the command line can name it without loading pydantic.


class CameraConfigError(Exception):
    """The message is one line that names the cause, and holds no password."""


# MERGED
# The error for a file that cannot be used as video.


class VideoError(Exception):
    """The message is one line that names the file and the cause."""

    @classmethod
    def about(cls, path: Path, cause: str) -> "VideoError":
        # A file name may hold line breaks, terminal escapes, or bytes that are not text.
        return cls("".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"{path}: {cause}"))


# MERGED
# The errors for a camera that cannot be reached, and for an address that cannot be read.


class SourceError(Exception):
    """The message is one line with no password.

    Libraries quote the whole URL in their errors, so this is raised outside the `except` block that caught
    one. `from None` would only hide it from tracebacks, and leave it in `__context__`.
    """

    def __init__(self, kind: SourceErrorKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[1])


class CameraUrlError(Exception):
    """The message never quotes the address: in a malformed one, any part may be the password."""


def login_error(place: str, *, has_password: bool) -> SourceError:
    cause = "wrong user name or password for" if has_password else "a user name and password are needed for"
    return SourceError("password", f"{cause} {place}")


def wrong_path_error(place: str) -> SourceError:
    return SourceError("path", f"wrong path: {place} answered, but has no stream there")


def unreachable_error(place: str, cause: str) -> SourceError:
    return SourceError("unreachable", f"{place} is unreachable ({cause})")


def no_answer_error(place: str, seconds: float) -> SourceError:
    return unreachable_error(place, f"no answer in {seconds:g} s")


def no_frames_error(place: str, seconds: float) -> SourceError:
    return SourceError("silent", f"{place} sent no picture for {seconds:g} s")


def stream_ended_error(place: str) -> SourceError:
    return SourceError("ended", f"{place} ended the stream")
