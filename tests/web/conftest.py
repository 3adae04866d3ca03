"""A dashboard on loopback, over a real store that fake models filled."""

import socket
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import httpx
import pytest

from agent.service import Agent
from gatepost.serving.http import running
from tests.gatepost.fakes import ColourExecutor, ColourWatcher, write_video
from web.app import create_app

ZONE = ZoneInfo("America/Chicago")
NOW = datetime(2026, 3, 3, 18, tzinfo=UTC)


@pytest.fixture
def agent(tmp_path):
    with Agent(tmp_path / "data", ZONE, ColourExecutor(), ColourWatcher, write=True) as agent:
        yield agent


@pytest.fixture
def events(agent, tmp_path):
    """Red, green and blue, six seconds apart. The site's midnight falls after the first."""
    video = write_video(tmp_path / "porch.mp4", "red", "green", "blue")
    start = datetime(2026, 3, 2, 23, 59, 55, tzinfo=ZONE)
    return agent.analyze(video, camera="<b>porch</b>", start=start).events


@pytest.fixture
def previews():
    """The JPEG of each camera that has one, by name."""
    return {}


@pytest.fixture
def url(agent, previews):
    app = create_app(agent, ZONE, previews.get, lambda: NOW)
    with socket.create_server(("127.0.0.1", 0)) as listener, running(app, listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, trust_env=False, verify=False) as client:
        yield client
