"""Single tasks, between this process and real workers."""

import base64
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from agent.inference.requests import NoWorkerAvailable, Priority
from gatepost.cluster import client, work
from gatepost.cluster.broker import make_app
from gatepost.server import tls
from tests.agent.fakes import jpeg
from tests.agent.live import wait_until
from tests.gatepost.fakes import ColourInference
from tests.support.redis_server import PASSWORD, RedisServer
from vlm_engine import ModelError, Question


def until_there_are(cluster, count):
    wait_until(lambda: len(cluster.workers.latest().workers) == count)


def test_each_kind_of_request_gives_what_it_gives_here(cluster, workers):
    [worker] = workers(1)
    until_there_are(cluster, 1)
    here, pictures, asked = ColourInference(), [jpeg("red"), jpeg("blue")], [Question("Is it red?")]
    for method, arguments in (("embed_pictures", [pictures]), ("embed_text", ["red"])):
        far, near = (getattr(each, method)(*arguments, 30) for each in (cluster, here))
        assert (far.model, far.vectors.tolist()) == (near.model, near.vectors.tolist())
    assert cluster.choose(asked, pictures, 10) == here.choose(asked, pictures, 10)
    written = cluster.generate("é\u2028", [], 8, 20)
    assert (written.text, written.tokens, cluster.fill_in("a", {}, 8, 40)) == ("é\u2028", [worker.pid], None)
    assert [each.text for each in cluster.generate_each(["a", "b"], [], 8, 20)] == ["a", "b"]
    with pytest.raises(ModelError, match="cannot identify"):
        cluster.embed_pictures([b"no picture"], 30)
    worker.terminate()
    assert worker.wait(30) == 0


def test_an_alert_passes_the_backlog(cluster, workers, broker, hold):
    workers(1), hold.touch()
    until_there_are(cluster, 1)
    with ThreadPoolExecutor(5) as threads:

        def send(priority):
            threads.submit(cluster.generate, priority.name, [], 8, priority)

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


def test_a_poisonous_task_kills_no_more_than_two_workers(cluster, workers):
    started = workers(3)
    until_there_are(cluster, 3)
    with pytest.raises(ModelError, match="went away") as raised:
        cluster.generate("poison", [], 8, Priority.DESCRIPTION)
    assert not isinstance(raised.value, NoWorkerAvailable)
    [alive] = [each.pid for each in started if each.poll() is None]
    assert cluster.generate("food", [], 8, Priority.DESCRIPTION).tokens == [alive]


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
        "gatepost.generate", kwargs=arguments, serializer="pickle", ignore_result=True
    )
    assert cluster.generate("after", [], 8, Priority.SCHEDULED).text == "after"
    assert [(tmp_path / name).exists() for name in ("control", "planted")] == [True, False]


def test_with_nobody_there_it_says_so_at_once_and_never_with_the_password(cluster, broker, caplog):
    with pytest.raises(NoWorkerAvailable, match="no worker"):
        cluster.embed_text("a", 10)
    assert broker.client.llen("gatepost.1.alerts") == cluster.job_slots() == 0
    broker.stop()
    wait_until(lambda: "broker" in cluster.workers.latest().fault)
    with pytest.raises(NoWorkerAvailable, match="broker") as raised:
        cluster.embed_text("a", 10)
    assert PASSWORD not in caplog.text + str(raised.value)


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
        with closing(client.ClusterClient(url)) as wary:
            assert "CERTIFICATE_VERIFY_FAILED" in wary.workers.latest().fault
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("GATEPOST_BROKER_URL", url)
        workers(1)
        with closing(client.ClusterClient(url)) as cluster:
            until_there_are(cluster, 1)
            assert cluster.generate("hello", [], 8, 20).text == "hello"


@pytest.mark.parametrize(
    "answer",
    [
        None,
        {"outcome": "{"},
        {
            "outcome": work.Vectors.model_construct(
                model="m", rows=[np.full(3, np.nan, "<f4").tobytes()]
            ).model_dump_json()
        },
    ],
)
def test_nonsense_from_a_worker_is_a_failure_of_the_model(answer):
    with pytest.raises(ModelError):
        client._read(work.EmbedText(text="a"), answer)


@pytest.mark.parametrize("url", ["", "amqp://hunter2@127.0.0.1", "redis://:hun/ter2@127.0.0.1"])
def test_a_worker_needs_a_sound_address(run, monkeypatch, url):
    monkeypatch.setenv("GATEPOST_BROKER_URL", url)
    done = run("worker")
    assert (done.status, "GATEPOST_BROKER_URL" in done.err, "ter2" in done.err) == (2, True, False)
