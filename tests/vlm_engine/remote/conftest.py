"""A scripted server, and an engine that asks it and never sleeps."""

import time
from types import SimpleNamespace

import pytest

from tests.support.mock_openai import KEY, mock_server
from vlm_engine.remote import Endpoint, RemoteEngine


@pytest.fixture
def server():
    with mock_server() as server:
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic)
    monkeypatch.setattr("vlm_engine.remote.engine.time", clock)
    return pauses


@pytest.fixture
def engine(server):
    return RemoteEngine(Endpoint(server.url, "tiny", KEY))
