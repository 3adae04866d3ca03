"""Whole models whose files, or whose builds in the cache, are damaged."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from tests.support.file_damage import delete, flip_bit, flip_bit_silently, truncate
from vlm_engine import Engine, ModelError, Options, hub

ADVICE = "Replace its files with undamaged copies."


def generate(folder, **options):
    return Engine(folder, Options(**options)).generate("Hello", max_tokens=4).tokens


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("smolvlm", "arrays.bin", {}),
        ("smolvlm", "index.json", {}),
        ("smolvlm", "setting.json", {"kv": "auto"}),
        ("granitemoe", "experts.bin", {"expert_cache_bytes": 10**8}),
        ("llama", "weights.safetensors", {"weight_bits": 8}),
    ],
)
def test_a_damaged_build_is_made_again(checkpoint, quantizes_as_on_gpu, caplog, family, name, options):
    folder = checkpoint(family)
    expected = generate(folder, **options)
    [file] = hub.cache_folder().rglob(name)
    whole = file.read_bytes()
    for damage in (truncate, flip_bit, flip_bit_silently, delete):
        caplog.clear()
        damage(file)
        assert generate(folder, **options) == expected
        assert file.read_bytes() == whole
        assert f"because it is damaged: {name}" in caplog.text


@pytest.mark.parametrize("kernels", ["auto", "off"])
def test_weights_that_are_not_numbers_give_an_error_and_no_text(checkpoint, monkeypatch, kernels):
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    file = Path(checkpoint("smolvlm"), "model.safetensors")
    weights = mx.load(str(file))
    mx.eval(weights)
    weights["language_model.layers.0.post_attention_layernorm.weight"][3] = float("nan")
    mx.save_safetensors(str(file), weights, {"format": "mlx"})
    with pytest.raises(ModelError, match=f"not a number.*{ADVICE}"):
        generate(str(file.parent))


def test_a_bit_flipped_in_a_header_is_refused_or_changes_nothing(checkpoint):
    """An owner's folder has no checksums, so only an inconsistent header can show the damage."""
    folder, refusals = checkpoint("llama"), []
    expected, file = generate(folder), Path(folder, "model.safetensors")
    whole = file.read_bytes()
    header_bits = 8 * (8 + int.from_bytes(whole[:8], "little"))
    for bit in [*range(0, 64, 5), *np.random.default_rng(0).integers(64, header_bits, 40)]:
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        file.write_bytes(damaged)
        try:
            assert generate(folder) == expected
        except ModelError as error:
            refusals.append(str(error))
    assert len(refusals) > 40
    assert all(each.endswith(ADVICE) for each in refusals)
