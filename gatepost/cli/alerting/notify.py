"""`notify add`, `list`, `remove`, `test`, `snooze`, `quiet`, `link` and `mqtt`."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gatepost.cli import terminal
from gatepost.cli.alerting.rules import Level
from gatepost.cli.alerting.shared import MAX_ID, Id, call, reading
from gatepost.cli.common import Json
from gatepost.errors import FAILED, CommandError

OFF = "off"

app = typer.Typer(help="Choose where alerts go, and when.", rich_markup_mode=None)


@app.command()
def add(
    url: Annotated[str, Argument(metavar="APPRISE_URL", help="Such as ntfy://topic or json://host/path.")],
    least: Annotated[Level, Option("--min-severity", help="Send nothing milder.")] = "info",
    no_digests: Annotated[bool, Option("--no-digests", help="Send it only alerts.")] = False,
    as_json: Json = False,
) -> None:
    """Send alerts to ntfy, Telegram, Slack, Discord, email, a webhook or any other service of Apprise's."""
    from agent.alerts.rule import Severity
    from gatepost.cli import inputs
    from gatepost.requests.alerts import AddDestinationRequest

    url = inputs.read_text("The address", url)
    added = call(AddDestinationRequest(url=url, least_severity=Severity(least), digests=not no_digests))
    if as_json:
        terminal.show_json(added.model_dump(mode="json"))
    else:
        terminal.show(terminal.line(f"Added {added.url}. To try it: gatepost notify test {added.id}"))


@app.command("list")
def show(as_json: Json = False) -> None:
    """Show the destinations with their failures, the quiet hours, any snooze, and the MQTT broker."""
    with reading() as agent:
        found, chosen, (broker, fault) = (
            agent.destinations.all(),
            agent.alerts.preferences(),
            agent.destinations.broker(),
        )
    if as_json:
        rows = [each.model_dump(mode="json") for each in found]
        terminal.show_json(
            {"destinations": rows, **chosen.model_dump(mode="json"), "mqtt": broker, "mqtt_fault": fault}
        )
        return
    lines = [
        f"{each.id}. {each.url}: {each.least_severity} and graver{', and digests' * each.digests}; "
        f"{each.pending} waiting, {each.failed} "
        f"failed{f'. Last error: {each.last_error}' if each.last_error else ''}"
        for each in found
    ] or ["No destination yet. Add one with: gatepost notify add APPRISE_URL"]
    if chosen.quiet_hours:
        lines.append("Quiet hours: {:%H:%M} to {:%H:%M}".format(*chosen.quiet_hours))
    if chosen.snoozed_until and chosen.snoozed_until > datetime.now(UTC):
        lines.append(f"Snoozed until {chosen.snoozed_until:%a %H:%M}")
    lines += [f"Links: {chosen.link}"] * bool(chosen.link) + [f"MQTT: {fault or broker}"] * bool(broker)
    for line in lines:
        terminal.show(terminal.line(line))


@app.command()
def remove(destination_id: Id, as_json: Json = False) -> None:
    """Remove a destination, and what was waiting for it."""
    from gatepost.requests.alerts import RemoveDestinationRequest

    call(RemoveDestinationRequest(destination_id=destination_id))
    show(as_json)


@app.command("test")
def send_test(
    destination_id: Annotated[int | None, Argument(metavar="[ID]", min=1, max=MAX_ID)] = None,
    as_json: Json = False,
) -> None:
    """Send a message to one destination, or to all."""
    from gatepost.requests.alerts import TestDestinationsRequest

    errors = call(TestDestinationsRequest(destination_id=destination_id)).errors
    if as_json:
        terminal.show_json(
            {"results": [{"id": key, "ok": not error, "error": error} for key, error in errors.items()]}
        )
    else:
        for key, error in errors.items():
            terminal.show(terminal.line(f"{key}: {f'failed: {error}' if error else 'sent'}"))
    raise typer.Exit(FAILED if any(errors.values()) else 0)


@app.command()
def snooze(length: Annotated[str, Argument(metavar="LENGTH|off")], as_json: Json = False) -> None:
    """Send no alerts for a while, such as 2h. They are still listed."""
    from gatepost.cli import common, inputs

    seconds = None if length == OFF else inputs.read_seconds("snooze", length)
    until = (
        None
        if seconds is None
        else (datetime.now(UTC) + timedelta(seconds=seconds)).astimezone(common.start().timezone)
    )
    _prefer({"snoozed_until": until and until.isoformat(timespec="seconds")}, as_json)


@app.command()
def quiet(hours: Annotated[str, Argument(metavar="START-END|off")], as_json: Json = False) -> None:
    """Send only critical alerts in these hours, such as 22:00-07:00."""
    from gatepost.cli import inputs

    start, _, end = hours.partition("-")
    clocks = None if hours == OFF else [str(inputs.read_clock("quiet", each)) for each in (start, end)]
    _prefer({"quiet_hours": clocks}, as_json)


@app.command()
def link(url: Annotated[str, Argument(metavar="URL|off")], as_json: Json = False) -> None:
    """Set the address at which your phone reaches the dashboard, for the links in messages."""
    from agent.limits import is_link

    if url != OFF and not is_link(url):
        raise CommandError(f"link: {url!r} is not an address such as https://gatepost.example.net")
    _prefer({"link": None if url == OFF else url}, as_json)


@app.command()
def mqtt(url: Annotated[str, Argument(metavar="URL|off")], as_json: Json = False) -> None:
    """Publish to a broker, such as mqtt://user:password@host, with Home Assistant's discovery."""
    from gatepost.cli import inputs
    from gatepost.requests.alerts import BrokerRequest

    call(BrokerRequest(url=None if url == OFF else inputs.read_text("The address", url)))
    show(as_json)


def _prefer(changes: dict[str, Any], as_json: bool) -> None:
    from gatepost.requests.alerts import PreferRequest

    call(PreferRequest(changes=changes))
    show(as_json)
