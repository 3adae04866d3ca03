import threading

import pytest

from vlm_engine import Cancelled, EngineBusy, scheduler


@pytest.fixture
def held():
    """Keeps the scheduler in the middle of a step, until the event is set."""
    release, begun = threading.Event(), threading.Event()

    def hold():
        begun.set()
        release.wait(30)
        yield

    job = scheduler.submit(hold(), 0)
    begun.wait(30)
    yield release
    release.set()
    job.result()


def noting(log, name, steps):
    try:
        for _ in range(steps):
            log.append(name)
            yield
        return name
    finally:
        log.append(f"/{name}")


def test_the_lowest_number_goes_first_and_equals_in_order_of_arrival(held):
    log = []
    jobs = [scheduler.submit(noting(log, name, 2), rank) for name, rank in [("c", 9), ("a", 5), ("b", 5)]]
    held.set()
    assert [job.result() for job in jobs] == ["c", "a", "b"]
    assert "".join(log) == "aa/abb/bcc/c"


def test_a_job_under_way_yields_to_an_urgent_one():
    log = []

    def slow():
        log.append("before")
        scheduler.submit(noting(log, "urgent", 1), 1)
        yield
        log.append("after")

    scheduler.submit(slow(), 2).result()
    assert log == ["before", "urgent", "/urgent", "after"]


def test_a_cancelled_job_is_closed_at_once_even_behind_an_endless_one():
    log, jobs = [], []

    def endless():
        while True:
            yield

    def victim():
        jobs.append(scheduler.submit(endless(), 1))
        yield from noting(log, "x", 5)

    job = scheduler.submit(victim(), 2)
    while not log:
        threading.Event().wait(0.01)
    job.cancel()
    with pytest.raises(Cancelled):
        job.result()
    jobs[0].cancel()
    assert log == ["x", "/x"]


def test_a_failure_reaches_its_caller_and_the_thread_lives_on():
    with pytest.raises(ZeroDivisionError):
        scheduler.call(lambda: 1 / 0, 0)
    assert scheduler.call(lambda: threading.current_thread().name, 0) == "models"


def test_a_full_queue_refuses_all_but_upkeep(held):
    jobs = [scheduler.submit(noting([], "x", 1), 1) for _ in range(scheduler.MAX_JOBS - 1)]
    with pytest.raises(EngineBusy, match="256 requests"):
        scheduler.submit(noting([], "x", 1), 0)
    jobs.append(scheduler.submit(noting([], "x", 1), scheduler.MAINTENANCE_PRIORITY))
    held.set()
    assert {job.result() for job in jobs} == {"x"}


def test_a_long_step_gives_way_only_to_urgent_jobs_of_other_owners():
    log, jobs = [], []

    def long_step():
        for name, priority, owner in [("own", 1, "large"), ("lazy", 9, "small"), ("alert", 2, "small")]:
            jobs.append(scheduler.submit(noting(log, name, 2), priority, owner))
        scheduler.preemption_point()
        log.append("step ends")

    scheduler.call(long_step, 5, "large")
    assert [job.result() for job in jobs] == ["own", "lazy", "alert"]
    assert log[:5] == ["alert", "alert", "/alert", "step ends", "own"]


def test_a_long_step_hears_that_it_was_cancelled():
    begun = threading.Event()

    def endless():
        while True:
            begun.set()
            scheduler.preemption_point()
        yield

    job = scheduler.submit(endless(), 5)
    begun.wait(30)
    job.cancel()
    with pytest.raises(Cancelled):
        job.future.result(30)
