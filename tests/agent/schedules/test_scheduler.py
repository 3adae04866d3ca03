"""When schedules run."""

import threading
from datetime import UTC, datetime, time, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from agent.errors import StoreError
from agent.query.rule import Schedule
from agent.schedules import scheduler
from agent.schedules.jobs import RunResult
from tests.agent.ask.week import CHICAGO
from tests.agent.fakes import START
from tests.agent.live import FAST_INTERVALS, NO_MIN_FREE
from tests.support.waiting import wait_until

DAILY, WEEKLY, REVIEW, RETENTION, BACKUP = range(1, 6)
on_sqlite = pytest.mark.only_on("sqlite")


@pytest.mark.parametrize("first", ["2026-03-06", "2026-10-30"])
@pytest.mark.parametrize("clock", [time(1, 30), time(2, 30), time(8)])
def test_a_clock_change_neither_skips_nor_doubles_a_run(first, clock):
    moment, days = datetime.fromisoformat(first).replace(tzinfo=CHICAGO).astimezone(UTC), []
    for _ in range(5):
        moment = Schedule(job="backup", at=clock).next_after(moment, CHICAGO)
        days.append(moment.astimezone(CHICAGO).date())
        assert moment.astimezone(CHICAGO).time() in (clock, time(3))
    assert days == [days[0] + timedelta(days=n) for n in range(5)]


def test_runs_missed_while_the_machine_was_off_happen_once(site, agent):
    def runs():
        return [len(each.runs) for each in agent.schedules.all(9)]

    site.now = datetime.now(UTC) - timedelta(days=20)
    for key in range(1, 6):
        agent.schedules.change(key, enabled=key != WEEKLY)
    site.now = datetime.now(UTC)
    with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS):
        wait_until(lambda: runs() == [1, 0, 1, 1, 1])
    for key in range(1, 6):
        agent.schedules.run_if_due(key)
    assert runs() == [1, 0, 1, 1, 1]
    assert not any(run.failed for each in agent.schedules.all() for run in each.runs)


def test_a_schedule_that_is_changed_while_it_runs_counts_from_the_change(site, agent, monkeypatch):
    def slow_backup(_):
        site.now += timedelta(minutes=10)
        agent.schedules.change(
            BACKUP, {"at": (site.now - timedelta(minutes=5)).astimezone(agent.zone).time()}
        )
        return RunResult("Copied.")

    monkeypatch.setattr("agent.schedules.jobs.run_backup", slow_backup)
    agent.schedules.change(BACKUP)
    site.now += timedelta(days=1)
    agent.schedules.run_if_due(BACKUP)
    agent.schedules.run_if_due(BACKUP)
    assert len(agent.schedules.all(9)[BACKUP - 1].runs) == 1


class TimerRig:
    """The timer, with only the backup enabled and a running clock that the test can move."""

    def __init__(self, site, agent):
        self.site, self.agent = site, agent
        self.offset = START - datetime.now(UTC)
        self.ctx = SimpleNamespace(database=agent._ctx.database, zone=UTC, clock=self.clock)
        self.calls = []
        site.now = START
        for key in range(1, 6):
            agent.schedules.change(key, enabled=False)
        agent.schedules.change(BACKUP, {"at": "12:00"}, enabled=True)
        self.timer = scheduler.ScheduleTimer(self.ctx, lambda key: self.run(key))

    def clock(self):
        return datetime.now(UTC) + self.offset

    def run(self, key):
        self.site.now = self.clock()
        self.agent.schedules.change(key, enabled=False)
        self.calls.append(key)

    def wait_for_job(self):
        return wait_until(self.timer._scheduler.get_jobs)


@pytest.fixture
def timed(site, agent, monkeypatch):
    monkeypatch.setattr(scheduler, "CHECK_CLOCK_EVERY_S", 0.01)
    return TimerRig(site, agent)


@on_sqlite
def test_the_database_is_not_read_while_nothing_changes(timed, monkeypatch):
    reads, clock_checks = [], []
    with timed.timer.running():
        timed.wait_for_job()
        monkeypatch.setattr(scheduler, "MIN_CLOCK_JUMP_S", 600)
        monkeypatch.setattr(scheduler, "_next_run_times", lambda _: reads.append(1) or {})
        timed.ctx.clock = lambda: clock_checks.append(1) or timed.clock()
        wait_until(lambda: len(clock_checks) > 10)
    assert reads == []


