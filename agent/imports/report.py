"""What an import tells its caller, read back from the store."""

from collections.abc import Iterator, Sequence
from datetime import tzinfo
from pathlib import Path
from typing import cast

from sqlmodel import Session

from agent.jobs.queue import backlog
from agent.limits import storable
from agent.results import START_NOTES, Analysis, Event, Recording, StartSource
from agent.store.events import newest_events
from agent.store.recordings import events_in, owners_of_events_in
from agent.store.tables import CameraRow, JobKind, RecordingRow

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
    events = newest_events(session, zone, events_in(session, row))[::-1]
    recording = Recording(
        file=storable(str(file)),
        camera=session.get_one(CameraRow, row.camera_id).name,
        start=row.start_at.astimezone(zone),
        seconds=(row.end_at - row.start_at).total_seconds(),
        width=row.width,
        height=row.height,
        warnings=[*row.warnings, *([notice] if notice else []), *_shortfalls(session, row, events, kinds)],
        start_source=cast(StartSource, row.start_source),
        already_analysed=already_analysed,
        start_note=START_NOTES.get(row.start_source),
    )
    return Analysis(recording=recording, events=events)


def _shortfalls(
    session: Session, row: RecordingRow, events: Sequence[Event], kinds: Sequence[JobKind]
) -> Iterator[str]:
    if num_clipless := sum(event.clip is None for event in events):
        yield f"no clip could be cut for {num_clipless} of {len(events)} events"
    for kind in kinds:
        owed = [backlog(session, [kind], owner) for owner in owners_of_events_in(session, row)]
        if num_owed := min(sum(each.pending + each.failed for each in owed), len(events)):
            cause = next((each.last_error for each in owed if each.last_error), None)
            yield (
                f"{num_owed} of {len(events)} events {_OWED[kind]} ({cause}); "
                "`gatepost serve`, or analysing the file again, will try again"
            )
