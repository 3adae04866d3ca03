"""One round of retention: index what is new, remove what the policy chooses, and report."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from sqlmodel import Session, col

from agent.clock import steady_seconds
from agent.errors import StoreError
from agent.footage.cache import ClipCache
from agent.footage.index import Indexer
from agent.footage.reindex import complete_events, restore_newer_events
from agent.health.problem import Problem
from agent.retention import messages, usage
from agent.retention.holdings import Holdings, Item
from agent.retention.policy import (
    FOR_SPACE,
    Amount,
    Decision,
    DiskSpace,
    Reason,
    Retention,
    Step,
    Stock,
    Tier,
    decide,
)
from agent.retention.removal import Remover
from agent.retention.report import RoundReport, read_approval, read_round
from agent.retention.state import RetentionState, date_new_rows, load_state, remove_old_records, save_state
from agent.site import Site
from agent.store.cameras import camera_names
from agent.store.notes import RETENTION_APPROVAL, RETENTION_REPORT, write_note
from agent.store.pairing import Pairing, require_media
from agent.store.sketches import tidy_sketches
from agent.store.tables import EventRow
from camera.names import camera_key
from camera.recording.disk import RESERVE_BYTES, exclude_from_time_machine, mount_fault

log = logging.getLogger(__name__)

SPENT_LOOKBACK_S = 3600.0
FIRST_SURVEY_S, LAST_SURVEY_S = 10.0, 600.0
"""The rate of growth and the list of spare segments are renewed at pauses that double between these."""
MAX_SPARE = 5000
"""So many old quiet segments are remembered, to make room while the database is down: one camera's day."""


