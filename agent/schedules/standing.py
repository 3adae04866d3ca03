"""A standing check: one question, put to a live view again and again."""

from datetime import datetime
from typing import Any

from agent.alerts.preferences import read_preferences
from agent.alerts.rule import Severity, is_within, spelt_length
from agent.ask.answering.present import Eyes, live_scene
from agent.delivery.outbox import Notice, is_hushed
from agent.jobs.executor import Executor, Priority
from agent.looking.judge import CONFIRMED, Judge
from agent.looking.look import look
from agent.results import Result
from agent.schedules.outcome import Outcome
from agent.schedules.schedule import Schedule
from agent.site import Site
from agent.status import camera_status
from agent.store.alert_tables import AlertRow
from agent.store.cameras import find_camera
from camera.detection import DetectorError
from camera.names import fold
from vlm_engine.errors import ModelError

BLIND_RUNS = 5
"""After this many with no answer the owner is told, since silence would read as all being well."""


class State(Result):
    answer: bool | None = None
    since: datetime | None = None
    told: bool | None = None
    """The answer that the owner last had."""
    blind_runs: int = 0


def advance(
    state: State, answer: bool | None, now: datetime, held_s: float | None
) -> tuple[State, str | None]:
    """Also returns what there is to tell. It is policy only."""
    if answer is None:
        state = state.model_copy(update={"blind_runs": state.blind_runs + 1})
        return state, "cannot tell" if state.blind_runs == BLIND_RUNS else None
    since = state.since if answer == state.answer and state.since else now
    told = False if state.told is None and held_s is not None else state.told
    is_news = answer != told and (not answer or (now - since).total_seconds() >= (held_s or 0))
    news = ("yes" if answer else "no") if is_news else None
    return State(answer=answer, since=since, told=answer if is_news else told), news


def check(
    site: Site, executor: Executor, eyes: Eyes, text: str, schedule: Schedule, memory: dict[str, Any] | None
) -> Outcome:
    now, [camera] = site.clock(), schedule.cameras
    with site.database.read() as session:
        preferences, row = read_preferences(session), find_camera(session, camera)
    before, mode = State.model_validate(memory or {}), preferences.mode
    if schedule.mode not in (None, mode) or not is_within(
        now.astimezone(site.zone), schedule.hours, schedule.weekdays
    ):
        return Outcome("It is not active now.", memory=State(told=before.told).model_dump(mode="json"))
    answer, jpeg, summary = _look(site, executor, eyes, schedule, now)
    state, news = advance(before, answer, now, schedule.held_s)
    if news and is_hushed(
        preferences, schedule.severity, now.astimezone(site.zone)
    ):  # It is told afterwards.
        state, news = state.model_copy(update={"told": before.told, "blind_runs": before.blind_runs}), None
    kept, has_failed = state.model_dump(mode="json"), jpeg is None
    if news is None:
        return Outcome(summary, has_failed, memory=kept)
    title = f"{camera}: {schedule.question} {news.capitalize()}"
    if news == "yes" and schedule.held_s and state.since:
        title += f", for {spelt_length((now - state.since).total_seconds())}"
    severity = Severity.WARNING if answer is None else schedule.severity
    certainty = "unconfirmed" if answer is None else "confirmed"
    alert = AlertRow(
        kind="check",
        camera_id=row.id if row else None,
        start_at=now,
        title=title,
        reasons=[text],
        severity=severity,
        certainty=certainty,
    )
    notice = Notice(
        title, f"{now.astimezone(site.zone):%a %H:%M}. {summary} Check: {text}", severity, picture=jpeg
    )
    return Outcome(summary, has_failed, notice, [alert], kept)


def _look(
    site: Site, executor: Executor, eyes: Eyes, schedule: Schedule, now: datetime
) -> tuple[bool | None, bytes | None, str]:
    [name] = schedule.cameras
    is_clear = any(
        fold(c.name) == fold(name) and c.state in ("watching", "not_analysed") for c in camera_status(site)
    )
    if not (jpeg := eyes.newest_picture(name) if is_clear else None):
        return None, None, f"{name} has no live picture."
    try:
        scene = live_scene(site, name, schedule.zones, jpeg, now, eyes.new_detector)
        verdict = look(scene, schedule.question, Judge(executor, Priority.SCHEDULED))
    except (ModelError, DetectorError) as error:
        return None, None, f"The model failed: {error}"
    # A state that flickers would send a message each time, so only a clear answer counts.
    if abs(verdict.evidence) < CONFIRMED / 2:
        return None, jpeg, "The model is unsure."
    return verdict.answer, jpeg, f"The model says {'yes' if verdict.answer else 'no'}."
