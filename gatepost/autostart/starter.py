"""What is to be started, and what Gatepost needs of the system that starts it."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gatepost.errors import FAILED, CommandError

STOP_S = 30


@dataclass(frozen=True, slots=True)
class Job:
    command: tuple[str, ...]
    data: Path
    variables: Mapping[str, str]
    """Others than GATEPOST_DATA. None is a secret, since the system shows them to any user."""

    @property
    def environment(self) -> dict[str, str]:
        return {"GATEPOST_DATA": str(self.data), **self.variables}


class Starter(Protocol):
    @property
    def file(self) -> Path: ...

    def render(self, job: Job) -> str: ...

    def serves(self, data: Path) -> bool:
        """Whether the file is there, and names this data folder."""

    def check(self) -> None:
        """Raises `CommandError` if this system cannot be used now."""

    def enable(self) -> list[str]:
        """Returns what the owner has still to do, for it to come back after a power cut."""

    def disable(self) -> None: ...

    def start(self) -> None: ...

    def stop(self) -> None:
        """Returns when it has stopped. It need not be running."""

    def is_running(self) -> bool: ...

    def console(self, data: Path) -> str:
        """Where to read what it printed."""


def ask(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=2 * STOP_S, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def tell(*command: str) -> None:
    if (done := ask(*command)).returncode:
        raise CommandError(f"{' '.join(command)} failed: {done.stderr.strip() or done.returncode}", FAILED)
