"""Renames and merges cameras so that a kill at any moment loses nothing.

The rename is first written to `cameras.json`, which the recorder follows. The store notes which renames it
has applied, so the next writer finishes one that was cut short, or that a restored database lacks.
"""

import json
import logging
import threading

from sqlmodel import Session, col, select

from agent.access.keys import unpair
from agent.alerts.preferences import change_preferences, read_preferences
from agent.errors import BadInput, NotFound, StoreError
from agent.footage.cache import ClipCache
from agent.footage.cutting import privacy_of
from agent.site import Site
from agent.store.camera_moves import move_camera
from agent.store.cameras import camera_names, find_camera
from agent.store.notes import read_note, write_note
from agent.store.pairing import Pairing, check_pairing
from agent.store.sidecars import SIDECAR_NAME, write_sidecar
from agent.store.tables import EventRow
from camera.live.errors import RosterError
from camera.names import camera_key, fold

log = logging.getLogger(__name__)

EVENTS_AT_ONCE = 25
"""Sidecars rewritten in one transaction. Each is synced to the disk, and live events wait meanwhile."""
_APPLIED, _IN_SIDECARS = "renames_applied", "renames_in_sidecars"


class CameraRenamer:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._one_at_a_time = threading.Lock()

    def rename(self, camera: str, new: str, *, merge: bool) -> str:
        """Returns the camera's name from now on. A merged camera takes the spelling of its target."""
        site = self._site
        with self._one_at_a_time:
            self._catch_up()
            with site.database.write() as session:
                names = known_names(site, session)
                source, target = find_name(names, camera), names.get(camera_key(new))
                if source is None:
                    # The same command may be run again, as after a kill.
                    if target is None or site.roster.history().current_name(camera) != target:
                        raise unknown_camera(site, names, camera)
                    source = new = target
                else:
                    new = _checked_target(source, new, target, merge)
                if fold(source) != fold(new):
                    # A target that is set up keeps its own phone. Any other has at most a stale pairing.
                    unpair(session, source if site.config(new) else new)
            if source != new:
                with site.database.write() as session:
                    masks = (*privacy_of(site, session, new), *privacy_of(site, session, source))
                    site.roster.rename(source, new, masks, site.clock().timestamp())
                    self._apply_to_store(session)
                # Once the old name is another camera's, these would be checked against the wrong masks.
                ClipCache(site.media).remove_if(lambda origin: fold(origin.camera) == fold(source))
                self._catch_up()
        return new

    def finish(self) -> None:
        """Applies the renames that the store or the sidecars lack."""
        try:
            with self._one_at_a_time:
                self._catch_up()
        except (StoreError, RosterError) as error:
            # The disk may be full, and only a `serve` that starts can make room.
            log.warning("A camera's rename is not finished, and is tried again at the next start: %s", error)

    def _catch_up(self) -> None:
        if not (renames := self._site.roster.history().renames):
            return
        with self._site.database.read() as session:
            done = set(_read_ids(session, _APPLIED)) & set(_read_ids(session, _IN_SIDECARS))
        if any(rename.id not in done for rename in renames):
            with self._site.database.write() as session:
                self._apply_to_store(session)
            self._site.roster.forget_former_masks()
            self._rewrite_sidecars()

    def _apply_to_store(self, session: Session) -> None:
        applied = _read_ids(session, _APPLIED)
        for rename in self._site.roster.history().renames:
            if rename.id not in applied:
                move_camera(session, rename.old, rename.new)
                _rename_neighbours(session, rename.old, rename.new)
                applied.append(rename.id)
                write_note(session, _APPLIED, json.dumps(applied))
                log.info("Camera %s is now %s", rename.old, rename.new)

    def _rewrite_sidecars(self) -> None:
        """While the media folder's disk is away, they wait for the next start."""
        site, history = self._site, self._site.roster.history()
        with site.database.read() as session:
            done = _read_ids(session, _IN_SIDECARS)
            due = [rename for rename in history.renames if rename.id not in done]
            if not due or check_pairing(session, site.media) is Pairing.MISSING:
                return
            later = history.renames[history.renames.index(due[0]) :]
            cameras = filter(None, (find_camera(session, rename.new) for rename in later))
            names = {camera.id: camera.name for camera in cameras}
            columns = select(EventRow.id, EventRow.camera_id, EventRow.folder)
            events = session.exec(columns.where(col(EventRow.camera_id).in_(names))).all()
        stale = {
            event_id: (folder, names[camera_id])
            for event_id, camera_id, folder in events
            if folder and self._is_stale(folder, names[camera_id])
        }
        ids = list(stale)
        for first in range(0, len(ids), EVENTS_AT_ONCE):
            with site.database.write() as session:
                batch = select(EventRow).where(col(EventRow.id).in_(ids[first : first + EVENTS_AT_ONCE]))
                for event in session.exec(batch).all():
                    write_sidecar(session, site.media, event)
        # A full disk fails a sidecar with only a warning, and then the next start tries again.
        if not any(self._is_stale(folder, name) for folder, name in stale.values()):
            with site.database.write() as session:
                write_note(session, _IN_SIDECARS, json.dumps([*done, *(rename.id for rename in due)]))

    def _is_stale(self, folder: str, name: str) -> bool:
        path = self._site.media.path(folder) / SIDECAR_NAME
        try:
            return bool(json.loads(path.read_bytes())["camera"] != name)
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.debug("%s is missing or damaged: %s", path, error)
            return path.parent.is_dir()


def known_names(site: Site, session: Session) -> dict[str, str]:
    """Returns the name of every camera, set up or only stored, by key."""
    stored = {camera_key(name): name for name in camera_names(session).values()}
    return stored | {key: config.name for key, config in site.configs().items()}


def find_name(names: dict[str, str], camera: str) -> str | None:
    """Looks a camera up by its key or its name."""
    return names.get(camera) or names.get(camera_key(camera))


def unknown_camera(site: Site, names: dict[str, str], camera: str) -> NotFound:
    history = site.roster.history()
    for rename in reversed(history.renames):
        if camera_key(rename.old) in (camera, camera_key(camera)):
            return NotFound(f"the camera {rename.old} is now named {history.current_name(rename.old)}")
    others = f"; there are: {', '.join(names.values())}" if names else ""
    return NotFound(f"no camera is named {camera}{others}")


def _checked_target(source: str, new: str, target: str | None, merge: bool) -> str:
    is_other = target is not None and target != source
    if is_other and not merge:
        raise BadInput(
            f"there is already a camera named {target}. Choose another name, or merge {source} into it "
            "(on the command line, add --merge), which cannot be undone"
        )
    if merge and not is_other:
        raise BadInput(f"there is no other camera named {new} to merge {source} into")
    return target if target and is_other else new


def _rename_neighbours(session: Session, old: str, new: str) -> None:
    before = read_preferences(session).neighbours
    pairs = [[new if fold(name) == fold(old) else name for name in pair] for pair in before]
    distinct = {frozenset(map(fold, pair)): tuple(pair) for pair in pairs}
    if (after := tuple(pair for names, pair in distinct.items() if len(names) == 2)) != before:
        change_preferences(session, neighbours=after)


def _read_ids(session: Session, note: str) -> list[str]:
    return list(json.loads(read_note(session, note) or "[]"))
