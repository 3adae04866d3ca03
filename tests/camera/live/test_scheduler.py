import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from camera.detection import DetectorError
from camera.live import scheduler
from camera.live.scheduler import (
    BLANK_IMAGE,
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


def test_past_the_budget_the_costliest_idle_cameras_drop_out():
    assert allocate_decoding({"a": idle(0.1), "b": idle(0.3), "c": idle(0.2)}, 0.5) == {"a", "c"}


def test_busy_cameras_use_the_budget_first():
    assert allocate_decoding(
        {"a": idle(0.1), "b": DecodeDemand(0.45, is_busy=True, is_allowed=False)}, 0.5
    ) == {"b"}


def test_a_camera_near_the_budget_keeps_its_mode():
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


def served_in_order(clients, requested_at, released_at):
    """Queues the clients behind a turn in progress, and returns their names as they are served."""
    now, served, threads = [0.0], [], []
    scheduler = DetectorScheduler(lambda: now[0])

    def wait_for_turn(name):
        with scheduler.turn(clients[name]):
            served.append(name)

    with scheduler.turn(DetectorClient()):
        for number, name in enumerate(clients):
            now[0] = requested_at[number]
            threads.append(threading.Thread(target=wait_for_turn, args=(name,)))
            threads[-1].start()
            while len(scheduler._waiting) <= number:
                time.sleep(0.001)
        now[0] = released_at
    for thread in threads:
        thread.join()
    return served


def regular(served_s):
    return DetectorClient(served_s=served_s, num_calls=PRIORITY_CALLS)


def test_the_newest_activity_goes_first_and_the_rest_take_turns():
    clients = {
        "lately served": regular(99.9),
        "due": regular(99.0),
        "new": DetectorClient(),
        "newest": DetectorClient(),
    }
    order = served_in_order(clients, [100.0, 100.1, 100.2, 100.3], 100.4)
    assert order == ["newest", "new", "due", "lately served"]


def test_new_activity_cannot_starve_a_camera():
    clients = {"waiting": regular(99.0), "new": DetectorClient()}
    assert served_in_order(clients, [100, 100 + MAX_WAIT_S], 100 + MAX_WAIT_S) == ["waiting", "new"]


def test_models_that_fail_to_load_are_tried_again_and_the_error_is_shown(monkeypatch):
    monkeypatch.setattr(scheduler, "FIRST_RETRY_S", 0.001)
    errors = []

    def load():
        errors.append(shared.error)
        if len(errors) < 2:
            raise OSError("the hub answered 429")
        return ColourDetector({})

    shared = SharedModels(load, ColourClassifier({}))
    shared.load(threading.Event())
    assert errors == ["the detector is loading", "there is no detector: the hub answered 429"]
    assert (shared.error, shared.detector.sure_score) == (None, 0.9)


def test_the_detector_works_on_without_a_crop_classifier():
    stop = threading.Event()

    class Broken:
        def classify(self, crop, before):
            stop.set()
            raise RuntimeError("not downloaded")

    shared = SharedModels(lambda: ColourDetector({}), Broken())
    shared.load(stop)
    camera = CameraModels(shared, shared.detector)
    assert (camera.detect(BLANK_IMAGE), camera.classify(BLANK_IMAGE, BLANK_IMAGE)) == ([], {})
    assert shared.error == "there is no crop classifier: not downloaded"


def test_acquire_waits_for_the_detector_to_load():
    shared = SharedModels(lambda: ColourDetector({}), ColourClassifier({}))
    with ThreadPoolExecutor(1) as pool:
        acquired = pool.submit(shared.acquire)
        with pytest.raises(TimeoutError):
            acquired.result(0.05)
        shared.load(threading.Event())
        assert acquired.result().sure_score == 0.9


def test_acquire_times_out(monkeypatch):
    monkeypatch.setattr(scheduler, "ACQUIRE_TIMEOUT_S", 0.01)
    with pytest.raises(DetectorError, match="the detector is loading"):
        SharedModels(lambda: ColourDetector({}), ColourClassifier({})).acquire()


def test_acquire_says_why_there_is_no_detector_and_works_once_that_is_fixed(monkeypatch):
    monkeypatch.setattr(scheduler, "FIRST_RETRY_S", 3600)
    monkeypatch.setattr(scheduler, "MAX_RETRY_S", 3600)
    fixed = threading.Event()

    def load():
        if not fixed.is_set():
            raise OSError("the hub answered 429")
        return ColourDetector({})

    shared = SharedModels(load, ColourClassifier({}))
    threading.Thread(target=shared.load, args=(threading.Event(),), daemon=True).start()
    with pytest.raises(DetectorError, match="there is no detector: the hub answered 429"):
        shared.acquire()
    fixed.set()
    with suppress(DetectorError):  # A try from before the fix may still be failing.
        shared.acquire()
    assert shared.acquire().sure_score == 0.9


def test_an_acquired_detector_has_lower_priority_than_cameras():
    served = []

    class Noting(ColourDetector):
        def detect(self, rgb):
            served.append(threading.current_thread().name)

    shared = SharedModels(lambda: Noting({}), ColourClassifier({}))
    shared.load(threading.Event())
    now_s = time.monotonic()
    shared.scheduler = DetectorScheduler(lambda: now_s)
    busy = CameraModels(shared, shared.detector, regular(now_s - 1))
    users = {"non-camera": shared.acquire(), "busy": busy, "new": CameraModels(shared, shared.detector)}
    threads = [
        threading.Thread(target=user.detect, args=(BLANK_IMAGE,), name=name) for name, user in users.items()
    ]
    with shared.scheduler.turn(DetectorClient()):
        for number, thread in enumerate(threads):
            thread.start()
            while len(shared.scheduler._waiting) <= number:
                time.sleep(0.001)
    for thread in threads:
        thread.join()
    assert served == ["new", "busy", "non-camera"]
