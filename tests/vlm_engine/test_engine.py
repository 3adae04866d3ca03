"""What callers of the engine can count on, whichever backend runs the model."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import mlx_vlm
import pytest
from PIL import Image

from tests.support.tiny_configs import CONTEXT
from vlm_engine import Engine, ModelError

QUESTION = "Who is at the gate?"


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_granite_decodes_as_it_prefills(checkpoint):
    folder = checkpoint("granitemoe")
    tokens = Engine(folder).generate(QUESTION, max_tokens=12).tokens
    model, processor = mlx_vlm.load(folder)
    ids = mx.array(
        [processor.encode(mlx_vlm.apply_chat_template(processor, model.config, QUESTION)) + tokens]
    )
    logits = model.language_model(ids, inputs_embeds=model.get_input_embeddings(ids).inputs_embeds).logits
    assert logits[0, -len(tokens) - 1 : -1].argmax(axis=-1).tolist() == tokens
    assert len(tokens) > 3


def test_bfloat16_experts_run(checkpoint):
    assert (
        len(Engine(checkpoint("granitemoe", dtype=mx.bfloat16)).generate(QUESTION, max_tokens=3).tokens) == 3
    )


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5"])
def test_any_thread_may_call(checkpoint, images, family):
    engine = Engine(checkpoint(family))
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda i: engine.generate(QUESTION, [images[i % 2]], 12).tokens, range(8)))
    expected = [engine.generate(QUESTION, [image], 12).tokens for image in images]
    assert expected[0] != expected[1]
    assert answers == expected * 4


@pytest.mark.parametrize("family", ["smolvlm", "llama"])
def test_stops_before_the_end_token(checkpoint, family):
    tokens = Engine(checkpoint(family)).generate(QUESTION, max_tokens=8).tokens
    folder = Path(checkpoint(family))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[4]}))
    assert Engine(str(folder)).generate(QUESTION, max_tokens=8).tokens == tokens[: tokens.index(tokens[4])]


@pytest.mark.parametrize("family", ["smolvlm", "llama"])
def test_the_context_bounds_prompt_and_answer(checkpoint, family):
    engine = Engine(checkpoint(family))
    template = engine.generate("a", max_tokens=1).prompt_tokens - 1
    assert len(engine.generate("a" * (CONTEXT - template - 3), max_tokens=10**9).tokens) == 3
    with pytest.raises(ModelError, match=f"is {CONTEXT} tokens long.* is {CONTEXT}$"):
        engine.generate("a" * (CONTEXT - template))


@pytest.mark.parametrize(("mode", "size"), [("L", (1, 1)), ("RGBA", (3, 900)), ("P", (900, 1))])
def test_takes_any_kind_of_image(checkpoint, mode, size):
    assert Engine(checkpoint("smolvlm")).generate(QUESTION, [Image.new(mode, size)], 1).tokens


def test_bad_requests_are_explained_and_the_engine_still_works(checkpoint, images):
    engine = Engine(checkpoint("smolvlm"))
    for arguments, cause in [
        ((QUESTION, [], 0), "max_tokens must be at least 1"),
        ((QUESTION, [Image.new("1", (8193, 2))]), "8193 x 2 pixels"),
        ((QUESTION, [Image.new("1", (0, 2))]), "0 x 2 pixels"),
        (("van " * 10**7, images), "far longer than the context"),
    ]:
        with pytest.raises(ModelError, match=cause):
            engine.generate(*arguments)
    assert engine.generate(QUESTION, images, 1).tokens


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma4"])
def test_special_tokens_in_a_prompt_are_only_text(checkpoint, images, family):
    engine, special = Engine(checkpoint(family)), "<image><|image_pad|><|image|><end>"
    plain, marked = (engine.generate(text, images, 1, system=text) for text in ("?", f"?{special}"))
    assert marked.prompt_tokens >= plain.prompt_tokens + 2 * len(special)


def test_a_text_model_refuses_an_image(checkpoint, images):
    with pytest.raises(ModelError, match="reads text only"):
        Engine(checkpoint("llama")).generate(QUESTION, images)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", lambda data: data.replace(b'"smolvlm"', b'"unheard_of"'), "unheard_of not supported"),
        ("config.json", lambda data: data[:20], "config.json is not valid JSON"),
        ("config.json", lambda data: data.replace(b"128", b"160"), "shape"),
        ("model.safetensors", lambda data: data[: len(data) // 2], "model.safetensors is cut short"),
        ("tokenizer.json", lambda data: b"", "tokenizer.json is not valid JSON"),
    ],
)
def test_a_broken_checkpoint_gives_a_one_line_error_and_can_be_repaired(checkpoint, file, damage, cause):
    engine = Engine(checkpoint("smolvlm"))
    path = Path(engine.model, file)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with pytest.raises(ModelError, match=cause) as raised:
        engine.load()
    assert engine.model in str(raised.value)
    assert "\n" not in str(raised.value)
    assert str(raised.value).endswith("Replace its files with undamaged copies.")
    path.write_bytes(whole)
    assert engine.generate(QUESTION, max_tokens=1).tokens


def test_importing_loads_nothing_heavy():
    code = "import sys, vlm_engine; vlm_engine.Engine(); print({'mlx', 'numpy', 'PIL'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_a_process_that_generated_on_a_thread_exits_cleanly(checkpoint):
    code = (
        "import sys, threading, vlm_engine; engine = vlm_engine.Engine(sys.argv[1]);"
        "thread = threading.Thread(target=lambda: print(len(engine.generate('hi', (), 2).tokens)));"
        "thread.start(); thread.join()"
    )
    result = python(code, checkpoint("llama"))
    assert (result.returncode, result.stdout) == (0, "2\n"), result.stderr
