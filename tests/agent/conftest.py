"""A test that has a store runs on each database, unless it is marked `only_on` one."""

from contextlib import contextmanager

import pytest

from tests.agent.fakes import START, FakeSite, make_video
from tests.agent.live import PORCH, LiveRig


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_on")
        metafunc.parametrize("backend", only.args if only else ("sqlite", "postgresql"), scope="module")


@pytest.fixture(scope="module")
def new_database(backend, request):
    """A context manager that gives a new database's URL, which for SQLite is None."""

    @contextmanager
    def new_database(template="with_vectors"):
        server = request.getfixturevalue("postgres") if backend == "postgresql" else None
        url = server and server.create(f"TEMPLATE {template}")
        yield url
        if server:
            server.drop(url)

    return new_database


@pytest.fixture
def site(tmp_path, new_database, request):
    # `agent` would make the store at once, and copying one is quicker than migrating.
    with new_database("with_store" if "agent" in request.fixturenames else "with_vectors") as url:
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
