import pytest

from tests.agent.ask.week import seed


@pytest.fixture(scope="module")
def week(tmp_path_factory, new_database):
    """An agent, and every track in its store."""
    with new_database() as url:
        site, seen = seed(tmp_path_factory.mktemp("week"), url)
        with site.open() as agent:
            yield agent, seen