@on_sqlite
def test_a_run_is_made_after_sleep_or_when_the_clock_jumps_past_it(timed):
    with timed.timer.running():
        timed.wait_for_job()
        timed.offset += timedelta(hours=5)
        assert wait_until(lambda: timed.calls) == [BACKUP]


@on_sqlite
def test_a_new_time_zone_moves_the_next_run(timed):
    with timed.timer.running():
        [job] = timed.wait_for_job()
        timed.ctx.zone = ZoneInfo("Europe/Berlin")

        def hours_earlier():
            jobs = timed.timer._scheduler.get_jobs()
            return [round((job.next_run_time - each.next_run_time) / timedelta(hours=1)) for each in jobs]

        assert wait_until(lambda: hours_earlier() == [1])


@on_sqlite
def test_a_run_that_cannot_be_stored_is_made_again(timed, monkeypatch, caplog):
    def fail_once(_):
        del timed.run
        raise StoreError("the database is full")

    monkeypatch.setattr(scheduler, "RETRY_AFTER_S", 0)
    timed.run = fail_once
    timed.offset += timedelta(hours=5)
    with timed.timer.running():
        assert wait_until(lambda: timed.calls) == [BACKUP]
    assert "could not be stored: the database is full" in caplog.text


@on_sqlite
def test_a_change_is_applied_once_the_database_can_be_read(timed, monkeypatch):
    def refuse():
        raise StoreError("the database is down")

    with monkeypatch.context() as patch, timed.timer.running():
        patch.setattr(timed.ctx.database, "read", refuse)
        timed.timer.reschedule()
        wait_until(lambda: timed.timer._loop.failure)
        timed.timer._scheduler.remove_all_jobs()
        patch.undo()
        assert [job.args for job in timed.wait_for_job()] == [(BACKUP,)]


@on_sqlite
def test_stopping_does_not_wait_for_a_running_job(timed):
    threads, release = [], threading.Event()
    timed.run = lambda _: threads.append(threading.current_thread()) or release.wait(60)
    timed.offset += timedelta(hours=5)
    with timed.timer.running():
        [thread] = wait_until(lambda: threads)
    assert thread.is_alive() and thread.daemon
    release.set()


@on_sqlite
@pytest.mark.parametrize("how", ["rules", "ask"])
def test_added_changed_and_removed_schedules_are_applied_at_once(rig, agent, monkeypatch, how):
    def scheduled():
        return {job.args[0] for timer in timers for job in timer._scheduler.get_jobs()}

    timers, make_timer = [], scheduler.ScheduleTimer
    monkeypatch.setattr(
        scheduler, "ScheduleTimer", lambda *args: timers.append(make_timer(*args)) or timers[0]
    )
    monkeypatch.setattr(scheduler, "CHECK_CLOCK_EVERY_S", 3600)
    text = "every day at 7 send me what happened overnight"
    with agent.schedules.running(list):
        wait_until(lambda: BACKUP in scheduled())
        if how == "rules":
            rig.add_rule(text)
        else:
            agent.ask(text, conversation="c")
            agent.ask("yes", conversation="c")
        wait_until(lambda: {REVIEW, BACKUP, 6} <= scheduled())
        agent.schedules.change(REVIEW, enabled=False)
        wait_until(lambda: scheduled() & {REVIEW, BACKUP, 6} == {BACKUP, 6})
        agent.schedules.remove(BACKUP)
        assert wait_until(lambda: scheduled() & {REVIEW, BACKUP, 6} == {6})


@pytest.mark.parametrize("setback", [timedelta(hours=3), timedelta(days=400)])
def test_setting_the_clock_back_neither_pauses_a_check_nor_repeats_a_daily_job(rig, agent, site, setback):
    check = rig.add_rule("every 2 minutes: is the porch red?")
    agent.schedules.change(BACKUP, {"at": "08:00"})
    site.now -= setback
    due = scheduler._next_run_times(agent._ctx)
    assert due[check] == site.now + timedelta(minutes=2)
    assert due[BACKUP] == (site.now if setback.days else START) + timedelta(days=1)
