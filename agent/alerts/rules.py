"""Reads, saves, changes and tries rules. It saves schedules too, since an edit can make one of a rule."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime

from sqlmodel import Session, col, select

from agent.alerts.fields import RuleForm, differing_fields, keep_choices, kind_of
from agent.alerts.forms import FormReader, FormRow, read_rows, stored_form, stored_rule
from agent.alerts.readings import DELIVERY_FIELDS
from agent.alerts.schemas import FormKind, RuleProposal, RuleTestResult, SavedRule, StoredRule
from agent.alerts.titles import MAINTENANCE_TITLES
from agent.alerts.trial import try_rule
from agent.context import AppContext
from agent.db.alert_tables import PendingEventRow, RuleMatchRow, RuleRow, ScheduleRow
from agent.errors import BadInput, NotFound
from agent.health.report import Problem
from agent.inference.requests import InferenceClient
from agent.query.reading import Parsed
from agent.query.rule import Rule, Schedule, Severity
from agent.understanding.service import understand
from agent.validation import validate_text

MAX_RULES, MAX_SCHEDULES = 200, 100
_TIMING_FIELDS = frozenset({"at", "every_s", "weekdays"})


class RuleService:
    """Reads, saves, changes and tries rules. Only a form is ever saved: a sentence just fills one in."""

    def __init__(
        self,
        ctx: AppContext,
        checking: InferenceClient,
        reading: InferenceClient,
        on_schedule_changed: Callable[[], None],
    ) -> None:
        """`checking` answers a rule's condition in a trial, and `reading` reads what the parser cannot."""
        self._ctx, self._checking, self._reading = ctx, checking, reading
        self._on_schedule_changed = on_schedule_changed
        self._problems: tuple[object, list[Problem]] = None, []

    def propose(
        self,
        text: str,
        severity: Severity | None = None,
        cooldown_s: float | None = None,
        *,
        now: datetime | None = None,
    ) -> RuleProposal:
        """Reads a sentence without saving it. `severity` and `cooldown_s` override what it says."""
        text = _clean(text)
        parsed = understand(text, self._reader(now).context, self._reading, expect="rule")
        if parsed.status == "understood" and isinstance(parsed.form, Rule | Schedule):
            parsed = replace(parsed, form=with_overrides(parsed.form, severity, cooldown_s))
        return self.from_parsed(parsed, text, now=now)

    def from_parsed(self, parsed: Parsed, text: str, *, now: datetime | None = None) -> RuleProposal:
        """Shows a sentence that has been read already."""
        return self._with_duplicate(self._reader(now).propose(parsed, _clean(text)))

    def preview(
        self,
        form: RuleForm,
        text: str = "",
        *,
        now: datetime | None = None,
        replacing: tuple[FormKind, int] | None = None,
    ) -> RuleProposal:
        """Shows a form as `add` or `replace` would save it. Raises `BadInput` if it cannot be used."""
        with self._ctx.database.read() as session:
            row = find_row(session, *replacing) if replacing else None
            return _preview(session, FormReader(self._ctx, session, now), form, text, row)

    def add(self, form: RuleForm, text: str = "") -> SavedRule:
        """Saves a form, with `text` as its title. If the same form is saved and on, nothing is added."""
        with self._ctx.database.write() as session:
            shown = _preview(session, FormReader(self._ctx, session), form, text, None)
            key = shown.duplicate_of or self._insert(session, shown, is_enabled=True)
        self._on_schedule_changed()
        return SavedRule(id=key, duplicate=shown.duplicate_of is not None, **dict(shown))

    def replace(
        self, kind: FormKind, key: int, form: RuleForm, text: str = "", *, before: RuleForm | None = None
    ) -> SavedRule:
        """Changes a saved rule or schedule. It gets a new id only if it changes from one to the other.

        `before` is the form that the change was made to. If that is no longer stored, nothing is saved.
        """
        with self._ctx.database.write() as session:
            row = find_row(session, kind, key)
            if before and stored_form(row) != before:
                raise BadInput(
                    f"nothing was saved, because {kind} {key} has just been changed somewhere else"
                )
            saved = self._replace(session, row, form, text)
        self._on_schedule_changed()
        return saved

    def resolve_reading(self, kind: FormKind, key: int, use_new: bool) -> SavedRule:
        """Saves the new reading of a sentence that now reads differently, or keeps the stored form."""
        with self._ctx.database.write() as session:
            row, reader = find_row(session, kind, key), FormReader(self._ctx, session)
            if (new := reader.new_reading(row)) is None:
                raise BadInput(f"the sentence of {kind} {key} has no new reading")
            if not use_new:
                row.is_reading_checked = True
                shown = reader.show(Parsed("understood", stored_form(row), source="form"), row.text)
                return SavedRule(id=key, **dict(shown))
            if new.form is None:
                raise BadInput(f"its sentence cannot be used now, so edit it instead. {new.reading.message}")
            saved = self._replace(
                session, row, keep_choices(new.form, stored_form(row), DELIVERY_FIELDS), row.text
            )
        self._on_schedule_changed()
        return saved

    def all(self) -> list[StoredRule]:
        with self._ctx.database.read() as session:
            reader = FormReader(self._ctx, session)
            rows = session.exec(select(RuleRow).order_by(col(RuleRow.id))).all()
        return [StoredRule(rule=stored_rule(row), **reader.listed_fields(row)) for row in rows]

    def problems(self) -> list[Problem]:
        """The health check for rules and schedules. It reads their sentences again only after a change."""
        with self._ctx.database.read() as session:
            reader = FormReader(self._ctx, session)
            rows = [*read_rows(session, RuleRow), *read_rows(session, ScheduleRow)]
        live = [row for row in rows if row.is_enabled and not reader.has_expired(stored_form(row))]
        key = reader.site, [(row.id, row.text, row.spec, row.is_reading_checked) for row in live]
        if key != self._problems[0]:
            self._problems = key, list(reader.problems(live))
        return self._problems[1]

    def form(self, kind: FormKind, key: int) -> RuleForm:
        with self._ctx.database.read() as session:
            return stored_form(find_row(session, kind, key))

    def enable(self, rule_id: int, on: bool) -> None:
        with self._ctx.database.write() as session:
            row = find_row(session, "rule", rule_id)
            if on and not row.is_enabled:
                self._restart(row)
            row.is_enabled = on

    def remove(self, rule_id: int) -> None:
        with self._ctx.database.write() as session:
            session.delete(find_row(session, "rule", rule_id))

    def test(self, rule: Rule, days: int, *, now: datetime | None = None) -> RuleTestResult:
        """Tries a rule on the last `days` days of footage, up to `now`."""
        return try_rule(self._ctx, self._checking, rule, days, now)

    def _reader(self, now: datetime | None) -> FormReader:
        with self._ctx.database.read() as session:
            return FormReader(self._ctx, session, now)

    def _with_duplicate(self, shown: RuleProposal) -> RuleProposal:
        with self._ctx.database.read() as session:
            return _with_duplicate(session, shown, None)

    def _insert(self, session: Session, shown: RuleProposal, *, is_enabled: bool) -> int:
        assert shown.form
        table, limit = (RuleRow, MAX_RULES) if shown.rule else (ScheduleRow, MAX_SCHEDULES)
        if len(read_rows(session, table)) >= limit:
            raise BadInput(f"there may be at most {limit} {shown.kind}s")
        row = table(text=shown.text, spec=shown.form.model_dump(mode="json"), is_enabled=is_enabled)
        self._restart(row)
        session.add(row)
        session.flush()
        return row.id

    def _restart(self, row: FormRow) -> None:
        """Makes a rule or a schedule count from now."""
        row.memory = None
        if isinstance(row, RuleRow):
            row.since_at = self._ctx.clock()
        else:
            row.done_until = self._ctx.clock()

    def _replace(self, session: Session, row: FormRow, form: RuleForm, text: str) -> SavedRule:
        old = stored_form(row)
        if kind_of(old) != kind_of(form) and kind_of(old) in MAINTENANCE_TITLES:
            raise BadInput(f"“{row.text}” is built in, and cannot be changed into something else")
        reader = FormReader(self._ctx, session)
        shown = _preview(session, reader, form, text, row)
        assert shown.form
        if type(shown.form) is not type(old):
            key = self._insert(session, shown, is_enabled=row.is_enabled)
            session.delete(row)
            return SavedRule(id=key, **dict(shown))
        changed = differing_fields(old, shown.form) - DELIVERY_FIELDS
        if isinstance(row, ScheduleRow) and changed and changed <= _TIMING_FIELDS:
            row.done_until = self._ctx.clock()  # A check keeps its last answer, and does not send it again.
        elif changed:
            self._restart(row)
        if isinstance(row, RuleRow) and changed:
            _evaluate_again(session, row.id)
        row.is_reading_checked = not (shown.text == row.text and reader.stays_flagged(row, shown.form))
        row.text, row.spec = shown.text, shown.form.model_dump(mode="json")
        return SavedRule(id=row.id, **dict(shown))


