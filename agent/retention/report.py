"""Measures the storage, reports retention's work and problems, and takes the owner's approval."""

import hashlib
import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import ValidationError
from sqlalchemy import BigInteger, type_coerce
from sqlmodel import Session, col, func, select

from agent.context import AppContext
from agent.db.cameras import live_cameras, spans_in
from agent.db.database import RETENTION_APPROVAL, RETENTION_REPORT, read_meta, write_meta
from agent.db.media_folder import MediaFolder
from agent.db.tables import MICROSECOND, EventRow, RetentionClass, SegmentRow, SpanState
from agent.errors import BadInput
from agent.health.report import Problem
from agent.retention.ages import DAY_S, NOTABLE_S, AgeClock, TimeGap
from agent.retention.policy import (
    RECORD_DAYS,
    SETTLE_S,
    Amount,
    PolicyState,
    Reason,
    RemovalStep,
    RetentionDecision,
    RetentionLimits,
    Tier,
)
from agent.retention.schemas import Removal, RoundReport, StorageReport, WaitingDeletion
from agent.retention.state import StoredItem
from agent.times import Span, ZoneSource
from camera.recording.segments import recordings_folder
from common.text import format_count, format_datetime, format_rough_duration, format_size

log = logging.getLogger(__name__)

DAY = timedelta(days=1)

removal_log = logging.getLogger("agent.retention.removals")
removal_log.setLevel(logging.INFO)  # Removals are logged whatever the `log` setting is.

LOG_EVERY_S = 3600.0
MAX_REMOVALS = 30

_REASON_TEXTS: dict[Reason, str] = {
    "age": "older than keep_days or keep_event_days",
    "max_storage": "to stay under max_storage",
    "min_free": "to keep min_free of the disk free",
    "full_disk": "to make room to record on a full disk",
    "events_only": "with no event, on a camera that keeps only events",
}


def used_bytes(session: Session) -> int:
    """Returns the size of all segments and events in the database."""
    return sum(
        int(session.exec(select(func.sum(table.size_bytes))).one() or 0) for table in (SegmentRow, EventRow)
    )


def free_bytes(media: MediaFolder) -> int | None:
    """Returns the free space on the recordings' disk, or None if no folder exists yet."""
    folder = _first_folder(recordings_folder(media.data), media.root, media.data)
    return shutil.disk_usage(folder).free if folder else None


def events_share_disk(media: MediaFolder) -> bool:
    """Returns whether events' files are on the same disk as the recordings."""
    folders = (
        _first_folder(each, media.root) for each in (recordings_folder(media.data), media.path("events"))
    )
    return len({folder.stat().st_dev for folder in folders if folder}) <= 1


def daily_bytes(session: Session, now: datetime) -> int:
    """Estimates the growth per day from each camera's last day of recording. Outages do not lower it."""
    cameras = (camera_id for camera_id, row in live_cameras(session).items() if row.removed_at is None)
    return round(sum(_camera_daily_bytes(session, camera_id, now) for camera_id in cameras))


def days_that_fit(session: Session, limits: RetentionLimits, free: int | None, daily: int) -> float | None:
    """Returns how many days of continuous footage fit the limits, besides the footage that events keep."""
    if not daily or free is None:
        return None
    room_bytes = used_bytes(session) + free - limits.min_free_bytes
    if limits.max_bytes is not None:
        room_bytes = min(room_bytes, limits.max_bytes)
    room_bytes -= int(session.exec(select(func.sum(EventRow.size_bytes))).one() or 0)
    quiet_since = select(func.min(SegmentRow.kept_since)).where(SegmentRow.worth == RetentionClass.QUIET)
    if since := session.exec(quiet_since).one():
        older = select(func.sum(SegmentRow.size_bytes)).where(
            SegmentRow.worth == RetentionClass.EVENT, SegmentRow.kept_since < since
        )
        room_bytes -= int(session.exec(older).one() or 0)
    return max(room_bytes, 0) / daily


