"""The `rule`, `schedule`, `alert`, `mode` and `notify` commands."""

from __future__ import annotations

import sys
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from common.text import format_count, format_datetime, format_time, format_weekday_time
from gatepost.cli import inputs, terminal
from gatepost.cli.common import MAX_ID, Id, Json, call, open_agent, start
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from agent.alerts.schemas import Alert, AlertMark, StoredRule, StoredSchedule
    from agent.language.rule import RuleProposal


rule_app = typer.Typer(help="Say what should raise an alert, in plain words.", rich_markup_mode=None)
schedule_app = typer.Typer(help="Manage digests, periodic checks and nightly work.", rich_markup_mode=None)
alert_app = typer.Typer(help="Review alerts.", rich_markup_mode=None)
notify_app = typer.Typer(help="Choose where alerts go, and when.", rich_markup_mode=None)

Text = Annotated[str, Argument(metavar="TEXT", help="Such as 'tell me if someone is on the porch at night'.")]
Level = Literal["info", "warning", "critical"]
Ids = Annotated[list[int], Argument(metavar="ID...", min=1, max=MAX_ID)]

OFF = "off"
_SEVERITY_STYLES = {"info": "", "warning": "yellow", "critical": "bold red"}


@rule_app.command()
def add(
    text: Text,
    yes: Annotated[bool, Option("--yes", "-y", help="Save it without asking.")] = False,
    severity: Annotated[Level | None, Option(help="Overrides the severity in the text.")] = None,
    cooldown: Annotated[str | None, Option(metavar="LENGTH", help="Such as 10m.")] = None,
    as_json: Json = False,
) -> None:
    """Show how a sentence is understood, and save it as a rule or a schedule."""
    from gatepost.rpc.messages import AcceptProposalRequest

    proposal = _propose(text, severity, cooldown)
    show = terminal.note if as_json else terminal.show_line
    for line in proposal.understood:
        show(line)
    for line in proposal.not_understood:
        terminal.warn(line)
    if not yes and not sys.stdin.isatty():
        raise CommandError("Nothing was saved. Add --yes to save it.")
    if not yes and not typer.confirm("Save it?", default=True, err=True):
        raise typer.Exit(1)
    key = call(AcceptProposalRequest(proposal=proposal)).id
    terminal.show_result(
        as_json,
        {"id": key, **proposal.model_dump(mode="json")},
        f"Saved as {'rule' if proposal.rule else 'schedule'} {key}.",
    )


@rule_app.command("try")
def try_rule(
    text: Text,
    days: Annotated[int, Option(min=1, max=3650, metavar="N", help="How many recent days to try.")] = 7,
    as_json: Json = False,
) -> None:
    """Show which past events a rule would have matched. Nothing is saved."""
    from gatepost.rpc.messages import TryRuleRequest

    if (proposal := _propose(text, None, None)).rule is None:
        raise CommandError("That is a schedule, which looks at live pictures and not at past events")
    result = call(TryRuleRequest(rule=proposal.rule, days=days), write=False)
    if as_json:
        terminal.show_json(proposal.model_dump(mode="json") | result.model_dump(mode="json"))
        return
    for line in (*proposal.understood, *proposal.not_understood):
        terminal.show_line(line)
    ids = ", ".join(f"#{each}" for each in result.event_ids[:20])
    before = ", before the model's check" if proposal.rule.condition else ""
    matches = format_count(len(result.event_ids), "event")
    terminal.show(f"In {format_count(days, 'day')} it matches {matches}{before}{f': {ids}' if ids else ''}.")
    verdict_text = {True: "confirms it", False: "says no", None: "is unsure"}
    for event_id, verdict in result.verdicts.items():
        terminal.show(f"#{event_id}: the model {verdict_text[verdict]}.")


@rule_app.command("list")
def list_rules(as_json: Json = False) -> None:
    """List the rules."""
    with open_agent() as agent:
        _show_rules(agent.rules.all(), as_json)


@rule_app.command()
def on(rule_id: Id, as_json: Json = False) -> None:
    """Turn a rule on."""
    _change_rule(rule_id, True, as_json)


@rule_app.command()
def off(rule_id: Id, as_json: Json = False) -> None:
    """Turn a rule off, and keep it."""
    _change_rule(rule_id, False, as_json)


@rule_app.command()
def remove(rule_id: Id, as_json: Json = False) -> None:
    """Remove a rule. Its alerts stay."""
    _change_rule(rule_id, None, as_json)


def _propose(text: str, severity: str | None, cooldown: str | None) -> RuleProposal:
    from agent.query.rule import Severity

    cooldown_s = None if cooldown is None else inputs.read_seconds("--cooldown", cooldown)
    with open_agent() as agent:
        level = Severity(severity) if severity else None
        return agent.rules.propose(inputs.read_text("The rule", text), level, cooldown_s)


def _change_rule(rule_id: int, enabled: bool | None, as_json: bool) -> None:
    from gatepost.rpc.messages import ChangeRuleRequest

    _show_rules(call(ChangeRuleRequest(rule_id=rule_id, enabled=enabled)).rules, as_json)


