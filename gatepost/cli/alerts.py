"""The `alert`, `mode` and `notify` commands."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from common.text import format_datetime, format_time, format_weekday_time
from gatepost.cli import inputs, terminal
from gatepost.cli.common import MAX_ID, FilterJson, Id, Json, call, open_agent, start
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from agent.alerts.schemas import Alert, AlertMark


alert_app = typer.Typer(help="Review alerts.", rich_markup_mode=None)
notify_app = typer.Typer(help="Choose where alerts go, and when.", rich_markup_mode=None)

Level = Literal["info", "warning", "critical"]
Ids = Annotated[list[int], Argument(metavar="ID...", min=1, max=MAX_ID)]

OFF = "off"
_SEVERITY_STYLES = {"info": "", "warning": "yellow", "critical": "bold red"}


@alert_app.command("list")
def list_alerts(
    state: Annotated[
        Literal["new", "acknowledged", "wrong", "quieted", "muted"] | None,
        Option(help="Only alerts in this state."),
    ] = None,
    limit: Annotated[int, Option(min=1, max=10_000, metavar="N", help="The maximum number to list.")] = 50,
    filter_json: FilterJson = "",
    as_json: Json = False,
) -> None:
    """List the alerts, newest first."""
    from agent.browsing.listing import Listing

    with open_agent() as agent:
        page = agent.browsing.alerts(Listing(agent.read_filter(filter_json)), state, limit)
    _show_alerts(page.alerts, as_json)


@alert_app.command()
def ack(ids: Ids, as_json: Json = False) -> None:
    """Mark alerts as seen."""
    _mark(ids, "acknowledged", as_json)


@alert_app.command()
def wrong(ids: Ids, as_json: Json = False) -> None:
    """Mark alerts as false. Similar ones at that spot are then quieted, unless they clearly show a person."""
    _mark(ids, "wrong", as_json)


@alert_app.command()
def reopen(ids: Ids, as_json: Json = False) -> None:
    """Mark alerts as new, which undoes any quieting."""
    _mark(ids, "new", as_json)


@alert_app.command()
def neighbours(
    cameras: Annotated[tuple[str, str], Argument(metavar="CAMERA CAMERA")],
    off: Annotated[bool, Option("--off", help="They are not neighbours.")] = False,
    as_json: Json = False,
) -> None:
    """Mark two cameras as neighbours, so that a visitor who passes both raises one alert."""
    from gatepost.rpc.messages import SetNeighboursRequest

    first, second = (inputs.read_text("A camera's name", each) for each in cameras)
    pairs = call(SetNeighboursRequest(cameras=(first, second), on=not off)).neighbours
    terminal.show_result(
        as_json, {"neighbours": pairs}, f"Neighbours: {'; '.join(map(' and '.join, pairs)) or 'none'}."
    )


def mode(
    to: Annotated[Literal["home", "away"] | None, Argument(metavar="[home|away]")] = None,
    as_json: Json = False,
) -> None:
    """Show or set whether anyone is at home, which rules can depend on."""
    from gatepost.rpc.messages import SetPreferencesRequest

    if to:
        call(SetPreferencesRequest(changes={"mode": to}))
    with open_agent() as agent:
        now = agent.alerts.preferences().mode
    terminal.show_result(as_json, {"mode": now}, f"The mode is {now}.")


def _mark(ids: list[int], state: AlertMark, as_json: bool) -> None:
    from gatepost.rpc.messages import MarkAlertsRequest

    _show_alerts(call(MarkAlertsRequest(ids=tuple(ids), state=state)).alerts, as_json)


def _show_alerts(alerts: list[Alert], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"alerts": alerts})
        return
    for each in alerts:
        marks = [f"quieted by alert {each.quieted_by}" if each.quieted_by else each.state]
        if each.mute_text:
            marks[:1] = [*(mark for mark in marks if mark != "muted"), f"muted by “{each.mute_text}”"]
        if each.certainty != "tracked":
            marks.append(each.certainty)
        if each.history:
            marks.append("history")
        at = format_datetime(each.at, seconds=True, year=False)
        terminal.show_line(
            f"{each.id}. {at}  {each.title} ({', '.join(marks)})", _SEVERITY_STYLES[each.severity]
        )
        events = " ".join(f"#{key}" for key in each.event_ids)
        terminal.show_line(
            f"   {' '.join(filter(None, [events, each.description]))} Why: {'; '.join(each.reasons)}"
        )
    if not alerts:
        terminal.show("No alerts.")


@notify_app.command("add")
def add_destination(
    url: Annotated[str, Argument(metavar="APPRISE_URL", help="Such as ntfy://topic or json://host/path.")],
    min_severity: Annotated[
        Level, Option("--min-severity", help="Send only alerts of at least this severity.")
    ] = "info",
    no_digests: Annotated[bool, Option("--no-digests", help="Send it only alerts.")] = False,
    name: Annotated[str | None, Option("--name", help="A name by which rules can choose it.")] = None,
    as_json: Json = False,
) -> None:
    """Send alerts to ntfy, Telegram, Slack, Discord, email, a webhook or any other Apprise service."""
    from agent.query.rule import Severity
    from gatepost.rpc.messages import AddDestinationRequest

    url, name = inputs.read_text("The address", url), name and inputs.read_text("--name", name)
    added = call(
        AddDestinationRequest(
            url=url, least_severity=Severity(min_severity), digests=not no_digests, name=name
        )
    )
    terminal.show_result(as_json, added, f"Added {added.label}. To try it: gatepost notify test {added.id}")


@notify_app.command("list")
def list_destinations(as_json: Json = False) -> None:
    """Show the destinations with their failures, the quiet hours, any snooze, and the MQTT broker."""
    with open_agent() as agent:
        found, preferences = agent.destinations.all(), agent.alerts.preferences()
        broker, broker_error = agent.destinations.broker()
    lines = [
        f"{each.id}. {each.label}: {each.least_severity} and above{', and digests' if each.digests else ''}; "
        f"{each.pending} waiting, {each.failed} "
        f"failed{f'. Last error: {each.last_error}' if each.last_error else ''}"
        for each in found
    ] or ["No destination yet. Add one with: gatepost notify add APPRISE_URL"]
    if preferences.quiet_hours:
        lines.append(f"Quiet hours: {' to '.join(map(format_time, preferences.quiet_hours))}")
    if preferences.snoozed_until and preferences.snoozed_until > datetime.now(UTC):
        lines.append(f"Snoozed until {format_weekday_time(preferences.snoozed_until)}")
    if preferences.link:
        lines.append(f"Links: {preferences.link}")
    if broker:
        lines.append(f"MQTT: {broker_error or broker}")
    document = {"destinations": found, **preferences.model_dump(mode="json")}
    terminal.show_result(as_json, document | {"mqtt": broker, "mqtt_fault": broker_error}, *lines)


@notify_app.command("name")
def name_destination(
    destination_id: Id, name: Annotated[str, Argument(metavar="NAME|off")], as_json: Json = False
) -> None:
    """Name a destination, so that a rule can say "tell NAME"."""
    from gatepost.rpc.messages import RenameDestinationRequest

    new_name = None if name == OFF else inputs.read_text("The name", name)
    call(RenameDestinationRequest(destination_id=destination_id, name=new_name))
    list_destinations(as_json)


@notify_app.command("remove")
def remove_destination(destination_id: Id, as_json: Json = False) -> None:
    """Remove a destination, and its pending messages."""
    from gatepost.rpc.messages import RemoveDestinationRequest

    call(RemoveDestinationRequest(destination_id=destination_id))
    list_destinations(as_json)


@notify_app.command("test")
def send_test(
    destination_id: Annotated[int | None, Argument(metavar="[ID]", min=1, max=MAX_ID)] = None,
    as_json: Json = False,
) -> None:
    """Send a message to one destination, or to all."""
    from gatepost.rpc.messages import TestDestinationsRequest

    errors = call(TestDestinationsRequest(destination_id=destination_id)).errors
    results = [{"id": key, "ok": not error, "error": error} for key, error in errors.items()]
    lines = [f"{key}: failed: {error}" if error else f"{key}: sent" for key, error in errors.items()]
    terminal.show_result(as_json, {"results": results}, *lines)
    raise typer.Exit(FAILED if any(errors.values()) else 0)


@notify_app.command()
def snooze(length: Annotated[str, Argument(metavar="LENGTH|off")], as_json: Json = False) -> None:
    """Send nothing for a while, such as 2h. Alerts are still listed."""
    until = None
    if length != OFF:
        end = datetime.now(UTC) + timedelta(seconds=inputs.read_seconds("snooze", length))
        until = end.astimezone(start().timezone).isoformat(timespec="seconds")
    _set_preferences({"snoozed_until": until}, as_json)


@notify_app.command()
def quiet(hours: Annotated[str, Argument(metavar="START-END|off")], as_json: Json = False) -> None:
    """Send only critical alerts in these hours, such as 22:00-07:00."""
    first, _, last = hours.partition("-")
    clocks = None if hours == OFF else [str(inputs.read_clock("quiet", each)) for each in (first, last)]
    _set_preferences({"quiet_hours": clocks}, as_json)


@notify_app.command()
def link(url: Annotated[str, Argument(metavar="URL|off")], as_json: Json = False) -> None:
    """Set the address at which your phone reaches the dashboard, for the links in messages."""
    from agent.validation import is_http_url

    if url != OFF and not is_http_url(url):
        raise CommandError(f"link: {url!r} is not an address such as https://gatepost.example.net")
    _set_preferences({"link": None if url == OFF else url}, as_json)


@notify_app.command()
def mqtt(url: Annotated[str, Argument(metavar="URL|off")], as_json: Json = False) -> None:
    """Publish to a broker, such as mqtt://user:password@host, with Home Assistant's discovery."""
    from gatepost.rpc.messages import SetMqttBrokerRequest

    call(SetMqttBrokerRequest(url=None if url == OFF else inputs.read_text("The address", url)))
    list_destinations(as_json)


def _set_preferences(changes: dict[str, Any], as_json: bool) -> None:
    from gatepost.rpc.messages import SetPreferencesRequest

    call(SetPreferencesRequest(changes=changes))
    list_destinations(as_json)
