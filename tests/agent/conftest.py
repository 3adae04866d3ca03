import pytest

from tests.agent.fakes import START, Site, make_video
from tests.agent.live import PORCH, Rig


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "data")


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
    return Rig(site, agent, PORCH)