def _show_rules(rules: list[StoredRule], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"rules": rules})
        return
    for each in rules:
        terminal.show_line(f"{each.id}. {each.text}{'' if each.enabled else ' (off)'}", "bold")
        terminal.show_line(f"   {'; '.join(each.rule.describe())}")
    if not rules:
        terminal.show("There are no rules, so nothing raises an alert.")


schedule_app.command("add")(add)


@schedule_app.command("list")
def list_schedules(as_json: Json = False) -> None:
    """List the schedules, with their next and last runs."""
    with open_agent() as agent:
        _show_schedules(agent.schedules.all(), as_json)


@schedule_app.command("set")
def change_schedule(
    schedule_id: Id,
    at: Annotated[str | None, Option(metavar="HH:MM", help="The time of day.")] = None,
    days: Annotated[str | None, Option(metavar="mon,thu|all", help="The days of the week.")] = None,
    every: Annotated[str | None, Option(metavar="LENGTH", help="For a periodic check, such as 10m.")] = None,
    enabled: Annotated[bool | None, Option("--on/--off", help="Whether it runs.")] = None,
    as_json: Json = False,
) -> None:
    """Change when a schedule runs."""
    from gatepost.rpc.messages import ChangeScheduleRequest

    request = ChangeScheduleRequest(
        schedule_id=schedule_id,
        enabled=enabled,
        at=None if at is None else inputs.read_clock("--at", at),
        weekdays=None if days is None else inputs.read_weekdays("--days", days),
        every_s=None if every is None else inputs.read_seconds("--every", every),
    )
    _show_schedules([each for each in call(request).schedules if each.id == schedule_id], as_json)


@schedule_app.command()
def run(schedule_id: Id, as_json: Json = False) -> None:
    """Run a schedule now. Any message is sent by serve."""
    from gatepost.rpc.messages import RunScheduleRequest

    result = call(RunScheduleRequest(schedule_id=schedule_id))
    if as_json:
        terminal.show_json(result)
    else:
        terminal.show_text(result.summary)
    raise typer.Exit(FAILED if result.failed else 0)


@schedule_app.command()
def history(schedule_id: Id, as_json: Json = False) -> None:
    """Show a schedule's last fifty runs, newest first."""
    with open_agent() as agent:
        found = [each for each in agent.schedules.all(num_runs=50) if each.id == schedule_id]
    if not found:
        raise CommandError(f"there is no schedule {schedule_id}")
    if as_json:
        terminal.show_json({"runs": found[0].runs})
        return
    for each in found[0].runs:
        terminal.show_text(
            f"{format_datetime(each.start, year=False)}{' FAILED' if each.failed else ''}: {each.summary}"
        )
    if not found[0].runs:
        terminal.show("It has not run yet.")


@schedule_app.command("remove")
def remove_schedule(schedule_id: Id, as_json: Json = False) -> None:
    """Remove a schedule, and its history."""
    from gatepost.rpc.messages import ChangeScheduleRequest

    _show_schedules(call(ChangeScheduleRequest(schedule_id=schedule_id, remove=True)).schedules, as_json)


def _show_schedules(schedules: list[StoredSchedule], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"schedules": schedules})
        return
    for each in schedules:
        due = f"next {format_weekday_time(each.next_run)}" if each.next_run else "off"
        last = "".join(
            f"; last {format_weekday_time(run.start)}{', which failed' if run.failed else ''}"
            for run in each.runs
        )
        terminal.show_line(f"{each.id}. {each.text} ({due}{last})", "bold")
        terminal.show_line(f"   {'; '.join(each.schedule.describe())}")


@alert_app.command("list")
def list_alerts(
    state: Annotated[
        Literal["new", "acknowledged", "wrong", "quieted"] | None, Option(help="Only alerts in this state.")
    ] = None,
    limit: Annotated[int, Option(min=1, max=10_000, metavar="N", help="The maximum number to list.")] = 50,
    as_json: Json = False,
) -> None:
    """List the alerts, newest first."""
    with open_agent() as agent:
        _show_alerts(agent.alerts.all(state=state, limit=limit), as_json)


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
    as_json: Json = False,
) -> None:
    """Send alerts to ntfy, Telegram, Slack, Discord, email, a webhook or any other Apprise service."""
    from agent.query.rule import Severity
    from gatepost.rpc.messages import AddDestinationRequest

    url = inputs.read_text("The address", url)
    added = call(
        AddDestinationRequest(url=url, least_severity=Severity(min_severity), digests=not no_digests)
    )
    terminal.show_result(as_json, added, f"Added {added.url}. To try it: gatepost notify test {added.id}")


@notify_app.command("list")
def list_destinations(as_json: Json = False) -> None:
    """Show the destinations with their failures, the quiet hours, any snooze, and the MQTT broker."""
    with open_agent() as agent:
        found, preferences = agent.destinations.all(), agent.alerts.preferences()
        broker, broker_error = agent.destinations.broker()
    lines = [
        f"{each.id}. {each.url}: {each.least_severity} and above{', and digests' if each.digests else ''}; "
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
    """Send no alerts for a while, such as 2h. They are still listed."""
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
