"""The pure policy, over generated clocks, disks and restores."""

from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.retention import ages
from agent.retention.ages import DAY_S, MAX_GAPS, NOTABLE_S, AgeClock
from agent.retention.policy import (
    Amount,
    DiskSpace,
    PolicyState,
    RetentionLimits,
    Tier,
    TierUsage,
    decide,
)
from camera.recording.segments import RESERVE_BYTES
from common.text import GB, MB

HOUR_S, YEAR_S, NOW_S = 3600.0, 365 * DAY_S, 1_800_000_000.0
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture(autouse=True, scope="module")
def hourly_rounds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ages, "MAX_STEP_S", HOUR_S)
        yield


class Host:
    """A simulated machine that knows the true time, and stores an item after each step."""

    def __init__(self, error_s=0.0):
        self.true_s, self.error_s, self.ran_s = NOW_S, error_s, 0.0
        self.clock = AgeClock(NOW_S + error_s, NOW_S + error_s)
        self.stored = []
        self.read(None)

    def read(self, step_s):
        self.clock = self.clock.advanced(self.true_s + self.error_s, step_s)
        self.stored.append((self.clock.running_s, self.true_s, self.ran_s))

    def run(self, hours):
        for _ in range(hours):
            self.true_s, self.ran_s = self.true_s + HOUR_S, self.ran_s + HOUR_S
            self.read(HOUR_S)

    def stop(self, seconds):
        self.true_s += seconds
        self.read(None)

    def sleep(self, seconds):
        self.true_s += seconds + 2 * HOUR_S
        self.ran_s += ages.LONG_STEP_COUNTS_S
        self.read(seconds + 2 * HOUR_S)

    def be_wrong(self, error_s, hours, restarts, at_start):
        self.error_s = error_s
        self.stop(30) if at_start else self.read(0)
        self.run(hours)
        if restarts:
            self.stop(60)
        self.error_s = 0.0
        self.read(0)

    def is_older(self, stamp_s, age_s):
        return stamp_s < self.clock.cutoff_s(age_s)

    def assert_nothing_is_older_than_it_is(self, slack_s=NOTABLE_S):
        for stamp_s, true_s, _ in self.stored[:: max(len(self.stored) // 20, 1)]:
            assert not self.is_older(stamp_s, self.true_s - true_s + slack_s)


lengths = st.sampled_from([5, 600, HOUR_S, 16 * HOUR_S, 3 * DAY_S, 40 * DAY_S])
errors = st.sampled_from([HOUR_S, -HOUR_S, 10 * DAY_S, -30 * DAY_S, YEAR_S, -YEAR_S, -NOW_S])
honest = st.one_of(
    st.tuples(st.just("run"), st.integers(1, 30)), st.tuples(st.sampled_from(["stop", "sleep"]), lengths)
)
wrong = st.tuples(st.just("be_wrong"), errors, st.integers(0, 20), st.booleans(), st.booleans())


def play(host, happenings):
    for name, *arguments in happenings:
        getattr(host, name)(*arguments)
        yield


@seeded
@given(st.lists(honest | wrong, max_size=10))
def test_a_clock_that_is_wrong_for_under_a_day_never_makes_anything_older_than_it_is(happenings):
    host = Host()
    for _ in play(host, [*happenings, ("run", 26)]):
        host.assert_nothing_is_older_than_it_is()
    stamp_s, _, ran_s = host.stored[0]
    assert host.is_older(stamp_s, host.ran_s - ran_s - 1)


@seeded
@given(st.sampled_from([-30 * DAY_S, -YEAR_S, -NOW_S]), st.integers(0, 80), lengths, st.booleans())
def test_a_clock_that_starts_behind_for_any_time_ages_nothing_when_it_is_set(error_s, hours, off_s, restarts):
    host = Host()
    host.run(2)
    host.true_s += off_s
    host.be_wrong(error_s, hours, restarts and -error_s > off_s + NOTABLE_S, at_start=True)
    host.run(26)
    host.assert_nothing_is_older_than_it_is()


@pytest.mark.parametrize(("error_s", "restarts"), [(-YEAR_S, 0), (1000 - NOW_S, 0), (1000 - NOW_S, 2)])
def test_a_new_store_loses_nothing_when_its_clock_is_first_set(error_s, restarts):
    host = Host(error_s)
    for _ in play(host, [("run", 30), *[("stop", 60), ("run", 1)] * restarts]):
        pass
    host.error_s = 0.0
    host.run(26)
    host.assert_nothing_is_older_than_it_is()


@seeded
@given(st.lists(honest, max_size=10))
def test_under_a_right_clock_all_time_counts_after_a_day_of_running_and_not_before(happenings):
    host = Host()
    for _ in play(host, happenings):
        if host.ran_s < DAY_S:
            assert not host.is_older(host.stored[0][0], host.ran_s + 1)
    host.run(25)
    for stamp_s, true_s, _ in host.stored[:-1:7]:
        assert host.is_older(stamp_s, host.true_s - true_s - 2)


@pytest.mark.parametrize(("hours", "off_s"), [(8, 16 * HOUR_S), (1, 30)])
def test_hundreds_of_stops_keep_the_record_small_and_the_ages_nearly_right(hours, off_s):
    host = Host()
    for _ in play(host, [("run", hours), ("stop", off_s)] * 200):
        assert len(host.clock.gaps) <= 2 * MAX_GAPS
    host.assert_nothing_is_older_than_it_is(slack_s=1)
    for stamp_s, true_s, _ in host.stored[:-40:37]:
        assert host.is_older(stamp_s, max(0.9 * (host.true_s - true_s) - 3 * off_s, 0))


@seeded
@given(st.lists(honest | wrong, max_size=5), lengths, errors | st.just(0), st.lists(honest, max_size=5))
def test_nothing_is_older_than_the_last_restore(before, backup_age_s, error_s, after):
    host = Host()
    list(play(host, before))
    restored = [stamp_s for stamp_s, _, _ in host.stored]
    host.true_s += backup_age_s
    host.clock, restored_s = host.clock.restored(host.true_s + error_s), host.true_s
    # A clock that is behind, and yet later than the backup, cannot be told from a stop after the restore.
    slack_s = NOTABLE_S + min(max(-error_s, 0), backup_age_s)
    for _ in play(host, [("stop", 5), *after, ("run", 26)]):
        assert not host.is_older(restored[0], host.true_s - restored_s + slack_s)
    assert host.is_older(restored[-1], 25 * HOUR_S)


@dataclass
class Disk:
    """Tiers of items of one size each, on a disk that may keep what is deleted in a snapshot."""

    counts: dict[Tier, int]
    item_bytes: int
    free_bytes: int
    limits: RetentionLimits
    has_snapshot: bool = False
    running_s: float = 0.0

    def __post_init__(self):
        self.state = PolicyState(accepted=RetentionLimits(min_free_bytes=self.limits.min_free_bytes))

    @property
    def used_bytes(self):
        return sum(self.counts.values()) * self.item_bytes

    def usage(self):
        amounts = {
            tier: Amount(*((0, count) if tier is Tier.LIVE_EVENTS else (count, 0)), count * self.item_bytes)
            for tier, count in self.counts.items()
        }
        return {tier: TierUsage(total=amount, removable=amount) for tier, amount in amounts.items()}

    def round(self, seconds=20):
        self.running_s += seconds
        while True:
            space = DiskSpace(self.free_bytes, RESERVE_BYTES)
            decision = decide(self.limits, self.usage(), space, self.state, self.running_s)
            self.state = decision.state
            if not decision.steps:
                return decision
            for step in decision.steps:
                count, before = -(-step.amount.size_bytes // self.item_bytes), self.free_bytes
                assert not any(self.counts[tier] for tier in list(Tier)[: list(Tier).index(step.tier)])
                self.counts[step.tier] -= count
                self.free_bytes += 0 if self.has_snapshot else count * self.item_bytes
                if step.reason != "max_storage":
                    deleted = (count * self.item_bytes, before, self.free_bytes, self.running_s)
                    self.state = self.state.after_freeing(step.reason, *deleted)


counts = st.fixed_dictionaries({tier: st.sampled_from([0, 1, 20, 400, 5000]) for tier in Tier}).map(
    lambda drawn: {tier: drawn[tier] for tier in Tier}
)
sizes = st.sampled_from([300_000, 5 * MB, 40 * MB])
frees = st.integers(0, 2100).map(lambda megabytes: megabytes * MB)


@seeded
@given(counts, sizes, frees)
def test_deleting_for_space_removes_only_what_helps_and_always_makes_room_to_record(counts, size, free_bytes):
    disk = Disk(dict(counts), size, free_bytes, RetentionLimits())
    most_bytes = free_bytes + disk.used_bytes
    decision = disk.round()
    if most_bytes >= 200 * MB:
        assert disk.free_bytes >= 200 * MB
    if most_bytes < 2 * GB:
        assert decision.short_bytes and disk.free_bytes < max(free_bytes, 200 * MB) + size
    if most_bytes < RESERVE_BYTES:
        assert disk.counts == counts
    disk.round(DAY_S)
    if most_bytes >= 2 * GB:
        assert 2 * GB <= disk.free_bytes < max(free_bytes, 2 * GB) + size


@seeded
@given(counts, sizes, frees)
def test_under_a_snapshot_deleting_stops_after_one_try(counts, size, free_bytes):
    disk = Disk(dict(counts), size, free_bytes, RetentionLimits(), has_snapshot=True)
    used_bytes = disk.used_bytes
    disk.round()
    assert used_bytes - disk.used_bytes < 256 * MB + size
    after_one, has_tried = dict(disk.counts), disk.state.unfreed is not None
    for _ in range(25):
        disk.round()
    assert disk.counts == after_one
    if has_tried:
        for _ in range(48):
            disk.round(HOUR_S)
        assert disk.counts[Tier.LIVE_EVENTS] == after_one[Tier.LIVE_EVENTS]
        assert sum(after_one.values()) - sum(disk.counts.values()) <= 12


def test_deleting_goes_on_once_the_disk_shows_the_space():
    disk = Disk(dict.fromkeys(Tier, 5000), 5 * MB, 1500 * MB, RetentionLimits(), has_snapshot=True)
    disk.round()
    disk.has_snapshot, disk.free_bytes = False, 1760 * MB
    disk.round()
    assert (disk.free_bytes, disk.state.unfreed) == (2 * GB, None)


def test_a_program_that_takes_all_freed_space_removes_no_events_until_the_owner_approves():
    disk = Disk(
        {Tier.QUIET: 400, Tier.EVENT_VIDEO: 400, Tier.LIVE_EVENTS: 400}, 5 * MB, 2 * GB, RetentionLimits()
    )
    for _ in range(200):
        disk.free_bytes = max(disk.free_bytes - 100 * MB, 0)
        decision = disk.round()
    assert list(disk.counts.values()) == [0, 400, 400]
    assert decision.waiting
    disk.state = disk.state.approved(disk.running_s)
    disk.round()
    assert disk.free_bytes >= 2 * GB


def test_events_only_cameras_go_on_recording_after_another_program_has_taken_much_and_stopped():
    disk = Disk(
        {Tier.QUIET: 0, Tier.EVENT_VIDEO: 20_000, Tier.LIVE_EVENTS: 0}, 5 * MB, 2 * GB, RetentionLimits()
    )
    while not disk.round().waiting:
        disk.free_bytes -= 100 * MB
    for _ in range(100):
        disk.counts[Tier.EVENT_VIDEO] += 10
        disk.free_bytes, disk.state = disk.free_bytes - 50 * MB, disk.state.after_storing(50 * MB)
        disk.round()
        assert disk.free_bytes >= 200 * MB


def test_live_events_are_kept_if_new_video_alone_is_over_the_limit():
    limits, old, events = RetentionLimits(max_bytes=2 * GB), Amount(4, 0, 20 * MB), Amount(0, 30, 9 * MB)
    usage = {
        Tier.QUIET: TierUsage(),
        Tier.EVENT_VIDEO: TierUsage(total=old + Amount(0, 90, 3 * GB), removable=old),
        Tier.LIVE_EVENTS: TierUsage(total=events, removable=events),
    }
    decision = decide(limits, usage, DiskSpace(100 * GB, RESERVE_BYTES), PolicyState(accepted=limits), 0)
    assert [step.tier for step in decision.steps + decision.waiting] == [Tier.EVENT_VIDEO]
    assert decision.over_bytes == GB + 9 * MB


@seeded
@given(counts, sizes, st.integers(200, 50_000).map(lambda megabytes: megabytes * MB))
def test_a_lowered_limit_removes_little_at_once_and_the_rest_after_a_day(counts, size, max_bytes):
    disk = Disk(dict(counts), size, 100 * GB, RetentionLimits(max_bytes=max_bytes))
    used_bytes = disk.used_bytes
    disk.round()
    disk.round(DAY_S - 1)
    assert used_bytes - disk.used_bytes <= min(used_bytes / 10, GB) + size
    disk.round()
    assert min(used_bytes, max_bytes) - size < disk.used_bytes <= max_bytes
