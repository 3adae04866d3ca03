"""`gatepost plan`, on imagined machines and with no network."""

import os
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from gatepost.planning.budget import OTHER_MODELS_DOWNLOAD
from gatepost.planning.plan import PlanInputs, make_plan, make_plan_with_large
from vlm_engine import DEFAULT_MODEL, DoesNotFit, NoDiskSpace
from vlm_engine.hub.models import ModelDiskUsage
from vlm_engine.planning.catalog import CATALOG, find_entry
from vlm_engine.planning.host import HostResources
from vlm_engine.planning.planner import MAX_FRAME_S, Constraints

GB = 10**9
MINI_PC = HostResources(16 * GB, None, 4, "avx2", 500 * GB)
MAC_SIZES_GIB = (8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)


@pytest.fixture(autouse=True)
def _mini_pc(monkeypatch):
    monkeypatch.setattr("gatepost.planning.plan.read_host", lambda: MINI_PC)
    monkeypatch.setattr("vlm_engine.hub.is_cached", lambda _: False)
    monkeypatch.setattr("gatepost.planning.plan.disk_usage", lambda _: ModelDiskUsage(0, 0))


@pytest.fixture(autouse=True)
def downloaded(monkeypatch):
    models = set()
    monkeypatch.setattr("vlm_engine.hub.is_downloaded", models.__contains__)
    return models


def mac(gib, working_set=None, **more):
    host = replace(MINI_PC, memory_bytes=gib * 2**30, **more).as_mac()
    return PlanInputs(replace(host, gpu_bytes=working_set or host.gpu_bytes), 2)


def names(plans):
    return [model_plan.entry.name for model_plan in plans]


@pytest.mark.parametrize(
    ("memory", "budget_mb", "on_a_mac"),
    [
        ("6GB", 3000, "SmolVLM2-500M"),
        ("8GB", 5000, "Qwen3.5-2B"),
        ("16GB", 12_000, "Qwen3.5-4B"),
        ("32GB", 24_000, "Qwen3.5-4B"),
        ("64GB", 48_000, "Qwen3.5-4B"),
    ],
)
def test_each_size_gets_a_model_that_fits_and_keeps_up(run, memory, budget_mb, on_a_mac):
    on_mac, linux = (
        run("plan", "--memory", memory, "--platform", each, "--json").json for each in ("mac", "linux")
    )
    assert on_a_mac in on_mac["model"]
    assert linux["model"] == DEFAULT_MODEL
    for plan in (on_mac, linux):
        assert plan["peak_mb"] <= plan["budget_mb"] == budget_mb
        assert sum(plan["parts_mb"].values()) == pytest.approx(plan["peak_mb"], abs=6)
        assert plan["frame_s"] <= MAX_FRAME_S
        assert plan["stream_experts"] is False


def test_compression_gives_a_small_host_the_whole_context(run):
    packed, plain = (run("plan", "--memory", "6GB", *kv, "--json").json for kv in ((), ("--kv", "off")))
    assert (packed["kv"], packed["context_tokens"]) == ("auto", 8192)
    assert (plain["kv"], plain["context_tokens"]) == ("off", 4096)
    assert packed["parts_mb"]["prefix_cache"] > packed["parts_mb"]["kv"]  # So a whole log is read only once.


def test_auto_stays_off_where_it_would_save_little_and_says_why(run, monkeypatch):
    hybrid = ("plan", "--memory", "32GB", "--platform", "mac", "--model", "Qwen3.6-35B")
    assert run(*hybrid, "--json").json["kv"] == "off"
    assert "Few of this model's layers" in " ".join(run(*hybrid).out.split())
    monkeypatch.setenv("GATEPOST_KV", " K8v4")
    assert run(*hybrid, "--json").json["kv"] == "k8v4"
    monkeypatch.setenv("GATEPOST_KV", "4")
    assert "GATEPOST_KV: kv must be" in run(*hybrid).errors[0]


def test_it_shows_its_figures_and_its_reasons(run, monkeypatch):
    monkeypatch.setenv("GATEPOST_MEMORY", "32GB")
    shown = run("plan").out
    assert all(
        words in shown for words in ("engine: weights", "24,000 MB", "Qwen3.5-9B-4bit: a frame would take")
    )


