"""Evaluates the rules against new events, and has the VLM verify their conditions."""

import logging
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from sqlmodel import Session, col, delete, select
from sqlmodel.sql.expression import SelectOfScalar

from agent.alerts.create import create_alert
from agent.context import AppContext
from agent.db.alert_tables import PendingEventRow, RuleMatchRow, RuleRow
from agent.db.events import event_row, newest_events
from agent.db.tables import EventRow
from agent.errors import AgentError, NotFound
from agent.health.report import HealthMonitor
from agent.inference.requests import InferenceClient, NoWorkerAvailable, Priority
from agent.inference.schemas import EngineTask
from agent.language.rule import Rule
from agent.media.clips import clip_span, load_masked_event
from agent.media.service import MediaService
from agent.notifications.dispatcher import Dispatcher, describe_next_message
from agent.notifications.mqtt import MqttPublisher
from agent.notifications.outbox import read_preferences
from agent.periodic import WorkerLoop
from agent.vision.captioner import find_subjects
from agent.vision.vqa import CLEAR_SCORE, CONFIRMED_SCORE, UNSURE_SCORE, YesNoScorer
from camera.snapshots import Rgb, take_snapshot
from camera.types import DetectedEvent, Label, Snapshot
from camera.video import VideoError, VideoFile
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

VERIFY_TIMEOUT = timedelta(seconds=30)
"""After an event's end, for the model's answer."""
MAX_UPLOAD_DELAY = timedelta(minutes=15)
"""A file that a camera uploads this soon is no history."""
BATCH_SIZE = 50

EVALUATE_EVERY_S = 1.0
SEND_EVERY_S = 0.25

MAX_FRAMES = 6
NEARBY_OFFSETS_S = (1.0, -1.0)
MAX_CROPS = 2
SAME_MOMENT_S = 0.5
UPRIGHT_PENALTY = 1.0
"""Evidence against lying, from a box that is taller than wide. A model half believes it of anyone on a floor.

It is no veto, since someone who lies head-on to the camera has such a box too.
"""
_LYING = re.compile(r"\b(?:lying|fallen|falling|collapsed)\b")

# MERGED
# Applies the rules to the events that have arrived. It never waits for a model.


class RuleEngine:
    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx

    def evaluate_pending(self) -> None:
        while self._has(select(PendingEventRow.id)):
            with self._ctx.database.write() as session:
                ids = session.exec(
                    select(PendingEventRow.event_id).order_by(col(PendingEventRow.id)).limit(BATCH_SIZE)
                ).all()
                for event_id in dict.fromkeys(ids):
                    self._judge(session, session.get_one(EventRow, event_id))
                session.exec(delete(PendingEventRow).where(col(PendingEventRow.event_id).in_(ids)))

    def expire_verifications(self) -> None:
        """A model that is slow, stuck or gone silences nothing."""
        is_late = (RuleMatchRow.state == "checking", col(RuleMatchRow.deadline_at) <= self._ctx.clock())
        if self._has(select(RuleMatchRow.id).where(*is_late)):
            with self._ctx.database.write() as session:
                for case in session.exec(
                    select(RuleMatchRow).where(*is_late).order_by(col(RuleMatchRow.id))
                ).all():
                    resolve_match(self._ctx, session, case, None)

    def _judge(self, session: Session, row: EventRow) -> None:
        site, now = self._ctx, self._ctx.clock()
        [event] = newest_events(session, site.zone, col(EventRow.id) == row.id)
        is_history = row.recording_id is not None and not self._is_fresh_upload(event.camera, row)
        mode = "home" if is_history else read_preferences(session).mode
        cases = {
            case.rule_id: case
            for case in session.exec(select(RuleMatchRow).where(RuleMatchRow.event_id == row.id))
        }
        for rule_id, rule in enabled_rules(session).items():
            if (case := cases.get(rule_id)) is None:
                if not rule.matching(event, mode):
                    continue
                case = RuleMatchRow(
                    event_id=row.id,
                    rule_id=rule_id,
                    start_at=row.start_at,
                    state="checking",
                    is_history=is_history,
                )
                session.add(case)
            if not rule.condition and case.state != "cooled":
                create_alert(site, session, case, "tracked")
            elif case.state == "checking" and not case.is_history:
                # While it goes on, the checker lifts this each time that it catches up.
                case.deadline_at = (
                    (case.deadline_at or now + 2 * VERIFY_TIMEOUT) if row.is_ongoing else now + VERIFY_TIMEOUT
                )

    def _is_fresh_upload(self, camera: str, event: EventRow) -> bool:
        config = self._ctx.camera_config(camera)
        return bool(config and config.is_folder and self._ctx.clock() - event.end_at < MAX_UPLOAD_DELAY)

    def _has(self, query: SelectOfScalar[int]) -> bool:
        with self._ctx.database.read() as session:
            return session.exec(query.limit(1)).first() is not None


