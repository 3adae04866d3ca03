"""`gatepost models`, and the engine that follows it, with tiny models on a hub on loopback."""

import json
import threading
from types import SimpleNamespace

import pytest

from agent.inference.requests import EmbedText
from gatepost.models import ModelRegistry
from gatepost.server.engine import EngineProcess, EngineProxy
from gatepost.settings import load_settings, save_settings
from tests.support.file_damage import flip_bit, flip_bit_silently, truncate
from tests.support.mock_hub import running_hub, skip_pauses
from tests.support.waiting import wait_until
from vlm_engine import DEFAULT_MODEL, DownloadFailed, ModelError, NoDiskSpace, selftest
from vlm_engine.diagnosis import prepare_host
from vlm_engine.hub.cache import DiskReserve
from vlm_engine.planning.catalog import CATALOG
from vlm_engine.planning.host import HostResources

prepare_host()  # Before anything imports MLX.


@pytest.fixture(autouse=True)
def hub(run, tmp_path, monkeypatch):
    from tests.support.tiny_models import make_checkpoint

    monkeypatch.setattr("gatepost.models.ModelRegistry", ModelRegistry)
    monkeypatch.setattr("vlm_engine.diagnose", list)
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))
    with running_hub(tmp_path / "downloads", monkeypatch) as hub:
        for name, family in {"acme/tiny": "smolvlm", "acme/other": "smolvlm", "acme/text": "llama"}.items():
            files = make_checkpoint(tmp_path / name, family).iterdir()
            hub.repos[name] = {file.name: file.read_bytes() for file in files}
        yield hub


@pytest.fixture
def passing(monkeypatch):
    """The models in this set pass their self-test, which no random model can."""
    names, run_test = {"acme/tiny"}, selftest._run_test
    monkeypatch.setattr(selftest, "_run_test", lambda e, p: None if e.model in names else run_test(e, p))
    return names


def listed(run):
    return {item["model"]: item for item in run("models", "list", "--json").json["models"]}


def test_a_model_is_pulled_used_and_removed(run, passing, tmp_path):
    assert run("models", "pull", "acme/tiny").status == 0
    pulled = listed(run)["acme/tiny"]
    assert (pulled["downloaded"], pulled["in_use"], pulled["has_run"]) == (True, False, False)

    assert run("models", "use", "acme/tiny").status == 0
    assert run("generate", "hi", "--max-tokens", 2, "--json").json["model"] == "acme/tiny"
    assert run("plan", "--json").json["model"] == "acme/tiny"
    used = listed(run)["acme/tiny"]
    assert used["in_use"] and used["disk_bytes"] > pulled["disk_bytes"]

    assert run("models", "use", "auto").status == 0
    assert run("models", "remove", "acme/tiny", "--json").json["freed_bytes"] == used["disk_bytes"]
    assert "acme/tiny" not in listed(run)
    assert not [*tmp_path.glob("downloads/**/*.safetensors"), *tmp_path.glob("cache/**/arrays.bin")]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("acme/tiny", "self-test"), ("acme/text", "text only"), ("acme/absent", "no such model")],
)
def test_a_model_that_would_not_work_is_not_chosen(run, data, name, cause):
    done = run("models", "use", name)
    assert (done.status, cause in done.errors[0], data.exists()) == (2, True, False)


@pytest.mark.parametrize("main", ["acme/absent", "mlx-community/Qwen3.5-122B-A10B-4bit", None])
def test_models_are_listed_without_the_hub_whatever_is_chosen(run, hub, monkeypatch, main):
    monkeypatch.setenv("GATEPOST_MEMORY", "16GB")
    planned = main or run("plan", "--json").json["model"]
    monkeypatch.setenv("GATEPOST_LARGE_MODEL", "acme/other")
    if main:
        monkeypatch.setenv("GATEPOST_MODEL", main)
    items = listed(run)
    assert (items[planned]["in_use"], items["acme/other"]["in_use"], hub.requests) == (True, True, [])


def test_a_running_engine_follows_the_owner_s_choice(data, passing):
    passing.add("acme/other")
    vlm = ModelRegistry(load_settings()).vlm
    save_settings(data, {"model": "acme/tiny"})
    first = vlm.engine()
    assert vlm.engine() is first
    save_settings(data, {"model": "acme/other"})
    assert (vlm.engine().model, first.status.backend) == ("acme/other", None)
    second = vlm.engine()
    save_settings(data, {"model": "acme/other", "keep_days": "9"})
    assert vlm.engine() is second, "neither change calls for a new plan"
    save_settings(data, {"kv": "off"})
    assert vlm.model_in_use() is None
    assert vlm.engine() is not second


