import pytest

from tests.agent.ask.week import seed


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """An agent, and every track in its store."""
    site, seen = seed(tmp_path_factory.mktemp("week"))
    with site.open() as agent:
        yield agent, seen
