"""How the cameras and the disk are doing."""

from datetime import datetime

from sqlmodel import Session, col, select

from agent.coverage import Hole, all_footage, find_coverage
from agent.errors import BadInput
from agent.results import CameraStatus, Gap, Storage
from agent.retention.messages import as_line
from agent.retention.report import read_round
from agent.retention.usage import daily_bytes, free_bytes, used_bytes
from agent.site import Site
from agent.spans import Span
from agent.store.cameras import camera_names, find_camera, named_camera
from agent.store.health import STALE_AFTER, ever_live, live_cameras
from agent.store.pairing import check_pairing
from agent.store.tables import FolderFileRow, LiveCameraRow

MAX_FILES_NAMED = 3


def camera_status(site: Site) -> list[CameraStatus]:
    """From the last stored heartbeat, unless `serve` has a newer one that it cannot store."""
    unstored = {camera.name: camera for camera in site.unstored_status.read()}
    with site.database.read() as session:
        rows = live_cameras(session)
        names = [config.name for config in site.configs().values()]
        return [unstored.get(name) or _status(site, session, name, rows) for name in names]


def list_gaps(site: Site, camera: str | None, start: datetime | None, end: datetime | None) -> list[Gap]:
    """Of the named camera, or else of every one that has been live, from its first sign of life."""
    if start and end and end <= start:
        raise BadInput("the end must come after the start")
    now = site.clock()
    holes: list[Hole] = []
    with site.database.read() as session:
        names = camera_names(session)
        ids = [named_camera(session, camera).id] if camera else ever_live(session)
        for camera_id in ids:
            if life := all_footage(session, [camera_id], now):
                window = Span(max(start or life.start, life.start), min(end or life.end, life.end))
                if window.start < window.end:
                    holes += find_coverage(session, {camera_id: names[camera_id]}, window, now).holes
    return [hole.as_gap(site.zone) for hole in sorted(holes, key=lambda hole: hole.span)]


def storage(site: Site) -> Storage:
    with site.database.read() as session:
        problems = (problem for problem in read_round(session).problems if problem.level != "notice")
        faults = check_pairing(session, site.media).explain(site.media), *map(as_line, problems)
        return Storage(
            used_bytes=used_bytes(session),
            free_bytes=free_bytes(site.media),
            daily_bytes=daily_bytes(session, site.clock()),
            faults=[*filter(None, faults)],
        )


def _status(site: Site, session: Session, name: str, rows: dict[int, LiveCameraRow]) -> CameraStatus:
    camera_id = camera.id if (camera := find_camera(session, name)) else 0
    row = rows.get(camera_id) or LiveCameraRow(camera_id=camera_id, heard_at=site.clock())
    is_current = row.state != "down" and site.clock() - row.heard_at <= STALE_AFTER
    return CameraStatus(
        name=name,
        online=is_current and row.state != "offline",
        state=row.state if is_current else "down",  # type: ignore[arg-type]
        recording=is_current and row.is_recording,
        decoding=row.decoding if is_current else None,  # type: ignore[arg-type]
        last_seen=row.seen_at.astimezone(site.zone) if row.seen_at else None,
        faults=[*(row.faults if is_current else ()), *_refused_files(session, row.camera_id)],
    )


def _refused_files(session: Session, camera_id: int) -> list[str]:
    refused = select(FolderFileRow.fault).where(
        FolderFileRow.camera_id == camera_id, col(FolderFileRow.fault).is_not(None)
    )
    faults = [*filter(None, session.exec(refused.order_by(col(FolderFileRow.id).desc())))]
    num_more = len(faults) - MAX_FILES_NAMED
    return faults[:MAX_FILES_NAMED] + ([f"and {num_more:,} more files were refused"] if num_more > 0 else [])
