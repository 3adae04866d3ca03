"""Examines whether alerts reach anyone, and whether scheduled work gets done."""

from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime

from agent.delivery.sending import TEXT_ONLY
from gatepost.doctor.check import Check
from gatepost.local import LocalService
from gatepost.settings import Settings


def alerts(settings: Settings) -> Iterator[Check]:
    with closing(LocalService(settings)) as service:
        agent = service.agent
        destinations, (broker, fault) = agent.destinations.all(), agent.destinations.broker()
        schedules, until, is_live = (
            agent.schedules.all(),
            agent.alerts.preferences().snoozed_until,
            agent.camera_status(),
        )
    if is_live and not destinations:
        yield Check("alerts", "note", "they are sent nowhere", "Run: gatepost notify add APPRISE_URL")
    if until and until > datetime.now(UTC):
        yield Check("alerts", "note", f"snoozed until {until:%a %H:%M}", "Run: gatepost notify snooze off")
    for each in destinations:
        detail = f"{each.url}: {each.pending} waiting, {each.failed} failed in the last week"
        if each.last_error and each.last_error.startswith(TEXT_ONLY):
            remedy = "Let that server take pictures (ntfy: attachment-cache-dir). The next alert clears this."
            yield Check("alerts", "note", f"{detail}; {each.last_error}", remedy)
        elif each.last_error:
            yield Check(
                "alerts", "fault", f"{detail}; {each.last_error}", f"Run: gatepost notify test {each.id}"
            )
        else:
            yield Check("alerts", "note" if each.failed else "ok", detail)
    if broker:
        yield (
            Check("MQTT", "note", fault, "Check the broker and its password.")
            if fault
            else Check("MQTT", "ok", broker)
        )
    for schedule in schedules:
        if schedule.enabled and schedule.runs and schedule.runs[0].failed:
            remedy = f"Mend that, and run: gatepost schedule run {schedule.id}"
            yield Check("schedule", "note", f"{schedule.text}: {schedule.runs[0].summary}", remedy)
