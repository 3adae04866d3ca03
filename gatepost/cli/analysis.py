"""Analyses files and folders one file at a time, going on past those that fail."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from agent.errors import BadInput
from agent.results import Analysis
from agent.store.media import media_folder
from gatepost.cli import terminal
from gatepost.cli.progress import showing_progress
from gatepost.control.address import NAME as SOCKET_NAME
from gatepost.errors import BAD_INPUT, explain
from gatepost.requests.base import Service
from gatepost.requests.footage import AnalyzeOptions, AnalyzeRequest, FileHints

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Report:
    analyses: list[Analysis] = field(default_factory=list)
    errors: list[tuple[Path, str]] = field(default_factory=list)
    status: int = 0

    def fail(self, path: Path, message: str, status: int) -> None:
        terminal.complain(message)
        self.errors.append((path, message))
        self.status = status

    def as_json(self) -> dict[str, object]:
        # Copies and back-to-back files share events. Each is listed once, as it ended up.
        events = {event.id: event for analysis in self.analyses for event in analysis.events}
        removed = {event_id for analysis in self.analyses for event_id in analysis.removed_event_ids}
        return {
            "recordings": [analysis.recording.model_dump(mode="json") for analysis in self.analyses],
            "events": [event.model_dump(mode="json") for event in events.values() if event.id not in removed],
            "errors": [{"file": str(path), "error": message} for path, message in self.errors],
        }


def analyze_all(
    service: Service,
    paths: Sequence[Path],
    data: Path,
    options: AnalyzeOptions,
    on_result: Callable[[Analysis], None],
) -> Report:
    """With a start time, the files are taken as one recording in parts: each begins where the last ended."""
    from agent.imports.hints import hints_on_disk

    report = Report()
    entries = list(_files(paths, data))
    hints = hints_on_disk([path for path, fault in entries if fault is None], options.date_order)
    for path, fault in entries:
        if fault is not None:
            report.fail(path, fault, BAD_INPUT)
            continue
        camera, start = hints[path].camera, hints[path].start
        file_hints = FileHints(
            camera=camera,
            date_order=start.date_order,
            is_counter=start.is_counter,
            local_tag_example=start.local_tag_example,
        )
        request = AnalyzeRequest(path=path, options=options, file_hints=file_hints)
        analysis = _analyze(service, request, report)
        if analysis:
            report.analyses.append(analysis)
            for warning in filter(None, (*analysis.recording.warnings, analysis.recording.start_note)):
                terminal.warn(f"{path.name}: {warning}")
            on_result(analysis)
        if options.start:
            length_s = analysis.recording.seconds if analysis else _length_s(path)
            options = options.model_copy(update={"start": options.start + timedelta(seconds=length_s)})
    return report


def _analyze(service: Service, request: AnalyzeRequest, report: Report) -> Analysis | None:
    path = request.path
    try:
        with showing_progress(path.name) as on_progress:
            return service.call(request, on_progress)
    except BadInput as error:
        report.fail(path, str(error), BAD_INPUT)
    except Exception as error:
        # A missing model may be needed by this file alone, so the others are still tried.
        log.debug("Analysing %s failed", path, exc_info=True)
        failure = explain(error)
        report.fail(path, f"{path}: {failure}", failure.status)
    return None


def _length_s(path: Path) -> float:
    """Of a file that failed, so that the files after it still get their right starts."""
    from camera.video import VideoError, VideoFile

    try:
        with VideoFile(path) as video:
            return video.expected_seconds or 0.0
    except VideoError as error:
        log.debug("No time is left for a file that is not video: %s", error)
        return 0.0


def _files(paths: Sequence[Path], data: Path) -> Iterator[tuple[Path, str | None]]:
    """Each file with None, and each folder that cannot be used with its fault.

    A file comes once: with a start time, a second mention would be stored as the next part.
    """
    from camera.video import VideoError

    seen: set[str] = set()
    for path in map(Path.absolute, paths):
        try:
            found = _footage_in(path, data) if path.is_dir() else [path]
        except (VideoError, OSError) as error:
            yield path, str(error)
            continue
        if not found:
            yield path, f"{path}: this folder holds no videos"
        for file in found:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file, None


def _footage_in(folder: Path, data: Path) -> list[Path]:
    """Leaves out Gatepost's own files, or each run would import the clips that the last one cut."""
    from camera.video import find_videos

    def is_ours(file: Path) -> bool:
        real = folder.resolve() / file.relative_to(folder)
        return real.is_relative_to(media_folder(data)) or real == data / SOCKET_NAME

    return [file for file in find_videos(folder) if not is_ours(file)]
