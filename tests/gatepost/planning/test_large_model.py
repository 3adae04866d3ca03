"""The owner's second model, and streaming from the command line, with tiny models."""

import json
import shutil
import threading

import pytest

from agent.inference.requests import Priority
from gatepost.engine import LocalEngine
from gatepost.models import ModelRegistry
from gatepost.planning import pool
from gatepost.settings import load_settings
from tests.support.mock_hub import running_hub
from vlm_engine import scheduler, selftest
from vlm_engine.diagnosis import prepare_host
from vlm_engine.planning.catalog import look_up

prepare_host()  # Before anything imports MLX.


@pytest.fixture(autouse=True)
def folders(run, tmp_path, monkeypatch):
    from tests.support.tiny_models import make_checkpoint

    families = {"main": "smolvlm", "large": "qwen3_5_moe", "text_only": "granitemoe"}
    folders = {name: str(make_checkpoint(tmp_path / name, family)) for name, family in families.items()}
    monkeypatch.setattr("gatepost.models.ModelRegistry", ModelRegistry)
    monkeypatch.setattr(selftest, "_run_test", lambda engine, priority: None)  # No random model can pass.
    monkeypatch.setattr("vlm_engine.diagnose", list)
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GATEPOST_MEMORY", "16GB")
    monkeypatch.setenv("GATEPOST_MODEL", folders["main"])
    with running_hub(tmp_path / "downloads", monkeypatch):  # A fallback must not come from the real hub.
        yield folders


@pytest.fixture
def vlm(folders, monkeypatch):
    monkeypatch.setenv("GATEPOST_LARGE_MODEL", folders["large"])
    return ModelRegistry(load_settings()).vlm


def answering_model(run, *more):
    return run("generate", "hi", "--max-tokens", 1, *more, "--json").json["model"]


def test_it_is_chosen_checked_and_removed(run, folders):
    assert run("models", "use", folders["large"], "--large").status == 0
    assert answering_model(run) == folders["large"]
    plan = run("plan", "--json").json
    assert (plan["model"], plan["large"]["model"]) == (folders["main"], folders["large"])
    [check] = [each for each in run("doctor", "--json").json["checks"] if each["name"] == "large VLM"]
    assert folders["large"] in check["detail"]
    assert run("models", "use", "none", "--large").status == 0
    assert answering_model(run) == folders["main"]


def test_one_that_reads_only_text_leaves_images_to_the_main_model(run, folders, tmp_path):
    from PIL import Image

    Image.new("RGB", (64, 64)).save(tmp_path / "dark.png")
    run("models", "use", folders["text_only"], "--large")
    assert answering_model(run) == folders["text_only"]
    assert answering_model(run, "--image", tmp_path / "dark.png") == folders["main"]


def test_only_questions_and_scheduled_work_load_it(vlm, folders):
    for priority in sorted(set(Priority) - {Priority.INTERACTIVE, Priority.SCHEDULED}):
        assert vlm.engine_for(priority, True).model == folders["main"]
    assert [engine.model for engine in vlm.engines()] == [folders["main"]]
    for priority in (Priority.INTERACTIVE, Priority.SCHEDULED):
        assert vlm.engine_for(priority, True).model == folders["large"]


def test_an_alert_does_not_wait_for_it_to_load(vlm, folders, monkeypatch):
    began, may_end, load_first_working = threading.Event(), threading.Event(), pool.load_first_working

    def slowly(candidates, priority):
        if candidates[0].model == folders["large"]:
            began.set()
            assert may_end.wait(60)
        return load_first_working(candidates, priority)

    monkeypatch.setattr(pool, "load_first_working", slowly)
    asking = threading.Thread(target=vlm.engine_for, args=(Priority.INTERACTIVE, False))
    asking.start()
    assert began.wait(60)
    assert vlm.engine_for(min(Priority), False).generate("hi", (), 1).tokens
    assert asking.is_alive()
    may_end.set()
    asking.join()