def _camera_daily_bytes(session: Session, camera_id: int, now: datetime) -> float:
    ours = (col(SegmentRow.camera_id) == camera_id, col(SegmentRow.end_at) <= now + DAY)
    if (last := session.exec(select(func.max(SegmentRow.end_at)).where(*ours)).one()) is None:
        return 0.0
    length = type_coerce(col(SegmentRow.end_at), BigInteger) - type_coerce(
        col(SegmentRow.start_at), BigInteger
    )
    sums = select(SegmentRow.worth, func.sum(SegmentRow.size_bytes), func.sum(length))
    rows = session.exec(sums.where(*ours, SegmentRow.end_at > last - DAY).group_by(SegmentRow.worth)).all()
    recorded = sum(int(microseconds) for _, _, microseconds in rows) * MICROSECOND
    if any(worth == RetentionClass.SPARE for worth, _, _ in rows):
        # An events-only camera keeps a part of the time for which it was online.
        day = Span(last - DAY, last)
        online = spans_in(session, camera_id, day)[SpanState.ONLINE]
        lengths = (min(span.end, day.end) - max(span.start, day.start) for span in online)
        recorded = max(recorded, sum(lengths, timedelta()))
    return sum(int(size) for _, size, _ in rows) * (DAY / recorded) if recorded else 0.0


def _first_folder(*paths: Path) -> Path | None:
    return next((path for path in paths if path.is_dir()), None)


def read_last_report(session: Session) -> RoundReport:
    """Returns the report that the last round stored."""
    try:
        return RoundReport.model_validate_json(read_meta(session, RETENTION_REPORT) or "{}")
    except ValidationError:
        log.warning("Retention's last report is damaged, so its list of removals starts again.")
        return RoundReport()


def storage_problems(ctx: AppContext) -> list[Problem]:
    """Returns the problems that the last round found."""
    with ctx.database.read() as session:
        return read_last_report(session).problems


def storage_report(ctx: AppContext, limits: RetentionLimits | None = None) -> StorageReport:
    """Describes the storage under `limits`, or else under the limits that `serve` last applied."""
    with ctx.database.read() as session:
        last = read_last_report(session)
        limits = limits or last.limits or RetentionLimits()
        free, daily = free_bytes(ctx.media), daily_bytes(session, ctx.clock())
        approved = {"approved": read_approval(session) is not None}
        return StorageReport(
            used_bytes=used_bytes(session),
            free_bytes=free,
            daily_bytes=daily,
            keep_days=limits.quiet_days,
            keep_event_days=max(limits.event_days, limits.quiet_days),
            max_storage=limits.max_bytes,
            min_free=limits.min_free_bytes,
            days_that_fit=days_that_fit(session, limits, free, daily),
            waiting=last.waiting and last.waiting.model_copy(update=approved),
            removals=[_in_zone(removal, ctx) for removal in last.removals],
            problems=last.problems,
        )


def approve_deletion(ctx: AppContext, waiting_id: str | None) -> WaitingDeletion:
    """Lets the waiting deletion go ahead in the next round. One that begins to wait later is not approved."""
    with ctx.database.write() as session:
        last = read_last_report(session)
        if last.waiting is None:
            raise BadInput("no deletion is waiting for approval")
        if waiting_id not in (None, last.waiting.id):
            raise BadInput("what is waiting has changed, so nothing was approved: look at it again")
        write_meta(session, RETENTION_APPROVAL, repr(last.running_s))
    return last.waiting.model_copy(update={"approved": True})


def read_approval(session: Session) -> float | None:
    """Returns the running time of the report that the owner approved, until a round has acted on it."""
    text = read_meta(session, RETENTION_APPROVAL)
    return None if text is None else float(text)


def _in_zone(removal: Removal, ctx: AppContext) -> Removal:
    times = {name: value.astimezone(ctx.zone) for name, value in removal if isinstance(value, datetime)}
    return removal.model_copy(update=times)


def _format_amount(amount: Amount) -> str:
    counts = ((amount.segments, "recording file"), (amount.events, "event"))
    things = " and ".join(format_count(count, noun) for count, noun in counts if count)
    return f"{things} ({format_size(amount.size_bytes)})"


