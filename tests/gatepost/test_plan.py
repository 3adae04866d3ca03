"""`gatepost plan`, on imagined machines and with no network."""

from dataclasses import replace
from itertools import pairwise

import pytest

from gatepost.sizing.plan import Site, make_plan, make_plan_for_two
from vlm_engine import DEFAULT_MODEL, DoesNotFit
from vlm_engine.hub.holdings import Holding
from vlm_engine.planning.catalogue import CATALOGUE, find
from vlm_engine.planning.fitting import MOST_FRAME_S, Wishes
from vlm_engine.planning.host import Host

GB = 10**9
MINI_PC = Host(16 * GB, None, 4, "avx2", 500 * GB)


@pytest.fixture(autouse=True)
def _mini_pc(monkeypatch):
    monkeypatch.setattr("gatepost.sizing.plan.read_host", lambda: MINI_PC)
    monkeypatch.setattr("vlm_engine.hub.is_cached", lambda _: False)


@pytest.mark.parametrize(
    ("memory", "budget_mb", "on_a_mac"),
    [
        ("6GB", 3000, "SmolVLM2-500M"),
        ("8GB", 5000, "Qwen3.5-2B"),
        ("16GB", 12_000, "Qwen3.5-9B"),
        ("32GB", 24_000, "Qwen3.6-35B"),
        ("64GB", 48_000, "Qwen3.6-35B"),
    ],
)
def test_each_size_gets_a_model_that_fits_and_keeps_up(run, memory, budget_mb, on_a_mac):
    mac, linux = (
        run("plan", "--memory", memory, "--platform", each, "--json").json for each in ("mac", "linux")
    )
    assert on_a_mac in mac["model"]
    assert linux["model"] == DEFAULT_MODEL
    for plan in (mac, linux):
        assert plan["peak_mb"] <= plan["budget_mb"] == budget_mb
        assert sum(plan["parts_mb"].values()) == pytest.approx(plan["peak_mb"], abs=6)
        assert plan["frame_s"] <= MOST_FRAME_S
        assert plan["stream_experts"] is False


def test_compression_gives_a_small_host_the_whole_context(run):
    packed, plain = (run("plan", "--memory", "6GB", *kv, "--json").json for kv in ((), ("--kv", "off")))
    assert (packed["kv"], packed["context_tokens"]) == ("auto", 8192)
    assert (plain["kv"], plain["context_tokens"]) == ("off", 4096)
    assert packed["parts_mb"]["prefix_cache"] > packed["parts_mb"]["kv"]  # So a whole log is read only once.


def test_auto_stays_off_where_it_would_save_little_and_says_why(run, monkeypatch):
    hybrid = ("plan", "--memory", "32GB", "--platform", "mac")
    assert run(*hybrid, "--json").json["kv"] == "off"
    assert "Few of this model's layers" in " ".join(run(*hybrid).out.split())
    monkeypatch.setenv("GATEPOST_KV", " K8v4")
    assert run(*hybrid, "--json").json["kv"] == "k8v4"
    monkeypatch.setenv("GATEPOST_KV", "4")
    assert "GATEPOST_KV: kv must be" in run(*hybrid).errors[0]


def test_it_shows_its_sums_and_its_reasons(run, monkeypatch):
    monkeypatch.setenv("GATEPOST_MEMORY", "32GB")
    shown = run("plan").out
    assert all(
        words in shown for words in ("engine: weights", "24,000 MB", "Qwen3.5-9B-4bit: a frame would take")
    )


def test_more_memory_never_means_a_worse_model_or_a_broken_budget():
    order, places = [entry.model for entry in CATALOGUE], []
    for memory_gb in range(6, 200):
        site = Site(MINI_PC.as_mac(), 2).with_memory(memory_gb * GB)
        plan = make_plan(site, None, Wishes())
        limits = plan.fit.options.mlx_limits
        assert plan.peak_bytes <= site.budget.usable
        assert limits.cache < limits.wired <= limits.memory <= min(site.host.gpu_bytes, site.budget.engine)
        places.append(order.index(plan.fit.entry.model))
    assert all(later <= earlier for earlier, later in pairwise(places))


def test_cameras_squeeze_the_context_then_the_weights_then_the_model():
    steps = []
    with pytest.raises(DoesNotFit, match=r"No model fits in 6 GB .* it would fit in 7 GB"):
        for cameras in range(2, 100):
            fit = make_plan(Site(MINI_PC, cameras).with_memory(6 * GB), None, Wishes()).fit
            steps.append((fit.entry.name[9:13], fit.setup.bits, fit.setup.context_tokens))
    assert steps[0] == ("500M", 8, 8192)
    kinds = [step[:2] for step in steps]
    narrowed = kinds.index(("500M", 4))
    assert steps[narrowed - 1][2] < 8192
    assert narrowed < kinds.index(("256M", 4))