def enabled_rules(session: Session) -> dict[int, Rule]:
    """The gravest first, so that one message does for all."""
    rows = session.exec(select(RuleRow).where(col(RuleRow.is_enabled)).order_by(col(RuleRow.id)))
    rules = [(row.id, Rule.model_validate(row.spec)) for row in rows]
    return dict(sorted(rules, key=lambda pair: -pair[1].severity.rank))


# MERGED
# Starts and stops the threads that raise and send alerts.


@contextmanager
def run_alerts(
    ctx: AppContext,
    executor_for: Callable[[EngineTask], InferenceClient],
    link: str | None,
    monitor: HealthMonitor,
) -> Iterator[Callable[[], None]]:
    """Yields what to call when an event has been stored. No thread that sends ever waits for a model."""
    stop, sentinel, checker = (
        threading.Event(),
        RuleEngine(ctx),
        ConditionVerifier(ctx, executor_for("check")),
    )
    describer = executor_for("describe")

    def judge() -> None:
        sentinel.evaluate_pending()
        sentinel.expire_verifications()
        for each in (checking, describing, bridging):
            each.wake()

    def check() -> None:
        for _ in checker.steps():
            if stop.is_set():
                return

    with ExitStack() as stack:
        courier, bridge = (
            stack.enter_context(Dispatcher(ctx, link)),
            stack.enter_context(MqttPublisher(ctx, monitor.report)),
        )
        judging = WorkerLoop("applying rules", judge, EVALUATE_EVERY_S)
        checking = WorkerLoop("checking conditions", check, EVALUATE_EVERY_S, abandon_on_stop=True)
        describing = WorkerLoop(
            "describing alerts",
            lambda: describe_next_message(ctx, describer),
            EVALUATE_EVERY_S,
            abandon_on_stop=True,
        )
        bridging = WorkerLoop("publishing to MQTT", bridge.publish, EVALUATE_EVERY_S)
        reporting = WorkerLoop("publishing health to MQTT", bridge.publish_health, 2 * EVALUATE_EVERY_S)
        sending = WorkerLoop("sending alerts", courier.send_due, SEND_EVERY_S)
        monitor.watch_loop(judging, "destinations", "error")
        monitor.watch_loop(sending, "destinations", "error")
        monitor.watch_loop(checking, "models", "warning")
        for each in (checking, describing, bridging, reporting, sending, judging):
            stack.enter_context(each.running(stop))
        yield judging.wake


# MERGED
# Checks rules' worded conditions on an event's frames, as they come.


def verdict_of(weights: Collection[float], *, is_complete: bool) -> bool | None:
    """Yes takes two frames that agree. No takes the whole event, with no yes and at most one near tie."""
    best, second, *_ = [*sorted(weights, reverse=True), -CLEAR_SCORE, -CLEAR_SCORE]
    if best >= CONFIRMED_SCORE and second >= UNSURE_SCORE:
        return True
    is_denied = best < UNSURE_SCORE and (second if len(weights) > 1 else best) <= -UNSURE_SCORE
    return False if is_complete and weights and is_denied else None


