"""Runs `analyze` and `demo`, and prints events."""

import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import groupby
from pathlib import Path

from rich import progress as bars
from rich.table import Column, Table
from rich.text import Text

from agent.db.media_folder import media_folder
from agent.errors import BadInput
from agent.schemas import Event, ImportResult, Match, Progress
from common.drafts import draft_folder
from common.text import format_count, format_date, format_datetime, format_time
from gatepost.cli import terminal
from gatepost.cli.terminal import fold_last_column, line, show, show_line
from gatepost.errors import BAD_INPUT, explain
from gatepost.instance import SOCKET_NAME
from gatepost.rpc.client import connect
from gatepost.rpc.messages import AnalyzeOptions, AnalyzeRequest, AskRequest, FileHints, OnProgress, RpcClient
from gatepost.settings import Settings
from gatepost.settings.file import SettingsFile
from gatepost.settings.store import from_file, save_settings
from web.formatting import count_labels, describe_places, format_length, plural

log = logging.getLogger(__name__)

START_SOURCES = {
    "given": "as given",
    "metadata": "from its metadata",
    "name": "from its name or folders",
    "date": "from the date in its path",
    "modified": "from its modification time",
}

STAGES = {"watch": "watching", "embed": "indexing", "describe": "describing"}
PROGRESS_LINE_INTERVAL_S = 10


def show_analysis(analysis: ImportResult, zone: tzinfo) -> None:
    recording, count = analysis.recording, len(analysis.events)
    found = f"{format_count(count, 'event') if count else 'no events'} in {format_length(recording.seconds)}"
    again = " (already analysed)" if recording.already_analysed else ""
    show(Text.assemble(line(recording.file, "bold"), f": {found}{again}"))
    start = f"{_format_moment(recording.start, zone)} ({START_SOURCES[recording.start_source]})"
    show_line(f"Camera {recording.camera}, starting {start}", "dim")
    if analysis.events:
        show(_event_rows(analysis.events, zone, with_camera=False))
    show()


def show_events(events: Sequence[Event], zone: tzinfo) -> None:
    for day, of_day in groupby(events, lambda event: event.start.astimezone(zone).date()):
        show_line(format_date(day, long=True), "bold")
        show(_event_rows(list(of_day), zone, with_camera=True))
        show()


def show_matches(matches: Sequence[Match], zone: tzinfo) -> None:
    rows = Table.grid(padding=(0, 2))
    for match in matches:
        rows.add_row(
            line(f"#{match.event_id}", "dim"),
            line(_format_moment(match.at, zone), "cyan"),
            line(match.camera),
            line(match.description),
        )
    show(fold_last_column(rows))


def _event_rows(events: Sequence[Event], zone: tzinfo, *, with_camera: bool) -> Table:
    rows = Table.grid(padding=(0, 2))
    for event in events:
        seen = ", ".join(count_labels(track.label for track in event.tracks))
        notes = [seen, *describe_places(event.tracks)]
        if event.ongoing:
            notes.append("ongoing")
        if event.protected:
            notes.append("protected")
        rows.add_row(
            line(f"#{event.id}", "dim"),
            line(format_time(event.start.astimezone(zone), seconds=True), "cyan"),
            line(format_length((event.end - event.start).total_seconds()), "dim"),
            *([line(event.camera)] if with_camera else []),
            Text.assemble(line(event.description), " ", line(f"({'; '.join(notes)})", "green")),
        )
    return fold_last_column(rows)


def _format_moment(moment: datetime, zone: tzinfo) -> str:
    return format_datetime(moment.astimezone(zone), seconds=True, zone=True)


