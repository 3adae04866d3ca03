"""Lists the files in a folder that may be video."""

import logging
import os
import re
from pathlib import Path

from camera.video.errors import VideoError

log = logging.getLogger(__name__)

# Recorders invent their own suffixes, so only those known to be something else are left out.
_NOT_VIDEO = frozenset(
    suffix
    for kind in (
        "jpg jpeg png gif bmp webp heic heif avif tif tiff svg ico thm dng",
        "mp3 wav flac aac m4a opus wma aiff amr",
        "txt md json xml yaml yml toml ini cfg conf csv log nfo html htm pdf doc docx xls xlsx",
        "srt vtt ass sub smi idx xmp aae lrv lrf m3u m3u8 mpd md5 sha1 sha256",
        "db db-wal db-shm sqlite sqlite3 zip gz tar 7z rar exe dll bat sh py lnk url lock",
        "part partial crdownload tmp",
    )
    for suffix in kind.split()
)
_NOT_FOOTAGE = frozenset({"@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "lost+found"})
SUBSTREAM_WORD = r"(?: sub | extra ) (?: [-_\ ]? stream )? \d?"
"""How recorders mark the smaller of two streams in a path, as a verbose pattern."""
_IN_SUBSTREAM_PATH = re.compile(rf"(?<![a-z]) {SUBSTREAM_WORD} (?![a-z])", re.IGNORECASE | re.VERBOSE)
_NOTES = frozenset({"README", "LICENSE", "LICENCE"})


def find_videos(folder: Path) -> list[Path]:
    """Every likely video under a folder, sorted by path. Links to folders are not followed.

    Substreams come last, because the first of two streams to be imported is the one that is kept.
    """

    def report(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise VideoError.about(folder, f"the folder cannot be read ({error.strerror})") from error
        log.warning("Skipped the folder %s: %s", error.filename, error.strerror)

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=report):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_FOOTAGE]
        found += (Path(parent, name) for name in names if may_be_video(name))
    return sorted(
        found, key=lambda path: (bool(_IN_SUBSTREAM_PATH.search(str(path.relative_to(folder)))), path)
    )


def may_be_video(name: str) -> bool:
    return not (name.startswith(".") or name in _NOTES or Path(name).suffix[1:].lower() in _NOT_VIDEO)
