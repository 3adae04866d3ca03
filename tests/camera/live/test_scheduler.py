import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from camera.detection import DetectorError
from camera.live import scheduler
from camera.live.scheduler import (
    BLANK,
    MAX_WAIT_S,
    PRIORITY_CALLS,
    CameraModels,
    DecodeDemand,
    DetectorClient,
    DetectorScheduler,
    SharedModels,
    allocate_decoding,
)
from tests.camera.scenes import ColourClassifier, ColourDetector


def idle(cost, is_allowed=True):
    return DecodeDemand(cost, is_busy=False, is_allowed=is_allowed)


def test_every_camera_is_decoded_while_they_all_fit():
    assert allocate_decoding({"a": idle(0.1), "b": idle(0.3)}, 0.5) == {"a", "b"}


def test_past_the_budget_the_dearest_idle_cameras_drop_out():
    assert allocate_decoding({"a": idle(0.1), "b": idle(0.3), "c": idle(0.2)}, 0.5) == {"a", "c"}


def test_busy_cameras_are_paid_for_first():
    assert allocate_decoding(
        {"a": idle(0.1), "b": DecodeDemand(0.45, is_busy=True, is_allowed=False)}, 0.5
    ) == {"b"}


def test_a_camera_on_the_brink_stays_as_it_is():
    assert allocate_decoding({"a": idle(0.48)}, 0.5) == {"a"}
    assert allocate_decoding({"a": idle(0.48, is_allowed=False)}, 0.5) == set()


def test_while_any_camera_is_behind_no_idle_one_is_decoded():
    assert (
        allocate_decoding(
            {"a": idle(0.01), "b": DecodeDemand(0.01, is_busy=True, is_allowed=True, is_behind=True)}, 0.5
        )
        == set()
    )


def test_no_budget_allows_nothing_even_before_costs_are_known():
    assert (
        allocate_decoding({"a": idle(0.0), "b": DecodeDemand(0.0, is_busy=True, is_allowed=True)}, 0.0)
        == set()
    )


def served_in_order(seats, asked_at, released_at):
    """Queues the seats behind a turn in progress, and returns their names as they are served."""
    now, served, threads = [0.0], [], []
    rota = DetectorScheduler(lambda: now[0])

    def wait_for_turn(name):
        with rota.turn(seats[name]):
            served.append(name)

    with rota.turn(DetectorClient()):
        for number, name in enumerate(seats):
            now[0] = asked_at[number]
            threads.append(threading.Thread(target=wait_for_turn, args=(name,)))
            threads[-1].start()
            while rota.num_waiting <= number:
                time.sleep(0.001)
        now[0] = released_at
    for thread in threads:
        thread.join()
    return served


def regular(served_s):
    return DetectorClient(served_s=served_s, looks=PRIORITY_CALLS)


def test_the_newest_activity_goes_first_and_the_rest_take_turns():
    seats = {
        "lately served": regular(99.9),
        "due": regular(99.0),
        "new": DetectorClient(),
        "newest": DetectorClient(),
    }
    order = served_in_order(seats, [100.0, 100.1, 100.2, 100.3], 100.4)
    assert order == ["newest", "new", "due", "lately served"]


def test_new_activity_cannot_starve_a_camera():
    seats = {"waiting": regular(99.0), "new": DetectorClient()}
    assert served_in_order(seats, [100, 100 + MAX_WAIT_S], 100 + MAX_WAIT_S) == ["waiting", "new"]


def test_models_that_fail_to_load_are_tried_again_and_the_fault_is_shown(monkeypatch):
    monkeypatch.setattr(scheduler, "FIRST_RETRY_S", 0.001)
    faults = []

    def load():
        faults.append(shared.fault)
        if len(faults) < 2:
            raise OSError("the hub answered 429")
        return ColourDetector({})

    shared = SharedModels(load, ColourClassifier({}))
    shared.load(threading.Event())
    assert faults == ["the detector is loading", "there is no detector: the hub answered 429"]
    assert (shared.fault, shared.detector.sure_score) == (None, 0.9)


def test_the_detector_works_on_without_a_second_opinion():
    stop = threading.Event()

    class Broken:
        def judge(self, crop, before):
            stop.set()
            raise RuntimeError("not downloaded")

    shared = SharedModels(lambda: ColourDetector({}), Broken())
    shared.load(stop)
    camera = CameraModels(shared, shared.detector)
    assert (camera.detect(BLANK), camera.classify(BLANK, BLANK)) == ([], {})
    assert shared.fault == "there is no second opinion: not downloaded"


def test_a_borrower_waits_for_the_detector_to_load():
    shared = SharedModels(lambda: ColourDetector({}), ColourClassifier({}))
    with ThreadPoolExecutor(1) as borrower:
        lent = borrower.submit(shared.lend)
        with pytest.raises(TimeoutError):
            lent.result(0.05)
        shared.load(threading.Event())
        assert lent.result().sure_score == 0.9


def test_a_borrower_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(scheduler, "LENDING_PATIENCE_S", 0.01)
    with pytest.raises(DetectorError, match="the detector is loading"):
        SharedModels(lambda: ColourDetector({}), ColourClassifier({})).lend()


def test_a_borrower_is_told_why_there_is_no_detector_and_gets_it_once_it_is_mended(monkeypatch):
    monkeypatch.setattr(scheduler, "FIRST_RETRY_S", 3600)
    monkeypatch.setattr(scheduler, "LAST_RETRY_S", 3600)
    mended = threading.Event()

    def load():
        if not mended.is_set():
            raise OSError("the hub answered 429")
        return ColourDetector({})

    shared = SharedModels(load, ColourClassifier({}))
    threading.Thread(target=shared.load, args=(threading.Event(),), daemon=True).start()
    with pytest.raises(DetectorError, match="there is no detector: the hub answered 429"):
        shared.lend()
    mended.set()
    with suppress(DetectorError):  # A try from before the mend may still be failing.
        shared.lend()
    assert shared.lend().sure_score == 0.9


def test_a_borrower_goes_after_the_cameras():
    served = []

    class Noting(ColourDetector):
        def detect(self, rgb):
            served.append(threading.current_thread().name)

    shared = SharedModels(lambda: Noting({}), ColourClassifier({}))
    shared.load(threading.Event())
    now_s = time.monotonic()
    shared.rota = DetectorScheduler(lambda: now_s)
    busy = CameraModels(shared, shared.detector, regular(now_s - 1))
    users = {"borrower": shared.lend(), "busy": busy, "new": CameraModels(shared, shared.detector)}
    threads = [threading.Thread(target=user.detect, args=(BLANK,), name=name) for name, user in users.items()]
    with shared.rota.turn(DetectorClient()):
        for number, thread in enumerate(threads):
            thread.start()
            while shared.rota.num_waiting <= number:
                time.sleep(0.001)
    for thread in threads:
        thread.join()
    assert served == ["new", "busy", "borrower"]
