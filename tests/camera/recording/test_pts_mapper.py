"""Each case gives, for every frame, the camera's time, when it was really taken, and when it arrived."""

import random
from itertools import pairwise

import pytest

from camera.recording.connection import PtsMapper

STEP_S = 0.1


def stamp(frames, opening=3):
    mapper = PtsMapper(STEP_S, [(source_s, now_s) for source_s, _, now_s in frames[:opening]])
    return [
        mapper.stamp_packet(source_s, source_s, now_s, is_keyframe=number % 20 == 0)
        for number, (source_s, _, now_s) in enumerate(frames)
    ]


def errors(frames, timings):
    return [abs(timing.at_s - taken_s) for (_, taken_s, _), timing in zip(frames, timings, strict=True)]


def moments(seconds):
    return [number * STEP_S for number in range(round(seconds / STEP_S))]


def assert_smooth(timings):
    assert not any(timing.is_break for timing in timings)
    assert all(0.089 < later.at_s - earlier.at_s < 0.111 for earlier, later in pairwise(timings))


def test_an_opening_burst_is_dated_back():
    frames = [(at_s + 70, at_s, max(at_s, 4)) for at_s in moments(20)]
    assert max(errors(frames, stamp(frames, opening=43))) < 0.001


def test_a_stall_and_jitter_in_the_network_change_nothing():
    rng = random.Random(1)
    frames = [(at_s, at_s, 17 if 10 < at_s < 17 else at_s + rng.uniform(0, 0.09)) for at_s in moments(40)]
    timings = stamp(frames)
    assert_smooth(timings)
    assert max(errors(frames, timings)) < 0.1


@pytest.mark.parametrize("rate", [0.99, 1.01])
def test_a_drifting_camera_is_steered_without_a_break(rate):
    frames = [(at_s * rate, at_s, at_s) for at_s in moments(2000)]
    timings = stamp(frames)
    assert_smooth(timings)
    assert max(errors(frames, timings)) < 0.1


@pytest.mark.parametrize("jump_s", [-5000, -3, -0.5, 0.4, 3, 25, 95_443])
def test_a_jump_of_the_cameras_clock_is_ignored(jump_s):
    frames = [(at_s + jump_s * (at_s > 10), at_s, at_s) for at_s in moments(30)]
    timings = stamp(frames)
    assert all(later.at_s > earlier.at_s for earlier, later in pairwise(timings))
    assert max(errors(frames, timings)) < 0.5 and errors(frames, timings)[-1] < 0.03


@pytest.mark.parametrize("step_s", [-3600, -2, 2, 3600])
@pytest.mark.parametrize("has_timestamps", [True, False])
def test_a_step_of_the_hosts_clock_is_followed_at_a_keyframe(step_s, has_timestamps):
    frames = [(at_s, *[at_s + step_s * (at_s > 10.5)] * 2) for at_s in moments(30)]
    if has_timestamps:
        timings = stamp(frames)
    else:
        mapper = PtsMapper(STEP_S, [(None, 0)])
        timings = [mapper.stamp_arrival(now_s, number % 20 == 0) for number, (*_, now_s) in enumerate(frames)]
    breaks = [number for number, timing in enumerate(timings) if timing.is_break]
    # Without timestamps, a short step forward looks like a pause.
    assert [number % 20 for number in breaks] == ([0] if has_timestamps or step_s != 2 else [])
    assert all(0 < b.at_s - a.at_s < 2.2 for a, b in pairwise(timings) if not b.is_break)
    assert max(errors(frames, timings)[180:]) < 0.11
