"""Reads the files of a model, and finds those that are missing or damaged."""

import hashlib
import json
import logging
import math
import os
import re
import zlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from common.files import atomic_write

log = logging.getLogger(__name__)

NEEDED_PATTERNS = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
# These are copies of the weights for other runtimes.
IGNORED_PATTERNS = ["*/*", "consolidated*"]

_MAX_HEADER_BYTES = 100 * 10**6  # The format's own limit.
_NUMBERED_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})\.safetensors")

SMALL_BYTES = 4 * 10**6
"""A file up to this size takes milliseconds to read, so every check reads it."""

_CHUNK_BYTES = 2**20

_LOADED_JSON = ("config", "generation_config", "preprocessor_config", "processor_config", "tokenizer_config")


def is_needed(file: str) -> bool:
    """Returns whether a file of a model's repository should be downloaded."""
    needed, ignored = (
        any(fnmatchcase(file, each) for each in kind) for kind in (NEEDED_PATTERNS, IGNORED_PATTERNS)
    )
    return needed and not ignored


class TensorInfo(NamedTuple):
    """A tensor's type and shape, and its range of bytes in a safetensors file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    start: int
    stop: int


def list_shards(folder: Path) -> list[Path]:
    """Lists the weight files that mlx-vlm would load.

    These are the ones in the index, or else all but the hidden files that macOS leaves on non-Apple disks.
    """
    present = sorted(
        each for each in folder.glob("[!.]*.safetensors") if each.name != "consolidated.safetensors"
    )
    indexed = _indexed_shards(folder)
    return [each for each in present if each.name in indexed] or present


def missing_shard(folder: Path) -> str | None:
    """Returns the name of a shard that the model needs and the folder lacks.

    A converted model often keeps the index of its original. mlx-vlm ignores an index that it cannot read, or
    that names no existing file. In that case the shards' own names say how many there should be.
    """
    present, needed = {each.name for each in list_shards(folder)}, _indexed_shards(folder)
    if needed.isdisjoint(present):
        numbered = filter(None, map(_NUMBERED_SHARD.fullmatch, present))
        needed = {
            f"{name[1]}-{number:05}-of-{name[2]}.safetensors"
            for name in numbered
            for number in range(1, int(name[2]) + 1)
        }
        if len(needed) <= len(present):  # Some are numbered from zero.
            return None
    return min((name for name in needed if not (folder / name).is_file()), default=None)


def _indexed_shards(folder: Path) -> set[str]:
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        return set(map(str, index["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def list_tensors(file: Path) -> list[TensorInfo]:
    """Reads the header of a safetensors file.

    Raises `OSError`, or `ValueError` if the file has another format, has a damaged header or is truncated.
    """
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if not 0 < length <= min(_MAX_HEADER_BYTES, size):
            raise ValueError(f"{file.name} is not a safetensors file")
        header = stream.read(length)
    try:
        entries = json.loads(header).items()
        tensors = [
            _tensor(name, entry, file, 8 + length) for name, entry in entries if name != "__metadata__"
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"the header of {file.name} cannot be read ({error})") from error
    if any(tensor.stop > size for tensor in tensors):
        raise ValueError(f"{file.name} is cut short, at {size:,} bytes")
    return tensors


def _tensor(name: str, entry: dict[str, Any], file: Path, data_start: int) -> TensorInfo:
    dtype, shape = str(entry["dtype"]), tuple(map(int, entry["shape"]))
    start, stop = map(int, entry["data_offsets"])
    width = re.search(r"\d+", dtype)  # Every type but BOOL names its bits.
    if start < 0 or 8 * (stop - start) != math.prod(shape) * (int(width[0]) if width else 8):
        raise ValueError(f"the bytes of {name} do not fit its shape")
    return TensorInfo(name, dtype, shape, file, data_start + start, data_start + stop)


class _ChecksumEntry(NamedTuple):
    size: int
    checksum: int
    read_at_mtime_ns: int
    was_intact: bool


class Checksums:
    """A checksum of each file in a folder, stored at `path`, to detect later damage.

    It guards against accidents, not forgery, so it uses CRC-32. That is several times faster than SHA-256,
    and detects every single flipped bit.
    """

    def __init__(self, folder: Path, path: Path) -> None:
        self._folder, self._path = folder, path
        entries = _read_entries(path)
        self.exists = entries is not None
        self._entries = entries or {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def add(self, names: Iterable[str]) -> None:
        """Records the current content of these files as correct. Raises `OSError`."""
        for name in names:
            status = (self._folder / name).stat()
            self._entries[name] = _ChecksumEntry(
                status.st_size, _checksum(self._folder / name), status.st_mtime_ns, True
            )
        self._write()

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self._entries.pop(name, None)
        self._write()

    def find_damage(self, *, is_thorough: bool = False) -> dict[str, str]:
        """Returns what is wrong with each damaged file.

        A large file is read only if its modification time has changed, or with `is_thorough`. The result is
        stored for later checks.
        """
        before = dict(self._entries)
        found = {name: damage for name in before if (damage := self._check_file(name, is_thorough))}
        if self._entries != before:
            try:
                self._write()
            except OSError as error:
                log.warning("The files in %s will be read again at each start: %s", self._folder, error)
        return found

    def _check_file(self, name: str, is_thorough: bool) -> str | None:
        entry, file = self._entries[name], self._folder / name
        try:
            status = file.stat()
            if status.st_size != entry.size:
                return f"{name} has {status.st_size:,} bytes, and should have {entry.size:,}"
            if is_thorough or entry.size <= SMALL_BYTES or status.st_mtime_ns != entry.read_at_mtime_ns:
                is_intact = _checksum(file) == entry.checksum
                self._entries[name] = entry._replace(
                    read_at_mtime_ns=status.st_mtime_ns, was_intact=is_intact
                )
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        return None if self._entries[name].was_intact else f"{name} does not match its checksum"

    def _write(self) -> None:
        body = json.dumps(self._entries).encode()
        with atomic_write(self._path, sync=False) as draft:
            draft.write_bytes(b"%08x %s" % (zlib.crc32(body), body))


def _read_entries(path: Path) -> dict[str, _ChecksumEntry] | None:
    """Reads stored checksums. They have a checksum too, so damage to them is not blamed on the files."""
    try:
        checksum, _, body = path.read_bytes().partition(b" ")
        if int(checksum, 16) != zlib.crc32(body):
            raise ValueError("it is damaged")
    except (OSError, ValueError) as error:
        log.debug("No checksums in %s: %s", path, error)
        return None
    return {name: _ChecksumEntry(*entry) for name, entry in json.loads(body).items()}


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def download_checksums(snapshot: Path) -> Checksums:
    """Returns a download's checksums. They are stored with it, so they are shared and removed with it."""
    return Checksums(snapshot, snapshot.parents[1] / f"gatepost-{snapshot.name}.seal")


