"""The one facade that the command line and the web use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any, Self

from agent.clock import Clock, system_clock
from agent.jobs.executor import Executor
from agent.results import Analysis, Answer, Backlog, Event, Matches, Progress


class Agent:
    """Safe to share between threads. Results are in `zone`, and so is any time given without an offset.

    With `write=True` it takes the data folder's lock (or raises `FolderBusy`), makes the folder and
    migrates the store. Without, it needs no lock, creates nothing, and a fresh folder reads as empty.
    `new_watcher` is called once for each file that has to be watched, and never otherwise.
    """

    def __init__(
        self,
        data: Path,
        zone: tzinfo,
        executor: Executor,
        new_watcher: Callable[[], Any],
        *,
        write: bool = False,
        clock: Clock = system_clock,
    ) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the store and lets go of the lock."""

    def analyze(
        self,
        path: Path,
        *,
        camera: str | None = None,
        start: datetime | None = None,
        describe: bool = True,
        progress: Callable[[Progress], None] | None = None,
    ) -> Analysis:
        """Imports one video file. A file that cannot be read raises `BadInput`."""
        raise NotImplementedError

    def cameras(self) -> list[str]:
        raise NotImplementedError

    def events(
        self, *, camera: str | None = None, limit: int | None = None, before: int | None = None
    ) -> list[Event]:
        """Newest first. `before` is the id of the last event of the previous page."""
        raise NotImplementedError

    def event(self, event_id: int) -> Event:
        """Raises `NotFound`, as do `snapshot_path` and `clip_path`."""
        raise NotImplementedError

    def snapshot_path(self, event_id: int) -> Path:
        raise NotImplementedError

    def clip_path(self, event_id: int) -> Path:
        raise NotImplementedError

    def search(self, text: str, *, limit: int = 10) -> Matches:
        raise NotImplementedError

    def ask(self, text: str, *, now: datetime | None = None) -> Answer:
        raise NotImplementedError

    def backlog(self) -> Backlog:
        raise NotImplementedError

    def working_in_background(self) -> AbstractContextManager[None]:
        """Drains the backlog in a thread for as long as the `with` block lasts."""
        raise NotImplementedError
