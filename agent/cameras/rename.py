"""Renames and merges cameras, so that a kill at any moment loses nothing.

A rename is first written to `cameras.json`, which the recorder follows. The database records which renames it
has applied, so the next writer finishes one that was interrupted, or that a restored database lacks.
"""

import json
import logging
import threading
from datetime import UTC, datetime
from typing import Any

from sqlmodel import Session, col, delete, select, update

from agent.auth.service import unpair_phone
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleRow, ScheduleRow
from agent.db.cameras import (
    REMOVED_STATES,
    UNWATCHED_STATES,
    camera_id_columns,
    camera_names,
    find_camera,
    live_cameras,
    rename_in_title,
    spans_in,
    watched_spans,
)
from agent.db.database import read_meta, write_meta
from agent.db.events import SIDECAR_NAME, write_sidecar
from agent.db.media_marker import MediaState, check_media
from agent.db.tables import EPOCH, CameraRow, EventRow, FolderFileRow, SpanRow, TokenRow, TurnRow
from agent.errors import BadInput, NotFound, StoreError
from agent.media.cache import ClipCache
from agent.media.clips import privacy_masks
from agent.notifications.outbox import change_preferences, read_preferences
from agent.times import Span, uncovered
from camera.errors import CameraConfigError
from camera.names import camera_key, fold

log = logging.getLogger(__name__)

BATCH_EVENTS = 25
"""The sidecars rewritten in one transaction. Each is synced to the disk, and live events wait meanwhile."""
_APPLIED, _IN_SIDECARS = "renames_applied", "renames_in_sidecars"
_CAMERA_KEYS = ("camera", "cameras", "except_cameras")

_ALL_TIME = Span(EPOCH, datetime(3000, 1, 1, tzinfo=UTC))
_OUTAGES = [state for state in UNWATCHED_STATES if state not in REMOVED_STATES]


class CameraRenamer:
    """Applies renames to `cameras.json`, the database and the sidecars, one at a time."""

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx
        self._lock = threading.Lock()

    def rename(self, camera: str, new: str, *, merge: bool) -> str:
        """Renames or merges a camera, and returns its new name. A merge keeps the target's spelling."""
        ctx = self._ctx
        with self._lock:
            self._apply_pending()
            with ctx.database.write() as session:
                names = known_names(ctx, session)
                source, target = find_name(names, camera), names.get(camera_key(new))
                if source is None:
                    # The same command may be run again, as after a kill.
                    if target is None or ctx.registry.history().current_name(camera) != target:
                        raise unknown_camera(ctx, names, camera)
                    source = new = target
                else:
                    new = _validate_target(source, new, target, merge)
                if fold(source) != fold(new):
                    # A configured target keeps its own phone. Any other target has at most a stale pairing.
                    unpair_phone(session, source if ctx.camera_config(new) else new)
            if source != new:
                with ctx.database.write() as session:
                    masks = (*privacy_masks(ctx, session, new), *privacy_masks(ctx, session, source))
                    ctx.registry.rename(source, new, masks, ctx.clock().timestamp())
                    self._apply_to_database(session)
                # Once the old name is another camera's, these would be checked against the wrong masks.
                ClipCache(ctx.media).remove_if(lambda origin: fold(origin.camera) == fold(source))
                self._apply_pending()
        return new

    def finish(self) -> None:
        """Applies the renames that the database or the sidecars lack."""
        try:
            with self._lock:
                self._apply_pending()
        except (StoreError, CameraConfigError) as error:
            # The disk may be full, and `serve` has to start before retention can free space.
            log.warning("A camera's rename is not finished, and is tried again at the next start: %s", error)

    def _apply_pending(self) -> None:
        if not (renames := self._ctx.registry.history().renames):
            return
        with self._ctx.database.read() as session:
            done = set(_read_ids(session, _APPLIED)) & set(_read_ids(session, _IN_SIDECARS))
        if any(rename.id not in done for rename in renames):
            with self._ctx.database.write() as session:
                self._apply_to_database(session)
            self._ctx.registry.forget_former_masks()
            self._rewrite_sidecars()

    def _apply_to_database(self, session: Session) -> None:
        applied = _read_ids(session, _APPLIED)
        for rename in self._ctx.registry.history().renames:
            if rename.id not in applied:
                move_camera(session, rename.old, rename.new)
                _rename_neighbours(session, rename.old, rename.new)
                applied.append(rename.id)
                write_meta(session, _APPLIED, json.dumps(applied))
                log.info("Camera %s is now %s", rename.old, rename.new)

    def _rewrite_sidecars(self) -> None:
        """Writes the new names to the sidecars. If the media folder is missing, the next start does it."""
        ctx, history = self._ctx, self._ctx.registry.history()
        with ctx.database.read() as session:
            done = _read_ids(session, _IN_SIDECARS)
            due = [rename for rename in history.renames if rename.id not in done]
            if not due or check_media(session, ctx.media) is MediaState.MISSING:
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
        for first in range(0, len(ids), BATCH_EVENTS):
            with ctx.database.write() as session:
                batch = select(EventRow).where(col(EventRow.id).in_(ids[first : first + BATCH_EVENTS]))
                for event in session.exec(batch).all():
                    write_sidecar(session, ctx.media, event)
        # A full disk fails a sidecar with only a warning, and then the next start tries again.
        if not any(self._is_stale(folder, name) for folder, name in stale.values()):
            with ctx.database.write() as session:
                write_meta(session, _IN_SIDECARS, json.dumps([*done, *(rename.id for rename in due)]))

    def _is_stale(self, folder: str, name: str) -> bool:
        path = self._ctx.media.path(folder) / SIDECAR_NAME
        try:
            return bool(json.loads(path.read_bytes())["camera"] != name)
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.debug("%s is missing or damaged: %s", path, error)
            return path.parent.is_dir()


