"""Shared fixtures. A test that uses a database runs on both kinds, unless it is marked `only_on` one."""

import os
from contextlib import contextmanager

import pytest

from agent.db import sqlite
from tests.agent.fakes import START, FakeSite, copy_empty_database, make_video
from tests.agent.live import PORCH, LiveRig


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_on")
        metafunc.parametrize("backend", only.args if only else ("sqlite", "postgresql"), scope="module")


@pytest.fixture(scope="module")
def new_database(backend, request):
    """Returns a context manager that yields a new database's URL, which for SQLite is None."""

    @contextmanager
    def new_database(template="with_vectors"):
        server = request.getfixturevalue("postgres") if backend == "postgresql" else None
        url = server and server.create(f"TEMPLATE {template}")
        yield url
        if server:
            server.drop(url)

    return new_database


@pytest.fixture
def no_disk_sync(monkeypatch):
    """Skips waiting for the disk, which only matters in a power cut."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(sqlite, "_WRITER_PRAGMAS", (*sqlite._WRITER_PRAGMAS, "PRAGMA synchronous=OFF"))


@pytest.fixture
def site(tmp_path, new_database, no_disk_sync, request):
    """A `FakeSite`. If the test also uses `agent`, its database is copied instead of being migrated."""
    is_migrated = "agent" in request.fixturenames
    with new_database("with_store" if is_migrated else "with_vectors") as url:
        if is_migrated and url is None:
            copy_empty_database(tmp_path / "data")
        yield FakeSite(tmp_path / "data", url=url)


@pytest.fixture
def agent(site):
    with site.open() as opened:
        yield opened


@pytest.fixture
def video(tmp_path):
    return make_video(tmp_path / "porch_20260302_080000.mp4")


@pytest.fixture
def rig(site, agent):
    site.now = START
    return LiveRig(site, agent, PORCH)
