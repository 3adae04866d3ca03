"""Renames a camera in the store, or merges it into another, with everything that refers to it."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Column
from sqlmodel import Session, col, delete, select, update

from agent.spans import Span, uncovered
from agent.store.access_tables import KeyRow
from agent.store.alert_tables import AlertRow, RuleRow, ScheduleRow
from agent.store.cameras import find_camera
from agent.store.health import BLIND, GONE, clearly_watched, live_cameras, spans_in
from agent.store.tables import EPOCH, CameraRow, FolderFileRow, Row, SpanRow, TurnRow
from camera.names import fold

_ALL_TIME = Span(EPOCH, datetime(3000, 1, 1, tzinfo=UTC))
_OUTAGES = [state for state in BLIND if state not in GONE]


def move_camera(session: Session, old: str, new: str) -> None:
    """Gives `new` all that is stored under `old`. Running it again changes nothing."""
    _rename_mentions(session, old, new)
    _move_pairing(session, old, new)
    source, target = find_camera(session, old), find_camera(session, new)
    if source is None:
        return
    for alert in session.exec(select(AlertRow).where(AlertRow.camera_id == source.id)):
        if alert.title.startswith((f"{source.name}:", f"{source.name} ")):
            alert.title = new + alert.title.removeprefix(source.name)
    if target is not None and target is not source:
        _merge(session, source, target)
    kept = target or source
    kept.name, kept.folded_name = new, fold(new)
    session.flush()


def _merge(session: Session, source: CameraRow, target: CameraRow) -> None:
    watched = {
        camera.id: clearly_watched(_ALL_TIME, spans_in(session, camera.id, _ALL_TIME))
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
    for column in _references():
        session.exec(update(column.table).where(column == source.id).values({column: target.id}))
    session.delete(source)
    session.flush()
    session.expire_all()


def _references() -> Iterator[Column[Any]]:
    """Yields every column that holds a camera's id, so that a new table cannot be forgotten."""
    for table in Row.metadata.sorted_tables:
        yield from (key.parent for key in table.foreign_keys if key.target_fullname == "cameras.id")


def _trim_outages(session: Session, camera_id: int, watched: list[Span]) -> None:
    """Takes out of one camera's outages the time that the other watched, which an outage would overrule."""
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
    for key in session.exec(select(KeyRow).where(KeyRow.kind == "phone")):
        if fold(key.name) == fold(old):
            key.name = new


def _rename_mentions(session: Session, old: str, new: str) -> None:
    """Changes the name in rules, schedules and what conversations remember. The owner's own words stay."""

    def renamed(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: renamed(each, name) for name, each in value.items()}
        if isinstance(value, list):
            items = [renamed(each, key) for each in value]
            return list(dict.fromkeys(items)) if key == "cameras" else items
        is_name = isinstance(value, str) and key in ("camera", "cameras") and fold(value) == fold(old)
        return new if is_name else value

    for rule in session.exec(select(RuleRow)).all():
        rule.spec = renamed(rule.spec)
    for schedule in session.exec(select(ScheduleRow)).all():
        schedule.spec = renamed(schedule.spec)
    for turn in session.exec(select(TurnRow)).all():
        if turn.memory and (changed := renamed(memory := json.loads(turn.memory))) != memory:
            turn.memory = json.dumps(changed)