def check_download(snapshot: Path, *, is_thorough: bool = False) -> dict[str, str]:
    """Returns what is wrong with each damaged file of a download.

    Files that another program downloaded have no checksum yet. They get one if they pass the other checks.
    """
    checksums = download_checksums(snapshot)
    damaged = checksums.find_damage(is_thorough=is_thorough)
    names = (file.name for file in sorted(snapshot.glob("[!.]*")) if file.is_file())
    unchecked = [name for name in names if is_needed(name) and name not in checksums]
    if not unchecked:
        return damaged
    can_record = os.access(snapshot.parents[1], os.W_OK)  # If not, every start would read every byte.
    is_thorough = is_thorough or can_record
    for name in unchecked:
        file = snapshot / name
        if damage := _check_format(file, is_thorough) or (is_thorough and _check_blob_hash(file)):
            damaged[name] = damage
    if can_record:
        try:
            checksums.add(name for name in unchecked if name not in damaged)
        except OSError as error:
            log.warning("The files in %s will be read again at each start: %s", snapshot, error)
    return damaged


def check_local_folder(folder: Path, *, is_thorough: bool = False) -> dict[str, str]:
    """Returns what is wrong with each malformed file. The owner may edit these, so they have no checksums."""
    files = [*(folder / f"{name}.json" for name in (*_LOADED_JSON, "tokenizer")), *list_shards(folder)]
    return {
        file.name: damage for file in files if file.exists() and (damage := _check_format(file, is_thorough))
    }


def _check_format(file: Path, is_thorough: bool) -> str | None:
    try:
        if file.suffix == ".safetensors":
            list_tensors(file)
        elif file.name == "model.safetensors.index.json":  # mlx-vlm ignores an index that it cannot read.
            return None
        elif file.suffix == ".json" and (is_thorough or file.stat().st_size <= SMALL_BYTES):
            json.loads(file.read_bytes())
    except OSError as error:
        return f"{file.name} cannot be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        return f"{file.name} is not valid JSON ({error})" if file.suffix == ".json" else str(error)
    return None


def _check_blob_hash(file: Path) -> str | None:
    """Checks a file that huggingface_hub has linked to a blob, whose name is its SHA-256."""
    if not (file.is_symlink() and re.fullmatch("[0-9a-f]{64}", expected := file.readlink().name)):
        return None
    try:
        found = sha256_of(file)
    except OSError as error:
        return f"{file.name} cannot be read ({error.strerror})"
    return None if found == expected else f"{file.name} does not match its checksum"
