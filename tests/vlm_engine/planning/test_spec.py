"""The planner's estimates, against what mlx-vlm really builds."""

import json
from pathlib import Path

import mlx.core as mx
import pytest

from vlm_engine import DEFAULT_MODEL, Engine, ModelError, Options, hub
from vlm_engine.config import KvBits
from vlm_engine.planning import catalog
from vlm_engine.planning.spec import UnknownModelSpec, read_spec, spec_from_config

FAMILIES = ["llama", "granitemoe", "smolvlm", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "gemma4"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_gives_the_size_of_the_weights_and_of_the_cache(checkpoint, monkeypatch, family):
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    folder = Path(checkpoint(family))
    counted = sum(array.size for array in mx.load(str(folder / "model.safetensors")).values())
    shape = spec_from_config(json.loads((folder / "config.json").read_text()))
    assert read_spec(folder).parameters == counted
    assert shape.parameters == pytest.approx(counted, rel=0.25)  # Norms and patch embeddings loom large here.
    result = Engine(str(folder)).generate("a" * 480, max_tokens=1)
    assert shape.context_bytes(result.prompt_tokens, 4) == pytest.approx(result.kv_bytes, rel=0.1)


@pytest.mark.parametrize(("family", "kernels"), [("smolvlm", "auto"), ("qwen3_5", "off"), ("gemma4", "off")])
def test_a_compressed_cache_stays_within_what_is_planned(checkpoint, monkeypatch, family, kernels):
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    folder = checkpoint(family)
    engine = Engine(folder, Options(kv="k4v3"))
    result = engine.generate("a" * 580, max_tokens=1)
    number_bytes = 4 if engine.backend == "mlx" else 2
    planned = read_spec(Path(folder)).context_bytes(result.prompt_tokens, number_bytes, KvBits(4, 3))
    assert 0.65 * planned < result.kv_bytes <= planned


def test_wider_codes_than_planned_shorten_the_context(checkpoint, monkeypatch, caplog):
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    folder = checkpoint("llama")
    room = read_spec(Path(folder)).context_bytes(700, 4, KvBits(4, 4))
    assert Engine(folder, Options(kv="k4v4", context_bytes=room)).generate("a" * 600, max_tokens=1).tokens
    assert "has room for" not in caplog.text
    with pytest.raises(ModelError, match="leaves no room"):
        Engine(folder, Options(kv="k8v8", context_bytes=room)).generate("a" * 600, max_tokens=1)
    assert "has room for" in caplog.text


def test_quantized_weights_count_as_the_numbers_that_they_stand_for(checkpoint):
    plain = read_spec(Path(checkpoint("smolvlm")))
    narrow = read_spec(Path(checkpoint("smolvlm", bits=4)))
    assert (narrow.parameters, narrow.stored_bits) == (plain.parameters, 4)


@pytest.mark.real_models
def test_the_catalog_knows_the_default_model():
    listed, real = catalog.find_entry(DEFAULT_MODEL).spec, read_spec(hub.fetch(DEFAULT_MODEL))
    assert listed.parameters == pytest.approx(real.parameters, rel=0.01)
    assert (listed.attention, listed.file_bytes) == (real.attention, real.file_bytes)


@pytest.mark.parametrize("config", ["[]", "{}", '{"hidden_size": "wide"}', '{"text_config": 3}', "{"])
def test_a_config_that_describes_no_transformer_is_named(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(UnknownModelSpec, match="Cannot read the shape"):
        read_spec(tmp_path)
