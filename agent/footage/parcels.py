"""Exports that wait in the cache to be downloaded."""

import unicodedata
import uuid
import zipfile
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from agent.errors import BadInput, NotFound
from agent.footage.cache import ClipCache, Origin
from agent.footage.library import Library
from agent.limits import checked_span
from agent.results import Export, Result
from agent.site import Site

MOST_EVENTS = 50
LONGEST = timedelta(hours=1)

Write = Callable[[Path], Export]


class Parcel(Result):
    id: str
    name: str
    """For the file."""
    exports: list[Export]


class Parcels:
    """One video comes as it is. With `records`, or with several, it is a ZIP that has each one's record."""

    def __init__(self, site: Site, library: Library) -> None:
        self._site, self._library, self._cache = site, library, ClipCache(site.media)

    def of_events(self, ids: Sequence[int], *, records: bool) -> Parcel:
        if not 0 < len(ids) <= MOST_EVENTS:
            raise BadInput(f"from 1 to {MOST_EVENTS} events can be exported at once")
        writes = [partial(self._library.export_event, key, overwrite=True) for key in dict.fromkeys(ids)]
        return self._pack(writes, [self._library.origin_of_event(key) for key in dict.fromkeys(ids)], records)

    def of_span(self, camera: str, start: datetime, end: datetime, *, records: bool) -> Parcel:
        span = checked_span(start, end, self._site.zone)
        if span.end - span.start > LONGEST:
            raise BadInput("at most an hour can be downloaded at once; `gatepost export` takes longer spans")
        write = partial(self._library.export, camera, span, overwrite=True)
        return self._pack([write], [self._library.origin_of_span(camera, span)], records)

    def path(self, parcel_id: str) -> Path:
        """Raises `NotFound` once one of its events is deleted, or its camera's privacy masks change."""
        path = self._cache.path(("parcel", parcel_id), ".zip" if parcel_id.endswith(".zip") else ".mp4")
        origins = self._cache.origins(path)
        if origins is None or not path.exists() or not all(map(self._library.is_current, origins)):
            self._cache.remove(path)
            raise NotFound("that export is no longer kept: make it again")
        return self._cache.touch(path)

    def _pack(self, writes: Sequence[Write], origins: Sequence[Origin], records: bool) -> Parcel:
        suffix, exports = ".zip" if records or writes[1:] else ".mp4", list[Export]()

        def make(target: Path) -> None:
            exports.extend([_written(writes[0], target)] if suffix == ".mp4" else _zipped(writes, target))

        self._cache.get(("parcel", key := uuid.uuid4().hex + suffix), suffix, make, origins)
        name = f"{len(exports)} events" if exports[1:] else exports[0].file.removesuffix(".mp4")
        return Parcel(id=key, name=name + suffix, exports=exports)


def _zipped(writes: Sequence[Write], target: Path) -> list[Export]:
    exports, video = [], target.with_suffix(".mp4")
    with zipfile.ZipFile(target, "w") as archive:
        for write in writes:
            exports.append(export := _written(write, video))
            archive.write(video, export.file)
            archive.writestr(export.record_file, export.model_dump_json(indent=2) + "\n")
    return exports


def _written(write: Write, target: Path) -> Export:
    """The record names the file as its reader gets it, and says nothing of this machine."""
    export = write(target)
    Path(export.record_file).unlink(missing_ok=True)
    camera = _for_any_disk(export.camera)[:50] or "camera"
    name = (
        f"{camera} {export.start:%Y-%m-%d %H.%M.%S}{f' event {export.event_id}' * bool(export.event_id)}.mp4"
    )
    return export.model_copy(update={"file": name, "record_file": f"{name}.json"})


def _for_any_disk(name: str) -> str:
    """Its letters and digits, with their accents and vowel signs."""
    composed = unicodedata.normalize("NFC", name).replace("\N{VARIATION SELECTOR-16}", "")
    kept = (each if each in "-_" or unicodedata.category(each)[0] in "LMN" else " " for each in composed)
    return " ".join("".join(kept).split())
