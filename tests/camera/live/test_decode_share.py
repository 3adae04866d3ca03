"""The perception service follows the `decode_share` setting."""

import threading

from camera.live import service
from camera.live.service import PerceptionService
from tests.camera.scenes import ColourClassifier, ColourDetector
from tests.support.waiting import wait_until


def test_a_changed_decode_share_applies_while_the_service_runs(tmp_path, monkeypatch):
    share, budgets, stop = [0.5], [], threading.Event()
    monkeypatch.setattr(service, "POLL_S", 0.01)
    monkeypatch.setattr(service, "usable_cores", lambda: 4)
    monkeypatch.setattr(service, "allocate_decoding", lambda _, budget: budgets.append(budget) or set())
    perception = PerceptionService(
        tmp_path, tmp_path / "feed", lambda: ColourDetector({}), ColourClassifier({}), print, lambda: share[0]
    )
    thread = threading.Thread(target=perception.run, args=(stop,))
    thread.start()
    try:
        wait_until(lambda: 2 in budgets)
        share[0] = 0.25
        wait_until(lambda: budgets[-1] == 1)
    finally:
        stop.set()
        thread.join()
