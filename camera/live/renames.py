"""The history of camera renames, which says whose recordings lie in each folder.

A recording never moves: it stays in the folder of the name under which it was made.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from camera.names import camera_key


class Rename(BaseModel):
    """One camera got a new name, or was merged into the camera that had it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    old: str
    new: str
    reused_at_s: float | None = None
    """When `old` was next given to a camera, in Unix time. Later recordings under it are that camera's."""


@dataclass(frozen=True, slots=True)
class RecordingFolder:
    """The part of one folder of recordings that belongs to one camera."""

    key: str
    since_s: float
    until_s: float

    def holds(self, start_s: float) -> bool:
        return self.since_s <= start_s < self.until_s


@dataclass(frozen=True, slots=True)
class RenameHistory:
    renames: tuple[Rename, ...] = ()
    """Oldest first."""

    def current_name(self, name: str, at_s: float = math.inf) -> str:
        """Returns today's name of the camera that was called `name` at `at_s`, or that last was."""
        key = camera_key(name)
        for rename, owner in self._with_owners():
            if camera_key(rename.old) == key and (rename.reused_at_s is None or at_s < rename.reused_at_s):
                return owner
        return name

    def former_names(self, name: str) -> list[str]:
        """Returns the camera's earlier names, and those of the cameras that were merged into it."""
        key = camera_key(name)
        return [rename.old for rename, owner in self._with_owners() if camera_key(owner) == key]

    def folders(self, key: str) -> list[RecordingFolder]:
        """Returns every place that may hold recordings of the camera whose key is now `key`."""
        found, free_since_s = [], dict[str, float]()
        for rename, owner in self._with_owners():
            folder = camera_key(rename.old)
            since_s = free_since_s.get(folder, -math.inf)
            until_s = math.inf if rename.reused_at_s is None else rename.reused_at_s
            free_since_s[folder] = max(since_s, until_s)
            if camera_key(owner) == key:
                found.append(RecordingFolder(folder, since_s, until_s))
        return [RecordingFolder(key, free_since_s.get(key, -math.inf), math.inf), *found]

    def reusing(self, keys: Collection[str], at_s: float) -> "RenameHistory":
        """Returns the history in which the names with these keys are in use again from `at_s`."""
        return RenameHistory(
            tuple(
                rename.model_copy(update={"reused_at_s": at_s})
                if rename.reused_at_s is None and camera_key(rename.old) in keys
                else rename
                for rename in self.renames
            )
        )

    def _with_owners(self) -> Iterator[tuple[Rename, str]]:
        """Yields each rename with the name that its camera has now, oldest first."""
        later: dict[str, str] = {}
        owners = []
        for rename in reversed(self.renames):
            owners.append(later.get(camera_key(rename.new), rename.new))
            later[camera_key(rename.old)] = owners[-1]
        return zip(self.renames, reversed(owners), strict=True)