def test_it_is_unloaded_when_idle_and_loads_again(vlm, monkeypatch):
    engine = vlm.engine_for(Priority.SCHEDULED, False)
    vlm.large.unload_if_idle()
    assert engine.status.backend
    monkeypatch.setattr(pool, "MAX_IDLE_S", 0)
    vlm.large.unload_if_idle()
    assert engine.status.backend is None
    assert vlm.engine_for(Priority.SCHEDULED, False).status.backend


def test_the_main_model_answers_while_its_disk_is_unplugged(vlm, folders, monkeypatch, caplog, tmp_path):
    vlm.engine_for(Priority.SCHEDULED, False).unload()
    sizes = {name: look_up(folders[name]).spec.text_parameters for name in ("main", "large")}
    assert vlm.question_model_parameters() == sizes["large"] != sizes["main"]
    shutil.move(folders["large"], tmp_path / "away")
    assert vlm.engine_for(Priority.SCHEDULED, False).model == folders["main"]
    assert "The main model answers instead" in caplog.text
    shutil.move(tmp_path / "away", folders["large"])
    assert vlm.engine_for(Priority.SCHEDULED, False).model == folders["main"]
    assert vlm.question_model_parameters() == sizes["main"]
    monkeypatch.setattr(pool, "RETRY_AFTER_S", 0)
    assert vlm.engine_for(Priority.SCHEDULED, False).model == folders["large"]


def test_the_engine_s_status_lists_both(folders, monkeypatch):
    monkeypatch.setenv("GATEPOST_LARGE_MODEL", folders["text_only"])
    models = ModelRegistry(load_settings())
    for has_images in (True, False):
        models.vlm.engine_for(Priority.SCHEDULED, has_images)
    found = LocalEngine(models, is_alone=False).statuses()
    assert [each.model for each in found if each.backend] == [folders["main"], folders["text_only"]]


def test_generate_streams_with_counters_and_a_trace(run, folders, tmp_path):
    command, trace = (
        ("generate", "Who came?", "--model", folders["text_only"], "--max-tokens", 6),
        tmp_path / "t",
    )
    resident = run(*command, "--json").json
    streamed = run(*command, "--expert-cache-mb", 1, "--trace", trace, "--json").json
    assert (streamed["tokens"], resident["experts"]) == (resident["tokens"], None)
    assert streamed["prompt_experts"]["read_bytes"] > 0
    assert {"hit_rate", "bytes_per_token", "stalled_s"} <= set(streamed["experts"])
    assert {"read", "compute"} <= {each["name"] for each in json.loads(trace.read_text())["traceEvents"]}
    assert "were cached" in run(*command, "--expert-cache-mb", 1).err


def test_a_trace_that_cannot_be_written_is_refused_first(run, tmp_path):
    done = run("generate", "hi", "--trace", tmp_path / "absent" / "t.json")
    assert (done.status, "--trace: cannot write" in done.errors[0]) == (2, True)


def test_one_whose_disk_was_unplugged_at_the_start_is_used_later(vlm, folders, monkeypatch, tmp_path):
    shutil.move(folders["large"], tmp_path / "away")
    assert vlm.engine_for(Priority.SCHEDULED, False).model == folders["main"]
    shutil.move(tmp_path / "away", folders["large"])
    monkeypatch.setattr("gatepost.planning.pool.RETRY_AFTER_S", 0)
    assert vlm.engine_for(Priority.SCHEDULED, False).model == folders["large"]


def test_an_option_does_not_make_its_absence_fatal(run, folders, monkeypatch, tmp_path):
    monkeypatch.setenv("GATEPOST_LARGE_MODEL", str(tmp_path / "gone"))
    assert answering_model(run, "--kv", "off") == folders["main"]


def test_the_main_model_loads_while_it_answers(vlm):
    def endless():
        while True:
            yield

    vlm.engine_for(Priority.INTERACTIVE, False)
    answering = scheduler.submit(endless(), Priority.INTERACTIVE)
    loading = threading.Thread(target=vlm.engine_for, args=(Priority.DESCRIPTION, True))
    loading.start()
    loading.join(60)
    has_loaded = not loading.is_alive()
    answering.cancel()
    assert has_loaded