def with_overrides(form: RuleForm, severity: Severity | None, cooldown_s: float | None) -> RuleForm:
    if cooldown_s is not None and isinstance(form, Schedule):
        raise BadInput("that is a schedule, which has no cooldown")
    overrides = {"severity": severity, "cooldown_s": cooldown_s}
    return form.changed(**{name: value for name, value in overrides.items() if value is not None})


def find_row(session: Session, kind: FormKind, key: int) -> FormRow:
    row = session.get(RuleRow, key) if kind == "rule" else session.get(ScheduleRow, key)
    if row is None:
        raise NotFound(f"there is no {kind} {key}")
    return row


def _clean(text: str) -> str:
    return " ".join(validate_text(text, "rule").split())


def _preview(
    session: Session, reader: FormReader, form: RuleForm, text: str, row: FormRow | None
) -> RuleProposal:
    form = reader.check(form, stored_form(row) if row else None)
    text = _clean(text) if text.strip() else ""
    title = reader.title_after_edit(row, form) if row and text in ("", row.text) else reader.title(form, text)
    return _with_duplicate(session, reader.show(Parsed("understood", form, source="form"), title), row)


def _with_duplicate(session: Session, shown: RuleProposal, own: FormRow | None) -> RuleProposal:
    for row in read_rows(session, RuleRow if shown.rule else ScheduleRow):
        if row is not own and row.is_enabled and stored_form(row) == shown.form:
            return shown.model_copy(update={"duplicate_of": row.id})
    return shown


def _evaluate_again(session: Session, rule_id: int) -> None:
    """Starts again the matches that wait for the model, since their scores may answer another question."""
    waiting = select(RuleMatchRow).where(
        RuleMatchRow.rule_id == rule_id, col(RuleMatchRow.state) == "checking"
    )
    for match in session.exec(waiting).all():
        session.add(PendingEventRow(event_id=match.event_id))
        session.delete(match)
