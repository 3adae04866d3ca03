"""Streamed experts, through the engine, on every backend."""

import errno
import json
import os
import threading
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from tests.support.tiny_configs import varied
from vlm_engine import Engine, ModelError, Options, Trace, WeightsLost, hub, scheduler
from vlm_engine.moe import cache, reader
from vlm_engine.planning import catalog
from vlm_engine.types import PromptText

MIXTURES = ["granitemoe", "qwen3_5_moe", "gemma4"]
PROMPT = "Who came to the gate, and when did they leave? " * 3
EVERYTHING = 10**9


@pytest.fixture(params=["auto", "off"], ids=["kernels", "mlx"])
def kernels(request, checkpoint, monkeypatch):
    monkeypatch.setenv("GATEPOST_KERNELS", request.param)
    return request.param


def logits(engine, images=(), steps=6):
    """Returns the logits after the prompt, and after each of some fixed tokens."""
    model = engine._get_runner().model

    def work():
        prompt = model.prompt_encoder.encode(
            PromptText(PROMPT), images if model.prompt_encoder.takes_images else ()
        )
        kv_cache = model.new_cache()
        first = yield from model.backend.prefill(kv_cache, prompt, prompt.ids.size)
        batch = model.backend.batch([kv_cache])
        return np.stack([first, *(batch.advance([[token]])[0] for token in range(40, 40 + steps))])

    return scheduler.submit(work(), 0).result()


def layer_bytes(folder, **options):
    engine = Engine(folder, Options(expert_cache_bytes=EVERYTHING, **options))
    layout = engine._get_runner().model.experts.reader.layout
    return layout.count * layout.expert_bytes


def rewrite(folder, change, shards=1):
    file = Path(folder, "model.safetensors")
    tensors = mx.load(str(file))
    mx.eval(tensors)
    file.unlink()
    items = [pair for name, array in tensors.items() for pair in change(name, array, tensors)]
    for index in range(shards):
        mx.save_safetensors(
            f"{folder}/model-{index}.safetensors", dict(items[index::shards]), {"format": "mlx"}
        )


