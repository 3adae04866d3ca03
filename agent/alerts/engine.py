"""Evaluates the rules against new events, and has the VLM verify conditions such as "wearing red"."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import partial

from sqlmodel import Session, col, delete, select
from sqlmodel.sql.expression import SelectOfScalar

from agent.alerts.absence import AbsenceWatcher
from agent.alerts.create import create_alert
from agent.alerts.failures import RuleFailures
from agent.alerts.matching import MAX_UPLOAD_DELAY, EventMatcher, Rules, TrackMatch
from agent.context import AppContext
from agent.db.alert_tables import PendingEventRow, RuleMatchRow, RuleRow
from agent.db.events import event_row
from agent.db.tables import CameraRow, EventRow
from agent.errors import AgentError, NotFound
from agent.health.report import HealthMonitor
from agent.inference.requests import InferenceClient, NoWorkerAvailable, Priority
from agent.inference.schemas import EngineTask
from agent.media.clips import clip_span, load_masked_event
from agent.media.service import MediaService
from agent.notifications.dispatcher import Dispatcher, describe_next_message
from agent.notifications.mqtt import MqttPublisher
from agent.notifications.outbox import enabled_rules, read_preferences
from agent.periodic import WorkerLoop
from agent.query.rule import Rule
from agent.vision.captioner import find_subjects
from agent.vision.vqa import CLEAR_SCORE, CONFIRMED_SCORE, UNSURE_SCORE, YesNoScorer
from camera.snapshots import Rgb, take_snapshot
from camera.types import DetectedEvent, Label, Snapshot
from camera.video import VideoError, VideoFile
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

VERIFY_TIMEOUT = timedelta(seconds=30)
"""How long after an event ends the model has to verify a condition."""
BATCH_SIZE = 50
MAX_BATCH_S = 0.25
"""A batch ends early after this long, because no other thread can write meanwhile."""

EVALUATE_EVERY_S = 1.0
SEND_EVERY_S = 0.25
ABSENCES_EVERY_S = 5.0

MAX_FRAMES = 6
NEARBY_OFFSETS_S = (1.0, -1.0)
MAX_CROPS = 2
MAX_CROP_OFFSET_S = 0.5
UPRIGHT_PENALTY = 1.0
"""Subtracted from the score for "lying" if every person's box is taller than it is wide.

Models half believe that anyone on a floor is lying. It is not a veto, because a person who lies head-on to
the camera also has a tall box.
"""
_LYING = re.compile(r"\b(?:lying|fallen|falling|collapsed)\b")


class RuleEngine:
    """Evaluates the rules against stored events. It never waits for a model.

    Events imported from older files are history: they get alerts for review, but no messages.
    """

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx
        self.failures = RuleFailures(ctx.clock)

    def evaluate_pending(self) -> None:
        """Evaluates the rules against every event that is new or has changed."""
        while self._exists(select(PendingEventRow.id)):
            with self._ctx.database.write() as session:
                ids = session.exec(
                    select(PendingEventRow.event_id).order_by(col(PendingEventRow.id)).limit(BATCH_SIZE)
                ).all()
                rules, deadline_s = enabled_rules(session), time.monotonic() + MAX_BATCH_S
                for event_id in dict.fromkeys(ids):
                    self._evaluate(session, session.get_one(EventRow, event_id), rules)
                    session.exec(delete(PendingEventRow).where(col(PendingEventRow.event_id) == event_id))
                    if time.monotonic() >= deadline_s:
                        break

    def expire_verifications(self) -> None:
        """Sends an unconfirmed alert for each match that the model did not verify in time."""
        is_late = (RuleMatchRow.state == "checking", col(RuleMatchRow.deadline_at) <= self._ctx.clock())
        if self._exists(select(RuleMatchRow.id).where(*is_late)):
            with self._ctx.database.write() as session:
                late = select(RuleMatchRow).where(*is_late).order_by(col(RuleMatchRow.id))
                for match in session.exec(late).all():
                    with self.failures.catching(match.rule_id), session.begin_nested():
                        _resolve_match(self._ctx, session, match, None, self.failures)

    def _evaluate(self, session: Session, row: EventRow, rules: Rules) -> None:
        is_history = row.recording_id is not None and not self._is_fresh_upload(session, row)
        matcher = _matcher(self._ctx, session, row, is_history, rules, self.failures)
        matches = {
            match.rule_id: match
            for match in session.exec(select(RuleMatchRow).where(RuleMatchRow.event_id == row.id))
        }
        for rule_row, rule in rules:
            if rule.trigger != "sighting":
                continue
            with self.failures.catching(rule_row.id):
                found = matcher.match(rule)
                if not (found.tracks or rule_row.id in matches):
                    continue
                with session.begin_nested():
                    match = matches.get(rule_row.id) or RuleMatchRow(
                        event_id=row.id,
                        rule_id=rule_row.id,
                        start_at=row.start_at,
                        state="checking",
                        is_history=is_history,
                    )
                    session.add(match)
                    self._apply(session, row, rule, match, found)

    def _apply(
        self, session: Session, event: EventRow, rule: Rule, match: RuleMatchRow, found: TrackMatch
    ) -> None:
        """Creates or updates a match's alert, or sets how long it may wait for the model."""
        if not rule.condition or match.state == "muted":
            if found.tracks and match.state != "cooled":
                create_alert(self._ctx, session, match, found, _certainty(rule, match))
        elif match.state == "checking" and not match.is_history:
            if not event.is_ongoing:
                match.deadline_at = self._ctx.clock() + VERIFY_TIMEOUT
            elif not match.deadline_at:  # The verifier clears it whenever it catches up with the event.
                match.deadline_at = self._ctx.clock() + 2 * VERIFY_TIMEOUT

    def _is_fresh_upload(self, session: Session, event: EventRow) -> bool:
        config = self._ctx.camera_config(session.get_one(CameraRow, event.camera_id).name)
        return bool(config and config.is_folder and self._ctx.clock() - event.end_at < MAX_UPLOAD_DELAY)

    def _exists(self, query: SelectOfScalar[int]) -> bool:
        with self._ctx.database.read() as session:
            return session.exec(query.limit(1)).first() is not None


