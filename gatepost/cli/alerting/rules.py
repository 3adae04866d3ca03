"""`rule add`, `try`, `list`, `on`, `off` and `remove`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from gatepost.cli import terminal
from gatepost.cli.alerting.shared import Id, call, reading
from gatepost.cli.common import Json
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from agent.alerts.results import Proposal, StoredRule

app = typer.Typer(help="Say what is worth an alert, in plain words.", rich_markup_mode=None)

Text = Annotated[str, Argument(metavar="TEXT", help="Such as 'tell me if someone is on the porch at night'.")]
Level = Literal["info", "warning", "critical"]


@app.command()
def add(
    text: Text,
    yes: Annotated[bool, Option("--yes", "-y", help="Save it without asking.")] = False,
    severity: Annotated[Level | None, Option(help="In place of the sentence's.")] = None,
    cooldown: Annotated[str | None, Option(metavar="LENGTH", help="Such as 10m.")] = None,
    as_json: Json = False,
) -> None:
    """Show what a sentence is taken to mean, and save it as a rule or a schedule."""
    from gatepost.requests.alerts import AcceptRequest

    proposal = _propose(text, severity, cooldown)
    for line in proposal.understood:
        terminal.note(line) if as_json else terminal.show(terminal.line(line))
    for line in proposal.not_understood:
        terminal.warn(line)
    if not yes and not sys.stdin.isatty():
        raise CommandError("Nothing was saved. Add --yes to save it.")
    if not yes and not typer.confirm("Save it?", default=True, err=True):
        raise typer.Exit(1)
    key = call(AcceptRequest(proposal=proposal)).id
    if as_json:
        terminal.show_json({"id": key, **proposal.model_dump(mode="json")})
    else:
        terminal.show(f"Saved as {'rule' if proposal.rule else 'schedule'} {key}.")


@app.command("try")
def try_out(
    text: Text,
    days: Annotated[int, Option(min=1, max=3650, metavar="N", help="Of the latest events.")] = 7,
    as_json: Json = False,
) -> None:
    """Show which past events a rule would have matched. Nothing is saved."""
    from gatepost.requests.alerts import TrialRequest

    if (proposal := _propose(text, None, None)).rule is None:
        raise CommandError("That is a schedule, which looks at live pictures and not at past events")
    trial = call(TrialRequest(rule=proposal.rule, days=days), write=False)
    if as_json:
        terminal.show_json(proposal.model_dump(mode="json") | trial.model_dump(mode="json"))
        return
    for line in (*proposal.understood, *proposal.not_understood):
        terminal.show(terminal.line(line))
    ids = ", ".join(f"#{each}" for each in trial.event_ids[:20])
    before = ", before the model's check" * bool(proposal.rule.condition)
    terminal.show(
        f"In {days} days it matches {len(trial.event_ids):,} events{before}{f': {ids}' if ids else ''}."
    )
    said = {True: "confirms it", False: "says no", None: "is unsure"}
    for event_id, verdict in trial.verdicts.items():
        terminal.show(f"#{event_id}: the model {said[verdict]}.")


@app.command("list")
def list_rules(as_json: Json = False) -> None:
    """List the rules."""
    with reading() as agent:
        _show(agent.rules.all(), as_json)


@app.command()
def on(rule_id: Id, as_json: Json = False) -> None:
    """Turn a rule on."""
    _change(rule_id, True, as_json)


@app.command()
def off(rule_id: Id, as_json: Json = False) -> None:
    """Turn a rule off, and keep it."""
    _change(rule_id, False, as_json)


@app.command()
def remove(rule_id: Id, as_json: Json = False) -> None:
    """Remove a rule. Its alerts stay."""
    _change(rule_id, None, as_json)


def _propose(text: str, severity: str | None, cooldown: str | None) -> Proposal:
    from agent.alerts.rule import Severity
    from gatepost.cli import inputs

    cooldown_s = None if cooldown is None else inputs.read_seconds("--cooldown", cooldown)
    with reading() as agent:
        level = Severity(severity) if severity else None
        return agent.rules.propose(inputs.read_text("The rule", text), level, cooldown_s)


def _change(rule_id: int, enabled: bool | None, as_json: bool) -> None:
    from gatepost.requests.alerts import RuleRequest

    _show(call(RuleRequest(rule_id=rule_id, enabled=enabled)).rules, as_json)


def _show(rules: list[StoredRule], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"rules": [each.model_dump(mode="json") for each in rules]})
        return
    for each in rules:
        terminal.show(terminal.line(f"{each.id}. {each.text}{' (off)' * (not each.enabled)}", "bold"))
        terminal.show(terminal.line(f"   {'; '.join(each.rule.spelt_out())}"))
    if not rules:
        terminal.show("There are no rules, so nothing raises an alert.")
