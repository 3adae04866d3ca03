import tempfile
from pathlib import Path

import pytest

from camera.recording.connection import RecorderOptions
from tests.camera.recording.fakes import PORCH, FileCamera, recording, segments_in


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def feed():
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "feed"


@pytest.fixture
def record(data, feed):
    """Records a file as if it were live, in segments of 3 s, and returns all that are in the folder."""

    def record(video, config=PORCH, **behaviour):
        camera = FileCamera(video, **behaviour)
        batch_s = 0 if "before" in behaviour else RecorderOptions().batch_s
        with recording(
            data,
            feed,
            [config],
            open_stream=camera.open,
            clock=lambda: camera.now_s,
            segment_s=3,
            batch_s=batch_s,
        ):
            assert camera.finished.wait(60)
        return segments_in(data)

    return record
