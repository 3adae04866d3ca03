import random
from itertools import pairwise

import pytest

from camera.ffmpeg import TimestampNormalizer


@pytest.mark.parametrize(
    ("source", "expected", "jumps"),
    [
        pytest.param([70, 70.1, 70.2], [0, 0.1, 0.2], 0, id="starts at zero"),
        pytest.param([0, 0.1, 5, 5.1], [0, 0.1, 5, 5.1], 0, id="a real gap is kept"),
        pytest.param([0, 0.1, 500, 500.2], [0, 0.1, 0.2, 0.4], 1, id="jump forward"),
        pytest.param([500, 500.1, 0, 0.2], [0, 0.1, 0.2, 0.4], 1, id="jump back"),
        pytest.param([0, 0.1, 9e4, 0.3, 0.4], [0, 0.1, 0.2, 0.3, 0.4], 2, id="one wild timestamp"),
        pytest.param([None, None, None], [0, 0.1, 0.2], 0, id="no timestamps"),
        pytest.param([None, 8, None, 8.2], [0, 0.1, 0.2, 0.3], 0, id="some missing"),
        pytest.param([0, 0.1, 0.1, 0.2, 0.3], [0, 0.1, 0.15, 0.2, 0.3], 0, id="a repeat does not drift"),
        pytest.param([3, 3, 3, 3], [0, 0.05, 0.15, 0.25], 0, id="a stuck clock is counted instead"),
    ],
)
def test_repairs(source, expected, jumps):
    clock = TimestampNormalizer(step_s=0.1, max_gap_s=10)
    assert [clock.stamp(each) for each in source] == pytest.approx(expected)
    assert clock.jumps == jumps


def test_time_rises_by_bounded_steps_whatever_the_source_says():
    rng = random.Random(1)
    clock = TimestampNormalizer(step_s=0.04, max_gap_s=10)
    times = [
        clock.stamp(rng.choice([None, 1.0, rng.uniform(0, 2), rng.uniform(-1e5, 1e5)])) for _ in range(5000)
    ]
    assert all(0 < later - earlier <= 10 for earlier, later in pairwise(times))
