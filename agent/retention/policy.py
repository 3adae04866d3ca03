"""Decides what retention removes. It does no I/O.

The fields of `PolicyState` and `IdMark`, and of the dataclasses in them, are stored as JSON.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

from agent.retention.ages import DAY_S, NOTABLE_S, WAIT_S, AgeClock
from common.text import GB, MB

QUIET_GRACE_S = 60.0
"""Newer footage may still turn out to belong to an event, so it is not removed for space."""
EVENT_GRACE_S = 3600.0
"""A newer event is not removed for space, because the owner has had no time to see it."""
RECORD_DAYS = {"turns": 30.0, "alerts": 30.0, "messages": 7.0}
"""How long conversations' turns, alerts that have no event, and sent messages are kept, by table."""
MARK_EVERY_S, MAX_MARKS = DAY_S / 2, 100
"""How often an `IdMark` is kept, and how many at most."""

LARGE_SHARE = 0.1
"""Removing more of a tier than this needs approval. An ordinary round removes 20 s of footage."""
LARGE_BYTES, LARGE_EVENTS = GB, 50
"""A tenth of a small store is ordinary, so under unchanged limits a deletion must exceed one of these too."""
PARTS_S = 3600.0
"""For how long after its wait a large deletion for space may continue in small parts."""

ROOM_BYTES = 200 * MB
"""With less free than this, or than the recorder's reserve and `ROOM_S` of recording, the disk is full."""
ROOM_S = 120.0
MIN_ROOM_BYTES = 16 * MB
"""With less than this above its reserve, the recorder would stop again at once."""

UNCHECKED_BYTES, UNCHECKED_S = 256 * MB, 600.0
"""At most this, or this much recording, is deleted for space before the disk is measured again."""
SETTLE_S = 45.0
"""btrfs commits every 30 s, and it and ZFS report freed space only afterwards."""
FIRST_RETRY_S, LAST_RETRY_S = 600.0, 6 * 3600.0
"""While deleting frees nothing, one segment is tried after a pause that doubles between these."""

Reason = Literal["age", "max_storage", "min_free", "full_disk", "events_only"]
FOR_SPACE: tuple[Reason, ...] = ("min_free", "full_disk")


@dataclass(frozen=True, slots=True)
class RetentionLimits:
    """The owner's settings. Quiet footage is footage without an event."""

    quiet_days: float = 7.0
    event_days: float = 30.0
    """Events are never kept for less time than quiet footage, whatever this says."""
    max_bytes: int | None = None
    min_free_bytes: int = 2 * GB

    def age_limit_s(self, tier: "Tier") -> float:
        days = self.quiet_days if tier is Tier.QUIET else max(self.event_days, self.quiet_days)
        return max(days * DAY_S, QUIET_GRACE_S)

    def is_tighter(self, other: "RetentionLimits", reason: Reason) -> bool:
        """Returns whether these limits remove more than `other` for that reason."""
        if reason == "age":
            return any(self.age_limit_s(tier) < other.age_limit_s(tier) for tier in Tier)
        if reason == "max_storage":
            return self.max_bytes is not None and (
                other.max_bytes is None or self.max_bytes < other.max_bytes
            )
        return self.min_free_bytes > other.min_free_bytes


class Tier(Enum):
    """The kinds of thing that can be removed, the least valuable first."""

    QUIET = "quiet footage"
    EVENT_VIDEO = "events' segments, and imported events, which hold their own video"
    LIVE_EVENTS = "live events' rows and images"

    @property
    def grace_s(self) -> float:
        return QUIET_GRACE_S if self is Tier.QUIET else EVENT_GRACE_S