class RemovalLog:
    """Keeps the list of recent removals, and logs them: the first at once, then a total each hour."""

    def __init__(self, get_zone: ZoneSource) -> None:
        self.removals: list[Removal] = []
        self._get_zone = get_zone
        self._unlogged: dict[Reason, Removal] = {}
        self._logged_s: dict[Reason, float] = {}

    def add(self, reason: Reason, items: Sequence[StoredItem], now: datetime) -> None:
        if not items:
            return
        self._unlogged[reason] = _extended(self._unlogged.get(reason), reason, items, now)
        earlier = next((each for each in self.removals if each.reason == reason), None)
        if earlier and timedelta() <= now - earlier.first_at < timedelta(days=1):
            self.removals.remove(earlier)
        else:
            earlier = None
        self.removals = [_extended(earlier, reason, items, now), *self.removals][:MAX_REMOVALS]

    def write(self, running_s: float, *, at_once: bool = False) -> None:
        for reason, removal in list(self._unlogged.items()):
            if at_once or running_s - self._logged_s.get(reason, -math.inf) >= LOG_EVERY_S:
                start, end = (
                    at.astimezone(self._get_zone()) for at in (removal.footage_start, removal.footage_end)
                )
                span = f"{format_datetime(start, seconds=True)} to {format_datetime(end, seconds=True)}"
                removal_log.info("Retention: %s The footage was from %s.", removal.summary, span)
                self._logged_s[reason] = running_s
                del self._unlogged[reason]


def _extended(earlier: Removal | None, reason: Reason, items: Sequence[StoredItem], now: datetime) -> Removal:
    amount = sum((item.amount for item in items), Amount())
    times = [at for item in items for at in (item.span.start, item.span.end)]
    if earlier:
        amount += Amount(earlier.segments, earlier.events, earlier.size_bytes)
        times += [earlier.footage_start, earlier.footage_end]
    return Removal(
        reason=reason,
        summary=f"Removed {_format_amount(amount)}, {_REASON_TEXTS[reason]}.",
        first_at=earlier.first_at if earlier else now,
        last_at=now,
        segments=amount.segments,
        events=amount.events,
        size_bytes=amount.size_bytes,
        footage_start=min(times),
        footage_end=max(times),
    )


def log_old_records(table: str, count: int) -> None:
    if count:
        noun = {"turns": "question", "alerts": "alert", "messages": "sent message"}[table]
        removal_log.info(
            "Retention: Removed %s, older than %g days.", format_count(count, noun), RECORD_DAYS[table]
        )


def notable_gaps(clock: AgeClock) -> list[TimeGap]:
    """Returns the waiting gaps that are long enough to report."""
    return [gap for gap in clock.waiting if gap.length_s >= NOTABLE_S]


def describe_waiting(
    clock: AgeClock, policy: PolicyState, steps: Sequence[RemovalStep], after_gaps: Sequence[RemovalStep]
) -> WaitingDeletion | None:
    """Describes what waits for approval: the large deletion `steps`, and what waiting gaps would expire."""
    gaps, wait = notable_gaps(clock) if after_gaps else [], policy.wait if steps else None
    causes = [_gap_cause(gaps)] if gaps else []
    ends_s = [gap.counts_from_s for gap in gaps]
    if wait:
        causes += [
            _large_cause(reason, wait.limits) for reason in dict.fromkeys(step.reason for step in steps)
        ]
        ends_s.append(wait.until_s)
    if not causes:
        return None
    # The steps of a tier overlap, because each takes its oldest items.
    by_tier = ([step.amount for step in (*steps, *after_gaps) if step.tier is tier] for tier in Tier)
    amount = sum((max(each, key=lambda part: part.size_bytes) for each in by_tier if each), Amount())
    return WaitingDeletion(
        id=hashlib.sha256(repr(ends_s).encode()).hexdigest()[:12],
        causes=causes,
        summary=f"About {_format_amount(amount)} would be removed.",
        segments=amount.segments,
        events=amount.events,
        size_bytes=amount.size_bytes,
        wait_seconds=max(math.ceil(min(ends_s) - clock.running_s), 0),
    )


def _gap_cause(gaps: Sequence[TimeGap]) -> str:
    length = format_rough_duration(sum(gap.length_s for gap in gaps))
    if max(gaps, key=lambda gap: gap.length_s).is_jump:
        return f"The clock jumped forward by {length}."
    return f"Gatepost was stopped or asleep for {length}, or the clock is wrong."


def _large_cause(reason: Reason, limits: RetentionLimits) -> str:
    if reason == "age":
        days = f"keep_days ({limits.quiet_days:g}) or keep_event_days ({limits.event_days:g})"
        return f"Unusually much is older than {days}."
    if reason == "max_storage":
        return f"Much more is stored than max_storage ({format_size(limits.max_bytes or 0)}) allows."
    if reason == "min_free":
        return (
            f"Unusually much would have to go to keep min_free ({format_size(limits.min_free_bytes)}) free."
        )
    return "The disk is full, and another program takes the room that Gatepost makes."