def known_names(ctx: AppContext, session: Session) -> dict[str, str]:
    """Returns the name of every camera, configured or only stored, by key."""
    stored = {camera_key(name): name for name in camera_names(session).values()}
    return stored | {key: config.name for key, config in ctx.camera_configs().items()}


def find_name(names: dict[str, str], camera: str) -> str | None:
    """Looks a camera up by its key or its name."""
    return names.get(camera) or names.get(camera_key(camera))


def unknown_camera(ctx: AppContext, names: dict[str, str], camera: str) -> NotFound:
    """Returns the error for an unknown camera, with its new name or the names that exist."""
    history = ctx.registry.history()
    for rename in reversed(history.renames):
        if camera_key(rename.old) in (camera, camera_key(camera)):
            return NotFound(f"the camera {rename.old} is now named {history.current_name(rename.old)}")
    others = f"; there are: {', '.join(names.values())}" if names else ""
    return NotFound(f"no camera is named {camera}{others}")


def _validate_target(source: str, new: str, target: str | None, merge: bool) -> str:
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


def _read_ids(session: Session, key: str) -> list[str]:
    return list(json.loads(read_meta(session, key) or "[]"))


def move_camera(session: Session, old: str, new: str) -> None:
    """Moves everything stored under `old` to `new`. Running it again changes nothing."""
    _rename_mentions(session, old, new)
    _move_pairing(session, old, new)
    source, target = find_camera(session, old), find_camera(session, new)
    if source is None:
        return
    for alert in session.exec(select(AlertRow).where(AlertRow.camera_id == source.id)):
        rename_in_title(alert, source.name, new)
    if target is not None and target is not source:
        _merge(session, source, target)
    kept = target or source
    kept.name, kept.folded_name = new, fold(new)
    session.flush()


def _merge(session: Session, source: CameraRow, target: CameraRow) -> None:
    watched = {
        camera.id: watched_spans(_ALL_TIME, spans_in(session, camera.id, _ALL_TIME))
        for camera in (source, target)
    }
    _trim_outages(session, source.id, watched[target.id])
    _trim_outages(session, target.id, watched[source.id])
    _keep_one_status(session, source.id, target.id)
    known_files = select(FolderFileRow.path).where(FolderFileRow.camera_id == target.id)
    session.exec(
        delete(FolderFileRow).where(
            col(FolderFileRow.camera_id) == source.id, col(FolderFileRow.path).in_(known_files)
        )
    )
    session.exec(update(AlertRow).where(col(AlertRow.camera_id) == source.id).values(is_open=False))
    session.flush()
    for column in camera_id_columns():
        session.exec(update(column.table).where(column == source.id).values({column: target.id}))
    session.delete(source)
    session.flush()
    session.expire_all()


def _trim_outages(session: Session, camera_id: int, watched: list[Span]) -> None:
    """Removes from one camera's outages the time that the other watched, as an outage takes precedence."""
    outages = select(SpanRow).where(SpanRow.camera_id == camera_id, col(SpanRow.state).in_(_OUTAGES))
    for row in session.exec(outages).all() if watched else ():
        span = Span(row.start_at, row.end_at)
        if (left := uncovered(span, watched)) != [span]:
            session.delete(row)
            session.add_all(
                SpanRow(camera_id=camera_id, state=row.state, start_at=part.start, end_at=part.end)
                for part in left
            )


def _keep_one_status(session: Session, source_id: int, target_id: int) -> None:
    """Keeps the status of the camera that is still in use, or the target's if both or neither are."""
    rows = live_cameras(session)
    source, target = rows.get(source_id), rows.get(target_id)
    if source and target:
        session.delete(target if target.removed_at and not source.removed_at else source)
    elif source and source.removed_at:
        session.delete(source)


def _move_pairing(session: Session, old: str, new: str) -> None:
    for token in session.exec(select(TokenRow).where(TokenRow.kind == "phone")):
        if fold(token.name) == fold(old):
            token.name = new


def _without_conflict(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops a filter's exceptions for its chosen cameras, if a merge has left it no camera."""
    if not (fields.get("cameras") and fields.get("except_cameras")):
        return fields
    chosen = set(map(fold, fields["cameras"]))
    if chosen - set(map(fold, fields["except_cameras"])):
        return fields
    return fields | {
        "except_cameras": [name for name in fields["except_cameras"] if fold(name) not in chosen]
    }


def _rename_mentions(session: Session, old: str, new: str) -> None:
    """Changes the name in rules, schedules and conversation state. The owner's own sentences stay."""

    def renamed(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return _without_conflict({name: renamed(each, name) for name, each in value.items()})
        if isinstance(value, list):
            items = [renamed(each, key) for each in value]
            return list(dict.fromkeys(items)) if key in _CAMERA_KEYS else items
        is_name = isinstance(value, str) and key in _CAMERA_KEYS and fold(value) == fold(old)
        return new if is_name else value

    def renamed_json(text: str | None) -> str | None:
        if text and (changed := renamed(value := json.loads(text))) != value:
            return json.dumps(changed)
        return text

    for rule in session.exec(select(RuleRow)).all():
        rule.spec, rule.memory = renamed(rule.spec), renamed(rule.memory)
    for schedule in session.exec(select(ScheduleRow)).all():
        schedule.spec, schedule.memory = renamed(schedule.spec), renamed(schedule.memory)
    for turn in session.exec(select(TurnRow)).all():
        turn.memory, turn.result = renamed_json(turn.memory), renamed_json(turn.result)
