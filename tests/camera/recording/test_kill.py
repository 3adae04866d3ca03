import signal
import subprocess
import sys
from pathlib import Path

import pytest

from camera.recording.segments import SegmentError, is_being_written, read_segment, segment_paths
from tests.camera.recording.fakes import recorded_numbers
from tests.camera.recording.media import with_tone
from tests.camera.video.media import B_FRAMES, write_video

VIDEOS = {
    "plain": (write_video, 0.1),
    "reordered": (lambda path: write_video(path, x264=B_FRAMES), 0.1),
    "sound": (lambda path: with_tone(path, "pcm_alaw"), 0.1),
    "one a second": (lambda path: write_video(path, range(60), ticks=range(0, 600, 10)), 1),
}


@pytest.mark.parametrize(
    ("kind", "received"), [("plain", 32), ("reordered", 46), ("sound", 57), ("one a second", 14)]
)
def test_kill_9_loses_at_most_a_second(data, feed, tmp_path, kind, received):
    write, step_s = VIDEOS[kind]
    arguments = [data, feed, write(tmp_path / "a.nut"), received, step_s]
    command = [sys.executable, "-m", "tests.camera.recording.killed_recorder", *map(str, arguments)]
    assert subprocess.run(command, cwd=Path(__file__).parents[3], check=False).returncode == -signal.SIGKILL
    segments = []
    for path in segment_paths(data):
        assert not is_being_written(path)
        try:
            segments.append(read_segment(path))
        except SegmentError as error:
            assert "holds no video" in str(error)
    kept = len(set(recorded_numbers(segments)))
    assert 0 <= (received - kept) * step_s <= 1
    assert sum(segment.end_s - segment.start_s for segment in segments) == pytest.approx(
        kept * step_s, abs=0.25
    )