@pytest.mark.slow
def test_more_memory_never_means_a_worse_model_or_a_broken_budget():
    order, places = [entry.model for entry in CATALOG], []
    for memory_gb in range(6, 200):
        inputs = PlanInputs(MINI_PC.as_mac(), 2).with_memory(memory_gb * GB)
        plan = make_plan(inputs, None, Constraints())
        limits = plan.main.options.mlx_limits
        assert plan.peak_bytes <= inputs.budget.usable
        assert (
            limits.cache < limits.wired <= limits.memory <= min(inputs.host.gpu_bytes, inputs.budget.engine)
        )
        places.append(order.index(plan.main.entry.model))
    assert all(later <= earlier for earlier, later in pairwise(places))


def test_more_cameras_shrink_the_context_then_the_weights_then_the_model():
    steps = []
    with pytest.raises(DoesNotFit, match=r"No model fits in 6 GB .* it would fit in 7 GB"):
        for cameras in range(2, 100):
            model_plan = make_plan(PlanInputs(MINI_PC, cameras).with_memory(6 * GB), None, Constraints()).main
            steps.append(
                (model_plan.entry.name[9:13], model_plan.config.bits, model_plan.config.context_tokens)
            )
    assert steps[0] == ("500M", 8, 8192)
    kinds = [step[:2] for step in steps]
    narrowed = kinds.index(("500M", 4))
    assert steps[narrowed - 1][2] < 8192
    assert narrowed < kinds.index(("256M", 4))


def test_a_full_disk_rules_out_a_download():
    plan = make_plan(PlanInputs(replace(MINI_PC, free_disk_bytes=4 * GB).as_mac(), 2), None, Constraints())
    assert plan.main.entry.name == "Qwen3.5-4B-4bit"
    assert "of disk" in plan.rejected[find_entry("Qwen3.5-9B-4bit").model]


def test_half_a_download_counts_towards_the_space_that_it_needs(monkeypatch):
    stored = {find_entry("Qwen3.5-4B").model: 2 * GB}
    monkeypatch.setattr(
        "gatepost.planning.plan.disk_usage", lambda model: ModelDiskUsage(stored.get(model, 0), 0)
    )
    plan = make_plan(PlanInputs(replace(MINI_PC, free_disk_bytes=2 * GB).as_mac(), 2), None, Constraints())
    assert plan.main.entry.model in stored


def test_a_machine_too_slow_for_any_model_gets_the_quickest():
    plan = make_plan(PlanInputs(replace(MINI_PC, threads=1, kernels="portable"), 2), None, Constraints())
    assert "256M" in plan.main.entry.model
    assert plan.main.frame_s > MAX_FRAME_S


@pytest.mark.parametrize(
    "command", [("plan", "--model"), ("generate", "hi", "--model"), ("models", "use"), ("models", "pull")]
)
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
def test_a_mixture_of_experts_that_is_too_large_for_a_mac_is_streamed(run, memory, model, flag):
    plan = run("plan", "--memory", memory, "--platform", "mac", flag, model, "--json").json
    streamed = plan["large"] or plan
    assert model in streamed["model"]
    assert streamed["stream_experts"] is True
    assert find_entry(model).download_bytes / 10**6 > plan["budget_mb"] >= plan["peak_mb"]
    assert streamed["expert_cache_mb"] > 0.05 * find_entry(model).download_bytes / 10**6
    assert sum(plan["parts_mb"].values()) == pytest.approx(plan["peak_mb"], abs=6)
    assert plan["stream_experts"] is (flag == "--model")


@pytest.mark.slow
def test_two_models_share_the_budget_and_the_gpu_s_limit():
    for memory_gb in range(12, 130):
        inputs = PlanInputs(MINI_PC.as_mac(), 2).with_memory(memory_gb * GB)
        plan = make_plan_with_large(inputs, None, Constraints(), find_entry("Qwen3.6-35B-A3B"))
        limits = plan.large.options.mlx_limits
        assert plan.peak_bytes <= inputs.budget.usable
        assert plan.main.frame_s <= MAX_FRAME_S
        assert limits == plan.main.options.mlx_limits
        assert (
            plan.main.footprint.in_mlx + plan.large.footprint.in_mlx <= limits.memory <= inputs.host.gpu_bytes
        )


