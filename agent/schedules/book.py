"""The stored schedules, and their runs."""

from datetime import datetime, tzinfo

from pydantic import ValidationError
from sqlmodel import Session, col, select

from agent.alerts.results import Run, StoredSchedule
from agent.errors import BadInput, NotFound
from agent.schedules.schedule import Schedule
from agent.store.alert_tables import RunRow, ScheduleRow

MOST_SCHEDULES = 100


def add_schedule(session: Session, text: str, schedule: Schedule, now: datetime) -> int:
    rows = session.exec(select(ScheduleRow).order_by(col(ScheduleRow.id))).all()
    if same := [row for row in rows if row.is_enabled and Schedule.model_validate(row.spec) == schedule]:
        return same[0].id
    if len(rows) >= MOST_SCHEDULES:
        raise BadInput(f"there may be at most {MOST_SCHEDULES} schedules")
    session.add(row := ScheduleRow(text=text, spec=schedule.model_dump(mode="json"), done_until=now))
    session.flush()
    return row.id


def change_schedule(
    session: Session, key: int, now: datetime, enabled: bool | None, changes: dict[str, object]
) -> None:
    """It then counts from now, so that a change does not look like a missed run."""
    row = schedule_row(session, key)
    if "every_s" in changes and row.spec["job"] != "check":
        raise BadInput("only a standing check runs at an interval")
    if "at" in changes and row.spec["job"] == "check":
        raise BadInput("a standing check runs at an interval, and not at a time of day")
    try:
        row.spec = Schedule.model_validate(row.spec | changes).model_dump(mode="json")
    except ValidationError as error:
        raise BadInput(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}") from error
    row.is_enabled, row.done_until, row.memory = row.is_enabled if enabled is None else enabled, now, None


def schedule_row(session: Session, key: int) -> ScheduleRow:
    if (row := session.get(ScheduleRow, key)) is None:
        raise NotFound(f"there is no schedule {key}")
    return row


def read_schedules(session: Session, now: datetime, zone: tzinfo, num_runs: int) -> list[StoredSchedule]:
    found = []
    for row in session.exec(select(ScheduleRow).order_by(col(ScheduleRow.id))).all():
        schedule = Schedule.model_validate(row.spec)
        runs = (
            select(RunRow).where(RunRow.schedule_id == row.id).order_by(col(RunRow.id).desc()).limit(num_runs)
        )
        due = max(schedule.next_after(row.done_until or now, zone), now).astimezone(zone)
        found.append(
            StoredSchedule(
                id=row.id,
                text=row.text,
                enabled=row.is_enabled,
                schedule=schedule,
                next_run=due if row.is_enabled else None,
                runs=[as_run(each, zone) for each in session.exec(runs)],
            )
        )
    return found


def as_run(row: RunRow, zone: tzinfo) -> Run:
    start, end = row.start_at.astimezone(zone), row.end_at.astimezone(zone)
    return Run(start=start, end=end, failed=row.has_failed, summary=row.summary)
