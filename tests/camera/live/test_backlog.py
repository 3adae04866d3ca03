"""Cameras on a machine that cannot keep up with them."""

import itertools
import threading
from functools import cache

import pytest

from camera.config import CameraConfig, CameraRegistry
from camera.live import service
from camera.live.backlog import MAX_WAITING_CLIPS, ClipBacklog
from camera.live.reporters import RECOVERED_AFTER_S
from camera.live.service import PerceptionService
from camera.recording.feed import FeedIdle, FeedPacket
from tests.camera.live.test_processor import EPOCH, START, Harness, encode, quiet, visit
from tests.camera.scenes import ColourClassifier, ColourDetector
from tests.support.waiting import wait_until

BEHIND_S = 15
VISIT_S = 16


@cache
def one_visit():
    """Someone crosses from 3.2 s to 8.8 s, and an event ends 2 s later."""
    return encode(visit(3), VISIT_S, fps=5)


def repeated(packets, length_s, times, from_s=0):
    return [
        FeedPacket(p.data, p.at_s + from_s + n * length_s, p.is_keyframe)
        for n in range(times)
        for p in packets
    ]


def drain(harness):
    while harness.backlog.take_turn():
        pass
    return harness


def finals(harness):
    return [report.event for _, report in harness.events() if report.is_final]


def states_at(harness, at_s):
    return {report.state for report in harness.coverage() if report.since_s < EPOCH + at_s < report.until_s}


def test_a_visit_is_stored_late_with_its_true_time_and_is_not_reported_as_analysed_before():
    harness = Harness(may_decode_all=False).feed(one_visit(), BEHIND_S)
    assert (harness.events(), states_at(harness, 1), states_at(harness, 5)) == ([], {"clear"}, set())
    assert harness.processor.demand().is_behind
    (event,) = finals(drain(harness))
    assert (event.start_s - EPOCH, event.end_s - EPOCH) == pytest.approx((3.2, 10.8), abs=0.4)
    assert all(states_at(harness, at_s + 0.5) == {"clear"} for at_s in range(14))
    assert harness.coverage()[-1].until_s == EPOCH + 14  # The state that the server shows is the newest.


@pytest.mark.parametrize("falls_behind_at", [17, 20])
def test_someone_who_is_being_tracked_when_the_camera_falls_behind_makes_one_event(falls_behind_at):
    harness = Harness().feed(one_visit()[:falls_behind_at]).feed(one_visit()[falls_behind_at:], BEHIND_S)
    (event,) = finals(drain(harness))
    assert (event.start_s - EPOCH, event.end_s - EPOCH) == pytest.approx((3.2, 10.8), abs=0.4)
    assert all(states_at(harness, at_s + 0.5) == {"clear"} for at_s in range(14))


def test_a_camera_that_is_slow_to_go_active_queues_the_rest_of_its_buffer():
    packets = one_visit()
    harness = Harness(may_decode_all=False, clock=itertools.count(step=4).__next__).feed(packets[:21])
    assert harness.events() == [] and harness.processor.demand().is_behind
    (event,) = finals(drain(harness.feed(packets[21:], BEHIND_S)))
    assert (event.start_s - EPOCH, event.end_s - EPOCH) == pytest.approx((3.2, 10.8), abs=0.4)


def test_every_camera_opens_an_event_before_any_gets_a_second_turn():
    backlog = ClipBacklog()
    harnesses = [Harness(False, backlog=backlog).feed(one_visit(), BEHIND_S) for _ in range(3)]
    for _ in harnesses:
        backlog.take_turn()
    assert [len(harness.events()) for harness in harnesses] == [1] * 3


def test_an_open_event_that_waits_for_its_next_turn_is_reported_again():
    harness = Harness(may_decode_all=False).feed(one_visit(), BEHIND_S)
    harness.backlog.take_turn()
    harness.feed(repeated(encode(quiet, 10, fps=1), 10, 2, from_s=VISIT_S), BEHIND_S)
    assert [report for _, report in harness.events()] == [harness.events()[0][1]] * 3
    assert len(finals(drain(harness))) == 1


