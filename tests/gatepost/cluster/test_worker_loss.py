"""Workers that stop, hang or share a name, and what becomes of their tasks."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from agent.inference.requests import NoWorkerAvailable, Priority
from gatepost.cluster import client, worker
from gatepost.cluster.broker import MAX_TASK_S
from tests.gatepost.cluster.test_tasks import generate, until_there_are
from tests.support.waiting import wait_until
from vlm_engine import ModelError

BACKLOG = "gatepost.3.backlog"


@pytest.fixture
def send(cluster, hold):
    """Its answer waits until `hold` is removed."""
    hold.touch()
    with ThreadPoolExecutor(3) as threads:
        yield lambda prompt: threads.submit(generate, cluster, prompt, Priority.DESCRIPTION)
        hold.unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def short_task_timeout(monkeypatch):
    monkeypatch.setattr(client, "MAX_TASK_S", 40)


def until_held(hold, count):
    wait_until(lambda: len(list(hold.parent.glob("hold.*"))) == count)


def wait_longer_than_a_loss_takes(cluster):
    last = cluster.workers.latest().poll_number + client.MAX_MISSED_POLLS + client.POLLS_UNTIL_LOST + 2
    wait_until(lambda: cluster.workers.latest().poll_number > last)


def test_a_stopped_worker_finishes_a_long_task_and_the_next_fails_at_once(
    cluster, workers, broker, hold, send
):
    [only] = workers(1)
    until_there_are(cluster, 1)
    first = send("first")
    until_held(hold, 1)
    second = send("second")
    only.terminate()
    wait_longer_than_a_loss_takes(cluster)
    hold.unlink()
    assert first.result().text == "first"
    assert (only.wait(30), only.stdout.read()) == (0, b"")
    with pytest.raises(NoWorkerAvailable, match="no worker"):
        second.result()
    assert hold.with_name("hold-answered").read_text().split() == ["first"]
    assert broker.client.exists(BACKLOG, "unacked") == 0


def test_workers_with_one_name_are_both_counted_and_neither_loses_its_task(cluster, workers, hold, send):
    name = workers(2, options=["--name", "mac"])[0].name
    wait_until(lambda: sorted(cluster.workers.latest().workers) == [name, f"{name} (2)"])
    sent = [send("a"), send("b")]
    until_held(hold, 2)
    wait_longer_than_a_loss_takes(cluster)
    hold.unlink()
    assert [each.result().text for each in sent] == ["a", "b"]
    assert sorted(hold.with_name("hold-answered").read_text().split()) == ["a", "b"]


def test_a_task_lost_from_a_busy_queue_is_resent_and_one_that_times_out_is_withdrawn(
    cluster, workers, broker, hold, send, monkeypatch, caplog
):
    workers(1)
    until_there_are(cluster, 1)
    sent = [send("held")]
    until_held(hold, 1)
    sent += [send("a"), send("b")]
    wait_until(lambda: broker.client.llen(BACKLOG) == 2)
    broker.client.rpop(BACKLOG)
    wait_until(lambda: "was lost" in caplog.text)

    monkeypatch.setitem(client.TIMEOUT_S, Priority.ALERT, 0.1)
    with pytest.raises(ModelError, match="in time"):
        generate(cluster, "late", Priority.ALERT)
    assert broker.client.llen("gatepost.1.alerts") == 0
    hold.unlink()
    assert [each.result().text for each in sent] == ["held", "a", "b"]


@pytest.mark.parametrize(("taken_s", "counted"), [(1, ["mac"]), (MAX_TASK_S + 1, [])])
def test_a_worker_that_hangs_is_not_counted(monkeypatch, taken_s, counted):
    request = SimpleNamespace(id="a", time_start=time.time() - taken_s)
    monkeypatch.setattr(worker, "_current_tasks", lambda: [request])
    assert list(client._parse_workers([("mac", worker._status("echo"))])) == counted


def test_a_worker_that_cannot_go_on_exits_with_a_failure(broker, workers):
    [only] = workers(1)
    broker.client.set(BACKLOG, "no list")
    assert only.wait(30) == 1


def test_another_programs_broker_is_not_used(broker, workers, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", broker.url.removesuffix("0") + "1")
    workers(1)
    with closing(client.ClusterClient(broker.url)) as cluster:
        until_there_are(cluster, 1)
        assert generate(cluster, "hello", 20).text == "hello"
    assert "db1" not in broker.client.info("keyspace")