def _matcher(
    ctx: AppContext, session: Session, event: EventRow, is_history: bool, rules: Rules, failures: RuleFailures
) -> EventMatcher:
    mode = "home" if is_history else read_preferences(session).mode
    return EventMatcher(session, event, mode, ctx.calendar, rules, failures)


def _certainty(rule: Rule, match: RuleMatchRow) -> str:
    if not rule.condition:
        return "tracked"
    is_met = _is_met(rule, _verdict(match.weights.values(), is_complete=True))
    return "confirmed" if is_met else "unconfirmed"


def _is_met(rule: Rule, answer: bool | None) -> bool | None:
    """Returns whether the model's answer is the one that the rule asks for, or None if it gave none."""
    return None if answer is None else answer != rule.negate_condition


def _verdict(scores: Collection[float], *, is_complete: bool) -> bool | None:
    """Combines the frames' scores. Returns None if they do not decide it.

    Yes needs two frames that agree. No needs a finished event with no yes, and at most one unsure frame.
    """
    best, second, *_ = [*sorted(scores, reverse=True), -CLEAR_SCORE, -CLEAR_SCORE]
    if best >= CONFIRMED_SCORE and second >= UNSURE_SCORE:
        return True
    is_denied = best < UNSURE_SCORE and (second if len(scores) > 1 else best) <= -UNSURE_SCORE
    return False if is_complete and scores and is_denied else None


def _frames_to_check(detected: DetectedEvent) -> list[Snapshot]:
    """Chooses frames: the latest first, then the best, then some spread over the event."""
    by_time = sorted(detected.frames, key=lambda frame: frame.at_s, reverse=True)
    spread = by_time[:: math.ceil(len(by_time) / (MAX_FRAMES - 2)) or 1]
    return list(dict.fromkeys([*by_time[:2], *detected.frames[:1], *spread, *by_time]))[:MAX_FRAMES]


def _score_frame(
    scorer: YesNoScorer, question: str, detected: DetectedEvent, frame: Snapshot, labels: Collection[Label]
) -> float:
    tracks = [track for track in detected.tracks if track.label in (labels or Label)]
    crops = [c.jpeg for track in tracks for c in track.crops if abs(c.at_s - frame.at_s) <= MAX_CROP_OFFSET_S]
    score = scorer.score_views(question, frame.jpeg, crops[:MAX_CROPS], lambda: None)
    if _LYING.search(question) and _are_upright(detected, frame):
        return score - UPRIGHT_PENALTY
    return score


def _are_upright(detected: DetectedEvent, frame: Snapshot) -> bool:
    people = [each for each in find_subjects(detected) if each.track.label is Label.PERSON]
    ratios = [ratio for each in people if (ratio := each.aspect_ratio(frame.at_s))]
    return bool(ratios) and max(ratios) < 1