def test_choosing_a_failed_model_again_retries_it(data, passing, monkeypatch):
    save_settings(data, {"model": "acme/tiny"})
    vlm = ModelRegistry(load_settings()).vlm
    failed = vlm.engine()
    monkeypatch.setattr(failed, "load_failure", ModelError("its weights are damaged"))
    assert vlm.engine() is failed
    save_settings(data, {"model": "acme/tiny"})
    assert vlm.model_in_use() is None
    assert vlm.engine() is not failed


@pytest.mark.parametrize("draft", ["acme/absent", "acme/text"])
def test_a_bad_draft_model_is_left_out(passing, monkeypatch, caplog, draft):
    monkeypatch.setenv("GATEPOST_MODEL", "acme/tiny")
    monkeypatch.setenv("GATEPOST_DRAFT_MODEL", draft)
    engine = ModelRegistry(load_settings()).vlm.engine()
    assert (engine.model, engine.backend != "mlx", engine.options.draft_model) == ("acme/tiny", True, None)
    assert draft in caplog.text


def test_doctor_names_a_model_on_the_slow_path(run, monkeypatch, tmp_path):
    monkeypatch.setenv("GATEPOST_MODEL", str(tmp_path / "acme/text"))
    assert "is on the slow path" in run("doctor").out


@pytest.mark.slow
def test_a_failed_self_test_falls_back_to_the_catalog_visibly(run, hub, passing, monkeypatch):
    fallback = run("plan", "--json").json["model"]
    hub.repos[fallback] = hub.repos["acme/other"]
    passing.add(fallback)
    monkeypatch.setenv("GATEPOST_MODEL", "acme/other")
    done = run("generate", "hi", "--max-tokens", 2, "--json")
    assert done.json["model"] == fallback
    assert "acme/other failed its self-test" in done.err
    checks = [check for check in run("doctor", "--json").json["checks"] if check["name"] == "VLM"]
    assert "acme/other failed its self-test" in checks[0]["detail"]
    assert fallback in checks[1]["detail"]


def test_a_misspelt_choice_is_an_error_and_not_a_silent_fallback(monkeypatch):
    monkeypatch.setenv("GATEPOST_MODEL", "acme/tiyn")
    with pytest.raises(ModelError, match="no such model"):
        ModelRegistry(load_settings()).vlm.engine()


def test_a_named_model_runs_untested_with_every_option(run, tmp_path, monkeypatch):
    monkeypatch.setenv("GATEPOST_MEMORY", "2GB")  # Too little for cameras, but enough for it alone.
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["van", "cat"]}), "utf-8-sig")
    options = ("--model", "acme/tiny", "--system", "Be brief.", "--bits", 4)
    assert run("generate", "hi", *options, "--schema", tmp_path / "schema.json").out in ('"van"\n', '"cat"\n')
    assert run("generate", "hi", *options, "--kv", "K8v4", "--max-tokens", 1, "--json").json["kv"] == "k8v4"
    [answer] = run("choose", "Who?", *options, "--option", "van", "--option", "cat", "--json").json["answers"]
    assert list(answer["probabilities"]) == ["van", "cat"]
    assert (
        "cut short"
        in run("generate", "hi", *options, "--schema", tmp_path / "schema.json", "--max-tokens", 2).err
    )


def vlm_check(run):
    return next(check for check in run("doctor", "--json").json["checks"] if check["name"] == "VLM")


@pytest.fixture
def expected_tokens(run, passing, monkeypatch):
    """What the chosen model generates while it is undamaged."""
    monkeypatch.setattr("vlm_engine.hub.files.SMALL_BYTES", 0)
    monkeypatch.setenv("GATEPOST_MODEL", "acme/tiny")
    monkeypatch.setenv("GATEPOST_KV", "off")
    return run("generate", "hi", "--max-tokens", 4, "--json").json["tokens"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [("model.safetensors", flip_bit_silently), ("config.json", truncate), ("tokenizer.json", flip_bit)],
)
def test_doctor_names_a_damaged_download_and_its_remedy_repairs_it(
    run, hub, expected_tokens, tmp_path, name, damage
):
    damage(next(tmp_path.glob(f"downloads/**/{name}")))
    hub.requests.clear()
    check = vlm_check(run)
    assert (check["status"], hub.requests) == ("fault", [])
    assert check["detail"].startswith(f"acme/tiny is damaged: {name}")

    hub.faults["listing"] = [404]
    refused = run("generate", "hi")
    [line] = refused.errors
    assert (refused.out, check["detail"] in line, line.endswith(check["remedy"])) == ("", True, True)

    assert run(*check["remedy"].partition("gatepost ")[2].split()).status == 0
    assert vlm_check(run)["status"] == "ok"
    assert run("generate", "hi", "--max-tokens", 4, "--json").json["tokens"] == expected_tokens


