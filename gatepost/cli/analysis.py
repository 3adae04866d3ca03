"""Analyses files and folders one file at a time, going on past those that cannot be read."""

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
from gatepost.requests.footage import AnalyzeOptions, AnalyzeRequest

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
        # Two copies of one file share their events, which are listed once.
        events = {event.id: event for analysis in self.analyses for event in analysis.events}
        return {
            "recordings": [analysis.recording.model_dump(mode="json") for analysis in self.analyses],
            "events": [event.model_dump(mode="json") for event in events.values()],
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
    report = Report()
    for path in _files(paths, data, report):
        try:
            with showing_progress(path.name) as on_progress:
                analysis = service.call(AnalyzeRequest(path=path, options=options), on_progress)
        except BadInput as error:
            report.fail(path, str(error), BAD_INPUT)
            continue
        except Exception as error:
            # The fault is in a model, the disk or the store, and would befall the other files too.
            log.debug("Analysing %s failed", path, exc_info=True)
            failure = explain(error)
            report.fail(path, str(failure), failure.status)
            break
        report.analyses.append(analysis)
        for warning in analysis.recording.warnings:
            terminal.warn(f"{path.name}: {warning}")
        on_result(analysis)
        if options.start:
            next_start = options.start + timedelta(seconds=analysis.recording.seconds)
            options = options.model_copy(update={"start": next_start})
    return report


def _files(paths: Sequence[Path], data: Path, report: Report) -> Iterator[Path]:
    """Each file once: with a start time, a second mention would be stored as the next part."""
    from camera.video import VideoError

    seen: set[str] = set()
    for path in map(Path.absolute, paths):
        try:
            found = _footage_in(path, data) if path.is_dir() else [path]
        except (VideoError, OSError) as error:
            report.fail(path, str(error), BAD_INPUT)
            continue
        if not found:
            report.fail(path, f"{path}: this folder holds no videos", BAD_INPUT)
        for file in found:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file


def _footage_in(folder: Path, data: Path) -> list[Path]:
    """Leaves out Gatepost's own files, or each run would import the clips that the last one cut."""
    from camera.video import find_videos

    def is_ours(file: Path) -> bool:
        real = folder.resolve() / file.relative_to(folder)
        return real.is_relative_to(media_folder(data)) or real == data / SOCKET_NAME

    return [file for file in find_videos(folder) if not is_ours(file)]
