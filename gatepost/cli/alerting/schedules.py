"""`schedule add`, `list`, `set`, `run`, `history` and `remove`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gatepost.cli import terminal
from gatepost.cli.alerting import rules
from gatepost.cli.alerting.shared import Id, call, reading
from gatepost.cli.common import Json
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from agent.alerts.results import StoredSchedule

app = typer.Typer(help="Digests, standing checks and nightly work.", rich_markup_mode=None)
app.command("add")(rules.add)


@app.command("list")
def list_schedules(as_json: Json = False) -> None:
    """List the schedules, with their next and last runs."""
    with reading() as agent:
        _show(agent.schedules.all(), as_json)


@app.command("set")
def change(
    schedule_id: Id,
    at: Annotated[str | None, Option(metavar="HH:MM", help="The time of day.")] = None,
    days: Annotated[str | None, Option(metavar="mon,thu|all", help="The days of the week.")] = None,
    every: Annotated[str | None, Option(metavar="LENGTH", help="For a standing check, such as 10m.")] = None,
    enabled: Annotated[bool | None, Option("--on/--off", help="Whether it runs.")] = None,
    as_json: Json = False,
) -> None:
    """Change when a schedule runs."""
    from gatepost.cli import inputs
    from gatepost.requests.alerts import ScheduleRequest

    request = ScheduleRequest(
        schedule_id=schedule_id,
        enabled=enabled,
        at=None if at is None else inputs.read_clock("--at", at),
        weekdays=None if days is None else inputs.read_weekdays("--days", days),
        every_s=None if every is None else inputs.read_seconds("--every", every),
    )
    _show([each for each in call(request).schedules if each.id == schedule_id], as_json)


@app.command()
def run(schedule_id: Id, as_json: Json = False) -> None:
    """Run a schedule now. Any message is sent by serve."""
    from gatepost.requests.alerts import RunRequest

    made = call(RunRequest(schedule_id=schedule_id))
    terminal.show_json(made.model_dump(mode="json")) if as_json else terminal.show_text(made.summary)
    raise typer.Exit(FAILED if made.failed else 0)


@app.command()
def history(schedule_id: Id, as_json: Json = False) -> None:
    """Show a schedule's last fifty runs, newest first."""
    with reading() as agent:
        found = [each for each in agent.schedules.all(num_runs=50) if each.id == schedule_id]
    if not found:
        raise CommandError(f"there is no schedule {schedule_id}")
    if as_json:
        terminal.show_json({"runs": [each.model_dump(mode="json") for each in found[0].runs]})
        return
    for each in found[0].runs:
        terminal.show_text(f"{each.start:%a %d %b %H:%M}{' FAILED' * each.failed}: {each.summary}")
    if not found[0].runs:
        terminal.show("It has not run yet.")


@app.command()
def remove(schedule_id: Id, as_json: Json = False) -> None:
    """Remove a schedule, and its history."""
    from gatepost.requests.alerts import ScheduleRequest

    _show(call(ScheduleRequest(schedule_id=schedule_id, remove=True)).schedules, as_json)


def _show(schedules: list[StoredSchedule], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"schedules": [each.model_dump(mode="json") for each in schedules]})
        return
    for each in schedules:
        due = f"next {each.next_run:%a %H:%M}" if each.next_run else "off"
        last = "".join(f"; last {run.start:%a %H:%M}{', which failed' * run.failed}" for run in each.runs)
        terminal.show(terminal.line(f"{each.id}. {each.text} ({due}{last})", "bold"))
        terminal.show(terminal.line(f"   {'; '.join(each.schedule.spelt_out())}"))
