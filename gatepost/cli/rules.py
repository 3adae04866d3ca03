"""The `rule` and `schedule` commands."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer
from typer import Argument, Option

from common.text import format_count, format_datetime, format_weekday_time
from gatepost.cli import inputs, terminal
from gatepost.cli.common import Id, Json, call, open_agent, start
from gatepost.cli.form_options import FormOptions, Kind, OptionContext, with_form_options
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from agent.alerts.fields import RuleForm
    from agent.alerts.schemas import (
        FormKind,
        RuleProposal,
        RuleTestResult,
        SavedRule,
        StoredForm,
        StoredRule,
        StoredSchedule,
    )
    from agent.query.rule import Rule

rule_app = typer.Typer(help="Say what should raise an alert, in plain words.", rich_markup_mode=None)
schedule_app = typer.Typer(help="Manage digests, periodic checks and nightly work.", rich_markup_mode=None)

_EXAMPLE = "Such as 'tell me if someone is on the porch at night'."
Text = Annotated[str | None, Argument(metavar="[TEXT]", help=_EXAMPLE, show_default=False)]
NewText = Annotated[str | None, Option("--text", metavar="TEXT", help="A new sentence to fill it from.")]
KindOption = Annotated[Kind | None, Option("--kind", help="What it does.", show_default=False)]
Yes = Annotated[bool, Option("--yes", "-y", help="Save a sentence's reading without asking.")]
Use = Annotated[Literal["new", "mine"], Argument(metavar="new|mine")]

MAX_IDS_SHOWN = 20


@rule_app.command()
@with_form_options
def add(
    options: FormOptions, text: Text = None, kind: KindOption = None, yes: Yes = False, as_json: Json = False
) -> None:
    """Save a rule or a schedule, from a sentence, from options, or from both."""
    from gatepost.rpc.messages import SaveRuleRequest

    proposal = _fill(text, kind, options, as_json)
    _confirm(proposal, as_json, needs_yes=text is not None and not yes)
    _show_saved(call(SaveRuleRequest(form=_form_of(proposal), text=proposal.text)), proposal, as_json)


schedule_app.command("add")(add)


@rule_app.command("edit")
@with_form_options
def edit_rule(
    options: FormOptions,
    rule_id: Id,
    text: NewText = None,
    kind: KindOption = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Change a rule. Fields that no option sets stay as they are."""
    _edit(("rule", rule_id), text, kind, options, yes, as_json)


