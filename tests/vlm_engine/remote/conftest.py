"""A scripted server, and an engine that asks it and never sleeps."""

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
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    return pauses


@pytest.fixture
def engine(server):
    return RemoteEngine(Endpoint(server.url, "tiny", KEY))
