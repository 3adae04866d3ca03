"""Registers every command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from gatepost.cli import (
    alerts,
    cameras,
    common,
    engines,
    footage,
    models,
    serve,
    settings,
    storage,
    terminal,
    users,
)
from gatepost.cli import alerts as notify
from gatepost.cli import alerts as rules
from gatepost.cli import alerts as schedules
from gatepost.cli import footage as asking
from gatepost.cli import storage as backups
from gatepost.cli.common import Json
from gatepost.cli.engines import bench, worker
from gatepost.errors import FAILED

# MERGED
# `rule`, `alert`, `mode`, `notify` and `schedule`.


app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

GROUPS = {
    "rule": rules.rule_app,
    "alert": alerts.alert_app,
    "notify": notify.notify_app,
    "schedule": schedules.schedule_app,
}
mode = alerts.mode

# MERGED
# The commands and their options. Each imports its own parts, so that `--help` answers at once.


def _show_version(wanted: bool) -> None:
    if wanted:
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


@app.command()
def analyze(
    paths: Annotated[list[Path], Argument(metavar="PATH", readable=False, help="Videos, or folders.")],
    camera: Annotated[str | None, Option(metavar="NAME", help="The camera that filmed them.")] = None,
    start: Annotated[
        str | None, Option(metavar="TIME", help="When the first begins. The others follow on from it.")
    ] = None,
    date_order: Annotated[
        Literal["ymd", "dmy", "mdy"] | None, Option(help="How to read a date such as 06-07-2025.")
    ] = None,
    no_describe: Annotated[bool, Option("--no-describe", help="Skip the model's descriptions.")] = False,
    detector: Annotated[Path | None, Option(metavar="FILE", help="Your own ONNX detector.")] = None,
    as_json: Json = False,
) -> None:
    """Find, describe and store the events in videos."""
    from agent.validation import validate_camera_name
    from gatepost.cli import analysis as listing
    from gatepost.cli import inputs
    from gatepost.cli.analysis import analyze_all
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import AnalyzeOptions

    settings = common.start()
    options = AnalyzeOptions(
        date_order=date_order,
        camera=None if camera is None else validate_camera_name(camera),
        start=inputs.read_time("--start", start, settings.timezone),
        describe=not no_describe,
        detector=detector.absolute() if detector else settings.detector,
    )
    with connect(settings, write=True) as service:
        report = analyze_all(
            service,
            paths,
            settings.data,
            options,
            lambda analysis: None if as_json else listing.show_analysis(analysis, settings.timezone),
        )
    if as_json:
        terminal.show_json(report.as_json())
    raise typer.Exit(report.status)


@app.command()
def events(
    camera: Annotated[str | None, Option(metavar="NAME", help="Only this camera's.")] = None,
    as_json: Json = False,
) -> None:
    """List the stored events, oldest first."""
    from contextlib import closing

    from gatepost.app import App
    from gatepost.cli import analysis as listing
    from gatepost.cli import inputs

    settings = common.start()
    camera = None if camera is None else inputs.read_text("--camera", camera)
    with closing(App(settings)) as service:
        found, cameras = service.agent.events(camera=camera)[::-1], service.agent.camera_names()
    if as_json:
        terminal.show_json({"events": [event.model_dump(mode="json") for event in found]})
    elif found:
        listing.show_events(found, settings.timezone)
    elif camera and cameras and camera not in cameras:
        terminal.show(terminal.line(f"No camera is named {camera}. There are: {', '.join(cameras)}."))
    else:
        terminal.show("No events yet. Add some with: gatepost analyze VIDEO")


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check this installation, and say how to mend what is wrong."""
    from dataclasses import asdict

    from gatepost.cli import analysis as listing
    from gatepost.ops.doctor import run_checks

    checks = run_checks(common.start())
    healthy = all(check.status != "fault" for check in checks)
    if as_json:
        terminal.show_json({"ok": healthy, "checks": [asdict(check) for check in checks]})
    else:
        listing.show_checks(checks)
    raise typer.Exit(0 if healthy else FAILED)


app.add_typer(cameras.app, name="camera")
app.add_typer(models.app, name="models")
app.add_typer(engines.app, name="engine")
app.add_typer(asking.names, name="name")
app.add_typer(users.users, name="user")
app.add_typer(users.tokens, name="token")
app.add_typer(settings.app, name="settings")
app.add_typer(storage.app, name="storage")
app.add_typer(serve.service_app, name="service")
for name, group in GROUPS.items():
    app.add_typer(group, name=name)
for command in (
    *(serve.serve, serve.demo),
    mode,
    *(bench, worker),
    *(asking.search, asking.ask, asking.look),
    *(footage.export, footage.protect, footage.delete, footage.gaps, footage.reindex),
    *(backups.backup, backups.restore, backups.copy_store),
    *(models.generate, models.choose, models.plan),
):
    app.command()(command)
