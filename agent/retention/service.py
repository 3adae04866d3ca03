"""Runs a round of retention: indexes new segments, removes what the policy chooses, and reports."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from itertools import islice

from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.cameras import add_span, camera_names
from agent.db.database import RETENTION_APPROVAL, RETENTION_REPORT, write_meta
from agent.db.events import delete_file, delete_pending_files, remove_event
from agent.db.media_marker import MediaState, require_media
from agent.db.recordings import mark_neighbours_unanalysed
from agent.db.tables import EventRow, PendingDeleteRow, RecordingRow, SegmentRow, SpanState
from agent.db.vectors import update_index
from agent.errors import StoreError
from agent.health.report import Problem
from agent.media.cache import ClipCache
from agent.media.segment_index import SegmentIndexer, drop_segment
from agent.reindex import refresh_event_files, restore_newer_events
from agent.retention import report
from agent.retention.policy import (
    FOR_SPACE,
    Amount,
    DiskSpace,
    Reason,
    RemovalStep,
    RetentionDecision,
    RetentionLimits,
    Tier,
    TierUsage,
    decide,
)
from agent.retention.report import RemovalLog, read_approval, read_last_report
from agent.retention.schemas import RoundReport
from agent.retention.state import (
    RemovalCandidates,
    RetentionState,
    StoredItem,
    date_new_rows,
    load_state,
    remove_old_records,
    save_state,
)
from agent.times import Span, steady_seconds
from camera.names import camera_key
from camera.recording.segments import RESERVE_BYTES, exclude_from_time_machine, is_being_written, mount_error

log = logging.getLogger(__name__)

BATCH_ITEMS = 100
"""Limits how long one transaction can keep a new event waiting."""
EXPIRED_JOIN_TOLERANCE = timedelta(days=1)
"""Expired events that are closer together than this are stored as one gap."""

EVENTS_ONLY_LOOKBACK_S = 3600.0
"""How far back a round looks for segments of events-only cameras that had no event."""
MIN_ESTIMATE_INTERVAL_S, MAX_ESTIMATE_INTERVAL_S = 10.0, 600.0
"""The growth rate and the list of old segments are refreshed at intervals that double between these."""
MAX_REMEMBERED_SEGMENTS = 5000
"""How many old quiet segments are remembered, to make room while the database is down: a camera's day."""


class Remover:
    """Removes the segments and events that the policy chose, and logs them."""

    def __init__(self, ctx: AppContext, log: RemovalLog) -> None:
        self._ctx, self._log = ctx, log
        self.deleted_bytes = 0
        """The total size of what has been deleted."""
        self.freed_bytes = 0
        """The total rise in free space, measured just before and after each deletion."""
        self.failures: dict[StoredItem, str] = {}
        """The segments that could not be deleted in this round, each with its path and the cause."""
        self._rows_to_drop: dict[int, StoredItem] = {}

    @property
    def skipped(self) -> dict[int, StoredItem]:
        """The segments, by id, that still have a row but must not be chosen again."""
        return self._rows_to_drop | {item.id: item for item in self.failures}

    def remove(
        self, reason: Reason, choose: Callable[[Session], Iterator[StoredItem]], size_bytes: float
    ) -> None:
        """Removes `size_bytes` of what `choose` lists. One transaction does both, as `protect` may race."""
        items = None
        while size_bytes > 0 and items != []:
            with self._ctx.database.write() as session:
                require_media(session, self._ctx.media)
                items = list(_up_to(islice(choose(session), BATCH_ITEMS), size_bytes))
                self.delete_files(reason, items)
                _drop_segments(session, self._rows_to_drop)
                events = [item for item in items if item.file is None]
                for item in events:
                    _expire(session, session.get_one(EventRow, item.id))
            self._rows_to_drop.clear()
            self._count(reason, events)
            self._delete_pending_files()
            size_bytes -= sum(item.size_bytes for item in items if item not in self.failures)

    def delete_files(
        self, reason: Reason, items: Iterable[StoredItem], size_bytes: float = float("inf")
    ) -> None:
        """Deletes segments' files before their rows, because nothing can be committed on a full disk."""
        deleted = []
        for item in _up_to(items, size_bytes):
            if item.file is None:
                continue
            path = self._ctx.media.path(item.file)
            try:
                if is_being_written(path):
                    self.failures[item] = f"{path}: another program has locked it"
                    continue
                was_there = path.exists()
                with self._measuring():
                    delete_file(path, num_folders=1)
            except OSError as error:
                self.failures[item] = f"{path}: {error.strerror}"
                continue
            self._rows_to_drop[item.id] = item
            if was_there:
                deleted.append(item)
        self._count(reason, deleted)

    def finish_earlier(self) -> None:
        """Finishes the removals that an earlier round could not commit."""
        while ids := list(islice(self._rows_to_drop, BATCH_ITEMS)):
            with self._ctx.database.write() as session:
                _drop_segments(session, ids)
            for segment_id in ids:
                del self._rows_to_drop[segment_id]
        self._delete_pending_files()

    def _count(self, reason: Reason, items: list[StoredItem]) -> None:
        self.deleted_bytes += sum(item.size_bytes for item in items)
        self._log.add(reason, items, self._ctx.clock())

    def _delete_pending_files(self) -> None:
        with self._ctx.database.read() as session:
            if session.exec(select(PendingDeleteRow.id).limit(1)).first() is None:
                return
        with self._ctx.database.write() as session, self._measuring():
            delete_pending_files(session, self._ctx.media)

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        before = report.free_bytes(self._ctx.media) or 0
        yield
        self.freed_bytes += (report.free_bytes(self._ctx.media) or 0) - before


