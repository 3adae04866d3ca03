"""Single tasks, between this process and real workers."""

import base64
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from agent.inference.requests import (
    Choose,
    EmbedImages,
    EmbedText,
    Generate,
    GenerateEach,
    GenerateJson,
    NoWorkerAvailable,
    Priority,
)
from gatepost.cluster import client
from gatepost.cluster import worker as worker_module
from gatepost.cluster.broker import make_app, task_name
from gatepost.cluster.detection import ClassifyCrop, DetectObjects
from gatepost.server import tls
from tests.agent.fakes import jpeg
from tests.gatepost.fakes import ColourInference, Shout
from tests.support.redis_server import PASSWORD, RedisServer
from tests.support.waiting import wait_until
from vlm_engine import ModelError, Question


def until_there_are(cluster, count):
    wait_until(lambda: len(cluster.workers.latest().workers) == count)


def generate(cluster, prompt, priority):
    return cluster.submit(Generate(prompt, 8, priority=priority))


def test_each_kind_of_request_gives_the_same_result_on_a_worker(cluster, workers):
    [worker] = workers(1)
    until_there_are(cluster, 1)
    here, images = ColourInference(), [jpeg("red"), jpeg("blue")]
    for request in (EmbedImages(images, priority=30), EmbedText("red", priority=30)):
        remote, local = cluster.submit(request), here.submit(request)
        assert (remote.model, remote.vectors.tobytes()) == (local.model, local.vectors.tobytes())
    for request in (
        Choose([Question("Is it red?")], images=images, priority=10),
        GenerateJson("a", {"enum": ("x", "y")}, 8, priority=40),
        DetectObjects(images[0], priority=20),
        ClassifyCrop(*images, priority=20),
    ):
        assert cluster.submit(request) == here.submit(request)
    generation = generate(cluster, "é\u2028", 20)
    assert (generation.text, generation.tokens) == ("é\u2028", [worker.pid])
    assert [each.text for each in cluster.submit(GenerateEach(["a", "b"], 8, priority=20))] == ["a", "b"]
    with pytest.raises(ModelError, match="no format that can be read"):
        cluster.submit(EmbedImages([b"no image"], priority=30))
    worker.terminate()
    assert worker.wait(30) == 0


def test_a_new_kind_of_request_runs_on_a_worker(cluster, workers):
    [worker] = workers(1)
    until_there_are(cluster, 1)
    assert cluster.submit(Shout("hello", priority=20)) == ("HELLO", [worker.pid])


def test_an_alert_goes_before_the_backlog(cluster, workers, broker, hold):
    workers(1), hold.touch()
    until_there_are(cluster, 1)
    with ThreadPoolExecutor(5) as threads:

        def send(priority):
            threads.submit(generate, cluster, priority.name, priority)

        send(Priority.DESCRIPTION)
        wait_until(lambda: list(hold.parent.glob("hold.*")))
        for priority in reversed(Priority):
            send(priority)
        wait_until(lambda: sum(cluster.workers.latest().status().waiting.values()) == 4)
        sent = json.loads(broker.client.lindex("gatepost.1.alerts", 0))
        hold.unlink()
    assert hold.with_name("hold-answered").read_text().split() == [
        "DESCRIPTION",
        *(each.name for each in Priority),
    ]
    assert (sent["content-type"], b"ALERT" in base64.b64decode(sent["body"])) == ("application/json", True)
    assert broker.client.keys("celery-task-meta*") == []


def test_a_task_that_kills_its_worker_is_sent_only_twice(cluster, workers):
    started = workers(3)
    until_there_are(cluster, 3)
    with pytest.raises(ModelError, match="went away") as raised:
        generate(cluster, "poison", Priority.DESCRIPTION)
    assert not isinstance(raised.value, NoWorkerAvailable)
    [alive] = [each.pid for each in started if each.poll() is None]
    assert generate(cluster, "food", Priority.DESCRIPTION).tokens == [alive]


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_worker_takes_no_pickle(cluster, workers, broker, tmp_path):
    workers(1)
    until_there_are(cluster, 1)
    pickle.loads(pickle.dumps(Planted(tmp_path / "control")))
    arguments = {"request": Planted(tmp_path / "planted"), "priority": 10}
    make_app(broker.url).send_task(
        task_name(Generate), kwargs=arguments, serializer="pickle", ignore_result=True
    )
    assert generate(cluster, "after", Priority.SCHEDULED).text == "after"
    assert [(tmp_path / name).exists() for name in ("control", "planted")] == [True, False]


