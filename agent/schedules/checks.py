"""Periodic checks: one question about each camera's live picture, with an alert when the answer changes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from agent.alerts.matching import find_check_mute, is_active
from agent.alerts.titles import format_objects
from agent.ask.live import LiveVision, live_scene
from agent.context import AppContext
from agent.db.alert_tables import AlertRow
from agent.db.cameras import find_camera
from agent.inference.requests import InferenceClient, Priority
from agent.language.visual_questions import (
    VisualQuestion,
    parse_visual_question,
    presence_question,
    with_article,
)
from agent.language.vocabulary import KIND_OF_LABEL, KIND_OF_WORD, ObjectKind
from agent.notifications.outbox import Notification, enabled_rules, is_silenced, read_preferences
from agent.query.filter import Filter
from agent.query.rule import Schedule, Severity
from agent.schedules.jobs import RunResult
from agent.schemas import Result
from agent.status import camera_status
from agent.vision.vqa import CONFIRMED_SCORE, VisualQA, YesNoScorer
from camera.detection import DetectorError
from camera.names import fold
from common.text import format_duration, format_weekday_time
from vlm_engine.errors import ModelError

MAX_UNANSWERED_RUNS = 5
"""After this many runs with no answer the owner is notified, so silence can be trusted."""


class CheckState(Result):
    """What a check remembers about one camera."""

    answer: bool | None = None
    since: datetime | None = None
    told: bool | None = None
    """The last answer that was sent to the owner."""
    blind_runs: int = 0
    """The number of consecutive runs with no answer."""
    muted: str | None = None
    """The change that is listed as muted, and that is sent if it still holds when the mute ends."""


class CheckMemory(Result):
    """What a check remembers between runs. It is stored as JSON."""

    cameras: dict[str, CheckState]


@dataclass(frozen=True, slots=True)
class _Look:
    """The result of looking at one camera."""

    answer: bool | None
    jpeg: bytes | None
    summary: str


def _advance(
    state: CheckState, answer: bool | None, now: datetime, held_s: float | None
) -> tuple[CheckState, str | None]:
    """Returns the next state, and the answer to send to the owner, if any."""
    if answer is None:
        state = state.model_copy(update={"blind_runs": state.blind_runs + 1})
        return state, "cannot tell" if state.blind_runs == MAX_UNANSWERED_RUNS else None
    since = state.since if answer == state.answer and state.since else now
    last_sent = False if state.told is None and held_s is not None else state.told
    has_changed = answer != last_sent and (not answer or (now - since).total_seconds() >= (held_s or 0))
    change = ("yes" if answer else "no") if has_changed else None
    return CheckState(answer=answer, since=since, told=answer if has_changed else last_sent), change


def run_check(
    ctx: AppContext,
    inference: InferenceClient,
    vision: LiveVision,
    text: str,
    schedule: Schedule,
    memory: dict[str, Any] | None,
) -> RunResult:
    """Runs a periodic check on each of its cameras in turn. The scheduler applies its start and expiry."""
    now, cameras = ctx.clock(), _cameras(ctx, schedule)
    before = _load_states(ctx, schedule, memory or {})
    with ctx.database.read() as session:
        mode = read_preferences(session).mode
    if not is_active(schedule.changed(starts=None, expires=None), now, mode, ctx.calendar):
        idle = {name: CheckState(told=state.told) for name, state in before.items()}
        return RunResult("It is not active now.", state=CheckMemory(cameras=idle))
    if not cameras:
        lack = "None of its cameras has its zones." if schedule.zones else "There is no live camera."
        return RunResult(lack, has_failed=True)
    looks = {name: _look(ctx, inference, vision, schedule, name) for name in cameras}
    states, alerts, notifications = {}, list[AlertRow](), list[Notification]()
    for name, look in looks.items():
        states[name], alert, notification = _report(ctx, text, schedule, name, look, before.get(name), now)
        alerts += filter(None, [alert])
        notifications += filter(None, [notification])
    summary = " ".join(
        f"{name}: {look.summary}" if len(looks) > 1 else look.summary for name, look in looks.items()
    )
    has_failed = any(look.jpeg is None for look in looks.values())
    return RunResult(summary, has_failed, notifications, alerts, CheckMemory(cameras=states))


def _cameras(ctx: AppContext, schedule: Schedule) -> list[str]:
    """Returns the chosen cameras, or else the live ones. With zones, only those that have one."""
    configs = [config for config in ctx.camera_configs().values() if not config.is_folder]
    chosen = [
        name for name in schedule.cameras or [each.name for each in configs] if schedule.has_camera(name)
    ]
    zoned = {fold(each.name) for each in configs if any(z.name in schedule.zones for z in each.layout.zones)}
    with_zones = [name for name in chosen if fold(name) in zoned]
    return with_zones if schedule.zones else chosen


def _load_states(ctx: AppContext, schedule: Schedule, memory: Mapping[str, Any]) -> dict[str, CheckState]:
    """Returns each camera's state by its current name. Format 5 stored only the state of its one camera."""
    if "cameras" not in memory:
        return {name: CheckState.model_validate(memory) for name in schedule.cameras[:1]}
    history = ctx.registry.history()
    return {
        name if ctx.camera_config(name) else history.current_name(name): state
        for name, state in CheckMemory.model_validate(memory).cameras.items()
    }