@schedule_app.command("edit")
@with_form_options
def edit_schedule(
    options: FormOptions,
    schedule_id: Id,
    text: NewText = None,
    kind: KindOption = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Change a schedule. Fields that no option sets stay as they are."""
    _edit(("schedule", schedule_id), text, kind, options, yes, as_json)


def _edit(
    target: tuple[FormKind, int],
    text: str | None,
    kind: Kind | None,
    options: FormOptions,
    yes: bool,
    as_json: bool,
) -> None:
    from gatepost.rpc.messages import SaveRuleRequest

    if text is None and not (kind or options):
        raise CommandError("Say what to change, with --text or an option such as --hours. See --help.")
    with open_agent() as agent:
        before = agent.rules.form(*target)
    proposal = _fill(text, kind, options, as_json, target=target, before=before)
    _confirm(proposal, as_json, needs_yes=text is not None and not yes)
    request = SaveRuleRequest(form=_form_of(proposal), text=proposal.text, replacing=target, before=before)
    _show_saved(call(request), proposal, as_json)


@rule_app.command("try")
def try_rule(
    text: Text = None,
    days: Annotated[int, Option(min=1, max=3650, metavar="N", help="How many recent days to try.")] = 7,
    now: Annotated[str | None, Option(metavar="TIME", help="Read and try it as at this time.")] = None,
    form: Annotated[str | None, Option(metavar="JSON|-", help="Fields, as list --json prints them.")] = None,
    as_json: Json = False,
) -> None:
    """Show what a rule would have done on past events. Nothing is saved."""
    from gatepost.rpc.messages import TryRuleRequest

    moment = inputs.read_time("--now", now, start().timezone)
    proposal = _fill(text, None, FormOptions({}, (), form), as_json, now=moment, may_ask=False)
    if not as_json:
        _show_proposal(proposal, as_json)
    if proposal.rule is None:
        _refuse(proposal, as_json, "That is a schedule, which looks at live pictures and not at past events")
    result = call(TryRuleRequest(rule=proposal.rule, days=days, now=moment), write=False)
    lines = _describe_trial(proposal.rule, result)
    terminal.show_result(as_json, proposal.model_dump(mode="json") | result.model_dump(mode="json"), *lines)


def _describe_trial(rule: Rule, result: RuleTestResult) -> list[str]:
    days = f"In {format_count(result.days, 'day')}"
    if rule.trigger == "camera":
        return ["A camera rule cannot be tried. To see when cameras were down, run: gatepost gaps"]
    if rule.trigger == "absence":
        lines = [f"{days} it would have alerted {format_count(len(result.absences), 'time')}."]
        return lines + [f"{format_datetime(each.at, year=False)}  {each.title}" for each in result.absences]
    ids = ", ".join(f"#{each}" for each in result.event_ids[:MAX_IDS_SHOWN])
    before = ", before the model's check" if rule.condition else ""
    lines = [f"{days} it matches {format_count(len(result.event_ids), 'event')}{before}{ids and f': {ids}'}."]
    said = {True: "the model confirms it.", False: "the model rules it out.", None: "the model is unsure."}
    return lines + [
        f"#{key}: {result.unchecked.get(key) or said[is_met]}" for key, is_met in result.verdicts.items()
    ]


def _fill(
    text: str | None,
    kind: Kind | None,
    options: FormOptions,
    as_json: bool,
    *,
    target: tuple[FormKind, int] | None = None,
    before: RuleForm | None = None,
    now: datetime | None = None,
    may_ask: bool = True,
) -> RuleProposal:
    """Fills a form from the sentence, or else from the stored one, and then applies the options."""
    from agent.alerts.fields import change_form, keep_choices

    if text is None and not (kind or options):
        raise CommandError("Give a sentence, or the rule's fields as options. See --help.")
    read = None if text is None else _read_sentence(text, as_json, now, may_ask)
    form = before
    if read:
        form = keep_choices(_form_of(read), before, ("cooldown_s", "destinations")) if before else read.form
        if not (kind or options or before):
            return read
    changed = change_form(form, kind, options.changes(_option_context()))
    with open_agent() as agent:
        shown = agent.rules.preview(changed, read.text if read else "", now=now, replacing=target)
    if read is None:
        return shown
    reading = shown.reading.model_copy(update={"source": read.reading.source})
    notes = list(dict.fromkeys([*read.not_understood, *shown.not_understood]))
    return shown.model_copy(update={"reading": reading, "not_understood": notes})


def _read_sentence(text: str, as_json: bool, now: datetime | None, may_ask: bool) -> RuleProposal:
    """Reads a sentence. If it is unclear, the owner picks one of the nearest readings, or it is refused."""
    from gatepost.rpc.messages import ProposeRuleRequest

    proposal = call(ProposeRuleRequest(text=inputs.read_text("The rule", text), now=now), write=False)
    if proposal.form:
        return proposal
    choices, is_asked = proposal.reading.choices, may_ask and sys.stdin.isatty() and not as_json
    if choices and is_asked:
        terminal.note(proposal.reading.message)
    for number, choice in enumerate(() if as_json else choices, 1):
        terminal.show_line(f"{number}. {choice.label}: {shlex.quote(choice.text)}")
    if not (choices and is_asked):
        _refuse(proposal, as_json, proposal.reading.message)
    picked = typer.prompt("Which do you mean? Type its number, or 0 for none", type=int, default=0, err=True)
    if not 1 <= picked <= len(choices):
        raise typer.Exit(FAILED)
    return _read_sentence(choices[picked - 1].text, as_json, now, may_ask=False)


def _option_context() -> OptionContext:
    def destination_ids() -> Mapping[str, Sequence[int]]:
        with open_agent() as agent:
            return {each.name: [each.id] for each in agent.destinations.all() if each.name}

    return OptionContext(datetime.now(UTC), start().timezone, destination_ids)


def _form_of(proposal: RuleProposal) -> RuleForm:
    assert proposal.form
    return proposal.form


def _refuse(proposal: RuleProposal, as_json: bool, message: str) -> NoReturn:
    if as_json:
        terminal.show_json(proposal)
    raise CommandError(message)


def _show_proposal(proposal: RuleProposal, as_json: bool) -> None:
    show = terminal.note if as_json else terminal.show_line
    if proposal.reading.source == "model":
        show("Read by: a model, which can be wrong. Check each line.")
    for line in proposal.understood:
        show(line)
    for line in proposal.not_understood:
        terminal.warn(line)


def _confirm(proposal: RuleProposal, as_json: bool, *, needs_yes: bool) -> None:
    """Shows the form, and asks whether to save it. `--yes` cannot answer for a model's reading."""
    _show_proposal(proposal, as_json)
    is_from_model = proposal.reading.source == "model"
    if not (needs_yes or is_from_model):
        return
    if sys.stdin.isatty():
        if not typer.confirm("Save it?", default=not is_from_model, err=True):
            raise typer.Exit(FAILED)
    elif is_from_model:
        fields = shlex.quote(_form_of(proposal).model_dump_json(exclude_defaults=True))
        message = f"Nothing was saved, because a model read it. If it is right, save it with: --form {fields}"
        _refuse(proposal, as_json, message)
    else:
        raise CommandError("Nothing was saved. Add --yes to save it.")


def _show_saved(saved: SavedRule, shown: RuleProposal, as_json: bool) -> None:
    line = f"Saved as {saved.kind} {saved.id}: {saved.text}"
    if saved.duplicate:
        line = f"Nothing was added, because {saved.kind} {saved.id} is the same."
    elif saved.duplicate_of:
        terminal.warn(f"{saved.kind.capitalize()} {saved.duplicate_of} is the same.")
    as_read = {"reading": shown.reading, "not_understood": shown.not_understood}
    terminal.show_result(as_json, saved.model_copy(update=as_read), line)


@rule_app.command("reading")
def resolve_rule(rule_id: Id, use: Use, as_json: Json = False) -> None:
    """For a rule whose sentence now reads differently: use the new reading, or keep yours."""
    _resolve("rule", rule_id, use, as_json)


@schedule_app.command("reading")
def resolve_schedule(schedule_id: Id, use: Use, as_json: Json = False) -> None:
    """For a schedule whose sentence now reads differently: use the new reading, or keep yours."""
    _resolve("schedule", schedule_id, use, as_json)


def _resolve(kind: FormKind, key: int, use: str, as_json: bool) -> None:
    from gatepost.rpc.messages import ResolveReadingRequest

    saved = call(ResolveReadingRequest(kind=kind, key=key, use_new=use == "new"))
    _show_proposal(saved, as_json)
    _show_saved(saved, saved, as_json)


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


def _change_rule(rule_id: int, enabled: bool | None, as_json: bool) -> None:
    from gatepost.rpc.messages import ChangeRuleRequest

    _show_rules(call(ChangeRuleRequest(rule_id=rule_id, enabled=enabled)).rules, as_json)


def _show_rules(rules: list[StoredRule], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"rules": rules})
        return
    for each in rules:
        _show_stored("rule", each, [] if each.status == "on" else [_STATUS_TEXT[each.status]])
    if not rules:
        terminal.show("There are no rules, so nothing raises an alert.")