def _up_to(items: Iterable[StoredItem], size_bytes: float) -> Iterator[StoredItem]:
    for item in items:
        yield item
        size_bytes -= item.size_bytes
        if size_bytes <= 0:
            return


def _drop_segments(session: Session, ids: Iterable[int]) -> None:
    for row in session.exec(select(SegmentRow).where(col(SegmentRow.id).in_(list(ids)))).all():
        drop_segment(session, row)


def _expire(session: Session, event: EventRow) -> None:
    """Removes an event and stores a gap, so that answers do not claim that nothing happened then."""
    span = Span(event.start_at, event.end_at)
    add_span(session, event.camera_id, SpanState.EXPIRED, span, EXPIRED_JOIN_TOLERANCE)
    if event.recording_id is not None:
        mark_neighbours_unanalysed(session, event)
        recording = session.get_one(RecordingRow, event.recording_id)
        recording.analysed_until, recording.finished_at = recording.start_at, None
    remove_event(session, event)


class RetentionService:
    """Applies retention during one run of `serve`. `steady` reads a clock that cannot be set, in seconds."""

    _state: RetentionState

    def __init__(
        self,
        ctx: AppContext,
        get_limits: Callable[[], RetentionLimits],
        steady: Callable[[], float] = steady_seconds,
    ) -> None:
        self._ctx, self._get_limits, self._steady = ctx, get_limits, steady
        self._limits = get_limits()
        self._indexer = SegmentIndexer(ctx)
        self._cache = ClipCache(ctx.media)
        self._cache_error: str | None = None
        self._log = RemovalLog(ctx.get_zone)
        self._remover = Remover(ctx, self._log)
        self._lock = threading.Lock()
        self._is_first = True
        self._read_at_s: float | None = None
        self._next_estimate_s, self._estimate_interval_s = 0.0, MIN_ESTIMATE_INTERVAL_S
        self._daily_bytes = 0
        self._days_that_fit: float | None = None
        self._oldest_quiet: list[StoredItem] = []
        self._decision: RetentionDecision | None = None
        self._after_gaps: list[RemovalStep] = []
        self._report = RoundReport()

    def problems(self) -> list[Problem]:
        """Returns the problems that the last round found, even if they could not be stored."""
        return self._report.problems

    def run(self) -> None:
        """Runs one round. If the database fails, it still makes room on a full disk before it raises."""
        with self._lock:
            self._read_limits()
            self._trim_cache()
            self._read_clocks()
            self._remover.failures.clear()
            try:
                self._run_round()
            except StoreError:
                if mount_error(self._ctx.media.data) is None:
                    self._make_room_without_writing()
                self._make_report()
                raise
            finally:
                wait, running_s = self._state.policy.wait, self._state.clock.running_s
                self._log.write(running_s, at_once=wait is not None and wait.until_s <= running_s)

    def close(self) -> None:
        """Logs the removals that have not been logged yet."""
        with self._lock:
            self._log.write(0.0, at_once=True)

    def _read_limits(self) -> None:
        """Takes the limits for a whole round. If they have become tighter, the policy decides what waits."""
        if (limits := self._get_limits()) != self._limits:
            self._limits, self._next_estimate_s = limits, 0.0

    def _trim_cache(self) -> None:
        try:
            self._cache.trim()
            self._cache_error = None
        except StoreError as error:  # The round must go on, or the disk would fill.
            self._cache_error = str(error)

    def _read_clocks(self) -> None:
        if self._read_at_s is None:
            with self._ctx.database.read() as session:
                self._state = load_state(session, self._ctx.clock())
                self._log.removals = read_last_report(session).removals
        now_s, before = self._steady(), self._state.clock
        step_s = None if self._read_at_s is None else now_s - self._read_at_s
        clock, self._read_at_s = before.advanced(self._ctx.clock().timestamp(), step_s), now_s
        self._state = replace(self._state, clock=clock, policy=self._state.policy.after_gaps(before, clock))

    def _run_round(self) -> None:
        with self._ctx.database.read() as session:
            media_state = require_media(session, self._ctx.media)
        if self._is_first and media_state is MediaState.OK:
            restore_newer_events(self._ctx)
        self._remover.finish_earlier()
        self._indexer.catch_up(media_state)
        self._date_rows_and_take_approval()
        self._remove_events_only_footage()
        self._refresh_estimates()
        self._apply_policy()
        self._make_report()
        with self._ctx.database.write() as session:
            num_turns = remove_old_records(session, self._state, "turns")
            update_index(session)
            save_state(session, self._state)
            write_meta(session, RETENTION_REPORT, self._report.model_dump_json())
        report.log_old_records("turns", num_turns)
        if self._is_first:
            refresh_event_files(self._ctx, col(EventRow.size_bytes) == 0)
            exclude_from_time_machine(self._ctx.media.data)
            self._is_first = False

    def _date_rows_and_take_approval(self) -> None:
        with self._ctx.database.write() as session:
            state = date_new_rows(session, self._state)
            if (seen_s := read_approval(session)) is not None:
                clock = state.clock.approved(seen_s)
                policy = state.policy.approved(seen_s).after_gaps(state.clock, clock)
                state = replace(state, clock=clock, policy=policy)
                write_meta(session, RETENTION_APPROVAL, None)
            save_state(session, state)
        self._state = state
        if seen_s is not None:
            report.removal_log.info("Retention: The waiting deletion was approved.")

    def _remove_events_only_footage(self) -> None:
        if not (keys := self._ctx.events_only_keys()):
            return
        with self._ctx.database.read() as session:
            ids = {camera_id for camera_id, name in camera_names(session).items() if camera_key(name) in keys}
        since_s = 0.0 if self._is_first else self._state.clock.running_s - EVENTS_ONLY_LOOKBACK_S
        self._remover.remove(
            "events_only", lambda session: self._candidates(session).without_events(ids, since_s), math.inf
        )

    def _refresh_estimates(self) -> None:
        if (running_s := self._state.clock.running_s) < self._next_estimate_s:
            return
        with self._ctx.database.read() as session:
            self._daily_bytes = report.daily_bytes(session, self._ctx.clock())
            free_bytes = report.free_bytes(self._ctx.media)
            self._days_that_fit = report.days_that_fit(session, self._limits, free_bytes, self._daily_bytes)
            self._oldest_quiet = self._oldest_segments(session, Tier.QUIET)
        self._next_estimate_s = running_s + self._estimate_interval_s
        self._estimate_interval_s = min(2 * self._estimate_interval_s, MAX_ESTIMATE_INTERVAL_S)

    def _apply_policy(self) -> None:
        """Decides and removes. Repeats after each part of a deletion for space, or an undeletable file."""
        is_repeated = True
        while is_repeated:
            with self._ctx.database.read() as session:
                usage = self._candidates(session).usage_by_tier()
                self._after_gaps = self._expired_after_gaps(session, usage)
            state, disk = self._state, self._disk()
            self._decision = decide(self._limits, usage, disk, state.policy, state.clock.running_s)
            self._state = replace(state, policy=self._decision.state)
            num_failures, is_repeated = len(self._remover.failures), False
            for step in self._decision.steps:
                deleted_bytes = self._remover.deleted_bytes
                if step.reason in FOR_SPACE:
                    with self._checking_space(step.reason):
                        self._run_step(step, with_events=disk.holds_events)
                    is_repeated = self._remover.deleted_bytes > deleted_bytes
                else:
                    self._run_step(step, with_events=True)
            is_repeated |= len(self._remover.failures) > num_failures

    def _run_step(self, step: RemovalStep, *, with_events: bool) -> None:
        def oldest(session: Session) -> Iterator[StoredItem]:
            candidates = self._candidates(session)
            cutoffs = candidates.cutoffs[step.tier]
            cutoff_s = cutoffs.expired_s if step.reason == "age" else cutoffs.removable_s
            return candidates.oldest(step.tier, cutoff_s, with_events=with_events and step.amount.events > 0)

        self._remover.remove(
            step.reason, oldest, math.inf if step.reason == "age" else step.amount.size_bytes
        )

    @contextmanager
    def _checking_space(self, reason: Reason) -> Iterator[None]:
        """Tells the policy how much the block deleted, and how much space that freed."""
        before, deleted_bytes = report.free_bytes(self._ctx.media) or 0, self._remover.deleted_bytes
        freed_bytes = self._remover.freed_bytes
        try:
            yield
        finally:
            if deleted_bytes := self._remover.deleted_bytes - deleted_bytes:
                after, state = report.free_bytes(self._ctx.media) or 0, self._state
                # Ignore what other programs wrote meanwhile, or it would look like a snapshot holding the
                # files.
                after = max(after, before + self._remover.freed_bytes - freed_bytes)
                running_s = state.clock.running_s
                policy = state.policy.after_freeing(reason, deleted_bytes, before, after, running_s)
                self._state = replace(state, policy=policy)

    def _make_room_without_writing(self) -> None:
        """Deletes segments' files to make room on a full disk, while the database cannot be written."""
        disk = self._disk()
        room = RetentionLimits(min_free_bytes=min(self._limits.min_free_bytes, disk.room_bytes))
        if disk.free_bytes is None or disk.free_bytes >= room.min_free_bytes:
            return
        known = {Tier.QUIET: self._oldest_quiet, Tier.EVENT_VIDEO: [], Tier.LIVE_EVENTS: []}
        try:
            with self._ctx.database.read() as session:
                require_media(session, self._ctx.media)
                known = {tier: self._oldest_segments(session, tier) for tier in Tier}
        except StoreError as error:
            log.debug("Making room from the segments that were last listed: %s", error)
        while True:
            left = {tier: self._still_on_disk(items) for tier, items in known.items()}
            amounts = {tier: sum((item.amount for item in items), Amount()) for tier, items in left.items()}
            usage = {tier: TierUsage(total=amount, removable=amount) for tier, amount in amounts.items()}
            state = self._state
            decision = decide(room, usage, self._disk(), state.policy, state.clock.running_s)
            # These amounts are only part of what is stored, so they neither begin nor end a wait.
            self._state = replace(state, policy=replace(state.policy, unfreed=decision.state.unfreed))
            if not (steps := [step for step in decision.steps if step.reason == "full_disk"]):
                return
            with self._checking_space("full_disk"):
                self._remover.delete_files("full_disk", left[steps[0].tier], steps[0].amount.size_bytes)

    def _still_on_disk(self, segments: list[StoredItem]) -> list[StoredItem]:
        skipped, media = self._remover.skipped, self._ctx.media
        return [item for item in segments if item.id not in skipped and media.path(item.file or "").is_file()]

    def _candidates(self, session: Session) -> RemovalCandidates:
        return RemovalCandidates(session, self._state, self._limits, self._remover.skipped)

    def _oldest_segments(self, session: Session, tier: Tier) -> list[StoredItem]:
        candidates = self._candidates(session)
        oldest = candidates.oldest(tier, candidates.cutoffs[tier].removable_s, with_events=False)
        return list(islice(oldest, MAX_REMEMBERED_SEGMENTS))

    def _disk(self) -> DiskSpace:
        media = self._ctx.media
        return DiskSpace(
            report.free_bytes(media), RESERVE_BYTES, self._daily_bytes, report.events_share_disk(media)
        )

    def _expired_after_gaps(self, session: Session, usage: dict[Tier, TierUsage]) -> list[RemovalStep]:
        """Returns what would expire if the waiting gaps were approved, in the tiers where that is more."""
        clock = self._state.clock
        if not report.notable_gaps(clock):
            return []
        approved = replace(self._state, clock=clock.approved(clock.running_s))
        later = RemovalCandidates(session, approved, self._limits, self._remover.skipped).usage_by_tier()
        return [
            RemovalStep("age", tier, later[tier].expired)
            for tier in Tier
            if later[tier].expired - usage[tier].expired
        ]

    def _make_report(self) -> None:
        """Collects the problems, and logs each one when it first appears."""
        clock, policy, limits = self._state.clock, self._state.policy, self._limits
        decision = self._decision or RetentionDecision([], policy, [], 0, 0)
        waiting = report.describe_waiting(clock, policy, decision.waiting, self._after_gaps)
        problems = [
            *report.clock_problems(clock, waiting),
            *report.space_problems(limits, decision, policy, clock.running_s),
        ]
        if waiting:
            problems.append(report.waiting_problem(clock, waiting, is_large=bool(decision.waiting)))
        errors = [f"cannot delete {cause}" for cause in self._remover.failures.values()]
        if self._cache_error:
            errors.append(self._cache_error)
        if errors:
            problems.append(report.undeletable_problem(errors))
        if self._days_that_fit and self._days_that_fit < limits.quiet_days:
            problems.append(report.short_retention_problem(limits, self._days_that_fit, self._daily_bytes))
        logged = {problem.kind for problem in self._report.problems if problem.level != "notice"}
        for problem in problems:
            if problem.kind not in logged and problem.level != "notice":
                log.warning("%s", report.format_problem(problem))
        self._report = RoundReport(
            running_s=clock.running_s,
            limits=limits,
            waiting=waiting,
            problems=problems,
            removals=self._log.removals,
        )
