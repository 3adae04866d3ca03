"""`alert list`, `ack`, `wrong`, `reopen` and `neighbours`, and `mode`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from gatepost.cli import terminal
from gatepost.cli.alerting.shared import MAX_ID, call, reading
from gatepost.cli.common import Json

if TYPE_CHECKING:
    from agent.alerts.inbox import Mark
    from agent.alerts.results import Alert

app = typer.Typer(help="Review alerts.", rich_markup_mode=None)

Ids = Annotated[list[int], Argument(metavar="ID...", min=1, max=MAX_ID)]
_STYLES = {"info": "", "warning": "yellow", "critical": "bold red"}


@app.command("list")
def list_alerts(
    state: Annotated[
        Literal["new", "acknowledged", "wrong", "quieted"] | None, Option(help="Only these.")
    ] = None,
    limit: Annotated[int, Option(min=1, max=10_000, metavar="N", help="The most to list.")] = 50,
    as_json: Json = False,
) -> None:
    """List the alerts, newest first."""
    with reading() as agent:
        _show(agent.alerts.all(state=state, limit=limit), as_json)


@app.command()
def ack(ids: Ids, as_json: Json = False) -> None:
    """Mark alerts as seen."""
    _mark(ids, "acknowledged", as_json)


@app.command()
def wrong(ids: Ids, as_json: Json = False) -> None:
    """Mark alerts as false. Close look-alikes at that spot are then quieted, but never a confident person."""
    _mark(ids, "wrong", as_json)


@app.command()
def reopen(ids: Ids, as_json: Json = False) -> None:
    """Mark alerts as new, which undoes any quieting."""
    _mark(ids, "new", as_json)


@app.command()
def neighbours(
    cameras: Annotated[tuple[str, str], Argument(metavar="CAMERA CAMERA")],
    off: Annotated[bool, Option("--off", help="They are not neighbours.")] = False,
    as_json: Json = False,
) -> None:
    """Say that a visitor passes from one camera to another, and so needs one alert."""
    from gatepost.cli import inputs
    from gatepost.requests.alerts import NeighboursRequest

    first, second = (inputs.read_text("A camera's name", each) for each in cameras)
    pairs = call(NeighboursRequest(cameras=(first, second), on=not off)).neighbours
    if as_json:
        terminal.show_json({"neighbours": pairs})
    else:
        terminal.show(terminal.line(f"Neighbours: {'; '.join(map(' and '.join, pairs)) or 'none'}."))


def mode(
    to: Annotated[Literal["home", "away"] | None, Argument(metavar="[home|away]")] = None,
    as_json: Json = False,
) -> None:
    """Show or set whether anyone is at home, which rules can depend on."""
    from gatepost.requests.alerts import PreferRequest

    if to:
        call(PreferRequest(changes={"mode": to}))
    with reading() as agent:
        now = agent.alerts.preferences().mode
    terminal.show_json({"mode": now}) if as_json else terminal.show(f"The mode is {now}.")


def _mark(ids: list[int], state: Mark, as_json: bool) -> None:
    from gatepost.requests.alerts import MarkRequest

    _show(call(MarkRequest(ids=tuple(ids), state=state)).alerts, as_json)


def _show(alerts: list[Alert], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"alerts": [each.model_dump(mode="json") for each in alerts]})
        return
    for each in alerts:
        state = f"quieted by alert {each.quieted_by}" if each.quieted_by else each.state
        marks = ", ".join(
            [state, *[each.certainty] * (each.certainty != "tracked"), *["history"] * each.history]
        )
        terminal.show(
            terminal.line(
                f"{each.id}. {each.at:%a %d %b %H:%M:%S}  {each.title} ({marks})", _STYLES[each.severity]
            )
        )
        events = " ".join(f"#{key}" for key in each.event_ids)
        terminal.show(
            terminal.line(
                f"   {' '.join(filter(None, [events, each.description]))} Why: {'; '.join(each.reasons)}"
            )
        )
    if not alerts:
        terminal.show("No alerts.")