@contextmanager
def _show_progress(name: str) -> Iterator[OnProgress]:
    name = line(name).plain
    if not terminal.stderr.is_interactive:
        yield _ProgressLines(name)
        return
    columns = (
        bars.TextColumn("{task.description}", markup=False, table_column=Column(max_width=40, no_wrap=True)),
        bars.TextColumn("{task.fields[stage]}", style="dim"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=terminal.stderr, transient=True) as display:
        task = display.add_task(name, total=None, stage="waiting to start")

        def update(progress: Progress) -> None:
            display.update(task, stage=STAGES[progress.stage], completed=progress.done, total=progress.total)

        yield update


class _ProgressLines:
    """Reports progress when stderr is not a terminal: a line for each stage, and one every few seconds."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._stage: str | None = None
        self._written_at = 0.0

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.stage == self._stage and now - self._written_at < PROGRESS_LINE_INTERVAL_S:
            return
        self._stage, self._written_at = progress.stage, now
        percent = f" {min(progress.done / progress.total, 1):.0%}" if progress.total else ""
        terminal.note(f"{self._name}: {STAGES[progress.stage]}{percent}")


@dataclass(slots=True)
class AnalyzeSummary:
    analyses: list[ImportResult] = field(default_factory=list)
    errors: list[tuple[Path, str]] = field(default_factory=list)
    status: int = 0

    def fail(self, path: Path, message: str, status: int) -> None:
        terminal.show_error(message)
        self.errors.append((path, message))
        self.status = status

    def as_json(self) -> dict[str, object]:
        # Copies and back-to-back files share events. Each is listed once, as it ended up.
        events = {event.id: event for analysis in self.analyses for event in analysis.events}
        removed = {event_id for analysis in self.analyses for event_id in analysis.removed_event_ids}
        return {
            "recordings": [analysis.recording for analysis in self.analyses],
            "events": [event for event in events.values() if event.id not in removed],
            "errors": [{"file": str(path), "error": message} for path, message in self.errors],
        }


def analyze_all(
    client: RpcClient,
    paths: Sequence[Path],
    data: Path,
    options: AnalyzeOptions,
    on_result: Callable[[ImportResult], None],
) -> AnalyzeSummary:
    """Analyses files and folders one file at a time, and continues after a file fails.

    With a start time, the files are parts of one recording: each begins where the previous one ended.
    """
    from agent.ingest.path_hints import hints_on_disk

    summary = AnalyzeSummary()
    entries = list(_list_files(paths, data))
    hints = hints_on_disk([path for path, problem in entries if problem is None], options.date_order)
    for path, problem in entries:
        if problem is not None:
            summary.fail(path, problem, BAD_INPUT)
            continue
        camera, start = hints[path].camera, hints[path].start
        file_hints = FileHints(
            camera=camera,
            date_order=start.date_order,
            is_counter=start.is_counter,
            local_tag_example=start.local_tag_example,
        )
        request = AnalyzeRequest(path=path, options=options, file_hints=file_hints)
        analysis = _analyze(client, request, summary)
        if analysis:
            summary.analyses.append(analysis)
            for warning in filter(None, (*analysis.recording.warnings, analysis.recording.start_note)):
                terminal.warn(f"{path.name}: {warning}")
            on_result(analysis)
        if options.start:
            length_s = analysis.recording.seconds if analysis else _length_s(path)
            options = options.model_copy(update={"start": options.start + timedelta(seconds=length_s)})
    return summary


def _analyze(client: RpcClient, request: AnalyzeRequest, summary: AnalyzeSummary) -> ImportResult | None:
    path = request.path
    try:
        with _show_progress(path.name) as on_progress:
            return client.call(request, on_progress)
    except BadInput as error:
        summary.fail(path, str(error), BAD_INPUT)
    except Exception as error:
        # A missing model may be needed by this file alone, so the others are still tried.
        log.debug("Analysing %s failed", path, exc_info=True)
        failure = explain(error)
        summary.fail(path, f"{path}: {failure}", failure.status)
    return None


def _length_s(path: Path) -> float:
    """Returns the length of a file that failed, so that the files after it get the right start times."""
    from camera.video import VideoError, VideoFile

    try:
        with VideoFile(path) as video:
            return video.expected_seconds or 0.0
    except VideoError as error:
        log.debug("A file that is not a video counts as zero seconds: %s", error)
        return 0.0


def _list_files(paths: Sequence[Path], data: Path) -> Iterator[tuple[Path, str | None]]:
    """Yields each file with None, and each folder that cannot be used with the reason.

    A file is yielded only once. With a start time, a repeat would be stored as the next part.
    """
    from camera.video import VideoError

    seen: set[str] = set()
    for path in map(Path.absolute, paths):
        try:
            found = _find_videos_in(path, data) if path.is_dir() else [path]
        except (VideoError, OSError) as error:
            yield path, str(error)
            continue
        if not found:
            yield path, f"{path}: this folder holds no videos"
        for file in found:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file, None


def _find_videos_in(folder: Path, data: Path) -> list[Path]:
    """Lists a folder's videos without Gatepost's own, or each run would import the last run's clips."""
    from camera.video import find_videos

    def is_own_file(file: Path) -> bool:
        real = folder.resolve() / file.relative_to(folder)
        return real.is_relative_to(media_folder(data)) or real == data / SOCKET_NAME

    return [file for file in find_videos(folder) if not is_own_file(file)]


@contextmanager
def temporary_data_folder(settings: Settings) -> Iterator[Settings]:
    """Yields the owner's settings with a temporary data folder, so the demo's events stay apart."""
    with draft_folder(Path(tempfile.gettempdir())) as folder:
        saved = from_file(SettingsFile(settings.data))
        save_settings(
            folder / "data", {name: saved[name] for name in saved.keys() - {"database_url", "broker_url"}}
        )
        yield settings.model_copy(update={"data": folder / "data", "database_url": None, "broker_url": None})


def run_demo(settings: Settings, video: Path | None) -> int:
    """Analyses a sample with the real models and asks about it. Returns the exit status."""
    from gatepost.ops.demo import SIX_VISITORS, choose_demo_video
    from vlm_engine.hub import cache_folder

    sample = choose_demo_video(video, settings.footage, cache_folder() / "demo", SIX_VISITORS)
    if sample.credit:
        show_line(sample.credit)
        show()
    # The samples carry no date that means anything, so they are placed just before now.
    start = None if video else datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(minutes=5)
    options = AnalyzeOptions(camera="demo", start=start, detector=settings.detector)
    with connect(settings, write=True) as client:
        summary = analyze_all(
            client,
            [sample.path],
            settings.data,
            options,
            lambda found: show_analysis(found, settings.timezone),
        )
        if summary.analyses:
            question = _demo_question(summary.analyses)
            show_line(f'gatepost ask "{question}"', "bold")
            terminal.show_text(client.call(AskRequest(asked=question)).answer)
            show()
    return summary.status


def _demo_question(analyses: Sequence[ImportResult]) -> str:
    seen = Counter(track.label for found in analyses for event in found.events for track in event.tracks)
    return f"How many {plural(seen.most_common(1)[0][0])} were there?" if seen else "What happened?"
