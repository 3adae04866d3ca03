"""Notes all that was ever seen stored, and looks for it again at the end."""

import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from PIL import Image

from benchmarks.harness import Installation
from benchmarks.soak.faults import Fault
from camera.recording.segments import Segment, SegmentError, is_being_written, read_segment, segment_paths

MAX_GAP_S = 1.0
KEPT = {
    "events": "SELECT id FROM events",
    "alerts": "SELECT id FROM alerts",
    "descriptions": "SELECT id, description FROM events WHERE described_by = 'model'",
    "pictures": "SELECT file FROM pictures JOIN events ON events.id = event_id WHERE NOT is_ongoing",
    "embeddings": "SELECT picture_id FROM embeddings",
    "events' segments": "SELECT file FROM segments WHERE worth = 'event'",
}


class StoredDataCheck:
    def __init__(self, site: Installation, faults: list[Fault]) -> None:
        self._site, self._faults = site, faults
        self._seen: dict[str, set[tuple]] = {name: set() for name in KEPT}
        self._segments: dict[Path, Segment] = {}
        self._gone_s: dict[Path, float] = {}

    def note(self) -> None:
        for name, query in KEPT.items():
            self._seen[name] |= self._read(query)
        present = set(segment_paths(self._site.data))
        self._gone_s = dict.fromkeys(self._segments.keys() - present, time.time()) | self._gone_s
        for path in present - self._segments.keys():
            try:
                if not is_being_written(path):
                    self._segments[path] = read_segment(path)
            except SegmentError:
                continue  # It has no frame, or has just gone. Either way, `gaps` finds its time missing.

    def losses(self) -> list[str]:
        """Quiet footage may go while the disk is full, since retention then makes room."""
        self.note()
        lost = {name: self._seen[name] - self._read(query) for name, query in KEPT.items()}
        problems = [f"{len(rows)} {name} were lost" for name, rows in lost.items() if rows]
        problems += [f"no {name} were stored" for name, rows in self._seen.items() if not rows]
        media = self._site.data / "media"
        for (file,) in self._seen["pictures"]:
            with Image.open(media / file) as image:
                image.load()
        for (file,) in self._seen["events' segments"]:
            if read_segment(media / file) != self._segments[media / file]:
                problems.append(f"{file} has changed")
        for path, at_s in self._gone_s.items():
            if not any(fault.kind == "full disk" and fault.covers(at_s, at_s) for fault in self._faults):
                problems.append(f"{path.name} went while there was room")
        if self._read("PRAGMA integrity_check") != {("ok",)} or self._read("PRAGMA foreign_key_check"):
            problems.append("the database is damaged")
        if failed := self._site.agent.backlog().failed:
            problems.append(f"{failed} jobs were given up")
        return problems

    def gaps(self, cameras: list[str], start_s: float, end_s: float) -> list[str]:
        """Lists gaps that no camera drop or full disk explains, or that the store does not record."""
        problems = []
        for camera in cameras:
            spans = sorted((s.start_s, s.end_s) for s in self._segments.values() if s.camera_name == camera)
            gaps = self._site.agent.gaps(camera=camera)
            excuses = [each for each in self._faults if each.camera == camera or each.kind == "full disk"]
            until_s = start_s
            for first_s, last_s in [*spans, (end_s, end_s)]:
                if first_s - until_s > MAX_GAP_S and until_s < end_s:
                    middle = datetime.fromtimestamp((until_s + first_s) / 2, UTC)
                    hole = f"{camera} lacks {first_s - until_s:.1f} s around {middle:%H:%M:%S}"
                    if not any(each.covers(until_s, first_s) for each in excuses):
                        problems.append(f"{hole} for no reason")
                    elif not any(gap.start <= middle <= gap.end for gap in gaps):
                        problems.append(f"{hole}, and no gap says so")
                until_s = max(until_s, last_s)
        return problems

    def rows(self) -> dict[str, str]:
        return {
            "stored": ", ".join(f"{len(rows)} {name}" for name, rows in self._seen.items()),
            "segments": f"{len(self._segments)}, of which retention removed {len(self._gone_s)} quiet ones",
            "backlog": f"{self._site.agent.backlog().pending} jobs at the end",
        }

    def _read(self, query: str) -> set[tuple]:
        with closing(
            sqlite3.connect(f"{(self._site.data / 'gatepost.db').as_uri()}?mode=ro", uri=True)
        ) as store:
            return set(store.execute(query))
