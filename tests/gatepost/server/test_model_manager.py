"""What the System page shows and sets, with a hub on loopback."""

import threading

import pytest

from agent.retention.policy import GB, RetentionLimits
from agent.schemas import StorageSummary
from camera.config import CameraRegistry
from gatepost.errors import CommandError
from gatepost.planning.budget import MIN_CAMERAS
from gatepost.server.engine import DownloadQueue, GenerationCounter, ModelManager
from gatepost.server.system import forecast_disk
from gatepost.settings import load_settings
from tests.agent.live import PORCH
from tests.gatepost.fakes import FakeModels
from tests.gatepost.server.waiting import until
from tests.support.mock_hub import running_hub
from vlm_engine import Generation
from vlm_engine.graphs import siglip
from vlm_engine.planning.catalog import CATALOG

FILES = {"config.json": b"{}", "model.safetensors": bytes(range(256)) * 2**15}
FIRST, SECOND = (
    entry.model for entry in sorted((e for e in CATALOG if e.has_vision), key=lambda e: e.download_bytes)[:2]
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))
    with running_hub(tmp_path / "downloads", monkeypatch) as hub:
        hub.repos.update(dict.fromkeys(("acme/one", "acme/two", FIRST, SECOND), FILES))
        yield hub
        hub.closing.set()
        for thread in threading.enumerate():
            if thread.name == "downloads":  # One that outlived the test would go on with the real hub.
                thread.join()


@pytest.fixture
def manager(hub, monkeypatch):
    monkeypatch.setenv("GATEPOST_MEMORY", "16GB")
    settings = load_settings()
    return ModelManager(settings, FakeModels(settings))


def final_states(downloads):
    until(lambda: all(each.state in ("ready", "failed") for each in downloads.all()))
    return [each.state for each in downloads.all()]


def test_downloads_run_one_at_a_time_and_report_progress(hub):
    hub.faults["model.safetensors"].append("stall")
    downloads, done = DownloadQueue(), []
    downloads.start("acme/one")
    downloads.start("acme/two", lambda: done.append("two"))
    downloads.start("acme/one")
    until(lambda: downloads.all()[0].done_bytes > 1000)
    first, second = downloads.all()
    assert first.done_bytes < first.total_bytes == sum(map(len, FILES.values()))
    assert (first.state, second.state, done) == ("downloading", "waiting", [])
    hub.closing.set()
    assert (final_states(downloads), done) == (["ready", "ready"], ["two"])


def test_a_failed_download_says_why_stops_no_other_and_can_be_tried_again(hub):
    downloads, done = DownloadQueue(), []
    downloads.start("acme/absent", lambda: done.append("absent"))
    downloads.start("acme/one")
    assert (final_states(downloads), done) == (["failed", "ready"], [])
    assert "no such model" in downloads.all()[0].fault
    hub.repos["acme/absent"] = FILES
    downloads.start("acme/absent")
    assert final_states(downloads) == ["ready", "ready"]


def test_a_model_is_chosen_only_once_it_is_downloaded(manager, hub):
    manager.choose(FIRST, False)
    assert (final_states(manager.downloads), manager.models().chosen) == (["ready"], FIRST)
    del hub.repos[SECOND]
    manager.choose(SECOND, False)
    assert (final_states(manager.downloads), manager.models().chosen) == (["ready", "failed"], FIRST)
    manager.choose(None, False)
    assert manager.models().chosen is None


def test_a_download_that_ends_late_does_not_undo_a_later_choice(manager):
    go_on = threading.Event()
    manager.downloads.start("acme/one", lambda: go_on.wait(60))
    manager.choose(FIRST, False)
    manager.choose(None, False)
    go_on.set()
    assert (final_states(manager.downloads), manager.models().chosen) == (["ready", "ready"], None)


@pytest.mark.parametrize("is_large", [False, True])
def test_only_a_listed_language_model_can_be_chosen(manager, tmp_path, is_large):
    for model in (str(tmp_path), "acme/one", siglip.MODEL):
        with pytest.raises(CommandError, match="not listed"):
            manager.choose(model, is_large)
    assert manager.downloads.all() == []


def test_the_plan_follows_the_cameras_and_stays_within_the_budget(manager, data):
    before = manager.plan()
    assert manager.plan() is before
    data.mkdir(exist_ok=True)
    for number in range(MIN_CAMERAS + 1):
        CameraRegistry(data).put(PORCH.model_copy(update={"name": f"Porch {number}"}))
    after = manager.plan()
    assert after.process_bytes["perception"] > before.process_bytes["perception"]
    assert sum(after.process_bytes.values()) <= after.budget_bytes < after.memory_bytes


def test_tokens_add_up_and_the_rates_are_those_of_the_latest_generation():
    counter = GenerationCounter()
    for rate in (10, 20):
        counter.add(Generation("ab", [1, 2], 5, 100, rate, 1, 0))
    found = counter.stats
    assert (found.answers, found.prompt_tokens, found.written_tokens, found.decode_tps) == (2, 10, 4, 20)


@pytest.mark.parametrize(
    ("free_bytes", "daily_bytes", "max_bytes", "days"),
    [
        (22 * GB, 4 * GB, None, 5),
        (22 * GB, 4 * GB, 16 * GB, 1.5),
        (22 * GB, 4 * GB, 99 * GB, 5),
        (1 * GB, 4 * GB, None, 0),
        (22 * GB, 0, None, None),
        (None, 4 * GB, None, None),
    ],
)
def test_the_days_remaining_end_at_the_nearer_of_the_floor_and_the_cap(
    free_bytes, daily_bytes, max_bytes, days
):
    storage = StorageSummary(used_bytes=10 * GB, free_bytes=free_bytes, daily_bytes=daily_bytes, faults=[])
    assert (
        forecast_disk(storage, RetentionLimits(max_bytes=max_bytes, min_free_bytes=2 * GB)).days_remaining
        == days
    )
