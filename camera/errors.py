"""This package's errors. The command line can import them without loading pydantic or FFmpeg."""

from pathlib import Path
from typing import Literal

SourceErrorKind = Literal["unreachable", "password", "certificate", "path", "silent", "unsupported", "ended"]


class CameraConfigError(Exception):
    """A camera's settings cannot be read or changed. The message is one line, and holds no password."""


class VideoError(Exception):
    """A file cannot be used as video. The message is one line that names the file and the cause."""

    @classmethod
    def about(cls, path: Path, cause: str) -> "VideoError":
        # A file name may hold line breaks, terminal escapes, or bytes that are not text.
        return cls("".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"{path}: {cause}"))


class SourceError(Exception):
    """A camera cannot be opened or read. The message is one line with no password.

    Libraries quote the whole URL in their errors, so raise this outside the `except` block that caught one.
    `from None` would only hide that error from tracebacks, and leave it in `__context__`.
    """

    def __init__(self, kind: SourceErrorKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[1])


class CameraUrlError(Exception):
    """A URL is malformed. The message never quotes it, because any part of it may be the password."""


def login_error(source: str, *, has_password: bool) -> SourceError:
    cause = "wrong user name or password for" if has_password else "a user name and password are needed for"
    return SourceError("password", f"{cause} {source}")


def wrong_path_error(source: str) -> SourceError:
    return SourceError("path", f"wrong path: {source} answered, but has no stream there")


def unreachable_error(source: str, cause: str) -> SourceError:
    return SourceError("unreachable", f"{source} is unreachable ({cause})")


def no_answer_error(source: str, seconds: float) -> SourceError:
    return unreachable_error(source, f"no answer in {seconds:g} s")


def no_frames_error(source: str, seconds: float) -> SourceError:
    return SourceError("silent", f"{source} sent no picture for {seconds:g} s")


def stream_ended_error(source: str) -> SourceError:
    return SourceError("ended", f"{source} ended the stream")