def _report(
    ctx: AppContext,
    text: str,
    schedule: Schedule,
    camera: str,
    look: _Look,
    before: CheckState | None,
    now: datetime,
) -> tuple[CheckState, AlertRow | None, Notification | None]:
    """Returns a camera's next state, with the alert and the message if its answer has changed."""
    before, local = before or CheckState(), now.astimezone(ctx.zone)
    state, change = _advance(before, look.answer, now, schedule.held_s)
    if change is None:
        return state, None, None
    with ctx.database.read() as session:
        preferences, row = read_preferences(session), find_camera(session, camera)
        mute = find_check_mute(enabled_rules(session), schedule, camera, now, preferences.mode, ctx.calendar)
    severity = Severity.WARNING if look.answer is None else schedule.severity
    unsent = state.model_copy(update={"told": before.told, "blind_runs": before.blind_runs})
    if mute is None and is_silenced(preferences, severity, local):
        return unsent, None, None
    title = f"{camera}: {check_question(schedule)} {change.capitalize()}"
    if change == "yes" and schedule.held_s and state.since:
        title += f", for {format_duration((now - state.since).total_seconds())}"
    alert = AlertRow(
        kind="check",
        camera_id=row.id if row else None,
        start_at=now,
        title=title,
        reasons=[text],
        severity=severity,
        certainty="unconfirmed" if look.answer is None else "confirmed",
    )
    if mute:
        alert.state, alert.muted_by, alert.mute_text = "muted", mute.id, mute.text
        return unsent.model_copy(update={"muted": change}), None if before.muted == change else alert, None
    body = f"{format_weekday_time(local)}. {look.summary} Check: {text}"
    return (
        state,
        alert,
        Notification(title, body, severity, image=look.jpeg, destinations=schedule.destinations),
    )


def check_question(schedule: Schedule) -> str:
    """Returns the question that a check's yes or no answers."""
    fewest, most, objects = schedule.min_count, schedule.max_count, format_objects(schedule, "anything")
    counted = ""
    if fewest or most:
        limits = [f"{word} {count}" for word, count in (("at least", fewest), ("at most", most)) if count]
        counted = f"Is the {objects} count {' and '.join(limits)}?"
    elif not schedule.condition:
        counted = f"Is there {with_article(objects) if schedule.labels else objects}?"
    asked = (
        f"Is the answer to “{schedule.condition}” no?" if schedule.negate_condition else schedule.condition
    )
    return " ".join(filter(None, (counted, asked)))


def _look(
    ctx: AppContext, inference: InferenceClient, vision: LiveVision, schedule: Schedule, name: str
) -> _Look:
    is_online = any(
        fold(c.name) == fold(name) and c.state in ("watching", "not_analysed") for c in camera_status(ctx)
    )
    if not (jpeg := vision.latest_frame(name) if is_online else None):
        return _Look(None, None, f"{name} has no live picture.")
    try:
        scene = live_scene(ctx, name, schedule.zones, jpeg, ctx.clock(), vision.new_detector)
        score = _score(VisualQA(scene, YesNoScorer(inference, Priority.SCHEDULED)), schedule)
    except (ModelError, DetectorError) as error:
        return _Look(None, None, f"The model failed: {error}")
    # Only a clear answer counts, because one that flickers would send a message on every run.
    if abs(score) < CONFIRMED_SCORE / 2:
        return _Look(None, jpeg, "The model is unsure.")
    return _Look(score > 0, jpeg, f"The model says {'yes' if score > 0 else 'no'}.")


def _score(vqa: VisualQA, schedule: Schedule) -> float:
    """Scores whether the check's objects are in view and its condition holds: the lowest of their scores."""
    score = math.inf
    for question in _count_questions(schedule):
        score = min(score, vqa.answer(question).score)
    if schedule.condition and score > -CONFIRMED_SCORE:
        answer = vqa.answer(parse_visual_question(schedule.condition)).score
        score = min(score, -answer if schedule.negate_condition else answer)
    return score


def _count_questions(schedule: Schedule) -> Iterator[VisualQuestion]:
    if not schedule.selected_labels:
        return
    named = {kind.labels: kind for kind in (*KIND_OF_WORD.values(), *KIND_OF_LABEL.values())}

    def kinds_of(form: Filter) -> tuple[ObjectKind, ...]:
        return tuple(
            each
            for labels in form.kinds
            for each in (
                [named[labels]] if labels in named else map(KIND_OF_LABEL.__getitem__, sorted(labels))
            )
        )

    kinds = kinds_of(Filter(labels=schedule.selected_labels))
    fewest, most = schedule.min_count or 1, schedule.max_count or math.inf
    yield VisualQuestion(presence_question(kinds[0]), kinds, True, fewest, most)
    for labels in schedule.kinds if schedule.together else ():
        kinds = kinds_of(Filter(labels=tuple(labels)))
        yield VisualQuestion(presence_question(kinds[0]), kinds, True)