def test_with_no_worker_it_fails_at_once_without_showing_the_password(cluster, broker, caplog):
    with pytest.raises(NoWorkerAvailable, match="no worker"):
        cluster.submit(EmbedText("a", priority=10))
    assert broker.client.llen("gatepost.1.alerts") == cluster.job_slots() == 0
    broker.stop()
    wait_until(lambda: "broker" in cluster.workers.latest().error)
    with pytest.raises(NoWorkerAvailable, match="broker") as raised:
        cluster.submit(EmbedText("a", priority=10))
    assert PASSWORD not in caplog.text + str(raised.value)


def test_no_task_is_sent_while_a_worker_of_the_last_release_runs(cluster, broker, monkeypatch):
    new = worker_module._status("echo")
    old = {key: new[key] for key in ("model", "version", "tasks", "taken", "used_bytes")} | {"started_s": 1}
    replies = [{"new": new}, {"old": old}, {"hung": {"error": "one task has taken too long"}}]
    monkeypatch.setattr("celery.app.control.Control.broadcast", lambda *_, **__: list(replies))
    with pytest.raises(NoWorkerAvailable, match="another version of Gatepost runs on old;"):
        cluster.submit(EmbedText("a", priority=10))
    assert broker.client.llen("gatepost.1.alerts") == cluster.job_slots() == 0
    assert "started_s" not in new  # So that release's server does not count this worker.
    del replies[1]
    wait_until(lambda: cluster.job_slots() == 1)


def test_doctor_names_the_workers(run, broker, workers):
    def check():
        return next(each for each in run("doctor", "--json").json["checks"] if each["name"] == "workers")

    assert check()["status"] == "fault"
    [worker] = workers(1)
    wait_until(lambda: check()["detail"] == f"{worker.name} (echo)")


def test_tls_takes_only_a_certificate_that_is_trusted(program, tmp_path, workers, monkeypatch):
    program("redis-server")
    certificate = tls.ensure_certificate(tmp_path, ["127.0.0.1"]).file
    with RedisServer(certificate) as broker:
        url = f"rediss://:{PASSWORD}@127.0.0.1:{broker.tls_port}/0"
        with closing(client.ClusterClient(url)) as untrusting:
            assert "CERTIFICATE_VERIFY_FAILED" in untrusting.workers.latest().error
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("GATEPOST_BROKER_URL", url)
        workers(1)
        with closing(client.ClusterClient(url)) as cluster:
            until_there_are(cluster, 1)
            assert generate(cluster, "hello", 20).text == "hello"


@pytest.mark.parametrize(
    "reply",
    [None, {"result": "{"}]
    + [
        {"result": f'{{"model": "m", "vectors": {vectors}}}'}
        for vectors in ("[[NaN, 0]]", "[[2, 0]]", "[[1, 0], [1]]", "[1]", "null", "{}")
    ],
)
def test_an_unusable_reply_from_a_worker_is_a_model_error(reply):
    with pytest.raises(ModelError):
        client._parse_reply(EmbedText("a", priority=10), reply)


@pytest.mark.parametrize("url", ["", "amqp://hunter2@127.0.0.1", "redis://:hun/ter2@127.0.0.1"])
def test_a_worker_needs_a_valid_broker_url(run, monkeypatch, url):
    monkeypatch.setenv("GATEPOST_BROKER_URL", url)
    done = run("worker")
    assert (done.status, "GATEPOST_BROKER_URL" in done.err, "ter2" in done.err) == (2, True, False)
