"""Reads the memory limits of this process's control groups, which the machine's own totals do not show."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

_NO_LIMIT = 2**60  # Version 1 writes "none" as a huge number.


@dataclass(frozen=True)
class Limit:
    limit_bytes: int
    spare_bytes: int


@dataclass(frozen=True)
class _Version:
    mount: str
    limits: tuple[str, ...]
    usage: str
    droppable: str


_V2 = _Version("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "inactive_file")
_V1 = _Version(
    "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"
)


def limits(root: Path = Path("/")) -> list[Limit]:
    """Of its own group and of each one above it, since any of them may be the tightest."""
    found = []
    for version, group in _groups(root):
        for each in (group, *group.parents):
            if limit := _read(root / version.mount / each, version):
                found.append(limit)
    return found


def _groups(root: Path) -> Iterator[tuple[_Version, Path]]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            yield _V1 if controllers else _V2, Path(path.lstrip("/"))


def _read(folder: Path, version: _Version) -> Limit | None:
    texts = (_text(folder / name) for name in version.limits)
    limit = min((int(text) for text in texts if text.isdecimal()), default=_NO_LIMIT)
    if limit >= _NO_LIMIT:
        return None
    counts = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
    used = int(_text(folder / version.usage) or 0) - int(counts.get(version.droppable, 0))
    return Limit(limit, max(0, limit - used))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError as error:  # Not Linux, or a group that a container cannot see.
        log.debug("Cannot read %s: %s", path, error)
        return ""
