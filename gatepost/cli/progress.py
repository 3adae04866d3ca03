"""Shows on stderr how far the analysis of one file has come."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.table import Column

from agent.results import Progress
from gatepost.cli import terminal
from gatepost.requests.base import OnProgress

STAGES = {"watch": "watching", "embed": "indexing", "describe": "describing"}
LINE_EVERY_S = 10


@contextmanager
def showing_progress(name: str) -> Iterator[OnProgress]:
    name = terminal.line(name).plain
    if not terminal.stderr.is_interactive:
        yield _Lines(name)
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


class _Lines:
    """For a log file: a line for each stage, and one now and then within it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._stage: str | None = None
        self._written_at = 0.0

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.stage == self._stage and now - self._written_at < LINE_EVERY_S:
            return
        self._stage, self._written_at = progress.stage, now
        share = f" {min(progress.done / progress.total, 1):.0%}" if progress.total else ""
        terminal.note(f"{self._name}: {STAGES[progress.stage]}{share}")
