"""What an import tells its caller, read back from the store."""

from collections.abc import Iterator, Sequence
from datetime import tzinfo
from pathlib import Path
from typing import cast

from sqlmodel import Session, col

from agent.jobs.queue import backlog
from agent.limits import storable
from agent.results import Analysis, Event, Recording, StartSource
from agent.store.events import newest_events
from agent.store.tables import CameraRow, EventRow, JobKind, RecordingRow

_OWED = {
    JobKind.EMBED: "cannot be found by picture yet",
    JobKind.DESCRIBE: "could not be described by the model yet",
}


def report_analysis(
    session: Session,
    recording_id: int,
    zone: tzinfo,
    file: Path,
    kinds: Sequence[JobKind],
    *,
    notice: str | None,
    already_analysed: bool,
) -> Analysis:
    row = session.get_one(RecordingRow, recording_id)
    events = newest_events(session, zone, col(EventRow.recording_id) == row.id)[::-1]
    recording = Recording(
        file=storable(str(file)),
        camera=session.get_one(CameraRow, row.camera_id).name,
        start=row.start_at.astimezone(zone),
        seconds=(row.end_at - row.start_at).total_seconds(),
        width=row.width,
        height=row.height,
        warnings=[*row.warnings, *([notice] if notice else []), *_shortfalls(session, row.id, events, kinds)],
        start_source=cast(StartSource, row.start_source),
        already_analysed=already_analysed,
    )
    return Analysis(recording=recording, events=events)


def _shortfalls(
    session: Session, recording_id: int, events: Sequence[Event], kinds: Sequence[JobKind]
) -> Iterator[str]:
    if num_clipless := sum(event.clip is None for event in events):
        yield f"no clip could be cut for {num_clipless} of {len(events)} events"
    for kind in kinds:
        owed = backlog(session, [kind], recording_id)
        if num_owed := owed.pending + owed.failed:
            yield (
                f"{num_owed} of {len(events)} events {_OWED[kind]} ({owed.last_error}); "
                "`gatepost serve`, or analysing the file again, will try again"
            )