@pytest.mark.parametrize("name", ["model.safetensors", "arrays.bin"])
def test_pull_alone_finds_what_a_failing_disk_changed(run, expected_tokens, tmp_path, name):
    [file] = [*tmp_path.glob(f"downloads/**/{name}"), *tmp_path.glob(f"cache/**/{name}")]
    original = file.read_bytes()
    flip_bit_silently(file)
    assert run("models", "pull", "acme/tiny").status == 0
    assert run("generate", "hi", "--max-tokens", 4, "--json").json["tokens"] == expected_tokens
    assert file.read_bytes() == original


def test_doctor_names_a_damaged_build_and_the_next_use_repairs_it(run, expected_tokens, tmp_path):
    flip_bit_silently(next(tmp_path.glob("cache/**/arrays.bin")))
    assert "what was built from acme/tiny is damaged: arrays.bin" in vlm_check(run)["detail"]
    assert run("generate", "hi", "--max-tokens", 4, "--json").json["tokens"] == expected_tokens
    assert vlm_check(run)["status"] == "ok"


def test_a_damaged_self_test_result_is_computed_again(run, expected_tokens, tmp_path):
    [result] = tmp_path.glob("cache/self-tests/*")
    result.write_bytes(b"pas\xf3ed")
    assert run("generate", "hi", "--max-tokens", 4, "--json").json["tokens"] == expected_tokens


def test_doctor_names_a_damaged_folder_of_the_owner_s(run, monkeypatch, tmp_path):
    monkeypatch.setenv("GATEPOST_MODEL", str(tmp_path / "acme/tiny"))
    truncate(tmp_path / "acme/tiny/model.safetensors")
    check = vlm_check(run)
    assert (check["status"], "model.safetensors is cut short" in check["detail"]) == ("fault", True)
    assert run("generate", "hi").errors[0].endswith(check["remedy"])


def kinds(models):
    return [problem.kind for problem in models.problems()]


def downloads(tmp_path):
    return {
        file.parts[-4].removeprefix("models--").replace("--", "/")
        for file in tmp_path.glob("downloads/**/*.safetensors")
    }


@pytest.fixture
def full_catalog(hub, monkeypatch):
    """The hub has every model of the catalog, as a tiny one, and the planner sees a large Mac."""
    hub.repos |= dict.fromkeys((entry.model for entry in CATALOG), hub.repos["acme/other"])
    monkeypatch.setattr(
        "gatepost.planning.plan.read_host", HostResources(2**37, None, 8, None, 10**12).as_mac
    )
    skip_pauses(monkeypatch)


def test_however_many_models_fail_only_one_fallback_is_downloaded(full_catalog, tmp_path):
    models = ModelRegistry(load_settings())
    for _ in range(3):
        with pytest.raises(ModelError, match="4B-4bit failed its self-test"):
            models.vlm.engine()
    assert downloads(tmp_path) == {"mlx-community/Qwen3.5-4B-4bit", DEFAULT_MODEL}
    assert kinds(models) == ["model_failed"]


@pytest.mark.parametrize(
    ("where", "faults"), [("listing", [503] * 7), ("model.safetensors", ["drop"] * 42), ("listing", [200])]
)
def test_a_temporary_network_error_changes_nothing(full_catalog, hub, passing, where, faults):
    passing.add(planned := "mlx-community/Qwen3.5-4B-4bit")
    hub.faults[where], models = list(faults), ModelRegistry(load_settings())
    with pytest.raises(DownloadFailed):
        models.vlm.engine()
    assert (kinds(models), selftest.last_error(planned)) == (["model_download_failed"], None)
    assert models.vlm.engine().model == planned
    assert kinds(models) == []
    assert all(planned in request for request in hub.requests)


