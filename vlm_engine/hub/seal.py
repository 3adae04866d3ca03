"""Remembers a checksum of each file in a folder, to tell later which have changed.

It guards against accidents and not against forgery, so it uses CRC-32, which is several times quicker than
SHA-256 and misses no flipped bit.
"""

import json
import logging
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

SMALL_BYTES = 4 * 10**6
"""A file up to this size takes milliseconds, so it is read at every check."""

_CHUNK_BYTES = 2**20


class _Entry(NamedTuple):
    size: int
    checksum: int
    read_at_mtime_ns: int
    was_sound: bool


class Seal:
    def __init__(self, folder: Path, record: Path) -> None:
        self._folder, self._record = folder, record
        entries = _read(record)
        self.exists = entries is not None
        self._entries = entries or {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def add(self, names: Iterable[str]) -> None:
        """Takes these files to be sound as they now are. Raises `OSError`."""
        for name in names:
            status = (self._folder / name).stat()
            self._entries[name] = _Entry(
                status.st_size, _checksum(self._folder / name), status.st_mtime_ns, True
            )
        self._write()

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self._entries.pop(name, None)
        self._write()

    def faults(self, *, is_thorough: bool = False) -> dict[str, str]:
        """What is wrong with each damaged file.

        A large file is read only if its time has changed, or if `is_thorough`. The verdict is remembered.
        """
        before = dict(self._entries)
        found = {name: fault for name in before if (fault := self._fault(name, is_thorough))}
        if self._entries != before:
            try:
                self._write()
            except OSError as error:
                log.warning("The files in %s will be read again at each start: %s", self._folder, error)
        return found

    def _fault(self, name: str, is_thorough: bool) -> str | None:
        entry, file = self._entries[name], self._folder / name
        try:
            status = file.stat()
            if status.st_size != entry.size:
                return f"{name} has {status.st_size:,} bytes, and should have {entry.size:,}"
            if is_thorough or entry.size <= SMALL_BYTES or status.st_mtime_ns != entry.read_at_mtime_ns:
                is_sound = _checksum(file) == entry.checksum
                self._entries[name] = entry._replace(read_at_mtime_ns=status.st_mtime_ns, was_sound=is_sound)
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        return None if self._entries[name].was_sound else f"{name} does not match its checksum"

    def _write(self) -> None:
        body = json.dumps(self._entries).encode()
        draft = self._record.with_name(f"{uuid.uuid4().hex}.draft")
        try:
            draft.write_bytes(b"%08x %s" % (zlib.crc32(body), body))
            draft.replace(self._record)
        finally:
            draft.unlink(missing_ok=True)


def _read(record: Path) -> dict[str, _Entry] | None:
    """The record has a checksum of its own, so that damage to it condemns no sound file."""
    try:
        checksum, _, body = record.read_bytes().partition(b" ")
        if int(checksum, 16) != zlib.crc32(body):
            raise ValueError("it is damaged")
    except (OSError, ValueError) as error:
        log.debug("No seal in %s: %s", record, error)
        return None
    return {name: _Entry(*entry) for name, entry in json.loads(body).items()}


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
