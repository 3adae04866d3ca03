"""Puts retention's decisions into words: its problems, what waits, and the log of what it removed."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, tzinfo

from agent.health.problem import Problem
from agent.retention.ages import DAY_S, NOTABLE_S, AgeClock, TimeGap
from agent.retention.holdings import Item
from agent.retention.policy import (
    RECORD_DAYS,
    SETTLE_S,
    Amount,
    Decision,
    PolicyState,
    Reason,
    Retention,
    Step,
    Tier,
)
from agent.retention.report import Removal, WaitingDeletion, format_count, format_duration, format_size

removal_log = logging.getLogger("agent.retention.removals")
removal_log.setLevel(logging.INFO)  # Removals are no fault, and are logged whatever the `log` setting is.

LOG_EVERY_S = 3600.0
MAX_REMOVALS = 30

_WHY: dict[Reason, str] = {
    "age": "older than keep_days or keep_event_days",
    "max_storage": "to stay under max_storage",
    "min_free": "to keep min_free of the disk free",
    "full_disk": "to make room to record on a full disk",
    "events_only": "with no event, on a camera that keeps only events",
}


def format_amount(amount: Amount) -> str:
    counts = ((amount.segments, "recording file"), (amount.events, "event"))
    things = " and ".join(format_count(count, noun) for count, noun in counts if count)
    return f"{things} ({format_size(amount.size_bytes)})"


class RemovalLog:
    """Keeps the list of recent removals, and logs them: the first at once, then a sum each hour."""

    def __init__(self, zone: tzinfo) -> None:
        self.removals: list[Removal] = []
        self._zone = zone
        self._unlogged: dict[Reason, Removal] = {}
        self._logged_s: dict[Reason, float] = {}

    def add(self, reason: Reason, items: Sequence[Item], now: datetime) -> None:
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
                    at.astimezone(self._zone) for at in (removal.footage_start, removal.footage_end)
                )
                span = f"{start:%Y-%m-%d %H:%M:%S} to {end:%Y-%m-%d %H:%M:%S}"
                removal_log.info("Retention: %s The footage was from %s.", removal.summary, span)
                self._logged_s[reason] = running_s
                del self._unlogged[reason]


def _extended(earlier: Removal | None, reason: Reason, items: Sequence[Item], now: datetime) -> Removal:
    amount = sum((item.amount for item in items), Amount())
    times = [at for item in items for at in (item.span.start, item.span.end)]
    if earlier:
        amount += Amount(earlier.segments, earlier.events, earlier.size_bytes)
        times += [earlier.footage_start, earlier.footage_end]
    return Removal(
        reason=reason,
        summary=f"Removed {format_amount(amount)}, {_WHY[reason]}.",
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
    return [gap for gap in clock.waiting if gap.length_s >= NOTABLE_S]


def describe_waiting(
    clock: AgeClock, policy: PolicyState, steps: Sequence[Step], after_gaps: Sequence[Step]
) -> WaitingDeletion | None:
    """Describe the large deletion `steps`, and what the waiting gaps would make too old."""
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
    # Each reason takes the oldest of a tier, so they overlap.
    by_tier = ([step.amount for step in (*steps, *after_gaps) if step.tier is tier] for tier in Tier)
    amount = sum((max(each, key=lambda part: part.size_bytes) for each in by_tier if each), Amount())
    return WaitingDeletion(
        id=hashlib.sha256(repr(ends_s).encode()).hexdigest()[:12],
        causes=causes,
        summary=f"About {format_amount(amount)} would be removed.",
        segments=amount.segments,
        events=amount.events,
        size_bytes=amount.size_bytes,
        wait_seconds=max(math.ceil(min(ends_s) - clock.running_s), 0),
    )


def _gap_cause(gaps: Sequence[TimeGap]) -> str:
    length = format_duration(sum(gap.length_s for gap in gaps))
    if max(gaps, key=lambda gap: gap.length_s).is_jump:
        return f"The clock jumped forward by {length}."
    return f"Gatepost was stopped or asleep for {length}, or the clock is wrong."


def _large_cause(reason: Reason, limits: Retention) -> str:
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
    """Report a clock that changed. A stop or a sleep is a problem only if a deletion waits for it."""
    if jumps := [gap for gap in notable_gaps(clock) if gap.is_jump]:
        length_s = sum(gap.length_s for gap in jumps)
        yield Problem(
            component="clock",
            kind="clock_jumped",
            level="warning" if waiting or length_s >= DAY_S else "notice",
            summary=f"The clock jumped forward by {format_duration(length_s)}",
            detail="Nothing is removed because of the jump until Gatepost has run for a day.",
            remedy="Check this machine's date and time.",
        )
    if (back := clock.recent_set_back) and back.behind_s >= NOTABLE_S:
        yield Problem(
            component="clock",
            kind="clock_went_back",
            level="warning",
            summary=f"The clock went back by {format_duration(back.behind_s)}",
            detail="New footage is dated by this clock, and is kept for its full time all the same.",
            remedy="Check this machine's date and time. If they are right, this message ends within a day.",
        )


def waiting_problem(clock: AgeClock, waiting: WaitingDeletion, is_large: bool) -> Problem:
    """A host that sleeps every night always has some hours waiting, which needs no message."""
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
    limits: Retention, decision: Decision, policy: PolicyState, running_s: float
) -> Iterator[Problem]:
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


def undeletable_problem(causes: Sequence[str]) -> Problem:
    others = f" There are {len(causes) - 1:,} more." if len(causes) > 1 else ""
    return Problem(
        component="disk",
        kind="cannot_delete",
        level="warning",
        summary="Old footage cannot be deleted",
        detail=f"Gatepost cannot delete {causes[0]}.{others}",
        remedy="Check the file's owner and permissions, and that its disk is not read-only.",
    )


def short_retention_problem(limits: Retention, days_that_fit: float, daily_bytes: int) -> Problem:
    return Problem(
        component="disk",
        kind="retention_shorter_than_set",
        level="notice",
        summary=f"There is room for only about {format_duration(days_that_fit * DAY_S)} of footage",
        detail=f"keep_days is {limits.quiet_days:g}, and a day adds {format_size(daily_bytes)}.",
        remedy="Raise max_storage if it is set, make room on the disk, or have a camera keep only events.",
    )


def as_line(problem: Problem) -> str:
    return " ".join(filter(None, (f"{problem.summary}.", problem.detail, problem.remedy)))