def verify_event(ctx: AppContext, scorer: YesNoScorer, rule: Rule, event_id: int) -> bool | None:
    """Returns whether a finished event meets a rule's condition, or None if the model is unsure."""
    with ctx.database.read() as session:
        event, detected = event_row(session, event_id), load_masked_event(ctx, session, event_id)
    scores: dict[str, float] = {}
    while not _verdict(scores.values(), is_complete=False):
        if not (found := _next_frame(ctx, event, detected, scores)):
            break
        scores[found[0]] = _score_frame(scorer, rule.condition, detected, found[1], rule.selected_labels)
    if not scores:
        raise NotFound(f"event {event_id} has no pictures")
    return _is_met(rule, _verdict(scores.values(), is_complete=True))


def _next_frame(
    ctx: AppContext, event: EventRow, detected: DetectedEvent, scores: Mapping[str, float]
) -> tuple[str, Snapshot] | None:
    """Returns the next frame to score, and its key in `scores`.

    A stored frame's key is its time. If only one stored frame says yes, frames just before and after it are
    taken from the video, with keys that start with "+".
    """
    origin_s = event.start_at.timestamp()
    stored = {f"{origin_s + frame.at_s:.1f}": frame for frame in _frames_to_check(detected)}
    if key := next((key for key in stored if key not in scores), None):
        return key, stored[key]
    best = max((key for key in scores if not key.startswith("+")), key=scores.__getitem__, default=None)
    if event.is_ongoing or best is None or scores[best] < CONFIRMED_SCORE:
        return None
    for offset_s in NEARBY_OFFSETS_S:
        key = f"+{offset_s}"
        if key not in scores and (frame := _frame_from_clip(ctx, event, float(best) + offset_s)) is not None:
            return key, take_snapshot(frame, float(best) + offset_s - origin_s)
    return None


def _frame_from_clip(ctx: AppContext, event: EventRow, unix_s: float) -> Rgb | None:
    try:
        with VideoFile(MediaService(ctx).clip_path(event.id)) as video:
            frame = next(video.frames(max(0, unix_s - clip_span(event).start.timestamp())), None)
    except (AgentError, VideoError) as error:
        log.info("Event %d has no video to check: %s", event.id, error)
        return None
    return frame.rgb() if frame else None


def _resolve_match(
    ctx: AppContext, session: Session, match: RuleMatchRow, answer: bool | None, failures: RuleFailures
) -> None:
    """Dismisses a match or creates its alert. If the model gave no answer, the alert is unconfirmed.

    A match that was found in time is not lost if its rule has expired since, or the mode has changed.
    """
    row, event = session.get_one(RuleRow, match.rule_id), session.get_one(EventRow, match.event_id)
    is_met = _is_met(rule := Rule.model_validate(row.spec), answer)
    if is_met is False or not row.is_enabled:
        match.state = "dismissed"
        return
    matcher = _matcher(ctx, session, event, match.is_history, enabled_rules(session), failures)
    found = matcher.match(rule.changed(mode=None))
    create_alert(ctx, session, match, found, "confirmed" if is_met else "unconfirmed")