def clock_problems(clock: AgeClock, waiting: WaitingDeletion | None) -> Iterator[Problem]:
    """Reports a clock that changed. A stop or a sleep is a problem only if a deletion waits for it."""
    if jumps := [gap for gap in notable_gaps(clock) if gap.is_jump]:
        length_s = sum(gap.length_s for gap in jumps)
        yield Problem(
            component="clock",
            kind="clock_jumped",
            level="warning" if waiting or length_s >= DAY_S else "notice",
            summary=f"The clock jumped forward by {format_rough_duration(length_s)}",
            detail="Nothing is removed because of the jump until Gatepost has run for a day.",
            remedy="Check this machine's date and time.",
        )
    if (back := clock.recent_set_back) and back.behind_s >= NOTABLE_S:
        yield Problem(
            component="clock",
            kind="clock_went_back",
            level="warning",
            summary=f"The clock went back by {format_rough_duration(back.behind_s)}",
            detail="New footage is dated by this clock, and is kept for its full time all the same.",
            remedy="Check this machine's date and time. If they are right, this message ends within a day.",
        )


def waiting_problem(clock: AgeClock, waiting: WaitingDeletion, is_large: bool) -> Problem:
    """Reports a waiting deletion. A few hours are only a notice, as a host may sleep every night."""
    is_long = any(gap.length_s >= DAY_S for gap in clock.waiting)
    return Problem(
        component="disk",
        kind="deletion_waiting",
        level="warning" if is_large or is_long else "notice",
        summary="A deletion is waiting for your approval",
        detail=" ".join((*waiting.causes, waiting.summary)),
        remedy="Check it under Storage on the System page, or run: gatepost storage status. "
        f"It goes ahead by itself once Gatepost has run for another {waiting.wait}.",
    )


def space_problems(
    limits: RetentionLimits, decision: RetentionDecision, policy: PolicyState, running_s: float
) -> Iterator[Problem]:
    """Reports the limits on space that retention cannot meet."""
    if policy.unfreed and running_s - policy.unfreed.since_s >= SETTLE_S:
        yield Problem(
            component="disk",
            kind="deleting_frees_nothing",
            level="warning",
            summary="Deleting footage does not free disk space",
            detail=f"Gatepost deleted {format_size(policy.unfreed.deleted_bytes)} and the free space did not "
            "grow, so it has stopped deleting for space. Recording stops if the disk fills.",
            remedy="Delete the disk's old snapshots (Time Machine, btrfs or ZFS), or other files.",
        )
    elif decision.short_bytes:
        yield Problem(
            component="disk",
            kind="low_space",
            level="warning",
            summary="The disk is short of space",
            detail=f"It has {format_size(decision.short_bytes)} less free than min_free "
            f"({format_size(limits.min_free_bytes)}). Removing old footage and events would not make that "
            "up, so they are kept unless the room is needed to record.",
            remedy="Delete other files from the disk, or lower min_free.",
        )
    if decision.over_bytes:
        yield Problem(
            component="disk",
            kind="over_max_storage",
            level="warning",
            summary="More is stored than max_storage allows",
            detail=f"It is {format_size(decision.over_bytes)} over, and nothing more can be freed: "
            "the excess is protected or new.",
            remedy="Raise max_storage, or take the protection off some events.",
        )


def undeletable_problem(errors: Sequence[str]) -> Problem:
    others = f" There are {len(errors) - 1:,} more." if len(errors) > 1 else ""
    return Problem(
        component="disk",
        kind="cannot_delete",
        level="warning",
        summary="Old footage cannot be deleted",
        detail=f"Gatepost {errors[0]}.{others}",
        remedy="Check the file's owner and permissions, and that its disk is not read-only.",
    )


def short_retention_problem(limits: RetentionLimits, days_that_fit: float, daily_bytes: int) -> Problem:
    return Problem(
        component="disk",
        kind="retention_shorter_than_set",
        level="notice",
        summary=f"There is room for only about {format_rough_duration(days_that_fit * DAY_S)} of footage",
        detail=f"keep_days is {limits.quiet_days:g}, and a day adds {format_size(daily_bytes)}.",
        remedy="Raise max_storage if it is set, make room on the disk, or have a camera keep only events.",
    )


def format_problem(problem: Problem) -> str:
    """Returns a problem as one line."""
    return " ".join(filter(None, (f"{problem.summary}.", problem.detail, problem.remedy)))
