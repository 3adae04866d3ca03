"""The CPU backend against the same checkpoint in fp32 MLX."""

import sys

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax

from metal.cpu.kernels import Kernels, supported_variants
from tests.support.tiny_configs import CONFIGS
from vlm_engine import DEFAULT_MODEL, Engine, Options, hub
from vlm_engine.backends.loader import load_model
from vlm_engine.backends.prompts import PromptEncoder
from vlm_engine.hub.models import Checkpoint
from vlm_engine.types import PromptText

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are built on Linux only")

ROUNDING = 0.02  # Eight bits cost these tiny models up to 0.007; one swapped matrix costs far more.


def run_to_end(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def compare(name, variant, question, images, steps, bits=None):
    """The KL divergence from fp32 at each step of the CPU path's answer, and whether fp32 agrees with it."""
    model = load_model(Checkpoint(name, hub.fetch(name)), Kernels(variant), Options(weight_bits=bits))
    backend, prompt = model.backend, model.prompt_encoder.encode(PromptText(question), images)
    assert backend.name == variant
    cache = backend.new_cache()
    logits, batch = [run_to_end(backend.prefill(cache, prompt, prompt.ids.size))], backend.batch([cache])
    for _ in range(steps - 1):
        logits += list(batch.advance([[int(logits[-1].argmax())]]))
    tokens = np.argmax(logits, axis=-1).tolist()
    ours, theirs = (
        log_softmax(logits, axis=-1),
        log_softmax(fp32_logits(name, question, images, tokens), axis=-1),
    )
    return (np.exp(theirs) * (theirs - ours)).sum(axis=-1), theirs.argmax(axis=-1) == tokens


def fp32_logits(name, question, images, tokens):
    network, processor = mlx_vlm.load(str(hub.fetch(name)))
    network.set_dtype(mx.float32)
    prompt = PromptEncoder(processor, network.config).encode(PromptText(question), images)
    asked = network.get_input_embeddings(prompt.ids, prompt.pixels, **prompt.extras).inputs_embeds
    answered = network.get_input_embeddings(mx.array([tokens[:-1]])).inputs_embeds
    logits = network.language_model(None, mx.concatenate([asked, answered], axis=1)).logits
    return np.array(logits[0, -len(tokens) :])


@pytest.mark.parametrize("count", [0, 1, 2])
def test_tracks_fp32(checkpoint, images, variant, count):
    divergence, _ = compare(checkpoint("smolvlm"), variant, "Who is there?", images[:count], 8)
    assert divergence.max() < ROUNDING


@pytest.mark.parametrize(
    "options", [{"bits": 4}, {"bits": 8, "dtype": mx.float16}, {"dtype": mx.bfloat16}], ids=str
)
def test_reads_checkpoints_of_any_width(checkpoint, images, variant, options):
    divergence, _ = compare(checkpoint("smolvlm", **options), variant, "Who is there?", images, 4)
    assert divergence.max() < ROUNDING


def test_a_prompt_of_several_chunks_tracks_fp32(checkpoint, variant):
    divergence, _ = compare(checkpoint("smolvlm"), variant, "Who is there? " * 45, [], 3)
    assert divergence.max() < ROUNDING


def test_the_setting_picks_the_variant(checkpoint, monkeypatch, variant):
    folder = checkpoint("smolvlm")
    monkeypatch.setenv("GATEPOST_KERNELS", variant)
    assert Engine(folder).backend == variant


def test_four_bits_are_smaller_and_less_accurate(checkpoint, images, variant):
    folder = checkpoint("smolvlm")
    eight, four = (compare(folder, variant, "Who is there?", images, 8, bits)[0].mean() for bits in (8, 4))
    assert eight < four < 1
    small, large = sorted(file.stat().st_size for file in converted_files())
    assert small < 0.65 * large


def test_reuse_changes_no_answer(checkpoint, images, monkeypatch, variant):
    monkeypatch.setenv("GATEPOST_KERNELS", variant)
    folder, system = checkpoint("smolvlm"), "You watch a gate. " * 3
    questions = ["Who is there?", "Why?", "Is it raining on the long backend to the house? " * 7]
    engine, uncached = Engine(folder), Engine(folder, Options(prefix_cache_bytes=0))
    for image in images:
        alone = [uncached.generate(each, [image], 8, system=system) for each in questions]
        together = engine.generate_each(questions, [image], 8, system=system)
        again = [engine.generate(each, [image], 8, system=system) for each in questions]
        assert [a.tokens for a in alone] == [a.tokens for a in together] == [a.tokens for a in again]
        assert alone[-1].cached_tokens == 0
    assert len(system) < together[0].cached_tokens < again[0].cached_tokens


@pytest.mark.real_models
def test_the_default_model_keeps_its_quality_on_a_photograph():
    from skimage import data

    photograph = Image.fromarray(data.stereo_motorcycle()[0])
    divergence, agrees = compare(
        DEFAULT_MODEL, supported_variants()[-1], "Describe this in detail.", [photograph], 64
    )
    print(f"mean KL {divergence.mean():.4f}, worst {divergence.max():.4f}, same token {agrees.mean():.0%}")
    assert divergence.mean() < 0.005
    assert agrees.mean() >= 0.9


def converted_files():
    return list(hub.cache_folder().rglob("arrays.bin"))


def test_weights_are_converted_once_and_again_when_the_checkpoint_changes(checkpoint):
    folder = checkpoint("smolvlm")
    first = Engine(folder).generate("Hello", max_tokens=6).tokens
    [file] = converted_files()
    written = file.stat().st_mtime_ns
    assert Engine(folder).generate("Hello", max_tokens=6).tokens == first
    assert file.stat().st_mtime_ns == written
    assert Engine(checkpoint("smolvlm", seed=1)).generate("Hello", max_tokens=6).tokens != first
    assert len(converted_files()) == 1


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {}, "no CPU kernels for the llama architecture"),
        ("smolvlm", {"bits": 6}, "6-bit affine"),
        (
            "smolvlm",
            {"vision_config": {**CONFIGS["smolvlm"]["vision_config"], "intermediate_size": 80}},
            "80 inputs",
        ),
        (
            "smolvlm",
            {"vision_config": {**CONFIGS["smolvlm"]["vision_config"], "num_attention_heads": 8}},
            "heads of 8",
        ),
    ],
)
def test_other_models_run_and_say_why_they_are_slow(checkpoint, caplog, family, options, reason):
    engine = Engine(checkpoint(family, **options))
    assert engine.generate("Hello", max_tokens=2).tokens
    assert engine.backend == "mlx"
    assert "is on the slow path" in caplog.text
    assert reason in caplog.text


def test_an_unwritable_cache_means_the_slow_path(checkpoint, caplog):
    engine = Engine(checkpoint("smolvlm"))
    hub.cache_folder().write_text("a file where the folder should be")
    assert engine.generate("Hello", max_tokens=2).tokens
    assert "slow path, plain MLX on the CPU: Cannot build" in caplog.text
