"""What every command begins with."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

from gatepost.cli import terminal

if TYPE_CHECKING:
    from gatepost.settings import Settings

Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


def start() -> Settings:
    """Reads the settings and starts the log."""
    from gatepost.settings.loading import load_settings, pass_to_engine

    terminal.start_logging("warning")
    settings = load_settings()
    terminal.start_logging(settings.log)
    pass_to_engine(settings)
    return settings
