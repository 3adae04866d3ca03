import pytest

from tests.camera.video.media import TEN_SECONDS


@pytest.fixture(scope="session", params=TEN_SECONDS)
def ten_seconds(request, tmp_path_factory):
    """The same hundred frames, stored in each awkward way."""
    return TEN_SECONDS[request.param](tmp_path_factory.mktemp("video") / request.param)
