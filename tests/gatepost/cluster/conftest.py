"""A real broker, and real workers with fake models."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from gatepost.cluster.client import ClusterClient
from tests.gatepost.conftest import ROOT
from tests.gatepost.server.conftest import (
    add_camera,  # noqa: F401 - Fixtures.
    passer_by,  # noqa: F401 - Fixtures.
    rtsp,  # noqa: F401 - Fixtures.
    serve,  # noqa: F401 - Fixtures.
)
from tests.support.redis_server import RedisServer


@pytest.fixture
def broker(program, monkeypatch):
    program("redis-server")
    with RedisServer() as broker:
        monkeypatch.setenv("GATEPOST_BROKER_URL", broker.url)
        yield broker


@pytest.fixture
def hold(tmp_path):
    """While this file exists, a worker's answers wait, and it leaves its process id beside it."""
    return tmp_path / "hold"


@pytest.fixture
def workers(tmp_path, hold):
    """Starts some. They have a data folder of their own, which must stay absent."""
    started = []

    def workers(count, module="tests.gatepost.fakes", options=()):
        own = {
            "GATEPOST_DATA": str(tmp_path / "nowhere"),
            "FAKE_SLOW_ANSWERS": str(hold),
            "FAKE_POISON": "poison",
        }
        with (tmp_path / "workers.log").open("a") as log:
            command, how = (
                [sys.executable, "-m", module, "worker", "--json", *options],
                {"cwd": ROOT, "stderr": log},
            )
            new = [
                subprocess.Popen(command, env=os.environ | own, stdout=subprocess.PIPE, **how)
                for _ in range(count)
            ]
        started.extend(new)
        for each in new:
            each.name = json.loads(
                each.stdout.readline() or pytest.fail((tmp_path / "workers.log").read_text())
            )["name"]
        return new

    yield workers
    for each in started:
        with each:
            each.kill()
    assert not (tmp_path / "nowhere").exists()


@pytest.fixture
def cluster(broker, monkeypatch):
    monkeypatch.setattr("gatepost.cluster.client.POLL_INTERVAL_S", 0.1)
    with closing(ClusterClient(broker.url)) as cluster:
        yield cluster
