"""Puts a rule or a schedule into words: its title, and the lines that show how it was read."""

import textwrap
from collections.abc import Iterator, Mapping
from datetime import tzinfo

from agent.alerts.fields import RuleForm, kind_of
from agent.language.vocabulary import KIND_OF_LABEL, KIND_OF_WORD
from agent.query.calendar import format_weekdays
from agent.query.describe import FilterPart, describe_filter
from agent.query.filter import Filter
from agent.query.rule import Rule, Schedule, Severity
from common.text import format_datetime, format_duration, format_list, format_time

MAX_TITLE_CHARS = 200
MAINTENANCE_TITLES = {"review": "Nightly review", "retention": "Retention", "backup": "Database backup"}
_PHRASES = {
    "For": "for {}",
    "At once": "({} at once)",
    "Cameras": "on {}",
    "Zones": "in {}",
    "Crossing": "crossing {}",
    "The model checks": "“{}”",
}
_MUTED = {
    Severity.INFO: "info alerts. Warnings, critical alerts, absences and camera faults are still sent",
    Severity.WARNING: "info and warning alerts. Critical alerts, absences and camera faults are still sent",
    Severity.CRITICAL: "all such alerts, even critical ones. Absences and camera faults are still sent",
}


def format_objects(form: Filter, everything: str) -> str:
    """Such as "person or vehicle", or `everything` if the form names no kind of object."""
    words = {kind.labels: kind.one for kind in (*KIND_OF_WORD.values(), *KIND_OF_LABEL.values())}
    kinds = Filter(labels=form.labels).kinds
    names = [words.get(kind) or format_list(sorted(kind), "or") for kind in kinds]
    text = format_list(names, "with" if form.together else "or") if names else everything
    return f"{text} other than {format_list(form.except_labels, 'or')}" if form.except_labels else text


def make_title(form: RuleForm, zone: tzinfo) -> str:
    """Makes a one-line title from a form's fields."""
    if (kind := kind_of(form)) in MAINTENANCE_TITLES:
        return MAINTENANCE_TITLES[kind]
    details, times = [], []
    for part in describe_filter(_as_filter(form), zone):
        if part.title in _PHRASES:
            details.append(_PHRASES[part.title].format(part.text))
        elif part.title != "What":
            times.append(part.text.removesuffix(", every day").removeprefix("all day, "))
    title = ", ".join([" ".join([_subject(form), *details]), *times])
    if isinstance(form, Schedule):
        title += f", {_format_runs(form).removesuffix(', every day')}"
    return textwrap.shorten(title[0].upper() + title[1:], MAX_TITLE_CHARS, placeholder="…")


def _subject(form: RuleForm) -> str:
    objects = format_objects(form, "anything")
    if isinstance(form, Schedule) and form.job == "digest":
        return f"digest of {form.period}: {objects}" if form.selected_labels else f"digest of {form.period}"
    if isinstance(form, Schedule):
        return f"check for {objects}" if form.selected_labels else "check"
    if form.trigger == "absence":
        length = f" for {format_duration(form.absent_s)}" if form.absent_s else ""
        return f"no {format_objects(form, 'movement')}{length}"
    if form.trigger == "camera":
        return f"a fault that lasts {format_duration(form.dwell_s)}" if form.dwell_s else "a fault"
    return f"mute {objects}" if form.trigger == "mute" else objects


def _as_filter(form: RuleForm) -> Filter:
    """Leaves out the fields that mean something else in this kind, and that are described apart."""
    if kind_of(form) == "camera":
        return form.as_filter().changed(dwell_s=0)
    return form.as_filter().changed(weekdays=()) if kind_of(form) == "digest" else form.as_filter()


def describe_form(form: RuleForm, zone: tzinfo, destinations: Mapping[int, str]) -> list[str]:
    """Returns lines of the form "Label: value" that explain a form. `destinations` holds their names."""
    parts = describe_filter(_as_filter(form), zone, as_rule=kind_of(form) != "digest")
    lines = list(_describe_rule(form, parts) if isinstance(form, Rule) else _describe_schedule(form, parts))
    for label, at in (("Starts", form.starts), ("Expires", form.expires)):
        if at:
            lines.append(f"{label}: {format_datetime(at.astimezone(zone))}")
    if names := [destinations[key] for key in form.destinations if key in destinations]:
        lines.append(f"Sent to: {', '.join(names)}")
    return lines


def _describe_rule(rule: Rule, parts: list[FilterPart]) -> Iterator[str]:
    if rule.trigger == "camera":
        yield f"When: a camera is offline, frozen or covered for {format_duration(rule.dwell_s)}"
        yield "Also: Gatepost itself has a problem, such as a full disk"
    elif rule.trigger == "absence" and rule.absent_s:
        counted = " of its active time" if rule.is_weekly or rule.mode else ""
        yield f"When: there is no sighting for {format_duration(rule.absent_s)}{counted}"
    elif rule.trigger == "absence":
        yield "When: its active hours end with no sighting"
    elif rule.trigger == "mute":
        yield f"Mutes: {_MUTED[rule.severity]}"
    yield from (str(part) for part in parts if rule.trigger != "camera" or part.title != "What")
    if rule.trigger != "mute":
        yield f"Severity: {rule.severity}"
    if rule.cooldown_s and rule.trigger == "sighting":
        yield f"Cooldown: {format_duration(rule.cooldown_s)} on each camera"


def _describe_schedule(schedule: Schedule, parts: list[FilterPart]) -> Iterator[str]:
    yield f"Runs: {_format_runs(schedule)}"
    if schedule.job == "digest":
        yield f"Sends: a digest of {schedule.period}"
        yield from map(str, parts)
    if schedule.job == "check":
        is_said = {"What": schedule.selected_labels, "Active": schedule.is_weekly or schedule.mode}
        for part in parts:
            if part.title == "Cameras" and not schedule.cameras:
                yield f"Looks at: every live camera{part.text.removeprefix('all')}"
            elif part.title == "Cameras":
                yield f"Looks at: {part.text}"
            elif is_said.get(part.title, True):
                yield str(part)
        held = f"has been yes for {format_duration(schedule.held_s)}" if schedule.held_s else "becomes yes"
        when = "changes" if schedule.held_s is None else held
        yield f"Alerts: when the answer {when} ({schedule.severity})"


def _format_runs(schedule: Schedule) -> str:
    if schedule.every_s:
        return f"every {format_duration(schedule.every_s)}"
    return f"at {format_time(schedule.at)}, {format_weekdays(schedule.weekdays)}"
