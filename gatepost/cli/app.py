"""Registers every command.

`--help` imports all the command modules. So each command imports what it needs inside its function, and the
heavy code that commands share is in `analysis` and `camera_setup`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

from gatepost.cli import (
    alerts,
    ask,
    cameras,
    engines,
    footage,
    models,
    rules,
    serve,
    settings,
    storage,
    terminal,
    users,
)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        terminal.show_text(f"gatepost {version('gatepost')}")
        raise typer.Exit


@app.callback()
def gatepost(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Watches your footage on your own machine, and tells you what happened."""


GROUPS = {
    "alert": alerts.alert_app,
    "camera": cameras.app,
    "conversation": ask.conversation_app,
    "engine": engines.app,
    "models": models.app,
    "name": footage.name_app,
    "notify": alerts.notify_app,
    "rule": rules.rule_app,
    "schedule": rules.schedule_app,
    "service": serve.service_app,
    "settings": settings.app,
    "storage": storage.app,
    "token": users.token_app,
    "user": users.user_app,
}
COMMANDS: tuple[Callable[..., None], ...] = (
    *(serve.serve, serve.demo, serve.doctor, alerts.mode),
    *(footage.analyze, footage.events, footage.search, ask.ask, footage.look),
    *(footage.export, footage.protect, footage.delete, footage.gaps, footage.reindex),
    *(storage.backup, storage.restore, storage.copy_store),
    *(models.generate, models.choose, models.plan, engines.bench, engines.worker),
)

for name, group in GROUPS.items():
    app.add_typer(group, name=name)
for command in COMMANDS:
    app.command()(command)