def frames_to_check(activity: DetectedEvent) -> list[Snapshot]:
    """The latest first, then the best, and then some from all through it."""
    by_time = sorted(activity.frames, key=lambda frame: frame.at_s, reverse=True)
    spread = by_time[:: -(-len(by_time) // (MAX_FRAMES - 2)) or 1]
    return list(dict.fromkeys([*by_time[:2], *activity.frames[:1], *spread, *by_time]))[:MAX_FRAMES]


def score_frame(
    judge: YesNoScorer, question: str, activity: DetectedEvent, frame: Snapshot, labels: Collection[Label]
) -> float:
    tracks = [track for track in activity.tracks if track.label in (labels or Label)]
    crops = [c.jpeg for track in tracks for c in track.crops if abs(c.at_s - frame.at_s) <= SAME_MOMENT_S]
    weight = judge.score_views(question, frame.jpeg, crops[:MAX_CROPS], lambda: None)
    return weight - UPRIGHT_PENALTY * (bool(_LYING.search(question)) and _are_upright(activity, frame))


def _are_upright(activity: DetectedEvent, frame: Snapshot) -> bool:
    people = [each for each in find_subjects(activity) if each.track.label is Label.PERSON]
    breadths = [breadth for each in people if (breadth := each.breadth(frame.at_s))]
    return bool(breadths) and max(breadths) < 1


def verify_event(ctx: AppContext, judge: YesNoScorer, rule: Rule, event_id: int) -> bool | None:
    """All at once, of an event that is over."""
    with ctx.database.read() as session:
        event, activity = event_row(session, event_id), load_masked_event(ctx, session, event_id)
    weights: dict[str, float] = {}
    while not verdict_of(weights.values(), is_complete=False):
        if not (found := _next_frame(ctx, event, activity, weights)):
            break
        weights[found[0]] = score_frame(judge, rule.condition, activity, found[1], rule.labels)
    return verdict_of(weights.values(), is_complete=True)


def _next_frame(
    ctx: AppContext, event: EventRow, activity: DetectedEvent, weights: Mapping[str, float]
) -> tuple[str, Snapshot] | None:
    """With its key, which is its time. A lone yes is put to the test on the video around it."""
    origin_s = event.start_at.timestamp()
    stored = {f"{origin_s + frame.at_s:.1f}": frame for frame in frames_to_check(activity)}
    if key := next((key for key in stored if key not in weights), None):
        return key, stored[key]
    best = max((key for key in weights if not key.startswith("+")), key=weights.__getitem__, default=None)
    if event.is_ongoing or best is None or weights[best] < CONFIRMED_SCORE:
        return None
    for offset_s in NEARBY_OFFSETS_S:
        key = f"+{offset_s}"
        if key not in weights and (frame := _frame_from_clip(ctx, event, float(best) + offset_s)) is not None:
            return key, take_snapshot(frame, float(best) + offset_s - origin_s)
    return None


def _frame_from_clip(ctx: AppContext, event: EventRow, unix_s: float) -> Rgb | None:
    try:
        with VideoFile(MediaService(ctx).clip_path(event.id)) as video:
            frame = next(video.frames(max(0, unix_s - clip_span(event).start.timestamp())), None)
    except (AgentError, VideoError) as error:
        log.info("Event %d has no video to look at: %s", event.id, error)
        return None
    return frame.rgb() if frame else None


def resolve_match(ctx: AppContext, session: Session, case: RuleMatchRow, verdict: bool | None) -> None:
    if verdict is False or not session.get_one(RuleRow, case.rule_id).is_enabled:
        case.state = "dismissed"
    else:
        create_alert(ctx, session, case, "confirmed" if verdict else "unconfirmed")


class ConditionVerifier:
    """It takes one frame of each open case in turn, so that a long event holds up no other."""

    def __init__(self, ctx: AppContext, inference: InferenceClient) -> None:
        self._ctx, self._executor = ctx, inference
        self._judges: dict[int, YesNoScorer] = {}

    def steps(self, *, only_history: bool = False) -> Iterator[None]:
        """One for each frame, until there is nothing to look at. History waits while anything live does."""
        while True:
            with self._ctx.database.read() as session:
                waiting = select(RuleMatchRow.id, RuleMatchRow.is_history).where(
                    RuleMatchRow.state == "checking"
                )
                cases = dict(
                    session.exec(
                        waiting.order_by(col(RuleMatchRow.is_history), col(RuleMatchRow.id)).limit(100)
                    ).all()
                )
            self._judges = {key: judge for key, judge in self._judges.items() if key in cases}
            live = [
                self._advance(key) for key, is_history in cases.items() if not (is_history or only_history)
            ]
            if not (any(live) or any(self._advance(key) for key, is_history in cases.items() if is_history)):
                return
            yield

    def _advance(self, case_id: int) -> bool:
        try:
            weights, is_complete = self._look(case_id)
        except (ModelError, OSError, NotFound) as error:
            if isinstance(error, FileNotFoundError) and self._is_live(case_id):
                return False  # Its pictures were replaced under us, and the next round reads the new ones.
            if isinstance(error, NoWorkerAvailable) and not self._is_live(case_id):
                return False  # Nobody waits for history, so it waits for a worker.
            log.warning("An alert goes out unconfirmed: %s", error)
            weights, is_complete = None, True
        if weights == {} and not is_complete:
            return False
        with self._ctx.database.write() as session:
            if (case := session.get(RuleMatchRow, case_id)) and case.state == "checking":
                case.weights = case.weights | dict(weights or {})
                verdict = verdict_of(case.weights.values(), is_complete=is_complete and weights is not None)
                if verdict or is_complete:
                    resolve_match(self._ctx, session, case, verdict)
                elif event_row(session, case.event_id).is_ongoing:
                    case.deadline_at = None
        return True

    def _look(self, case_id: int) -> tuple[Mapping[str, float], bool]:
        """At one more frame, if there is one. Also returns whether there will never be another."""
        with self._ctx.database.read() as session:
            if (case := session.get(RuleMatchRow, case_id)) is None:
                return {}, False
            event, activity = (
                event_row(session, case.event_id),
                load_masked_event(self._ctx, session, case.event_id),
            )
            rule = Rule.model_validate(session.get_one(RuleRow, case.rule_id).spec)
        if not (found := _next_frame(self._ctx, event, activity, case.weights)):
            if event.is_ongoing and case.deadline_at:
                self._lift_deadline(case_id)
            return {}, not event.is_ongoing
        priority = Priority.DESCRIPTION if case.is_history else Priority.ALERT
        judge = self._judges.setdefault(case_id, YesNoScorer(self._executor, priority))
        return {found[0]: score_frame(judge, rule.condition, activity, found[1], rule.labels)}, False

    def _lift_deadline(self, case_id: int) -> None:
        with self._ctx.database.write() as session:
            if (case := session.get(RuleMatchRow, case_id)) and event_row(session, case.event_id).is_ongoing:
                case.deadline_at = None

    def _is_live(self, case_id: int) -> bool:
        with self._ctx.database.read() as session:
            case = session.get(RuleMatchRow, case_id)
            return case is not None and not case.is_history
