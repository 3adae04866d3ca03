"""Which engine each task reaches, and what happens when it fails."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from agent.alerts.engine import VERIFY_TIMEOUT
from agent.errors import BadInput, StoreError
from agent.inference.engines import EngineRegistry, NewEngine
from agent.inference.requests import EmbedImages, Generate, Priority
from agent.inference.router import ALERT_LIMITS, ALERT_LIMITS_WITHOUT_FALLBACK, InferenceRouter, limits_for
from agent.inference.schemas import TaskRoute
from agent.vision.vqa import CONFIRMED_SCORE, YesNoScorer, YesNoVerdict
from camera.snapshots import take_snapshot
from tests.gatepost.fakes import ColourInference
from tests.support.mock_openai import (
    ELSEWHERE,
    KEY,
    STALL,
    Answer,
    believes,
    cut_off_network,
    fails,
    mock_server,
    says,
)
from vlm_engine import ModelError
from vlm_engine.remote import RequestLimits

ZONE = ZoneInfo("America/Chicago")
RED = take_snapshot(np.full((32, 32, 3), (220, 20, 20), np.uint8), 0).jpeg
LOCALLY, REMOTELY = "A red coat.", "Hello."


@pytest.fixture
def server():
    with mock_server() as server:
        yield server


@pytest.fixture
def time():
    return SimpleNamespace(now=datetime(2026, 3, 2, 23, tzinfo=UTC))


@pytest.fixture
def engines(tmp_path, server, time):
    engines = EngineRegistry(tmp_path, lambda: ZONE, lambda: time.now)
    engines.put(NewEngine("near", server.url, "tiny", KEY))
    engines.assign({"describe": TaskRoute(engine="near")})
    return engines


@pytest.fixture
def router(engines, time):
    return InferenceRouter(engines, ColourInference(), lambda: time.now)


def caption(router, task="describe", priority=Priority.DESCRIPTION):
    return router.inference(task).submit(Generate("What is it?", 32, images=[RED], priority=priority)).text


def test_only_the_chosen_task_goes_out_and_a_change_applies_at_once(tmp_path, router, server):
    assert (caption(router), caption(router, "ask")) == (REMOTELY, LOCALLY)
    assert router.inference("describe").submit(EmbedImages([RED], priority=0)).model == "colours"
    EngineRegistry(tmp_path, lambda: ZONE).remove("NEAR")
    assert (caption(router), len(server.bodies)) == (LOCALLY, 1)


def test_a_failure_falls_back_visibly_or_is_raised(router, engines, server, caplog):
    server.script = [fails(404, "no such model")]
    assert caption(router) == LOCALLY
    assert "Engine near failed" in caplog.text
    engines.assign({"describe": TaskRoute(engine="near", fallback=False)})
    with pytest.raises(ModelError, match="no such model"):
        caption(router)
    state = engines.get("near")
    assert (state.failures_today, state.fallbacks_today) == (2, 1) and "no such model" in state.last_fault


def test_an_engine_that_hangs_delays_one_alert_and_still_describes(router, server, time, monkeypatch):
    monkeypatch.setattr("agent.inference.router.ALERT_LIMITS", RequestLimits(total_s=1))
    server.script = [Answer([STALL])]
    assert caption(router, priority=Priority.ALERT) == LOCALLY
    server.script = [says(REMOTELY)]
    assert (caption(router, priority=Priority.ALERT), caption(router)) == (LOCALLY, REMOTELY)
    time.now += timedelta(minutes=2)
    assert caption(router, priority=Priority.ALERT) == REMOTELY


def test_no_check_may_take_as_long_as_an_alert_waits():
    for priority in (Priority.ALERT, Priority.DESCRIPTION):
        assert limits_for("check", priority, TaskRoute(fallback=False)) == ALERT_LIMITS_WITHOUT_FALLBACK
    assert 2 * ALERT_LIMITS.total_s < ALERT_LIMITS_WITHOUT_FALLBACK.total_s < VERIFY_TIMEOUT.total_seconds()


def test_retry_after_applies_to_later_requests_too(router, server, time):
    server.script = [fails(429, headers={"Retry-After": "600"}), says(REMOTELY)]
    assert caption(router) == LOCALLY
    time.now += timedelta(seconds=599)
    assert (caption(router, priority=Priority.ALERT), len(server.bodies)) == (LOCALLY, 1)
    time.now += timedelta(seconds=2)
    assert caption(router) == REMOTELY


def test_the_cap_is_shared_survives_a_restart_and_ends_at_the_sites_midnight(tmp_path, engines, server, time):
    def with_a_new_registry(_=None):
        registry = EngineRegistry(tmp_path, lambda: ZONE, lambda: time.now)
        return caption(InferenceRouter(registry, ColourInference(), lambda: time.now))

    engines.put(NewEngine("near", server.url, "tiny", daily_cap=3))
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(with_a_new_registry, range(8))).count(REMOTELY) == len(server.bodies) == 3
    engines.put(NewEngine("near", server.url, "tiny", daily_cap=3))
    time.now += timedelta(hours=6)
    assert with_a_new_registry() == LOCALLY
    time.now += timedelta(hours=1)
    assert with_a_new_registry() == REMOTELY


def test_a_quirk_costs_one_request_ever(router, server):
    server.script = [
        lambda body: fails(400, param="temperature") if "temperature" in body else says(REMOTELY)
    ]
    assert (caption(router), caption(router), len(server.bodies)) == (REMOTELY, REMOTELY, 3)


def test_an_engine_elsewhere_gets_images_only_while_it_may(router, engines, monkeypatch):
    sent = cut_off_network(monkeypatch)
    assert engines.put(NewEngine("far", ELSEWHERE, "big")).daily_cap == 1000
    for task, fallback in (("describe", True), ("check", True), ("ask", False)):
        with pytest.raises(BadInput, match="may not see pictures"):
            engines.assign(
                {"review": TaskRoute(engine="far"), task: TaskRoute(engine="far", fallback=fallback)}
            )
    assert engines.external_hosts() == []
    engines.assign({"ask": TaskRoute(engine="far")})
    assert (caption(router, "ask"), engines.get("far").failures_today) == (LOCALLY, 0)
    engines.allow_pictures("far", True)
    engines.assign({"check": TaskRoute(engine="far", fallback=False)})
    engines.allow_pictures("far", False)
    with pytest.raises(ModelError, match="pictures"):
        caption(router, "check")
    assert sent == []


def test_a_key_and_permission_to_see_images_never_follow_a_changed_address(tmp_path, engines, router, server):
    assert engines.put(NewEngine("near", server.url, "other", sends_pictures=True)).has_key
    with mock_server() as moved:
        engines.put(NewEngine("near", moved.url, "other"))
        assert (caption(router), moved.keys) == (REMOTELY, [None])
    assert not engines.config().engines["near"].sends_pictures
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_damaged_list_sends_nothing_and_shows_no_key(tmp_path, engines, router, caplog):
    stored = json.loads((path := tmp_path / "engines.json").read_text())
    stored["engines"]["near"]["url"] = KEY
    path.write_text(json.dumps(stored))
    assert caption(router) == LOCALLY
    with pytest.raises(StoreError, match="damaged") as caught:
        engines.all()
    assert "damaged" in caplog.text and KEY not in caplog.text + str(caught.value)


@pytest.mark.parametrize(
    ("script", "answer", "num_requests"),
    [
        ([says("Yes.")], True, 1),
        ([says("No.")], False, 1),
        ([believes(Yes=0.999, No=0.001)], True, 1),
        ([believes(Yes=0.001, No=0.999)], False, 1),
        ([believes(Yes=0.2, No=0.8), believes(Yes=1e-9, No=1)], False, 2),
        ([believes(Yes=0.8, No=0.2), believes(Yes=1e-9, No=1)], True, 2),
        ([believes(Yes=0.3, No=0.7), fails(404)], False, 2),
        ([says("Bananas.")], True, 2),
    ],
)
def test_the_scorer_is_not_misled_by_certainty_words_or_a_fallback(
    router, server, script, answer, num_requests
):
    server.script = script
    score = YesNoScorer(router.inference("describe"), Priority.INTERACTIVE).score("Is it red?", RED)
    assert (YesNoVerdict(score).answer, len(server.bodies)) == (answer, num_requests)
    assert abs(score) >= CONFIRMED_SCORE