class Upkeep:
    """Applies retention for one run of `serve`. `steady` reads, in seconds, a clock that cannot be set."""

    _state: RetentionState

    def __init__(
        self, site: Site, retention: Retention, steady: Callable[[], float] = steady_seconds
    ) -> None:
        self._site, self._limits, self._steady = site, retention, steady
        self._indexer = Indexer(site)
        self._cache = ClipCache(site.media)
        self._log = messages.RemovalLog(site.zone)
        self._remover = Remover(site, self._log)
        self._one_at_a_time = threading.Lock()
        self._is_first = True
        self._read_at_s: float | None = None
        self._next_survey_s, self._survey_pause_s = 0.0, FIRST_SURVEY_S
        self._daily_bytes = 0
        self._days_that_fit: float | None = None
        self._spare: list[Item] = []
        self._decision: Decision | None = None
        self._after_gaps: list[Step] = []
        self._report = RoundReport()

    def problems(self) -> list[Problem]:
        """Return what was wrong at the last round, whether or not that could be stored."""
        return self._report.problems

    def run(self) -> None:
        with self._one_at_a_time:
            self._cache.trim()
            self._read_clocks()
            self._remover.refusals.clear()
            try:
                self._run_round()
            except StoreError:
                if mount_fault(self._site.media.data) is None:
                    self._make_room_without_writing()
                self._make_report()
                raise
            finally:
                wait, running_s = self._state.policy.wait, self._state.clock.running_s
                self._log.write(running_s, at_once=wait is not None and wait.until_s <= running_s)

    def close(self) -> None:
        """Log the removals that have not been logged yet."""
        with self._one_at_a_time:
            self._log.write(0.0, at_once=True)

    def _read_clocks(self) -> None:
        if self._read_at_s is None:
            with self._site.database.read() as session:
                self._state = load_state(session, self._site.clock())
                self._log.removals = read_round(session).removals
        now_s, before = self._steady(), self._state.clock
        step_s = None if self._read_at_s is None else now_s - self._read_at_s
        clock, self._read_at_s = before.advanced(self._site.clock().timestamp(), step_s), now_s
        self._state = replace(self._state, clock=clock, policy=self._state.policy.after_gaps(before, clock))

    def _run_round(self) -> None:
        with self._site.database.read() as session:
            pairing = require_media(session, self._site.media)
        if self._is_first and pairing is Pairing.SOUND:
            restore_newer_events(self._site)
        self._remover.finish_earlier()
        self._indexer.catch_up(pairing)
        self._date_rows_and_take_approval()
        self._remove_spent()
        self._survey()
        self._apply_policy()
        self._make_report()
        with self._site.database.write() as session:
            num_turns = remove_old_records(session, self._state, "turns")
            tidy_sketches(session)
            save_state(session, self._state)
            write_note(session, RETENTION_REPORT, self._report.model_dump_json())
        messages.log_old_records("turns", num_turns)
        if self._is_first:
            complete_events(self._site, col(EventRow.size_bytes) == 0)
            exclude_from_time_machine(self._site.media.data)
            self._is_first = False

    def _date_rows_and_take_approval(self) -> None:
        with self._site.database.write() as session:
            state = date_new_rows(session, self._state)
            if (seen_s := read_approval(session)) is not None:
                clock = state.clock.approved(seen_s)
                policy = state.policy.approved(seen_s).after_gaps(state.clock, clock)
                state = replace(state, clock=clock, policy=policy)
                write_note(session, RETENTION_APPROVAL, None)
            save_state(session, state)
        self._state = state
        if seen_s is not None:
            messages.removal_log.info("Retention: The waiting deletion was approved.")

    def _remove_spent(self) -> None:
        if not (keys := self._site.events_only_keys()):
            return
        with self._site.database.read() as session:
            ids = {camera_id for camera_id, name in camera_names(session).items() if camera_key(name) in keys}
        since_s = 0.0 if self._is_first else self._state.clock.running_s - SPENT_LOOKBACK_S
        self._remover.remove(
            "events_only", lambda session: self._holdings(session).spent(ids, since_s), math.inf
        )

    def _survey(self) -> None:
        if (running_s := self._state.clock.running_s) < self._next_survey_s:
            return
        with self._site.database.read() as session:
            self._daily_bytes = usage.daily_bytes(session, self._site.clock())
            free_bytes = usage.free_bytes(self._site.media)
            self._days_that_fit = usage.days_that_fit(session, self._limits, free_bytes, self._daily_bytes)
            self._spare = self._oldest_segments(session, Tier.QUIET)
        self._next_survey_s = running_s + self._survey_pause_s
        self._survey_pause_s = min(2 * self._survey_pause_s, LAST_SURVEY_S)

    def _apply_policy(self) -> None:
        """Decide and remove. Repeat after each part of a deletion for space, or a file that was refused."""
        is_repeated = True
        while is_repeated:
            with self._site.database.read() as session:
                stocks = self._holdings(session).stocks()
                self._after_gaps = self._expired_after_gaps(session, stocks)
            state, disk = self._state, self._disk()
            self._decision = decide(self._limits, stocks, disk, state.policy, state.clock.running_s)
            self._state = replace(state, policy=self._decision.state)
            num_passed_over, is_repeated = len(self._remover.refusals), False
            for step in self._decision.steps:
                deleted_bytes = self._remover.deleted_bytes
                if step.reason in FOR_SPACE:
                    with self._checking_space(step.reason):
                        self._take(step, with_events=disk.holds_events)
                    is_repeated = self._remover.deleted_bytes > deleted_bytes
                else:
                    self._take(step, with_events=True)
            is_repeated |= len(self._remover.refusals) > num_passed_over

    def _take(self, step: Step, *, with_events: bool) -> None:
        def oldest(session: Session) -> Iterator[Item]:
            holdings = self._holdings(session)
            cutoffs = holdings.cutoffs[step.tier]
            cutoff_s = cutoffs.expired_s if step.reason == "age" else cutoffs.removable_s
            return holdings.oldest(step.tier, cutoff_s, with_events=with_events and step.amount.events > 0)

        self._remover.remove(
            step.reason, oldest, math.inf if step.reason == "age" else step.amount.size_bytes
        )

    @contextmanager
    def _checking_space(self, reason: Reason) -> Iterator[None]:
        """Tell the policy how much the block deleted, and how much that freed."""
        before, deleted_bytes = usage.free_bytes(self._site.media) or 0, self._remover.deleted_bytes
        freed_bytes = self._remover.freed_bytes
        try:
            yield
        finally:
            if deleted_bytes := self._remover.deleted_bytes - deleted_bytes:
                after, state = usage.free_bytes(self._site.media) or 0, self._state
                # What others wrote meanwhile, perhaps while the database was busy, is no sign of a snapshot.
                after = max(after, before + self._remover.freed_bytes - freed_bytes)
                running_s = state.clock.running_s
                policy = state.policy.after_freeing(reason, deleted_bytes, before, after, running_s)
                self._state = replace(state, policy=policy)

    def _make_room_without_writing(self) -> None:
        """Delete segments' files to make room on a full disk, while the database cannot be written."""
        disk = self._disk()
        room = Retention(min_free_bytes=min(self._limits.min_free_bytes, disk.room_bytes))
        if disk.free_bytes is None or disk.free_bytes >= room.min_free_bytes:
            return
        known = {Tier.QUIET: self._spare, Tier.EVENT_VIDEO: [], Tier.LIVE_EVENTS: []}
        try:
            with self._site.database.read() as session:
                require_media(session, self._site.media)
                known = {tier: self._oldest_segments(session, tier) for tier in Tier}
        except StoreError as error:
            log.debug("Making room from the segments that were last listed: %s", error)
        while True:
            left = {tier: self._still_on_disk(items) for tier, items in known.items()}
            amounts = {tier: sum((item.amount for item in items), Amount()) for tier, items in left.items()}
            stocks = {tier: Stock(total=amount, removable=amount) for tier, amount in amounts.items()}
            state = self._state
            decision = decide(room, stocks, self._disk(), state.policy, state.clock.running_s)
            # The stocks are only a part of the store, so they neither begin nor end a wait.
            self._state = replace(state, policy=replace(state.policy, unfreed=decision.state.unfreed))
            if not (steps := [step for step in decision.steps if step.reason == "full_disk"]):
                return
            with self._checking_space("full_disk"):
                self._remover.delete_files("full_disk", left[steps[0].tier], steps[0].amount.size_bytes)

    def _still_on_disk(self, segments: list[Item]) -> list[Item]:
        passed_over, media = self._remover.passed_over, self._site.media
        return [
            item for item in segments if item.id not in passed_over and media.path(item.file or "").is_file()
        ]

    def _holdings(self, session: Session) -> Holdings:
        return Holdings(session, self._state, self._limits, self._remover.passed_over)

    def _oldest_segments(self, session: Session, tier: Tier) -> list[Item]:
        holdings = self._holdings(session)
        return list(
            islice(holdings.oldest(tier, holdings.cutoffs[tier].removable_s, with_events=False), MAX_SPARE)
        )

    def _disk(self) -> DiskSpace:
        media = self._site.media
        return DiskSpace(
            usage.free_bytes(media), RESERVE_BYTES, self._daily_bytes, usage.events_share_disk(media)
        )

    def _expired_after_gaps(self, session: Session, stocks: dict[Tier, Stock]) -> list[Step]:
        """Return what would be too old if the waiting gaps were approved, in the tiers where that is more."""
        clock = self._state.clock
        if not messages.notable_gaps(clock):
            return []
        approved = replace(self._state, clock=clock.approved(clock.running_s))
        later = Holdings(session, approved, self._limits, self._remover.passed_over).stocks()
        return [
            Step("age", tier, later[tier].expired)
            for tier in Tier
            if later[tier].expired - stocks[tier].expired
        ]

    def _make_report(self) -> None:
        """Gather the problems, and log each when it begins."""
        clock, policy, limits = self._state.clock, self._state.policy, self._limits
        decision = self._decision or Decision([], policy, [], 0, 0)
        waiting = messages.describe_waiting(clock, policy, decision.waiting, self._after_gaps)
        problems = [
            *messages.clock_problems(clock, waiting),
            *messages.space_problems(limits, decision, policy, clock.running_s),
        ]
        if waiting:
            problems.append(messages.waiting_problem(clock, waiting, is_large=bool(decision.waiting)))
        if self._remover.refusals:
            problems.append(messages.undeletable_problem(list(self._remover.refusals.values())))
        if self._days_that_fit and self._days_that_fit < limits.quiet_days:
            problems.append(messages.short_retention_problem(limits, self._days_that_fit, self._daily_bytes))
        logged = {problem.kind for problem in self._report.problems if problem.level != "notice"}
        for problem in problems:
            if problem.kind not in logged and problem.level != "notice":
                log.warning("%s", messages.as_line(problem))
        self._report = RoundReport(
            running_s=clock.running_s,
            limits=limits,
            waiting=waiting,
            problems=problems,
            removals=self._log.removals,
        )