@pytest.mark.parametrize("form", [{}, {"bits": 4, "dtype": mx.bfloat16}], ids=["floats", "4-bit"])
@pytest.mark.parametrize("family", MIXTURES)
def test_streamed_logits_are_the_resident_ones(checkpoint, images, monkeypatch, kernels, family, form):
    monkeypatch.setattr(cache, "MIN_PRECISION", 0)  # So that wrong predictions are followed too.
    folder = checkpoint(family, **form)
    expected, minimum = logits(Engine(folder), images), layer_bytes(folder)
    for size in (minimum, minimum * 3 // 2, EVERYTHING):
        engine = Engine(folder, Options(expert_cache_bytes=size))
        assert logits(engine, images) == pytest.approx(expected, abs=0 if kernels == "auto" else 1e-4)
        assert 0 < engine.status.expert_cache_bytes <= size
        assert engine.status.experts.prefetched or size == minimum
    if form:
        assert not list(hub.cache_folder().rglob("experts.bin"))


@pytest.mark.parametrize("family", [*MIXTURES, "qwen3_5", "llama"])
def test_the_kernels_compute_what_mlx_vlm_does(checkpoint, images, monkeypatch, variant, family):
    folder = checkpoint(family, bits=8)
    monkeypatch.setenv("GATEPOST_KERNELS", variant)
    engine = Engine(folder)
    got = logits(engine, images)
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    expected = logits(Engine(folder), images)
    assert engine.backend == (variant if family == "granitemoe" else f"mlx+{variant}")
    assert np.median(np.abs(got - expected).max(axis=1)) < 0.1 * expected.std()


@pytest.mark.parametrize("family", MIXTURES)
def test_a_gpu_s_conversion_is_the_same_streamed_or_not(
    checkpoint, images, monkeypatch, half_precision_as_on_gpu, family
):
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    folder = checkpoint(family, dtype=mx.bfloat16)
    options = Options(weight_bits=8, expert_cache_bytes=layer_bytes(folder, weight_bits=8))
    expected = logits(Engine(folder, Options(weight_bits=8)), images)
    assert logits(Engine(folder, options), images) == pytest.approx(expected, abs=1e-4)


def one_tensor_per_expert(name, array, _):
    at, found, rest = name.partition(".switch_glu.")
    return [(f"{at}.{index}.{rest}", each) for index, each in enumerate(array)] if found else [(name, array)]


def fused(name, array, tensors):
    if ".switch_glu.gate_proj" in name:
        both = mx.concatenate([array, tensors[name.replace("gate_proj", "up_proj")]], axis=1)
        return [(name.replace("switch_glu.gate_proj", "gate_up_proj").removesuffix(".weight"), both)]
    return [] if ".switch_glu.up_proj" in name else [(name.replace("switch_glu.", ""), array)]


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("change", [one_tensor_per_expert, fused])
def test_experts_are_found_however_shards_hold_them(checkpoint, kernels, change, bits):
    folder = checkpoint("gemma4", bits=bits)
    expected = logits(Engine(folder))
    rewrite(folder, change, shards=3)
    assert logits(Engine(folder, Options(expert_cache_bytes=EVERYTHING))) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", MIXTURES)
def test_it_works_with_a_compressed_cache_and_in_batches(checkpoint, images, kernels, family):
    folder, images = checkpoint(family), [] if family == "granitemoe" else images[:1]
    resident, streamed = (
        Engine(folder, Options(kv="k4v4", expert_cache_bytes=size)) for size in (None, layer_bytes(folder))
    )
    expected, got = (
        e.generate_each(["Who?", "Why not?"], images, 5, system=PROMPT) for e in (resident, streamed)
    )
    assert [each.tokens for each in got] == [each.tokens for each in expected]
    assert (expected[0].experts, streamed.status.kv) == (None, "k4v4")


def test_the_counters_match_what_was_read(checkpoint, kernels, monkeypatch):
    monkeypatch.setattr(cache, "MIN_PRECISION", 0)
    folder, reads, read = checkpoint("granitemoe", bits=4, num_hidden_layers=4), [], reader.ExpertReader.read
    engine, trace = Engine(folder, Options(expert_cache_bytes=2 * (minimum := layer_bytes(folder)))), Trace()
    monkeypatch.setattr(reader.ExpertReader, "read", lambda *given: reads.append(given[1:3]) or read(*given))
    result = engine.generate(PROMPT, (), 12, trace=trace)
    use, total = result.experts, engine.status.experts
    assert use.hits + use.prefetched + use.misses == use.tokens * 4 * 2
    assert 0 < use.hit_rate < 1 and use.bytes_per_token == use.read_bytes / use.tokens
    assert result.prompt_experts.tokens == result.prompt_tokens
    assert total.read_bytes == use.read_bytes + result.prompt_experts.read_bytes
    engine._get_runner().model.experts._threads.shutdown()
    assert total.read_bytes == len(reads) * minimum // 4
    spans = [each for each in json.loads(trace.to_json())["traceEvents"] if each["ph"] == "X"]
    tracks = {name: {each["tid"] for each in spans if each["name"] == name} for name in ("read", "compute")}
    assert sum(each["name"] in ("read", "prefetch") for each in spans) == len(reads)
    assert tracks["compute"] and tracks["read"] and not tracks["compute"] & tracks["read"]


@pytest.mark.slow
def test_a_long_chunk_s_working_memory_does_not_grow_with_the_layers(checkpoint, kernels):
    peaks = []
    for layers in (2, 20):
        text = {"num_hidden_layers": layers, "full_attention_interval": layers, "linear_num_value_heads": 8}
        folder = checkpoint("qwen3_5_moe", **varied("qwen3_5_moe", text=text))
        engine = Engine(folder, Options(prefix_cache_bytes=0, expert_cache_bytes=EVERYTHING))
        engine.load()
        before, _ = mx.get_active_memory(), mx.reset_peak_memory()
        engine.generate(PROMPT * 4, (), 1)
        peaks.append(mx.get_peak_memory() - before)
        engine.unload()
    assert peaks[1] < 1.4 * peaks[0]


def test_files_outside_the_checkpoint_s_index_are_ignored(checkpoint, kernels):
    file = Path(checkpoint("granitemoe", bits=4, seed=1), "model.safetensors")
    file.rename(file.with_name("old.safetensors"))
    folder = Path(checkpoint("granitemoe", bits=4))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": file.name}}))
    (folder / "._model.safetensors").write_bytes(b"what macOS leaves")
    got = Engine(str(folder), Options(expert_cache_bytes=EVERYTHING)).generate(PROMPT, (), 5)
    (folder / "old.safetensors").unlink()
    assert got.tokens == Engine(str(folder)).generate(PROMPT, (), 5).tokens
    assert got.experts.tokens == len(got.tokens) - 1


def truncate(file, _):
    os.truncate(file, file.stat().st_size // 2)


def unplug(file, _):
    file.unlink()


def overwrite(file, _):
    file.write_bytes(file.read_bytes()[::-1])


def read_short(_, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: preadv(*given) // 8)


@pytest.mark.parametrize("damage", [truncate, unplug, overwrite, read_short])
def test_a_failing_disk_fails_only_the_request(checkpoint, kernels, monkeypatch, damage):
    folder = checkpoint("granitemoe", bits=4)
    engine = Engine(folder, Options(expert_cache_bytes=layer_bytes(folder)))
    expected, file = engine.generate(PROMPT, (), 5).tokens, Path(folder, "model.safetensors")
    whole = file.read_bytes()
    with monkeypatch.context() as patch:
        damage(file, patch)
        with pytest.raises(WeightsLost, match=r"Cannot read experts from .*model\.safetensors: "):
            engine.generate("Something else", (), 5)
        with pytest.raises(ModelError):
            engine.generate("And again", (), 5)
    file.write_bytes(whole)
    assert engine.generate(PROMPT, (), 5).tokens == expected


def test_a_lost_conversion_is_made_again(checkpoint):
    folder = checkpoint("granitemoe")
    engine = Engine(folder, Options(expert_cache_bytes=layer_bytes(folder)))
    expected = engine.generate(PROMPT, (), 5).tokens
    for file in hub.cache_folder().rglob("*.bin"):
        os.truncate(file, 100)
    with pytest.raises(WeightsLost):
        engine.generate("Something else", (), 5)
    assert engine.generate(PROMPT, (), 5).tokens == expected


def test_a_file_system_that_refuses_direct_reads_is_named(checkpoint, monkeypatch, caplog):
    folder, real_open = checkpoint("granitemoe", bits=4), os.open

    def refusing(path, flags, *rest, **more):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest, **more)

    monkeypatch.setattr(os, "open", refusing)
    engine = Engine(folder, Options(expert_cache_bytes=EVERYTHING))
    assert engine.generate(PROMPT, (), 5).tokens == Engine(folder).generate(PROMPT, (), 5).tokens
    assert engine.status.bypasses_page_cache is False
    assert "refuses direct reads" in caplog.text


def test_an_alert_is_answered_between_the_layers_of_a_streamed_prompt(checkpoint, kernels, monkeypatch):
    small, folder = Engine(checkpoint("llama")), checkpoint("granitemoe", bits=4)
    large, alerts, answered_by = Engine(folder, Options(expert_cache_bytes=layer_bytes(folder))), [], {}
    expected, read = (
        [each.generate(PROMPT, (), 3).tokens for each in (small, large)],
        reader.ExpertReader.read,
    )
    large.drop_caches()
    first = threading.Lock()

    def recording(self, layer, expert, targets):
        if first.acquire(blocking=False):
            alerts.append(small.stream(PROMPT, (), 3, priority=1))
        answered_by.setdefault(layer, bool(alerts) and alerts[0].wait(0))
        read(self, layer, expert, targets)

    monkeypatch.setattr(reader.ExpertReader, "read", recording)
    monkeypatch.setattr(cache, "MIN_PRECISION", 2)
    tokens = large.generate(PROMPT, (), 3, priority=9).tokens
    assert [alerts[0].result().tokens, tokens] == expected
    assert answered_by == {0: False, 1: True}


@pytest.mark.parametrize(
    ("family", "size", "cause"),
    [("llama", EVERYTHING, "it has no experts"), ("granitemoe", 1000, "one layer's")],
)
def test_what_cannot_stream_says_why(checkpoint, kernels, family, size, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(checkpoint(family), Options(expert_cache_bytes=size)).load()


@pytest.mark.real_models
def test_the_real_granite_says_the_same_at_every_cache_size():
    model, question = (
        catalog.find_entry("granite").model,
        "What is the capital of France, and why is it famous?",
    )
    resident = Engine(model, Options(weight_bits=4))
    expected = resident.generate(question, (), 24)
    resident.unload()
    assert "Paris" in expected.text
    minimum = layer_bytes(model, weight_bits=4)
    for layers in (1, 2, 6, 24):
        engine = Engine(model, Options(weight_bits=4, expert_cache_bytes=layers * minimum))
        assert engine.generate(question, (), 24).tokens == expected.tokens
        engine.unload()
