import threading

import pytest

from vlm_engine import Cancelled, EngineBusy, scheduler


@pytest.fixture
def blocked():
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


def logging_job(log, name, steps):
    try:
        for _ in range(steps):
            log.append(name)
            yield
        return name
    finally:
        log.append(f"/{name}")


def test_the_lowest_number_goes_first_and_equals_in_order_of_arrival(blocked):
    log = []
    jobs = [
        scheduler.submit(logging_job(log, name, 2), rank) for name, rank in [("c", 9), ("a", 5), ("b", 5)]
    ]
    blocked.set()
    assert [job.result() for job in jobs] == ["c", "a", "b"]
    assert "".join(log) == "aa/abb/bcc/c"


def test_a_running_job_pauses_for_an_urgent_one():
    log = []

    def slow():
        log.append("before")
        scheduler.submit(logging_job(log, "urgent", 1), 1)
        yield
        log.append("after")

    scheduler.submit(slow(), 2).result()
    assert log == ["before", "urgent", "/urgent", "after"]


def test_a_cancelled_job_is_closed_at_once_even_behind_an_endless_one():
    log, jobs = [], []

    def endless():
        while True:
            yield

    def to_cancel():
        jobs.append(scheduler.submit(endless(), 1))
        yield from logging_job(log, "x", 5)

    job = scheduler.submit(to_cancel(), 2)
    while not log:
        threading.Event().wait(0.01)
    job.cancel()
    with pytest.raises(Cancelled):
        job.result()
    jobs[0].cancel()
    assert log == ["x", "/x"]


def test_an_error_reaches_its_caller_and_the_thread_survives():
    with pytest.raises(ZeroDivisionError):
        scheduler.call(lambda: 1 / 0, 0)
    assert scheduler.call(lambda: threading.current_thread().name, 0) == "models"


def test_a_full_queue_refuses_all_but_maintenance(blocked):
    jobs = [scheduler.submit(logging_job([], "x", 1), 1) for _ in range(scheduler.MAX_JOBS - 1)]
    with pytest.raises(EngineBusy, match="256 requests"):
        scheduler.submit(logging_job([], "x", 1), 0)
    jobs.append(scheduler.submit(logging_job([], "x", 1), scheduler.MAINTENANCE_PRIORITY))
    blocked.set()
    assert {job.result() for job in jobs} == {"x"}


def test_a_long_step_is_preempted_only_by_urgent_jobs_for_other_resources():
    log, jobs = [], []

    def long_step():
        for name, priority, resource in [("own", 1, "large"), ("lazy", 9, "small"), ("alert", 2, "small")]:
            jobs.append(scheduler.submit(logging_job(log, name, 2), priority, resource))
        scheduler.preemption_point()
        log.append("step ends")

    scheduler.call(long_step, 5, "large")
    assert [job.result() for job in jobs] == ["own", "lazy", "alert"]
    assert log[:5] == ["alert", "alert", "/alert", "step ends", "own"]


def test_a_step_that_releases_its_resource_is_preempted_by_urgent_jobs_for_it():
    log = []

    def long_step(priority):
        if priority:
            scheduler.submit(long_step(priority - 1), priority - 1, "large")
        scheduler.preemption_point(releases_resource=True)
        log.append(priority)
        yield

    scheduler.submit(long_step(2), 2, "large").result()
    assert log == [0, 1, 2]


def test_a_long_step_is_cancelled_at_a_preemption_point():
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
