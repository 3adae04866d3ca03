"""Reads the files of a model, and finds those that are missing or damaged."""

import hashlib
import json
import logging
import math
import os
import re
import uuid
import zlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

NEEDED_PATTERNS = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
# These hold the same weights again, for other runtimes.
IGNORED_PATTERNS = ["*/*", "consolidated*"]

_MAX_HEADER_BYTES = 100 * 10**6  # The format's own limit.
_NUMBERED_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})\.safetensors")

SMALL_BYTES = 4 * 10**6
"""A file up to this size takes milliseconds, so it is read at every check."""

_CHUNK_BYTES = 2**20

_LOADED_JSON = ("config", "generation_config", "preprocessor_config", "processor_config", "tokenizer_config")


def is_needed(file: str) -> bool:
    wanted, unwanted = (
        any(fnmatchcase(file, each) for each in kind) for kind in (NEEDED_PATTERNS, IGNORED_PATTERNS)
    )
    return wanted and not unwanted


# MERGED
# Where each tensor of a checkpoint lies, from the headers of its safetensors files. No weight is read.


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    start: int
    stop: int


def list_shards(folder: Path) -> list[Path]:
    """Those that mlx-vlm would load: the index's, or else all but what macOS leaves on a foreign disk."""
    present = sorted(
        each for each in folder.glob("[!.]*.safetensors") if each.name != "consolidated.safetensors"
    )
    indexed = _indexed_shards(folder)
    return [each for each in present if each.name in indexed] or present


def missing_shard(folder: Path) -> str | None:
    """The name of a shard that the model needs and the folder lacks.

    A converted model often keeps the index of its original. mlx-vlm ignores an index that it cannot read or
    that names no file that is there, so then the shards' own numbers tell how many there should be.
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
    """Raises `OSError`, or `ValueError` for a file of another kind, a damaged header or a file cut short."""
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


# MERGED
# Remembers a checksum of each file in a folder, to tell later which have changed.
#
# It guards against accidents and not against forgery, so it uses CRC-32, which is several times quicker than
# SHA-256 and misses no flipped bit.


class _Entry(NamedTuple):
    size: int
    checksum: int
    read_at_mtime_ns: int
    was_sound: bool


class Checksums:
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

    def find_damage(self, *, is_thorough: bool = False) -> dict[str, str]:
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


# MERGED
# Finds the damaged files of a model. A download has checksums; an owner's folder has only its form.


def download_checksums(snapshot: Path) -> Checksums:
    """It lies with the download, so that it is shared and removed with it."""
    return Checksums(snapshot, snapshot.parents[1] / f"gatepost-{snapshot.name}.seal")


def check_download(snapshot: Path, *, is_thorough: bool = False) -> dict[str, str]:
    """What is wrong with each damaged file. Those that another program downloaded are sealed if sound."""
    sealed = download_checksums(snapshot)
    faults = sealed.find_damage(is_thorough=is_thorough)
    names = (file.name for file in sorted(snapshot.glob("[!.]*")) if file.is_file())
    unsealed = [name for name in names if is_needed(name) and name not in sealed]
    if not unsealed:
        return faults
    can_seal = os.access(snapshot.parents[1], os.W_OK)  # If not, every start would read them all.
    is_thorough = is_thorough or can_seal
    for name in unsealed:
        file = snapshot / name
        if fault := _check_format(file, is_thorough) or (is_thorough and _check_blob_hash(file)):
            faults[name] = fault
    if can_seal:
        try:
            sealed.add(name for name in unsealed if name not in faults)
        except OSError as error:
            log.warning("The files in %s will be read again at each start: %s", snapshot, error)
    return faults


def check_local_folder(folder: Path, *, is_thorough: bool = False) -> dict[str, str]:
    """The owner may change these files at will, so a change is no fault."""
    files = [*(folder / f"{name}.json" for name in (*_LOADED_JSON, "tokenizer")), *list_shards(folder)]
    return {
        file.name: fault for file in files if file.exists() and (fault := _check_format(file, is_thorough))
    }


def _check_format(file: Path, is_thorough: bool) -> str | None:
    try:
        if file.suffix == ".safetensors":
            list_tensors(file)
        elif file.name == "model.safetensors.index.json":  # mlx-vlm does without one that it cannot read.
            return None
        elif file.suffix == ".json" and (is_thorough or file.stat().st_size <= SMALL_BYTES):
            json.loads(file.read_bytes())
    except OSError as error:
        return f"{file.name} cannot be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        return f"{file.name} is not valid JSON ({error})" if file.suffix == ".json" else str(error)
    return None


def _check_blob_hash(file: Path) -> str | None:
    """The hub's own client links each large file to a blob that is named by its SHA-256."""
    if not (file.is_symlink() and re.fullmatch("[0-9a-f]{64}", promised := file.readlink().name)):
        return None
    try:
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        return f"{file.name} cannot be read ({error.strerror})"
    return None if found == promised else f"{file.name} does not match its checksum"