def test_no_fallback_outgrows_what_the_large_model_leaves():
    inputs, own = PlanInputs(MINI_PC.as_mac(), 2), replace(find_entry("SmolVLM2-500M"), model="acme/own")
    plan = make_plan_with_large(inputs, own, Constraints(), find_entry("Qwen3.6-35B-A3B"))
    assert plan.fallbacks
    assert all(replace(plan, main=each).peak_bytes <= inputs.budget.usable for each in plan.fallbacks)


def test_an_owner_can_size_the_expert_cache(run):
    plan = run("plan", "--model", "granite", "--expert-cache-mb", 200, "--json").json
    resident = run("plan", "--model", "granite", "--json").json
    assert (plan["expert_cache_mb"], resident["expert_cache_mb"]) == (200, None)
    assert plan["peak_mb"] < resident["peak_mb"] - 800
    assert "one layer's" in run("plan", "--model", "granite", "--expert-cache-mb", 1).errors[0]
    assert "it has no experts" in run("plan", "--expert-cache-mb", 200).errors[0]


def test_a_large_model_that_cannot_fit_beside_the_main_one_is_refused(run):
    [error] = run("plan", "--memory", "6GB", "--large-model", "Qwen3.5-122B").errors
    assert "does not fit in 6 GB" in error


@pytest.mark.parametrize(("gib", "logged_mb"), [(16, 11453.25), (36, 28991.03)])
def test_the_working_set_is_what_real_macs_report(gib, logged_mb):
    assert mac(gib).host.gpu_bytes / 10**6 == pytest.approx(logged_mb, abs=0.01)
    assert mac(8).with_memory(gib * GB).host.gpu_bytes == mac(gib).host.gpu_bytes


@pytest.mark.parametrize("share", [None, 0.74, 0.84])  # Later versions of macOS grant more.
def test_a_real_mac_downloads_little_and_keeps_a_fifth_of_its_working_set_free(share):
    for gib in MAC_SIZES_GIB:
        inputs = mac(gib, share and int(share * gib * 2**30))
        plan = make_plan(inputs, None, Constraints())
        assert plan.main.entry.name == ("Qwen3.5-2B-4bit" if gib == 8 else "Qwen3.5-4B-4bit")
        assert plan.main.entry.download_bytes + OTHER_MODELS_DOWNLOAD <= 6 * GB
        assert names(plan.fallbacks) == ["SmolVLM2-500M-Video-Instruct"]
        for model_plan in (plan.main, *plan.fallbacks, *plan.offered):
            limits = model_plan.options.mlx_limits
            assert limits.wired <= limits.memory <= 0.8 * inputs.host.gpu_bytes


def test_larger_models_are_offered_with_their_sizes(run):
    command = ("plan", "--memory", "96GiB", "--platform", "mac")
    offered = {each["model"]: each["download_mb"] for each in run(*command, "--json").json["offered"]}
    assert offered[find_entry("Qwen3.6-35B").model] == pytest.approx(20_400, abs=100)
    assert "gatepost models use Qwen3.6-35B-A3B-4bit  # 20.4 GB" in run(*command).out
    assert run(*command, "--model", "Qwen3.6-35B", "--json").json["offered"] == []


def test_the_list_offers_only_what_is_better_than_the_model_in_use(run, monkeypatch):
    monkeypatch.setattr("gatepost.planning.plan.read_host", lambda: mac(32).host)

    def offered():
        return [each["model"] for each in run("models", "list", "--json").json["models"] if each["offered"]]

    assert offered() == [find_entry("gemma-4").model, find_entry("Qwen3.5-9B").model]
    monkeypatch.setenv("GATEPOST_MODEL", "gemma-4")
    assert offered() == []


