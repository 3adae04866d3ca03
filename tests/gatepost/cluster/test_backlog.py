"""A whole `serve` with workers that come and go, and the real models on a real clip."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gatepost.cluster.client import WorkerRegistry
from tests.gatepost.fakes import write_video
from tests.gatepost.server.waiting import until
from tests.support.redis_server import PASSWORD
from tests.support.webhook_server import WebhookServer

CLIP = "bedroom-fall-backwards.mp4"


def rows(data, query):
    with closing(sqlite3.connect(data / "gatepost.db")) as store:
        return store.execute(query).fetchall()


def test_killing_a_worker_and_the_broker_loses_and_doubles_nothing(
    run, serve, broker, workers, hold, data, tmp_path, monkeypatch
):
    with monkeypatch.context() as patched:
        patched.delenv("GATEPOST_BROKER_URL")
        patched.setattr("agent.jobs.runner.JobRunner.run_for_recording", lambda *_: None)
        run("analyze", write_video(tmp_path / "a.mp4", *["red", "green", "blue"] * 2))
    server = serve().ready()
    assert "No worker is running" in server.get("/system").text
    assert rows(data, "SELECT DISTINCT state, attempts FROM jobs") == [("pending", 0)]

    hold.touch()
    killed, survivor = workers(2)
    until(lambda: len(list(tmp_path.glob("hold.*"))) == 2)
    until(lambda: server.get("/system").text.count("1 running") == 2)
    killed.kill()
    until(lambda: "was lost" in server.log.read_text())
    broker.stop()
    until(lambda: "broker cannot be used" in server.get("/system").text)
    hold.unlink()
    broker.start()

    until(lambda: rows(data, "SELECT DISTINCT state FROM jobs") == [("done",)], seconds=240)
    colours = [text.split()[4] for (text,) in rows(data, "SELECT description FROM events ORDER BY start_at")]
    assert colours == ["red", "green", "blue"] * 2
    assert rows(data, "SELECT count(*), count(DISTINCT picture_id) FROM embeddings") == [(12, 12)]
    assert [each["name"] for each in server.get("/api/system").json()["cluster"]["workers"]] == [
        survivor.name
    ]
    assert PASSWORD not in server.log.read_text() + (tmp_path / "workers.log").read_text()


def test_with_no_broker_a_live_camera_is_recorded_and_alerts(run, serve, add_camera, broker, data):
    broker.stop()
    with WebhookServer() as receiver:
        add_camera(), run("notify", "add", receiver.url)
        run("rule", "add", "tell me if a person is carrying a box", "--yes")
        assert run("rule", "remove", "1").status == 0  # At night, its message would do for both.
        serve().ready()
        until(lambda: any(each.pictures and "carrying" in each.body for each in receiver.messages))
    assert list(data.glob("media/recordings/**/*.mp4"))
    assert rows(data, "SELECT count(*) FROM jobs WHERE attempts") == [(0,)]


@pytest.mark.real_models
def test_two_workers_find_just_what_one_machine_does(broker, workers, footage, tmp_path, monkeypatch):
    def events(name):
        monkeypatch.setenv("GATEPOST_DATA", str(tmp_path / name))
        command = [
            sys.executable,
            "-m",
            "gatepost",
            "analyze",
            footage / CLIP,
            "--start",
            "2026-03-02T08:00",
            "--json",
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "warning: This machine analyses" not in done.stderr
        return json.loads(done.stdout)["events"]

    workers(2, "gatepost")
    shared = events("shared")
    with closing(WorkerRegistry(broker.url)) as registry:
        assert [each.taken > 0 for each in registry.latest().workers.values()] == [True, True]
    monkeypatch.delenv("GATEPOST_BROKER_URL")
    assert shared == events("alone")
    assert "model" in [each["described_by"] for each in shared]
