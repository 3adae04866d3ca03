"""Lays results out for a person to read."""

from collections.abc import Sequence
from datetime import datetime, tzinfo
from itertools import groupby

from rich.table import Table
from rich.text import Text

from agent.results import Analysis, Event, Match
from gatepost.cli.terminal import line, show
from gatepost.doctor import Check
from web.wording import count_labels, length, name_places

STATUS_STYLES = {"ok": "green", "note": "yellow", "fault": "bold red"}
START_SOURCES = {
    "given": "as given",
    "metadata": "from its metadata",
    "name": "from its name or folders",
    "date": "from the date in its path",
    "modified": "from its modification time",
}


def show_analysis(analysis: Analysis, zone: tzinfo) -> None:
    recording, count = analysis.recording, len(analysis.events)
    found = f"{count or 'no'} event{'' if count == 1 else 's'} in {length(recording.seconds)}"
    again = " (already analysed)" if recording.already_analysed else ""
    show(Text.assemble(line(recording.file, "bold"), f": {found}{again}"))
    start = f"{_date_and_time(recording.start, zone)} ({START_SOURCES[recording.start_source]})"
    show(line(f"Camera {recording.camera}, starting {start}", "dim"))
    if analysis.events:
        show(_event_rows(analysis.events, zone, with_camera=False))
    show()


def show_events(events: Sequence[Event], zone: tzinfo) -> None:
    for day, of_day in groupby(events, lambda event: event.start.astimezone(zone).date()):
        show(line(f"{day:%A} {day.day} {day:%B %Y}", "bold"))
        show(_event_rows(list(of_day), zone, with_camera=True))
        show()


def show_matches(matches: Sequence[Match], zone: tzinfo) -> None:
    rows = Table.grid(padding=(0, 2))
    for match in matches:
        rows.add_row(
            line(f"#{match.event_id}", "dim"),
            line(_date_and_time(match.at, zone), "cyan"),
            line(match.camera),
            line(match.description),
        )
    show(_fold_last_column(rows))


def show_checks(checks: Sequence[Check]) -> None:
    rows = Table.grid(padding=(0, 2))
    for check in checks:
        rows.add_row(line(check.status, STATUS_STYLES[check.status]), line(check.name), line(check.detail))
        if check.remedy:
            rows.add_row("", "", line(check.remedy, "bold"))
    show(_fold_last_column(rows))


def _event_rows(events: Sequence[Event], zone: tzinfo, *, with_camera: bool) -> Table:
    rows = Table.grid(padding=(0, 2))
    for event in events:
        seen = ", ".join(count_labels(track.label for track in event.tracks))
        marks = ["ongoing"] * event.ongoing + ["protected"] * event.protected
        notes = "; ".join([seen, *name_places(event.tracks), *marks])
        rows.add_row(
            line(f"#{event.id}", "dim"),
            line(f"{event.start.astimezone(zone):%H:%M:%S}", "cyan"),
            line(length((event.end - event.start).total_seconds()), "dim"),
            *([line(event.camera)] if with_camera else []),
            Text.assemble(line(event.description), " ", line(f"({notes})", "green")),
        )
    return _fold_last_column(rows)


def _fold_last_column(rows: Table) -> Table:
    for column in rows.columns[:-1]:
        column.no_wrap, column.max_width = True, 32
    rows.columns[-1].overflow = "fold"
    return rows


def _date_and_time(moment: datetime, zone: tzinfo) -> str:
    return f"{moment.astimezone(zone):%a %Y-%m-%d %H:%M:%S %Z}"