def test_a_full_disk_rules_out_a_download():
    plan = make_plan(Site(replace(MINI_PC, free_disk_bytes=4 * GB).as_mac(), 2), None, Wishes())
    assert plan.fit.entry.name == "Qwen3.5-4B-4bit"
    assert "of disk" in plan.passed_over[find("Qwen3.5-9B-4bit").model]


def test_half_a_download_counts_towards_its_room(monkeypatch):
    held = {find("Qwen3.5-9B").model: 3 * GB}
    monkeypatch.setattr("gatepost.sizing.plan.holding", lambda model: Holding(held.get(model, 0), 0))
    plan = make_plan(Site(replace(MINI_PC, free_disk_bytes=4 * GB).as_mac(), 2), None, Wishes())
    assert plan.fit.entry.model in held


def test_a_machine_too_slow_for_any_model_gets_the_quickest():
    plan = make_plan(Site(replace(MINI_PC, threads=1, kernels="portable"), 2), None, Wishes())
    assert "256M" in plan.fit.entry.model
    assert plan.fit.frame_s > MOST_FRAME_S


@pytest.mark.parametrize("command", [("plan", "--model"), ("generate", "hi", "--model"), ("models", "use")])
def test_what_cannot_fit_is_refused_before_any_download_with_what_would(run, monkeypatch, command):
    monkeypatch.setenv("GATEPOST_MEMORY", "8GB")
    monkeypatch.setattr("vlm_engine.hub.fetch", None)
    done = run(*command, "qwen3.5-9b-4bit")
    [error] = done.errors
    assert done.status == 2
    assert "does not fit in 8 GB" in error
    assert f"GB, and {DEFAULT_MODEL} would fit here" in error
    enough = error.partition("It would fit in ")[2].split()[0]
    assert run("plan", "--model", "qwen3.5-9b-4bit", "--memory", f"{int(enough) + 2}GB").status == 0


@pytest.mark.parametrize(("memory", "model"), [("16GB", "Qwen3.6-35B-A3B"), ("64GB", "Qwen3.5-122B-A10B")])
@pytest.mark.parametrize("flag", ["--model", "--large-model"])
def test_a_mixture_that_is_too_large_for_a_mac_is_streamed(run, memory, model, flag):
    plan = run("plan", "--memory", memory, "--platform", "mac", flag, model, "--json").json
    streamed = plan["large"] or plan
    assert model in streamed["model"]
    assert streamed["stream_experts"] is True
    assert find(model).download_bytes / 10**6 > plan["budget_mb"] >= plan["peak_mb"]
    assert streamed["expert_cache_mb"] > 0.05 * find(model).download_bytes / 10**6
    assert sum(plan["parts_mb"].values()) == pytest.approx(plan["peak_mb"], abs=6)
    assert plan["stream_experts"] is (flag == "--model")


def test_two_models_share_the_budget_and_the_gpu_s_limit():
    for memory_gb in range(12, 130):
        site = Site(MINI_PC.as_mac(), 2).with_memory(memory_gb * GB)
        plan = make_plan_for_two(site, None, Wishes(), find("Qwen3.6-35B-A3B"))
        limits = plan.large.options.mlx_limits
        assert plan.peak_bytes <= site.budget.usable
        assert plan.fit.frame_s <= MOST_FRAME_S
        assert limits == plan.fit.options.mlx_limits
        assert plan.fit.footprint.in_mlx + plan.large.footprint.in_mlx <= limits.memory <= site.host.gpu_bytes


def test_no_stand_in_outgrows_what_the_large_model_leaves():
    site, own = Site(MINI_PC.as_mac(), 2), replace(find("SmolVLM2-500M"), model="acme/own")
    plan = make_plan_for_two(site, own, Wishes(), find("Qwen3.6-35B-A3B"))
    assert plan.fallbacks
    assert all(replace(plan, fit=each).peak_bytes <= site.budget.usable for each in plan.fallbacks)


def test_an_owner_can_size_the_expert_cache(run):
    plan = run("plan", "--model", "granite", "--expert-cache-mb", 200, "--json").json
    resident = run("plan", "--model", "granite", "--json").json
    assert (plan["expert_cache_mb"], resident["expert_cache_mb"]) == (200, None)
    assert plan["peak_mb"] < resident["peak_mb"] - 800
    assert "one layer's" in run("plan", "--model", "granite", "--expert-cache-mb", 1).errors[0]
    assert "it has no experts" in run("plan", "--expert-cache-mb", 200).errors[0]


def test_a_large_model_that_cannot_fit_beside_the_usual_one_is_refused(run):
    [error] = run("plan", "--memory", "6GB", "--large-model", "Qwen3.5-122B").errors
    assert "does not fit in 6 GB" in error
