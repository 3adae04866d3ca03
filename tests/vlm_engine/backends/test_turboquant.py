"""A quantized KV cache, through the engine, on both backends."""

from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from metal.gpu import dispatch
from tests.support.metal_emulation.emulator import OnCpu
from vlm_engine import Engine, ModelError, Options, config, diagnose
from vlm_engine.backends import calibration
from vlm_engine.backends.mlx import backend

SYSTEM = "\n".join(calibration.synthetic_log(8))
QUESTIONS = ["Who came?", "Did the van stop on the drive, or did it pass?"]


def log_odds(engine, images, questions=QUESTIONS):
    """Log odds and coverage, which move with any change in the logits."""
    choices = engine.choose(questions, images, system=SYSTEM)
    return np.log([[c.probabilities["yes"] / c.probabilities["no"], c.coverage] for c in choices])


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("smolvlm", "auto"),
        *((each, "off") for each in ("smolvlm", "qwen3_5", "qwen3_vl", "gemma4", "granitemoe")),
    ],
)
def test_eight_bits_change_little_however_a_prompt_is_prefilled(
    checkpoint, images, monkeypatch, family, kernels
):
    folder, images = checkpoint(family), [] if family == "granitemoe" else images[:1]
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    monkeypatch.setattr(backend, "CHUNK_TOKENS", 100)
    plain, wide, narrow = (Engine(folder, Options(kv=kv)) for kv in ("off", "k8v8", "k2v2"))
    expected, together = log_odds(plain, images), log_odds(wide, images)
    from_the_cache = np.concatenate([log_odds(wide, images, [each]) for each in QUESTIONS])
    worst = max(np.abs(each - expected).max() for each in (together, from_the_cache))
    assert worst < 0.1
    assert np.abs(log_odds(narrow, images) - expected).max() > 3 * worst
    assert narrow.status.prefix_cache_bytes < 0.6 * plain.status.prefix_cache_bytes
    assert [len(answer.tokens) for answer in wide.generate_each(QUESTIONS, images, 1, system=SYSTEM)] == [
        1,
        1,
    ]


def test_a_mac_s_kernels_decode_as_plain_mlx_does(checkpoint, program, tmp_path, monkeypatch):
    folder, used = checkpoint("llama"), []

    def answer():
        dispatch.launcher_for.cache_clear()
        return Engine(folder, Options(kv="k4v3")).generate(SYSTEM[:100], (), 6).tokens

    expected, emulated = answer(), partial(OnCpu, compiler=program("g++"), folder=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(
            mx.fast, "metal_kernel", lambda **kernel: used.append(kernel["name"]) or emulated(**kernel)
        )
        patch.setattr(dispatch, "has_metal", lambda: True)
        got = answer()
        assert dispatch.launcher_for(dispatch.KVCodec(16, 4, 3), 3, mx.float32)
    dispatch.launcher_for.cache_clear()
    assert got == expected
    assert "turboquant_attend" in used


def test_diagnose_reports_kernels_that_do_not_run(monkeypatch):
    def broken(**_):
        raise RuntimeError("Unable to build metal library from source")

    monkeypatch.setattr(dispatch, "has_metal", lambda: True)
    monkeypatch.setattr(mx.fast, "metal_kernel", broken)
    assert (diagnose()[-1].ok, "Unable to build" in diagnose()[-1].detail) == (False, True)


@pytest.mark.parametrize(("family", "kernels"), [("smolvlm", "auto"), ("qwen3_5", "off"), ("gemma4", "off")])
def test_auto_takes_the_smallest_setting_within_the_bound_and_measures_once(
    checkpoint, monkeypatch, caplog, family, kernels
):
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    chosen = []
    for seed, bound in enumerate((100, -1)):
        monkeypatch.setattr(calibration, "MAX_DIVERGENCE", bound)
        engine = Engine(checkpoint(family, seed=seed), Options(kv="auto"))
        engine.load()
        chosen.append(engine.status.kv)
    assert (chosen[0][:5], chosen[1]) == ("k3v3+", "k8v8")
    Engine(engine.model, engine.options).load()
    assert caplog.text.count("This happens once") == 2


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("weak_layer", [0, 1])
def test_auto_widens_the_layer_that_matters(checkpoint, monkeypatch, kernels, weak_layer):
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    file = Path(checkpoint("smolvlm"), "model.safetensors")
    weights = mx.load(str(file))
    mx.eval(weights)
    weights[f"language_model.layers.{weak_layer}.self_attn.o_proj.weight"] *= 0.01
    mx.save_safetensors(str(file), weights, {"format": "mlx"})
    monkeypatch.setattr(calibration, "MAX_DIVERGENCE", 100)
    engine = Engine(str(file.parent), Options(kv="auto"))
    assert engine.generate(SYSTEM, (), 1).tokens
    assert engine.status.kv == f"k3v3+{1 - weak_layer}"


def test_auto_needs_neither_a_cache_folder_nor_a_long_context(checkpoint, monkeypatch, tmp_path):
    folder = checkpoint("llama")
    (tmp_path / "file").touch()
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "file" / "cache"))
    for context in (40, None):
        assert Engine(folder, Options(kv="auto", context_tokens=context)).generate("Hi", (), 1).tokens


def test_a_layer_that_the_model_lacks_is_named(checkpoint):
    with pytest.raises(ModelError, match="layers are 0 to 1"):
        Engine(checkpoint("smolvlm"), Options(kv="k3v3+0,2")).load()


def test_an_unlisted_architecture_says_that_it_is_not_compressed(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(config, "FAMILIES", {})
    engine = Engine(checkpoint("llama"), Options(kv="k4v4"))
    assert engine.generate("Hello", (), 1).tokens
    assert (engine.status.kv, "stays uncompressed" in caplog.text) == ("off", True)


@pytest.mark.parametrize("setting", ["k5v4", "4", "k4", "", "k4v4+"])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ModelError, match="kv must be"):
        Options(kv=setting)
