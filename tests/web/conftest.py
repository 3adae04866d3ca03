"""A dashboard on loopback, over a real store that fake models filled."""

import shutil
import socket
from contextlib import ExitStack
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import httpx2
import pytest
from argon2 import PasswordHasher

from agent.schemas import CameraStatus
from agent.service import Agent
from camera.config import CameraConfig, CameraRegistry
from gatepost.server.http import serving_http
from tests.agent.fakes import copy_empty_database
from tests.gatepost.fakes import ColourInference, ColourWatcher, write_video
from tests.support.fake_system import FakeSystem, settings_service
from web.app import ROUTERS, create_app
from web.context import Dashboard

ZONE = ZoneInfo("America/Chicago")
NOW = datetime(2026, 3, 3, 18, tzinfo=UTC)
PASSWORD = "correct horse"
CAMERA = "<b>porch</b>"
MARKUP = '"><img src=x onerror="document.title=1"> <b>bold</b>'
ROUTES = {f"{method} {r.path_format}" for router in ROUTERS for r in router.routes for method in r.methods}
HEALTHY_STATUS = CameraStatus(
    name="porch", online=True, state="watching", recording=True, decoding="all", last_seen=NOW, faults=[]
)


@pytest.fixture(autouse=True)
def fast_password_hashing(monkeypatch):
    monkeypatch.setattr("agent.auth.service._HASHER", PasswordHasher(1, 8, 1))


def open_agent(data):
    return Agent(data, lambda: ZONE, ColourInference(), ColourWatcher, write=True, clock=lambda: NOW)


@pytest.fixture(scope="session")
def analysed(tmp_path_factory):
    """A data folder with three events, which are analysed once and copied for each test."""
    folder = tmp_path_factory.mktemp("analysed")
    video = write_video(folder / "porch.mp4", "red", "green", "blue")
    with open_agent(folder / "data") as agent:
        start = datetime(2026, 3, 2, 23, 59, 55, tzinfo=ZONE)
        return folder / "data", agent.analyze(video, camera=CAMERA, start=start).events


@pytest.fixture
def agent(request, tmp_path):
    if "events" in request.fixturenames:
        shutil.copytree(request.getfixturevalue("analysed")[0], tmp_path / "data")
    else:
        copy_empty_database(tmp_path / "data")
    with open_agent(tmp_path / "data") as agent:
        yield agent


@pytest.fixture
def events(agent, analysed):
    """Red, green and blue, six seconds apart, at night. The site's midnight falls after the first."""
    return list(analysed[1])


@pytest.fixture
def camera(agent, tmp_path):
    """One that is never connected to."""
    config = CameraConfig(name=CAMERA, url="rtsp://127.0.0.1:9/a", user="admin", password="hunter2")
    CameraRegistry(tmp_path / "data").put(config)
    return config


@pytest.fixture
def system(agent):
    return FakeSystem(agent)


@pytest.fixture
def dashboard(agent, system):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        made = Dashboard(agent, system, settings_service(agent), url, ("gate.example",), lambda: NOW)
        with serving_http(create_app(made), listener):
            yield made
            made.stopping.set()


@pytest.fixture
def new_client(dashboard):
    with ExitStack() as stack:

        def new_client(token=None):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            options = {"trust_env": False, "verify": False, "timeout": 60}
            return stack.enter_context(httpx2.Client(base_url=dashboard.url, headers=headers, **options))

        yield new_client


@pytest.fixture
def anonymous(new_client):
    return new_client()


@pytest.fixture
def log_in(agent, new_client):
    """Gives a client with a session, as a browser has. A new name is made a user first."""

    def log_in(name, role="admin"):
        if name not in [user.name for user in agent.users.all()]:
            agent.users.add(name, PASSWORD, role)
        client = new_client()
        answer = client.post("/api/login", json={"name": name, "password": PASSWORD})
        client.headers["X-CSRF-Token"] = answer.json()["csrf_token"]
        return client

    return log_in


@pytest.fixture
def admin(log_in):
    return log_in("owner")


@pytest.fixture
def viewer(admin, log_in):
    return log_in("guest", "viewer")