@dataclass(frozen=True, slots=True)
class Amount:
    """A number of segments and events, and their size."""

    segments: int = 0
    events: int = 0
    size_bytes: int = 0

    def __bool__(self) -> bool:
        return self.segments > 0 or self.events > 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(
            self.segments + other.segments, self.events + other.events, self.size_bytes + other.size_bytes
        )

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(
            max(self.segments - other.segments, 0),
            max(self.events - other.events, 0),
            max(self.size_bytes - other.size_bytes, 0),
        )

    def part(self, size_bytes: int) -> "Amount":
        """Returns up to `size_bytes` of this, with counts that are estimated in proportion."""
        if size_bytes >= self.size_bytes:
            return self
        segments, events = (
            -(-count * size_bytes // self.size_bytes) for count in (self.segments, self.events)
        )
        return Amount(segments, events, size_bytes)


@dataclass(frozen=True, slots=True)
class TierUsage:
    """What one tier holds. Protected events and their footage count only in `total`."""

    total: Amount = Amount()
    protected_bytes: int = 0
    removable: Amount = Amount()
    """What is past the tier's grace or its age limit."""
    expired: Amount = Amount()


@dataclass(frozen=True, slots=True)
class DiskSpace:
    """The state of the recordings' disk."""

    free_bytes: int | None
    reserve_bytes: int
    """The recorder stops when less than this is free."""
    daily_bytes: int = 0
    holds_events: bool = True
    """False if the recordings have a disk of their own, on which removing an event frees nothing."""

    @property
    def room_bytes(self) -> int:
        return max(ROOM_BYTES, self.reserve_bytes + round(self.daily_bytes * ROOM_S / DAY_S))


@dataclass(frozen=True, slots=True)
class RemovalStep:
    """How much of a tier to remove, the oldest first."""

    reason: Reason
    tier: Tier
    amount: Amount


@dataclass(frozen=True, slots=True)
class ApprovalWait:
    """A large deletion that waits for the owner, or until the running time `until_s`."""

    limits: RetentionLimits
    reasons: tuple[Reason, ...]
    until_s: float


@dataclass(frozen=True, slots=True)
class UnfreedSpace:
    """A deletion that has not increased the disk's free space, as when a snapshot holds the files."""

    deleted_bytes: int
    expected_bytes: int
    """The free space at which half of the deletion is freed, less what has been recorded since."""
    since_s: float
    retry_at_s: float
    pause_s: float


@dataclass(frozen=True, slots=True)
class PolicyState:
    """What the policy remembers between rounds."""

    accepted: RetentionLimits | None = None
    """The last limits that were applied in full. Until there are any, all limits count as tightened."""
    wait: ApprovalWait | None = None
    unfreed: UnfreedSpace | None = None
    given_up_bytes: int = 0
    """What was deleted for space beyond what was recorded, which is space that other programs took."""
    lost_room_bytes: int = 0
    """The part of `given_up_bytes` that was deleted on a full disk, to make room to record."""

    def after_storing(self, size_bytes: int) -> "PolicyState":
        unfreed = self.unfreed and replace(
            self.unfreed, expected_bytes=self.unfreed.expected_bytes - size_bytes
        )
        return replace(
            self,
            unfreed=unfreed,
            given_up_bytes=max(self.given_up_bytes - size_bytes, 0),
            lost_room_bytes=max(self.lost_room_bytes - size_bytes, 0),
        )

    def after_freeing(
        self, reason: Reason, deleted_bytes: int, before: int, after: int, running_s: float
    ) -> "PolicyState":
        """Records a deletion for space, with the disk's free bytes `before` and `after` it."""
        expected_bytes, unfreed = before + deleted_bytes // 2, None
        if after < expected_bytes:
            earlier = self.unfreed
            pause_s = min(2 * earlier.pause_s, LAST_RETRY_S) if earlier else FIRST_RETRY_S
            unfreed = UnfreedSpace(
                deleted_bytes + (earlier.deleted_bytes if earlier else 0),
                expected_bytes,
                earlier.since_s if earlier else running_s,
                running_s + pause_s,
                pause_s,
            )
        return replace(
            self,
            unfreed=unfreed,
            given_up_bytes=self.given_up_bytes + deleted_bytes,
            lost_room_bytes=self.lost_room_bytes + (deleted_bytes if reason == "full_disk" else 0),
        )

    def approved(self, seen_s: float) -> "PolicyState":
        """Ends the wait, if it had begun by the running time `seen_s`."""
        if self.wait is None or self.wait.until_s > seen_s + WAIT_S:
            return self
        return replace(self, wait=replace(self.wait, until_s=min(self.wait.until_s, seen_s)))

    def after_gaps(self, before: AgeClock, after: AgeClock) -> "PolicyState":
        """Lets a deletion that a newly counted gap causes go ahead, since the gap has already waited."""
        gained_s = sum(gap.length_s for gap in after.counted) - sum(gap.length_s for gap in before.counted)
        if gained_s < NOTABLE_S or self.wait or self.accepted is None:
            return self
        return replace(self, wait=ApprovalWait(self.accepted, ("age",), after.running_s))


@dataclass(frozen=True, slots=True)
class Cutoffs:
    """The running times before which a tier's items have expired, and may be removed for space."""

    expired_s: float
    removable_s: float

    @classmethod
    def of(cls, tier: Tier, limits: RetentionLimits, clock: AgeClock) -> "Cutoffs":
        expired_s = clock.cutoff_s(limits.age_limit_s(tier))
        # A restore restarts ages, but must not stop footage from being removed on a full disk.
        return cls(expired_s, max(expired_s, replace(clock, restored_s=0.0).cutoff_s(tier.grace_s)))


@dataclass(frozen=True, slots=True)
class IdMark:
    """The newest id in each table of `RECORD_DAYS` at one running time. Ids only grow."""

    at_s: float
    ids: dict[str, int]


def expired_id(table: str, marks: Iterable[IdMark], clock: AgeClock) -> int:
    """Returns the id up to which the table's rows are too old."""
    cutoff_s = clock.cutoff_s(RECORD_DAYS[table] * DAY_S)
    return max((mark.ids.get(table, 0) for mark in marks if mark.at_s < cutoff_s), default=0)


def with_mark(marks: tuple[IdMark, ...], ids: dict[str, int], clock: AgeClock) -> tuple[IdMark, ...]:
    """Adds a mark for now. Older marks are thinned out, which can only lower the rows' ages."""
    if marks and marks[-1].ids == ids:
        return marks
    if (
        len(marks) > 1
        and marks[-1].at_s > clock.resumed_s
        and clock.running_s - marks[-2].at_s < MARK_EVERY_S
    ):
        marks = marks[:-1]
    cutoff_s = clock.cutoff_s(max(RECORD_DAYS.values()) * DAY_S)
    marks = marks[max(sum(mark.at_s < cutoff_s for mark in marks) - 1, 0) :]
    if len(marks) >= MAX_MARKS:
        index = min(range(len(marks) - 1), key=lambda index: marks[index + 1].at_s - marks[index].at_s)
        marks = marks[:index] + marks[index + 1 :]
    return (*marks, IdMark(clock.running_s, ids))


@dataclass(frozen=True, slots=True)
class RetentionDecision:
    """The steps to take now, the steps that wait for approval, and the policy's next state."""

    steps: list[RemovalStep]
    state: PolicyState
    waiting: list[RemovalStep]
    short_bytes: int
    """How far free space is below `min_free`, if removing everything allowed would not be enough."""
    over_bytes: int
    """How far the stored size stays above `max_storage`, with nothing more to remove."""


def decide(
    limits: RetentionLimits,
    usage: Mapping[Tier, TierUsage],
    disk: DiskSpace,
    state: PolicyState,
    running_s: float,
) -> RetentionDecision:
    """Chooses the next steps. Call it again after taking them, as space is freed in measured parts."""
    plan = _Plan(limits, usage, state, running_s)
    plan.propose(
        [
            RemovalStep("age", tier, tier_usage.expired)
            for tier, tier_usage in usage.items()
            if tier_usage.expired
        ]
    )

    over_bytes = 0
    if limits.max_bytes is not None:
        over_bytes = plan.used_bytes - plan.freed_bytes - limits.max_bytes
        tiers = list(Tier)
        if sum(tier_usage.protected_bytes for tier_usage in usage.values()) > limits.max_bytes:
            tiers = [Tier.QUIET]
        elif sum(amount.size_bytes for amount in plan.left.values()) < over_bytes:
            # The excess is new video, which is removable within an hour, so live events need not be lost.
            tiers = [Tier.QUIET, Tier.EVENT_VIDEO]
        steps = plan.oldest("max_storage", over_bytes, tiers)
        over_bytes -= _size(steps)
        plan.propose(steps)

    short_bytes, unfreed = 0, None
    if disk.free_bytes is not None and disk.free_bytes < limits.min_free_bytes:
        if state.unfreed and disk.free_bytes < state.unfreed.expected_bytes:
            unfreed = state.unfreed
        num_other = len(plan.steps)
        short_bytes = _make_space(plan, disk, disk.free_bytes + plan.freed_bytes)
        plan.steps[num_other:] = _next_part(plan.steps[num_other:], disk, unfreed, running_s)
    return RetentionDecision(
        plan.steps, replace(plan.next_state(), unfreed=unfreed), plan.waiting, short_bytes, max(over_bytes, 0)
    )


def _make_space(plan: "_Plan", disk: DiskSpace, free_bytes: int) -> int:
    """Plans to reach `min_free`, or else to make room to record. Returns any shortfall that remains."""
    tiers = list(Tier) if disk.holds_events else [Tier.QUIET, Tier.EVENT_VIDEO]
    max_bytes = free_bytes + sum(plan.left[tier].size_bytes for tier in tiers)
    wanted_bytes = plan.limits.min_free_bytes
    room_bytes = min(disk.room_bytes, wanted_bytes)
    if free_bytes < room_bytes:
        goal_bytes = (
            room_bytes if max_bytes >= room_bytes else min(disk.reserve_bytes + MIN_ROOM_BYTES, room_bytes)
        )
        if max_bytes >= goal_bytes:
            steps = plan.oldest("full_disk", goal_bytes - free_bytes, tiers)
            # If another program keeps taking the freed space, wait for approval before losing every event.
            plan.propose(steps[:1], may_wait=plan.state.lost_room_bytes >= 2 * disk.room_bytes)
    if max_bytes < wanted_bytes:
        return wanted_bytes - free_bytes
    made_bytes = _size(step for step in plan.steps if step.reason == "full_disk")
    plan.propose(plan.oldest("min_free", wanted_bytes - free_bytes - made_bytes, tiers))
    return 0


def _next_part(
    steps: list[RemovalStep], disk: DiskSpace, unfreed: UnfreedSpace | None, running_s: float
) -> list[RemovalStep]:
    """Limits a deletion for space to what may be removed before the disk is measured again."""
    if not steps:
        return []
    first = steps[0]
    if unfreed is None:
        max_bytes = max(UNCHECKED_BYTES, round(disk.daily_bytes * UNCHECKED_S / DAY_S))
        return [replace(first, amount=first.amount.part(max_bytes))]
    if running_s >= unfreed.retry_at_s and first.tier is Tier.QUIET:
        return [replace(first, amount=first.amount.part(1))]
    if running_s >= unfreed.retry_at_s and first.reason == "full_disk" and first.amount.segments:
        return [replace(first, amount=Amount(segments=1, size_bytes=1))]
    return []


class _Plan:
    """Collects the steps that go ahead and those that wait."""

    def __init__(
        self, limits: RetentionLimits, usage: Mapping[Tier, TierUsage], state: PolicyState, running_s: float
    ) -> None:
        self.limits, self.state = limits, state
        self.used_bytes = sum(tier_usage.total.size_bytes for tier_usage in usage.values())
        self.left = {tier: tier_usage.removable for tier, tier_usage in usage.items()}
        self.steps: list[RemovalStep] = []
        self.waiting: list[RemovalStep] = []
        self._usage, self._running_s = usage, running_s
        self._wait = state.wait if state.wait and state.wait.limits == limits else None
        self._waiting_reasons: list[Reason] = []
        self._is_going_ahead = False

    @property
    def freed_bytes(self) -> int:
        return _size(self.steps)

    def oldest(self, reason: Reason, size_bytes: int, tiers: Iterable[Tier]) -> list[RemovalStep]:
        steps = []
        for tier in tiers:
            if size_bytes > 0 and self.left[tier].size_bytes:
                steps.append(RemovalStep(reason, tier, self.left[tier].part(size_bytes)))
                size_bytes -= steps[-1].amount.size_bytes
        return steps

    def propose(self, steps: list[RemovalStep], *, may_wait: bool = True) -> None:
        """Adds steps that share a reason. If any is large, they all wait for approval."""
        if not steps:
            return
        # The owner approves both reasons for space as one deletion.
        reason: Reason = "min_free" if steps[0].reason in FOR_SPACE else steps[0].reason
        is_large = may_wait and any(self._is_large(step) for step in steps)
        if self._wait and reason in self._wait.reasons and self._wait.until_s <= self._running_s:
            # A deletion for space is done in parts, and the later parts are not large by themselves.
            is_part = reason == "min_free" and self._running_s < self._wait.until_s + PARTS_S
            self._is_going_ahead |= is_large or is_part
        elif is_large:
            self.waiting += steps
            self._waiting_reasons.append(reason)
            return
        self.steps += steps
        for step in steps:
            self.left[step.tier] -= step.amount

    def next_state(self) -> PolicyState:
        wait, state = self._wait, self.state
        if wait and wait.until_s <= self._running_s and "min_free" in wait.reasons:
            state = replace(state, given_up_bytes=0, lost_room_bytes=0)
        if self._is_going_ahead:
            return state
        if not self._waiting_reasons:
            return replace(state, accepted=self.limits, wait=None)
        if wait is None or not set(self._waiting_reasons) <= set(wait.reasons):
            wait = ApprovalWait(
                self.limits, tuple(dict.fromkeys(self._waiting_reasons)), self._running_s + WAIT_S
            )
        return replace(state, wait=wait)

    def _is_large(self, step: RemovalStep) -> bool:
        amount, total = step.amount, self._usage[step.tier].total
        if step.reason == "full_disk":
            return step.tier is not Tier.QUIET
        is_big_share = (
            amount.size_bytes > LARGE_SHARE * total.size_bytes or amount.events > LARGE_SHARE * total.events
        )
        is_big_amount = amount.size_bytes >= LARGE_BYTES or amount.events >= LARGE_EVENTS
        if self.state.accepted is None or self.limits.is_tighter(self.state.accepted, step.reason):
            return is_big_share or is_big_amount
        if step.reason == "min_free":
            lost_bytes = self.state.given_up_bytes + amount.size_bytes
            is_big_loss = lost_bytes >= max(LARGE_BYTES, LARGE_SHARE * self.used_bytes)
            return is_big_loss or (is_big_share and step.tier is not Tier.QUIET)
        return is_big_share and is_big_amount


def _size(steps: Iterable[RemovalStep]) -> int:
    return sum(step.amount.size_bytes for step in steps)