_STATUS_TEXT = {"off": "off", "expired": "expired", "waiting": "not started yet", "broken": "cannot work"}


def _show_stored(kind: FormKind, stored: StoredForm, marks: Sequence[str]) -> None:
    terminal.show_line(
        f"{stored.id}. {stored.text}{f' ({text})' if (text := '; '.join(marks)) else ''}", "bold"
    )
    terminal.show_line(f"   {'; '.join(stored.understood)}")
    for warning in stored.warnings:
        terminal.show_line(f"   {warning}", "yellow")
    if new := stored.new_reading:
        command = f"gatepost {kind} reading {stored.id}"
        now = f"It now reads as: {'; '.join(new.understood)}" if new.form else new.reading.message
        change = (
            f"To use that: {command} new" if new.form else f"To change it: gatepost {kind} edit {stored.id}"
        )
        terminal.show_line(f"   This may not do what its sentence says. {now}", "yellow")
        terminal.show_line(f"   {change}. To keep yours: {command} mine", "yellow")


@schedule_app.command("list")
def list_schedules(as_json: Json = False) -> None:
    """List the schedules, with their next and last runs."""
    with open_agent() as agent:
        _show_schedules(agent.schedules.all(), as_json)
        if not as_json and (missing := agent.schedules.missing()):
            terminal.show_line(f"Removed: {', '.join(missing)}. To undo that: gatepost schedule restore")


@schedule_app.command("set")
@with_form_options
def change_schedule(
    options: FormOptions,
    schedule_id: Id,
    enabled: Annotated[bool | None, Option("--on/--off", help="Whether it runs.")] = None,
    as_json: Json = False,
) -> None:
    """Turn a schedule on or off, or change its fields."""
    from pydantic_core import to_jsonable_python

    from gatepost.rpc.messages import ChangeScheduleRequest

    changes: dict[str, Any] = to_jsonable_python(options.changes(_option_context()))
    request = ChangeScheduleRequest(schedule_id=schedule_id, enabled=enabled, changes=changes)
    _show_schedules([each for each in call(request).schedules if each.id == schedule_id], as_json)


@schedule_app.command()
def restore(as_json: Json = False) -> None:
    """Bring back the built-in schedules that have been removed."""
    from gatepost.rpc.messages import RestoreSchedulesRequest

    _show_schedules(call(RestoreSchedulesRequest()).schedules, as_json)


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
        marks = [] if each.status == "on" else [_STATUS_TEXT[each.status]]
        if each.next_run:
            marks.append(f"next {format_weekday_time(each.next_run)}")
        for run in each.runs:
            marks.append(f"last {format_weekday_time(run.start)}{', which failed' if run.failed else ''}")
        _show_stored("schedule", each, marks)
