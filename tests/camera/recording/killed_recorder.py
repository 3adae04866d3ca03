"""Records a file, and is killed with SIGKILL just before the given frame arrives."""

import os
import signal
import sys
from pathlib import Path

from camera.recording.connection import RecorderOptions
from tests.camera.recording.fakes import PORCH, FileCamera, recording

data, feed, video = map(Path, sys.argv[1:4])
last, step_s = int(sys.argv[4]), float(sys.argv[5])
camera = FileCamera(
    video,
    arrival=lambda number: number * step_s,
    before=lambda number: number == last and os.kill(os.getpid(), signal.SIGKILL),
)
config = PORCH.model_copy(update={"audio": True})
options = {"clock": lambda: camera.now_s, "segment_s": 3, "batch_s": RecorderOptions().batch_s}
with recording(data, feed, [config], open_stream=camera.open, **options):
    camera.finished.wait(60)