class ConditionVerifier:
    """Scores one frame of each open match in turn, so that a long event does not delay the others."""

    def __init__(
        self, ctx: AppContext, inference: InferenceClient, failures: RuleFailures | None = None
    ) -> None:
        self._ctx, self._inference, self._failures = ctx, inference, failures or RuleFailures(ctx.clock)
        self._scorers: dict[int, YesNoScorer] = {}

    def steps(self, *, only_history: bool = False) -> Iterator[None]:
        """Yields after each round of frames, until none are left. Live events go before history."""
        waiting = select(RuleMatchRow.id, RuleMatchRow.is_history).where(RuleMatchRow.state == "checking")
        waiting = waiting.order_by(col(RuleMatchRow.is_history), col(RuleMatchRow.id)).limit(100)
        while True:
            with self._ctx.database.read() as session:
                matches = dict(session.exec(waiting).all())
            self._scorers = {key: scorer for key, scorer in self._scorers.items() if key in matches}
            live = [] if only_history else [key for key, is_history in matches.items() if not is_history]
            history = [key for key, is_history in matches.items() if is_history]
            advanced = [self._advance(key) for key in live]
            if not (any(advanced) or any(map(self._advance, history))):
                return
            yield

    def _advance(self, match_id: int) -> bool:
        """Scores one more frame, and resolves the match if it can. Returns whether it made progress."""
        try:
            scores, is_complete = self._score_next_frame(match_id)
        except (ModelError, OSError, NotFound) as error:
            if isinstance(error, FileNotFoundError) and self._is_live(match_id):
                return False  # The event's images were just replaced. The next step reads the new ones.
            if isinstance(error, NoWorkerAvailable) and not self._is_live(match_id):
                return False  # History is not urgent, so it can wait for a worker.
            log.warning("Sending an alert unconfirmed, because its condition could not be checked: %s", error)
            scores, is_complete = None, True
        if scores == {} and not is_complete:
            return False
        with self._ctx.database.write() as session:
            if (match := session.get(RuleMatchRow, match_id)) and match.state == "checking":
                match.weights = match.weights | dict(scores or {})
                verdict = _verdict(match.weights.values(), is_complete=is_complete and scores is not None)
                if verdict or is_complete:
                    _resolve_match(self._ctx, session, match, verdict, self._failures)
                elif event_row(session, match.event_id).is_ongoing:
                    match.deadline_at = None
        return True

    def _score_next_frame(self, match_id: int) -> tuple[Mapping[str, float], bool]:
        """Returns the next frame's score, if there is one, and whether all frames are now scored."""
        with self._ctx.database.read() as session:
            if (match := session.get(RuleMatchRow, match_id)) is None:
                return {}, False
            event = event_row(session, match.event_id)
            detected = load_masked_event(self._ctx, session, match.event_id)
            rule = Rule.model_validate(session.get_one(RuleRow, match.rule_id).spec)
        if not (found := _next_frame(self._ctx, event, detected, match.weights)):
            if event.is_ongoing and match.deadline_at:
                self._clear_deadline(match_id)
            return {}, not event.is_ongoing
        priority = Priority.DESCRIPTION if match.is_history else Priority.ALERT
        scorer = self._scorers.setdefault(match_id, YesNoScorer(self._inference, priority))
        return {
            found[0]: _score_frame(scorer, rule.condition, detected, found[1], rule.selected_labels)
        }, False

    def _clear_deadline(self, match_id: int) -> None:
        with self._ctx.database.write() as session:
            match = session.get(RuleMatchRow, match_id)
            if match and event_row(session, match.event_id).is_ongoing:
                match.deadline_at = None

    def _is_live(self, match_id: int) -> bool:
        with self._ctx.database.read() as session:
            match = session.get(RuleMatchRow, match_id)
            return match is not None and not match.is_history


@contextmanager
def run_alerts(
    ctx: AppContext,
    inference_for: Callable[[EngineTask], InferenceClient],
    link: str | None,
    monitor: HealthMonitor,
) -> Iterator[Callable[[], None]]:
    """Runs the alert threads, and yields a function to call after an event is stored.

    Model calls have their own threads, so a slow model never delays a message.
    """
    stop = threading.Event()
    engine = RuleEngine(ctx)
    verifier = ConditionVerifier(ctx, inference_for("check"), engine.failures)
    describe = partial(describe_next_message, ctx, inference_for("describe"))

    def evaluate() -> None:
        engine.evaluate_pending()
        engine.expire_verifications()
        for loop in (verifying, describing, publishing):
            loop.wake()

    def verify() -> None:
        for _ in verifier.steps():
            if stop.is_set():
                return

    dispatcher, mqtt = Dispatcher(ctx, link), MqttPublisher(ctx, monitor.report)
    with closing(dispatcher), closing(mqtt), ExitStack() as stack:
        evaluating = WorkerLoop("applying rules", evaluate, EVALUATE_EVERY_S)
        verifying = WorkerLoop("checking conditions", verify, EVALUATE_EVERY_S, abandon_on_stop=True)
        describing = WorkerLoop("describing alerts", describe, EVALUATE_EVERY_S, abandon_on_stop=True)
        publishing = WorkerLoop("publishing to MQTT", mqtt.publish, EVALUATE_EVERY_S)
        publishing_health = WorkerLoop("publishing health to MQTT", mqtt.publish_health, 2 * EVALUATE_EVERY_S)
        sending = WorkerLoop("sending alerts", dispatcher.send_due, SEND_EVERY_S)
        absences = AbsenceWatcher(ctx, engine.failures)
        watching = WorkerLoop("watching for absences", absences.update, ABSENCES_EVERY_S)
        monitor.set_check("failed rules", engine.failures.problems, is_slow=False)
        monitor.watch_loop(watching, "destinations", "error")
        monitor.watch_loop(evaluating, "destinations", "error")
        monitor.watch_loop(sending, "destinations", "error")
        monitor.watch_loop(verifying, "models", "warning")
        for loop in (verifying, describing, publishing, publishing_health, sending, evaluating, watching):
            stack.enter_context(loop.running(stop))
        yield evaluating.wake
