"""Measures how long things have been kept, without trusting the wall clock. It does no I/O.

Ages are measured in running time, which advances only while `serve` runs and cannot be set. Each row's
`kept_since` is a point in running time. Any further time that the wall clock shows (a stop, a sleep or a
jump) is a `TimeGap`. A gap adds to the age of what was stored before it, but only after a day of running
time, or once the owner has approved it. If the clock is set back again, the gap is cancelled.

The fields of these dataclasses are stored as JSON, so they cannot be renamed.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

DAY_S = 86_400.0
WAIT_S = DAY_S
"""The running time after which a gap or a large deletion goes ahead without the owner."""
MAX_STEP_S = 300.0
"""Rounds are 20 s apart, so after a longer step than this the host slept or the process was suspended."""
LONG_STEP_COUNTS_S = 60.0
"""This much of a longer step counts as running time, so that ages advance even if every round is slow."""
JITTER_S = 1.0
"""The two clocks are not read at the same instant. Smaller differences add up until they pass this."""
NOTABLE_S = 600.0
"""A smaller change of the clock is an ordinary correction, and is not reported."""
EARLIEST_S = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
"""Gatepost is newer than this, so a clock that shows an earlier date has not been set."""
MAX_GAPS = 64
"""The limit for waiting gaps, and for counted ones. More are merged, which can only lower ages."""
_TICK_S = 0.001
"""The minimum time between readings, so that rows dated by a reading come after any earlier gap."""


@dataclass(frozen=True, slots=True)
class TimeGap:
    """Wall-clock time that did not pass as running time."""

    at_s: float
    """What was stored up to this running time is older by `length_s`, once the gap counts."""
    length_s: float
    counts_from_s: float
    is_jump: bool = False
    """The clock changed while Gatepost was running, as opposed to a stop or a sleep."""


@dataclass(frozen=True, slots=True)
class SetBack:
    """The wall clock went back. When it goes forward again by as much, no time has passed."""

    behind_s: float
    at_s: float
    """The running time at which to place any gap that the wrong clock has hidden."""
    since_s: float | None
    """When it last went back by a notable amount, unless the owner has approved the clock since."""


@dataclass(frozen=True, slots=True)
class AgeClock:
    """The running time, and its differences from the wall clock."""

    running_s: float
    wall_s: float
    """What the wall clock showed at `running_s`."""
    resumed_s: float = 0.0
    """The last start or wake. What was stored since then has a known age, which no jump changes."""
    restored_s: float = 0.0
    """The running time of the last restore from a backup. Ages count from no earlier than this."""
    gaps: tuple[TimeGap, ...] = ()
    set_back: SetBack | None = None

    @property
    def waiting(self) -> list[TimeGap]:
        return [gap for gap in self.gaps if gap.counts_from_s > self.running_s]

    @property
    def counted(self) -> list[TimeGap]:
        return [gap for gap in self.gaps if gap.counts_from_s <= self.running_s]

    @property
    def recent_set_back(self) -> SetBack | None:
        back = self.set_back
        return back if back and back.since_s is not None and self.running_s < back.since_s + WAIT_S else None

    def cutoff_s(self, age_s: float) -> float:
        """Returns the running time before which whatever was stored is older than `age_s`."""
        cutoff_s = self.running_s - age_s
        for gap in sorted(self.counted, key=lambda gap: gap.at_s, reverse=True):
            if gap.at_s < cutoff_s:
                break
            cutoff_s = min(cutoff_s + gap.length_s, gap.at_s + _TICK_S / 2)
        return cutoff_s if cutoff_s > self.restored_s else 0.0

    def advanced(self, wall_s: float, step_s: float | None) -> "AgeClock":
        """Takes a new reading. `step_s` is the steady clock's time since the last, or None after a start."""
        was_running = step_s is not None and 0 <= step_s <= MAX_STEP_S
        ran_s = max(step_s or 0.0, _TICK_S)
        if not was_running:
            ran_s = min(ran_s, LONG_STEP_COUNTS_S)
        clock = replace(self, running_s=self.running_s + ran_s, wall_s=self.wall_s + ran_s)
        if not was_running and self.wall_s >= EARLIEST_S:
            clock = replace(clock, resumed_s=self.running_s)
        difference_s = wall_s - clock.wall_s
        if abs(difference_s) < JITTER_S:
            return clock
        clock = (
            clock._moved_forward(difference_s, was_running)
            if difference_s > 0
            else clock._moved_back(-difference_s)
        )
        return replace(
            clock, wall_s=wall_s, gaps=(*_merge_counted(clock.counted), *_merge_waiting(clock.waiting))
        )

    def approved(self, seen_s: float) -> "AgeClock":
        """Counts the gaps that were already waiting at the running time `seen_s`."""
        gaps = tuple(
            replace(gap, counts_from_s=min(gap.counts_from_s, self.running_s))
            if gap.counts_from_s <= seen_s + WAIT_S
            else gap
            for gap in self.gaps
        )
        back = self.set_back
        if back and back.since_s is not None and back.since_s <= seen_s:
            back = replace(back, since_s=None)
        return replace(self, gaps=gaps, set_back=back)

    def restored(self, wall_s: float) -> "AgeClock":
        """Restarts every age from now. The order in which things were stored is kept."""
        now = replace(self, gaps=()).advanced(wall_s, None)
        back = now.set_back and replace(now.set_back, at_s=now.running_s)
        return replace(now, resumed_s=now.running_s, restored_s=now.running_s, gaps=(), set_back=back)

    def _moved_forward(self, length_s: float, is_jump: bool) -> "AgeClock":
        at_s, back, returned_s = self.resumed_s, self.set_back, 0.0
        if back:
            # A step much smaller than the error is an ordinary stop, with a clock that is still wrong.
            returned_s = min(length_s, back.behind_s) if length_s >= back.behind_s / 2 else 0.0
            if returned_s >= NOTABLE_S or self.recent_set_back:
                at_s = min(at_s, back.at_s)
            back = replace(back, behind_s=back.behind_s - returned_s)
        gap = TimeGap(at_s, length_s - returned_s, self.running_s + WAIT_S, is_jump)
        return replace(self, gaps=(*self.gaps, gap) if gap.length_s > 0 else self.gaps, set_back=back)

    def _moved_back(self, length_s: float) -> "AgeClock":
        waiting, left_s, at_s = self.waiting, length_s, self.resumed_s
        while waiting and left_s > 0:
            gap = waiting.pop()
            at_s = min(at_s, gap.at_s)
            if gap.length_s > left_s:
                waiting.append(replace(gap, length_s=gap.length_s - left_s))
            left_s = max(left_s - gap.length_s, 0.0)
        earlier = self.set_back or SetBack(0.0, at_s, None)
        if earlier.behind_s >= NOTABLE_S or self.recent_set_back:
            at_s = min(at_s, earlier.at_s)
        since_s = self.running_s if length_s >= NOTABLE_S else earlier.since_s
        back = SetBack(earlier.behind_s + left_s, at_s, since_s)
        return replace(self, gaps=(*self.counted, *waiting), set_back=back)


def _merge_waiting(waiting: list[TimeGap]) -> list[TimeGap]:
    return waiting if len(waiting) <= MAX_GAPS else [*waiting[:-2], _merge_two(*waiting[-2:])]


def _merge_counted(counted: list[TimeGap]) -> list[TimeGap]:
    """Merges the adjacent gaps whose merging changes ages least, in proportion to those ages."""
    gaps = sorted(counted, key=lambda gap: gap.at_s)
    while len(gaps) > MAX_GAPS:
        errors, later_s = {}, 0.0
        for index in range(len(gaps) - 1, 0, -1):
            later_s += gaps[index].length_s
            joined_s = gaps[index - 1].length_s + gaps[index].length_s
            errors[index] = joined_s / (gaps[-1].at_s - gaps[index].at_s + later_s)
        index = min(errors, key=errors.__getitem__)
        gaps[index - 1 : index + 1] = [_merge_two(gaps[index - 1], gaps[index])]
    return gaps


def _merge_two(one: TimeGap, other: TimeGap) -> TimeGap:
    return TimeGap(
        min(one.at_s, other.at_s),
        one.length_s + other.length_s,
        max(one.counts_from_s, other.counts_from_s),
        max(one, other, key=lambda gap: gap.length_s).is_jump,
    )
