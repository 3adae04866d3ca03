"""Checks rules' worded conditions on an event's frames, as they come."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping

from sqlmodel import Session, col, select

from agent.alerts.raising import raise_alert
from agent.alerts.rule import Rule
from agent.describe.subjects import find_subjects
from agent.errors import AgentError, NotFound
from agent.footage.cutting import clip_span
from agent.footage.library import Library
from agent.footage.pictures import masked_activity
from agent.jobs.executor import Executor, NobodyThere, Priority
from agent.looking.judge import CLEAR, CONFIRMED, UNSURE, Judge
from agent.site import Site
from agent.store.alert_tables import CaseRow, RuleRow
from agent.store.events import event_row
from agent.store.tables import EventRow
from camera.activity import Activity, Picture
from camera.labels import Label
from camera.pictures import Rgb, snapshot
from camera.video import VideoError, VideoFile
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

ENOUGH_FRAMES = 6
NEARBY_S = (1.0, -1.0)
MOST_CROPS = 2
SAME_MOMENT_S = 0.5
UPRIGHT = 1.0
"""Evidence against lying, from a box that is taller than wide. A model half believes it of anyone on a floor.

It is no veto, since someone who lies head-on to the camera has such a box too.
"""
_LYING = re.compile(r"\b(?:lying|fallen|falling|collapsed)\b")


def verdict_of(weights: Collection[float], *, is_complete: bool) -> bool | None:
    """Yes takes two frames that agree. No takes the whole event, with no yes and at most one near tie."""
    best, second, *_ = [*sorted(weights, reverse=True), -CLEAR, -CLEAR]
    if best >= CONFIRMED and second >= UNSURE:
        return True
    is_denied = best < UNSURE and (second if len(weights) > 1 else best) <= -UNSURE
    return False if is_complete and weights and is_denied else None


def frames_to_check(activity: Activity) -> list[Picture]:
    """The latest first, then the best, and then some from all through it."""
    by_time = sorted(activity.frames, key=lambda frame: frame.at_s, reverse=True)
    spread = by_time[:: -(-len(by_time) // (ENOUGH_FRAMES - 2)) or 1]
    return list(dict.fromkeys([*by_time[:2], *activity.frames[:1], *spread, *by_time]))[:ENOUGH_FRAMES]


def weigh_frame(
    judge: Judge, question: str, activity: Activity, frame: Picture, labels: Collection[Label]
) -> float:
    tracks = [track for track in activity.tracks if track.label in (labels or Label)]
    crops = [c.jpeg for track in tracks for c in track.crops if abs(c.at_s - frame.at_s) <= SAME_MOMENT_S]
    weight = judge.weigh_views(question, frame.jpeg, crops[:MOST_CROPS], lambda: None)
    return weight - UPRIGHT * (bool(_LYING.search(question)) and _are_upright(activity, frame))


def _are_upright(activity: Activity, frame: Picture) -> bool:
    people = [each for each in find_subjects(activity) if each.track.label is Label.PERSON]
    breadths = [breadth for each in people if (breadth := each.breadth(frame.at_s))]
    return bool(breadths) and max(breadths) < 1


def judge_event(site: Site, judge: Judge, rule: Rule, event_id: int) -> bool | None:
    """All at once, of an event that is over."""
    with site.database.read() as session:
        event, activity = event_row(session, event_id), masked_activity(site, session, event_id)
    weights: dict[str, float] = {}
    while not verdict_of(weights.values(), is_complete=False):
        if not (found := _next_frame(site, event, activity, weights)):
            break
        weights[found[0]] = weigh_frame(judge, rule.condition, activity, found[1], rule.labels)
    return verdict_of(weights.values(), is_complete=True)


def _next_frame(
    site: Site, event: EventRow, activity: Activity, weights: Mapping[str, float]
) -> tuple[str, Picture] | None:
    """With its key, which is its time. A lone yes is put to the test on the video around it."""
    origin_s = event.start_at.timestamp()
    stored = {f"{origin_s + frame.at_s:.1f}": frame for frame in frames_to_check(activity)}
    if key := next((key for key in stored if key not in weights), None):
        return key, stored[key]
    best = max((key for key in weights if not key.startswith("+")), key=weights.__getitem__, default=None)
    if event.is_ongoing or best is None or weights[best] < CONFIRMED:
        return None
    for offset_s in NEARBY_S:
        key = f"+{offset_s}"
        if key not in weights and (frame := _from_clip(site, event, float(best) + offset_s)) is not None:
            return key, snapshot(frame, float(best) + offset_s - origin_s)
    return None


def _from_clip(site: Site, event: EventRow, unix_s: float) -> Rgb | None:
    try:
        with VideoFile(Library(site).clip_path(event.id)) as video:
            frame = next(video.frames(max(0, unix_s - clip_span(event).start.timestamp())), None)
    except (AgentError, VideoError) as error:
        log.info("Event %d has no video to look at: %s", event.id, error)
        return None
    return frame.rgb() if frame else None


def settle(site: Site, session: Session, case: CaseRow, verdict: bool | None) -> None:
    if verdict is False or not session.get_one(RuleRow, case.rule_id).is_enabled:
        case.state = "dismissed"
    else:
        raise_alert(site, session, case, "confirmed" if verdict else "unconfirmed")


class Checker:
    """It takes one frame of each open case in turn, so that a long event holds up no other."""

    def __init__(self, site: Site, executor: Executor) -> None:
        self._site, self._executor = site, executor
        self._judges: dict[int, Judge] = {}

    def steps(self, *, only_history: bool = False) -> Iterator[None]:
        """One for each frame, until there is nothing to look at. History waits while anything live does."""
        while True:
            with self._site.database.read() as session:
                waiting = select(CaseRow.id, CaseRow.is_history).where(CaseRow.state == "checking")
                cases = dict(
                    session.exec(waiting.order_by(col(CaseRow.is_history), col(CaseRow.id)).limit(100)).all()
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
            if isinstance(error, NobodyThere) and not self._is_live(case_id):
                return False  # Nobody waits for history, so it waits for a worker.
            log.warning("An alert goes out unconfirmed: %s", error)
            weights, is_complete = None, True
        if weights == {} and not is_complete:
            return False
        with self._site.database.write() as session:
            if (case := session.get(CaseRow, case_id)) and case.state == "checking":
                case.weights = case.weights | dict(weights or {})
                verdict = verdict_of(case.weights.values(), is_complete=is_complete and weights is not None)
                if verdict or is_complete:
                    settle(self._site, session, case, verdict)
                elif event_row(session, case.event_id).is_ongoing:
                    case.deadline_at = None
        return True

    def _look(self, case_id: int) -> tuple[Mapping[str, float], bool]:
        """At one more frame, if there is one. Also returns whether there will never be another."""
        with self._site.database.read() as session:
            if (case := session.get(CaseRow, case_id)) is None:
                return {}, False
            event, activity = (
                event_row(session, case.event_id),
                masked_activity(self._site, session, case.event_id),
            )
            rule = Rule.model_validate(session.get_one(RuleRow, case.rule_id).spec)
        if not (found := _next_frame(self._site, event, activity, case.weights)):
            if event.is_ongoing and case.deadline_at:
                self._lift_deadline(case_id)
            return {}, not event.is_ongoing
        priority = Priority.DESCRIPTION if case.is_history else Priority.ALERT
        judge = self._judges.setdefault(case_id, Judge(self._executor, priority))
        return {found[0]: weigh_frame(judge, rule.condition, activity, found[1], rule.labels)}, False

    def _lift_deadline(self, case_id: int) -> None:
        with self._site.database.write() as session:
            if (case := session.get(CaseRow, case_id)) and event_row(session, case.event_id).is_ongoing:
                case.deadline_at = None

    def _is_live(self, case_id: int) -> bool:
        with self._site.database.read() as session:
            case = session.get(CaseRow, case_id)
            return case is not None and not case.is_history
