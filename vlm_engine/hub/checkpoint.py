"""A model's files on disk, and what is derived from them once and kept in the cache."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from vlm_engine.hub.builds import build_once
from vlm_engine.hub.fetching import own_folder

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """As it was asked for: a hub id, or a folder."""
    folder: Path

    def stamps(self) -> list[tuple[str, int, int]]:
        """They change when the model does."""
        files = sorted([*self.folder.glob("*.safetensors"), self.folder / "config.json"])
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def label(self, kind: str) -> str:
        """The same for each revision of a model, so that a new build replaces the old."""
        origin = str(own_folder(self.name) or self.name)
        digest = hashlib.sha256(origin.encode(errors="surrogateescape")).hexdigest()
        return f"{kind}-{Path(origin).name}-{digest[:8]}"

    def derive(self, kind: str, key: object, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
        """Reads what `build` once made. `key` is JSON for all else that it depends on."""

        def built() -> Path:
            return build_once(self.label(kind), build, json.dumps([key, self.stamps()]), source=self.folder)

        folder = built()
        try:
            return read(folder)
        except (OSError, ValueError, RuntimeError) as error:  # Damage that left a file's size and time alone.
            log.warning("Rebuilding the damaged weights in %s: %s", folder, error)
            shutil.rmtree(folder, ignore_errors=True)
            return read(built())