def test_a_failed_download_is_no_longer_reported_once_the_model_is_pulled(full_catalog, hub, run):
    hub.faults["listing"], models = [503] * 7, ModelRegistry(load_settings())
    with pytest.raises(DownloadFailed):
        models.vlm.engine()
    assert run("models", "pull", "acme/other").status == 0
    assert kinds(models) == ["model_download_failed"]
    assert run("models", "pull", "mlx-community/Qwen3.5-4B-4bit").status == 0
    assert kinds(models) == []
    with pytest.raises(ModelError, match="self-test"):
        models.vlm.engine()
    assert kinds(models) == ["model_failed"]


def test_a_fallback_is_reported_and_still_works_with_no_network(full_catalog, hub, passing, data):
    passing |= {DEFAULT_MODEL}
    del hub.repos["mlx-community/Qwen3.5-4B-4bit"]
    for _ in ("online", "offline"):
        models = ModelRegistry(load_settings())
        assert models.vlm.engine().model == DEFAULT_MODEL
        [problem] = models.problems()
        assert (problem.kind, "no such model" in problem.detail) == ("model_stand_in", True)
        hub.close()
    save_settings(data, {"model": DEFAULT_MODEL})
    assert models.problems() == []


def test_a_failing_embedder_and_a_missing_large_model_are_reported(passing, monkeypatch):
    monkeypatch.setenv("GATEPOST_MODEL", "acme/tiny")
    monkeypatch.setenv("GATEPOST_LARGE_MODEL", "acme/absent")
    models = ModelRegistry(load_settings())
    assert models.problems() == []
    models.vlm.engine()
    with pytest.raises(ModelError):
        models.inference.submit(EmbedText("a van", priority=0))
    assert [each.summary for each in models.problems()] == [
        "The large model does not work",
        "The search model does not work",
    ]


def test_no_way_of_downloading_takes_the_space_that_footage_needs(run, hub, passing, tmp_path, monkeypatch):
    size, min_free = sum(map(len, hub.repos["acme/tiny"].values())), 2 * 10**9
    disk = SimpleNamespace(free=min_free + size + 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: disk)
    for command in [("models", "pull"), ("models", "use"), ("generate", "hi", "--model")]:
        monkeypatch.setattr("vlm_engine.hub.cache._reserve", DiskReserve())
        assert "must leave 2 GB free" in run(*command, "acme/tiny").errors[0]
    monkeypatch.setenv("GATEPOST_MODEL", "acme/tiny")
    models = ModelRegistry(load_settings())
    with pytest.raises(NoDiskSpace):
        models.vlm.engine()
    assert (kinds(models), downloads(tmp_path)) == (["model_no_disk_space"], set())
    disk.free += size
    assert (models.vlm.engine().model, kinds(models)) == ("acme/tiny", [])


def test_a_damaged_file_is_replaced_on_a_disk_that_footage_has_filled(run, tmp_path, monkeypatch):
    assert run("models", "pull", "acme/tiny").status == 0
    flip_bit_silently(next(tmp_path.glob("downloads/**/model.safetensors")))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2 * 10**9))
    assert run("models", "pull", "acme/tiny").status == 0


@pytest.mark.parametrize("index", ["stale", "not JSON"])
def test_a_repository_with_a_stale_shard_index_runs(run, hub, index):
    from safetensors.numpy import load, save

    files = hub.repos["acme/sharded"] = dict(hub.repos["acme/tiny"])
    tensors = list(load(files.pop("model.safetensors")).items())
    for number in (1, 2):
        files[f"model-0000{number}-of-00002.safetensors"] = save(dict(tensors[number - 1 :: 2]))
    stale = {
        name: f"model-0000{place % 4 + 1}-of-00004.safetensors" for place, (name, _) in enumerate(tensors)
    }
    files["model.safetensors.index.json"] = (
        json.dumps({"weight_map": stale}).encode() if index == "stale" else b"{"
    )

    def tokens(model):
        return run("generate", "hi", "--model", model, "--max-tokens", 3, "--json").json["tokens"]

    assert tokens("acme/sharded") == tokens("acme/tiny")
    hub.requests.clear()
    assert tokens("acme/sharded") and hub.requests == []


def test_the_server_learns_the_engine_s_problems_without_waiting_for_it():
    def call(method):
        calls.append(method)
        may_answer.wait()
        return ["a problem"]

    calls, may_answer = [], threading.Event()
    engine = EngineProxy(SimpleNamespace(call=call))
    assert [engine.problems() for _ in range(3)] == [[]] * 3
    wait_until(lambda: calls)
    assert calls == [EngineProcess.problems]
    may_answer.set()
    wait_until(lambda: engine.problems() == ["a problem"])
