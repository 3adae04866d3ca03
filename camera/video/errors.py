"""The error for a file that cannot be used as video."""

from pathlib import Path


class VideoError(Exception):
    """The message is one line that names the file and the cause."""

    @classmethod
    def about(cls, path: Path, cause: str) -> "VideoError":
        # A file name may hold line breaks, terminal escapes, or bytes that are not text.
        return cls("".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"{path}: {cause}"))
