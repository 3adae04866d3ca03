"""Checks a form against the site, and shows it as a proposal or as a saved rule."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar, cast

from pydantic import ValidationError
from sqlmodel import Session, col, select

from agent.alerts.fields import (
    RuleForm,
    SiteNames,
    check_fields,
    check_times,
    differing_fields,
    find_warnings,
    kind_of,
)
from agent.alerts.readings import DELIVERY_FIELDS, read_again, sentence_says, with_stored_names
from agent.alerts.schemas import RuleProposal, RuleStatus, StoredForm
from agent.alerts.titles import describe_form, make_title
from agent.context import AppContext
from agent.db.alert_tables import DestinationRow, RuleRow, ScheduleRow
from agent.db.cameras import camera_names, removed_cameras
from agent.errors import BadInput, StoreError
from agent.health.report import Problem
from agent.known_names import load_parse_context, service_name
from agent.language.parser import parse
from agent.language.times import read_period
from agent.query.names import resolve_names
from agent.query.reading import Parsed, summarise
from agent.query.rule import Rule, Schedule, Severity
from agent.validation import sanitize_text
from camera.names import fold
from common.text import as_sentence, format_count

FormRow = RuleRow | ScheduleRow
_Form = TypeVar("_Form", Rule, Schedule)

BUILT_IN_SCHEDULES = {
    "Daily digest": Schedule.model_validate({"job": "digest", "at": "08:00"}),
    "Weekly digest": Schedule.model_validate(
        {"job": "digest", "at": "18:00", "weekdays": [6], "period": "last 7 days"}
    ),
    "Nightly review": Schedule.model_validate({"job": "review", "at": "03:00"}),
    "Retention": Schedule.model_validate({"job": "retention", "at": "04:00"}),
    "Database backup": Schedule.model_validate({"job": "backup", "at": "04:30"}),
}
_BUILT_IN_TITLES = {
    *BUILT_IN_SCHEDULES,
    "A person at night",
    "A person while away",
    "A camera is down or covered",
}
"""They are names, and not sentences that a form was read from."""


def stored_form(row: FormRow) -> RuleForm:
    return stored_rule(row) if isinstance(row, RuleRow) else stored_schedule(row)


def stored_rule(row: RuleRow) -> Rule:
    return _read_spec(row, Rule)


def stored_schedule(row: ScheduleRow) -> Schedule:
    return _read_spec(row, Schedule)


def _read_spec(row: FormRow, model: type[_Form]) -> _Form:
    try:
        return model.model_validate(row.spec)
    except ValidationError as error:
        kind = model.__name__.lower()
        raise StoreError(
            f"{kind} {row.id}, “{row.text}”, is damaged: remove it with gatepost {kind} remove {row.id}"
        ) from error


def read_rows(session: Session, table: type[FormRow]) -> Sequence[FormRow]:
    return cast("Sequence[FormRow]", session.exec(select(table).order_by(col(table.id))).all())


class FormReader:
    """Reads forms against the site as it is at one moment. It holds no session."""

    def __init__(self, ctx: AppContext, session: Session, now: datetime | None = None) -> None:
        self._ctx = ctx
        self.context = context = load_parse_context(ctx, session, now or ctx.clock())
        configs = {fold(config.name): config for config in ctx.camera_configs().values()}
        names, removed = camera_names(session), removed_cameras(session)
        destinations = session.exec(select(DestinationRow)).all()
        # Viewers can list the rules, and must not see a destination's address.
        self._destination_names = {
            row.id: row.name or f"destination {row.id} ({service_name(row.url)})" for row in destinations
        }
        watched = [name for name in context.names.cameras if fold(name) in configs]
        self.site = SiteNames(
            known=context.names,
            removed_cameras={names[key] for key in removed if fold(names[key]) not in configs},
            live_cameras=[name for name in watched if not configs[fold(name)].is_folder],
            watched_cameras=watched,
            destinations={row.id: Severity(row.least_severity) for row in destinations},
            calendar=context.calendar,
        )

    def check(self, form: RuleForm, stored: RuleForm | None = None) -> RuleForm:
        """Returns the form with its names spelt as the site does. Raises `BadInput` if it cannot be used.

        What is already in the `stored` form is let through, even a camera that is gone.
        """
        context = self.context
        check_fields(form, stored)
        check_times(form, context.now, context.calendar, stored)
        for key in form.destinations:
            if key not in self.site.destinations and not (stored and key in stored.destinations):
                raise BadInput(f"there is no destination {key}")
        if isinstance(form, Schedule) and not (isinstance(stored, Schedule) and stored.period == form.period):
            read_period(form.period, context)
        form = form.changed(condition=sanitize_text(form.condition))
        return resolve_names(form, with_stored_names(context.names, stored) if stored else context.names)

    def propose(self, parsed: Parsed, text: str, stored: RuleForm | None = None) -> RuleProposal:
        """Shows a reading. A form that cannot be used makes it `unsupported`, with the reason."""
        form = parsed.form if isinstance(parsed.form, Rule | Schedule) else None
        if parsed.status == "understood":
            try:
                if form is None:
                    raise BadInput("that is a question, and not a rule")
                return self.show(replace(parsed, form=self.check(form, stored)), text)
            except BadInput as error:
                parsed = replace(parsed, status="unsupported", message=as_sentence(str(error)))
        reading = summarise(replace(parsed, form=form), self.context)
        return RuleProposal(
            text=text, understood=[], not_understood=[parsed.message], reading=reading, draft=form
        )

    def show(self, parsed: Parsed, title: str) -> RuleProposal:
        """Shows a form that has been checked."""
        form = parsed.form
        assert isinstance(form, Rule | Schedule)
        return RuleProposal(
            text=title,
            rule=form if isinstance(form, Rule) else None,
            schedule=form if isinstance(form, Schedule) else None,
            understood=describe_form(form, self.context.zone, self._destination_names),
            not_understood=[*parsed.notes, *(each.text for each in find_warnings(form, self.site))],
            reading=summarise(parsed, self.context),
        )

    def title(self, form: RuleForm, text: str) -> str:
        """Returns the text, or a title made from the fields if there is none or it says something else.

        A text that the parser cannot read is kept. It is the owner's own title, or a model read it.
        """
        if text:
            parsed = parse(text, self.context, expect="rule")
            if parsed.status != "understood" or self._says(parsed, form):
                return text
        return make_title(form, self.context.zone)

    def title_after_edit(self, row: FormRow, form: RuleForm) -> str:
        """Returns the row's title if it is still true of the changed form, and otherwise a new one."""
        changed = differing_fields(stored_form(row), form)
        if not changed or (row.text in _BUILT_IN_TITLES and changed <= DELIVERY_FIELDS | {"at"}):
            return row.text
        if self.stays_flagged(row, form):
            return row.text
        parsed = parse(row.text, self.context, expect="rule")
        # A title that the parser cannot read is the owner's own, or a model read it.
        is_true = self._says(parsed, form) if parsed.status == "understood" else changed <= DELIVERY_FIELDS
        return row.text if is_true else make_title(form, self.context.zone)

    def stays_flagged(self, row: FormRow, form: RuleForm) -> bool:
        """Whether a sentence reads differently, and the edit changes only how the owner is told."""
        is_same = differing_fields(stored_form(row), form) <= DELIVERY_FIELDS
        return is_same and self.new_reading(row) is not None

    def _says(self, parsed: Parsed, form: RuleForm) -> bool:
        return isinstance(parsed.form, Rule | Schedule) and sentence_says(parsed.form, form)

    def new_reading(self, row: FormRow) -> RuleProposal | None:
        """Returns how a sentence that an earlier release read is read now, if that is different."""
        if row.is_reading_checked or row.text in _BUILT_IN_TITLES:
            return None
        stored = stored_form(row)
        if (parsed := read_again(row.text, stored, self.context, self._ctx.registry.history())) is None:
            return None
        return self.propose(parsed, row.text, stored)

    def listed_fields(self, row: FormRow) -> dict[str, Any]:
        """Returns the fields of `StoredForm`."""
        form, now = stored_form(row), self.context.now
        warnings = list(find_warnings(form, self.site))
        status: RuleStatus = "on"
        if self.has_expired(form):
            status = "expired"
        elif not row.is_enabled:
            status = "off"
        elif any(each.is_fatal for each in warnings):
            status = "broken"
        elif form.starts and now < form.starts:
            status = "waiting"
        return {
            "id": row.id,
            "text": row.text,
            "enabled": row.is_enabled,
            "status": status,
            "understood": describe_form(form, self.context.zone, self._destination_names),
            "warnings": [each.text for each in warnings],
            "new_reading": self.new_reading(row),
        }

    def has_expired(self, form: RuleForm) -> bool:
        return form.expires is not None and form.expires <= self.context.now

    def problems(self, rows: Sequence[FormRow]) -> Iterator[Problem]:
        """Reports the rules and schedules that may not do what the owner asked for."""
        listed = [(row, StoredForm(**self.listed_fields(row))) for row in rows]
        if flagged := [row for row, each in listed if each.new_reading]:
            kinds = dict.fromkeys("rule" if isinstance(row, RuleRow) else "schedule" for row in flagged)
            yield Problem(
                component="destinations",
                kind="rule_reads_differently",
                level="notice",
                summary=f"{format_count(len(flagged), 'rule')} may not do what you asked for",
                detail=f"An earlier version read “{flagged[0].text}” differently than this one does.",
                remedy="Use the new reading or keep yours, on the Rules page. Or run: "
                + "; ".join(f"gatepost {kind} list" for kind in kinds),
            )
        if broken := [each for _, each in listed if each.status == "broken"]:
            yield Problem(
                component="destinations",
                kind="rule_broken",
                level="notice",
                summary=f"{format_count(len(broken), 'rule')} cannot work",
                detail=f"“{broken[0].text}”: {' '.join(broken[0].warnings)}",
                remedy="Change or remove it on the Rules page.",
            )


def missing_schedules(session: Session) -> list[str]:
    """Returns the titles of the built-in schedules that have been removed."""
    forms = [stored_schedule(row) for row in session.exec(select(ScheduleRow))]

    def is_like(form: Schedule, built_in: Schedule) -> bool:
        return kind_of(form) == built_in.job and form.period == built_in.period

    return [title for title, each in BUILT_IN_SCHEDULES.items() if not any(is_like(f, each) for f in forms)]