@pytest.mark.parametrize(
    ("gib", "in_use"),
    [(8, "Qwen3.5-4B"), (16, "Qwen3.5-9B"), (24, "gemma-4"), (32, "Qwen3.6-35B"), (96, "Qwen3.5-122B")],
)
def test_the_model_that_an_earlier_version_chose_stays_and_leaves_a_fifth_free(downloaded, gib, in_use):
    downloaded.add(find_entry(in_use).model)
    inputs = mac(gib, free_disk_bytes=GB, disk_reserve_bytes=2 * GB)
    plan = make_plan(inputs, None, Constraints())
    assert plan.main.entry.model == find_entry(in_use).model
    assert plan.main.options.mlx_limits.memory <= 0.8 * inputs.host.gpu_bytes


def test_a_model_in_use_that_cannot_leave_a_fifth_free_stays_and_takes_the_least(downloaded):
    downloaded.add(find_entry("Qwen3.5-9B").model)
    plan = make_plan(mac(16, working_set=7 * GB), None, Constraints())
    assert (plan.main.entry.name, plan.main.config.context_tokens) == ("Qwen3.5-9B-4bit", 2048)
    assert 0.8 * 7 * GB < plan.main.options.mlx_limits.memory < 7 * GB


def test_the_large_model_does_not_become_the_main_one_by_being_downloaded(downloaded):
    downloaded.add((large := find_entry("Qwen3.6-35B")).model)
    assert make_plan_with_large(mac(128), None, Constraints(), large).main.entry.name == "Qwen3.5-4B-4bit"


def test_fallbacks_are_those_on_the_disk_and_at_most_one_small_download(downloaded):
    chosen, small, smallest = (
        find_entry("Qwen3.5-122B"),
        find_entry("SmolVLM2-500M"),
        find_entry("SmolVLM2-256M"),
    )
    assert names(make_plan(mac(128), chosen, Constraints()).fallbacks) == [small.name]
    downloaded.add(find_entry("Qwen3.5-9B").model)
    assert names(make_plan(mac(128), chosen, Constraints()).fallbacks) == ["Qwen3.5-9B-4bit", small.name]
    downloaded.add(smallest.model)
    assert names(make_plan(mac(128), chosen, Constraints()).fallbacks) == ["Qwen3.5-9B-4bit", smallest.name]


def test_the_planned_download_leaves_min_free_and_more(run, monkeypatch):
    def planned(free_gb):
        monkeypatch.setattr(
            "gatepost.planning.plan.read_host", lambda: mac(64, free_disk_bytes=free_gb * GB).host
        )
        return run("plan", "--json")

    monkeypatch.setattr("gatepost.planning.plan.downloads_folder", lambda: Path(os.environ["GATEPOST_DATA"]))
    assert find_entry("Qwen3.6-35B").model not in [each["model"] for each in planned(21).json["offered"]]
    assert planned(21).json["model"] == find_entry("Qwen3.5-4B").model
    assert planned(7).json["model"] == find_entry("Qwen3.5-2B").model
    monkeypatch.setenv("GATEPOST_MIN_FREE", "20GB")
    assert "No model can be downloaded" in planned(21).errors[0]
    with pytest.raises(NoDiskSpace):
        make_plan(mac(64, free_disk_bytes=3 * GB, disk_reserve_bytes=2 * GB), None, Constraints())


def test_the_table_in_the_docs_is_what_the_planner_gives():
    def described(model_plan):
        name = model_plan.entry.name.removesuffix("-4bit").removesuffix("-Video-Instruct")
        return f"{name} ({model_plan.entry.download_bytes / GB:.1f} GB)"

    rows = []
    for gib in MAC_SIZES_GIB[:10]:
        plan = make_plan(mac(gib), None, Constraints())
        linux = make_plan(PlanInputs(replace(MINI_PC, memory_bytes=gib * 2**30), 2), None, Constraints())
        share = plan.main.footprint.in_mlx / plan.inputs.host.gpu_bytes
        cells = (
            f"{gib} GB",
            described(plan.main),
            f"{share:.0%}",
            described(plan.offered[0]),
            described(linux.main),
        )
        rows.append(f"| {' | '.join(cells)} |")
    table = "---|\n" + "\n".join(rows) + "\n\n"
    assert table in (Path(__file__).parents[3] / "docs/reference/models.md").read_text(), table