def test_what_does_not_fit_is_reported_as_unanalysed_and_the_start_of_each_visit_is_kept():
    harness = Harness(may_decode_all=False).feed(repeated(one_visit(), VISIT_S, 6), BEHIND_S)
    assert harness.coverage()[-1].is_overloaded
    harness.processor.interrupt()
    visits = [int(event.start_s - EPOCH) // VISIT_S for event in finals(drain(harness))]
    assert visits == list(range(6 - MAX_WAITING_CLIPS, 6))
    assert [states_at(harness, n * VISIT_S + 5.5) for n in range(6)] == [{"unanalysed"}] * 2 + [{"clear"}] * 4


def test_only_a_lasting_delay_is_an_overload_and_it_ends_after_a_minute_on_time():
    still = encode(quiet, 10, fps=1)
    harness = Harness(may_decode_all=False).feed(still, BEHIND_S).feed(repeated(still, 10, 1, from_s=10))
    assert harness.changes("is_overloaded") == [False]
    harness.feed(repeated(still, 10, 3, from_s=20), BEHIND_S).feed(repeated(still, 10, 7, from_s=50))
    assert (harness.changes("is_overloaded"), harness.changes("state")) == ([False, True, False], ["clear"])
    last = max(report.until_s for report in harness.coverage() if report.is_overloaded)
    assert last - EPOCH == pytest.approx(50 + RECOVERED_AFTER_S, abs=2.1)


def test_a_camera_that_catches_up_during_a_visit_goes_on_live():
    harness = Harness(may_decode_all=False).feed(one_visit()[:25], BEHIND_S).feed(one_visit()[25:])
    harness.processor.interrupt()
    (event,) = finals(harness)
    assert event.start_s - EPOCH == pytest.approx(3.3, abs=0.5)
    assert harness.backlog.is_idle and states_at(harness, 3) == {"clear"}


def test_a_visit_is_kept_when_there_is_no_time_even_for_keyframes():
    harness = Harness(may_decode_all=False).feed(one_visit(), behind_s=100)
    assert harness.processor.latest is None
    harness.processor.interrupt()
    assert len(finals(drain(harness))) == 1


def test_the_wait_for_a_keyframe_while_late_is_not_reported_as_analysed():
    harness = Harness(may_decode_all=False).feed(encode(quiet, 12, fps=2, gop_s=4)[2:], BEHIND_S)
    assert (states_at(harness, 2), states_at(harness, 6)) == (set(), {"clear"})


def test_a_clip_that_crashes_holds_up_no_other_camera(monkeypatch, caplog):
    backlog = ClipBacklog()
    broken, healthy = (Harness(False, backlog=backlog).feed(one_visit(), BEHIND_S) for _ in range(2))
    monkeypatch.setattr(broken.models.detector, "detect", lambda rgb: 1 / 0)
    assert (len(finals(drain(healthy))), states_at(broken, 5)) == (1, set())
    assert "Analysing a clip of porch failed" in caplog.text


def test_clips_are_not_analysed_after_their_camera_is_changed_or_removed():
    harness = Harness(may_decode_all=False).feed(one_visit(), BEHIND_S)
    harness.processor.close()
    assert (drain(harness).events(), harness.backlog.is_idle) == ([], True)


def test_progress_stands_still_while_any_one_camera_is_stuck(tmp_path, monkeypatch):
    stop, may_go_on, steps = threading.Event(), threading.Event(), []

    def read_feed(feed, key, stop):
        yield START
        if key.startswith("stuck"):
            may_go_on.wait()
        while not stop.wait(0.005):
            steps.append(key)
            yield FeedIdle()

    monkeypatch.setattr(service, "read_feed", read_feed)
    monkeypatch.setattr(service, "POLL_S", 0.005)
    monkeypatch.setattr("camera.live.backlog.IDLE_POLL_S", 0.005)
    for name in ("stuck", "healthy"):
        CameraRegistry(tmp_path).put(CameraConfig(name=name, url=f"rtsp://127.0.0.1/{name}"))
    perception = PerceptionService(
        tmp_path, tmp_path / "feed", lambda: ColourDetector({}), ColourClassifier({}), print
    )
    thread = threading.Thread(target=perception.run, args=(stop,))
    thread.start()
    try:
        wait_until(lambda: len(steps) > 50)
        assert perception.progress <= 2
        may_go_on.set()
        wait_until(lambda: perception.progress > 10)
    finally:
        may_go_on.set()
        stop.set()
        thread.join()
