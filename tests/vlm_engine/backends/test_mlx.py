"""The MLX backend gives the same results as plain mlx-vlm for each family, whatever it reuses."""

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from scipy.special import softmax

from tests.support.tiny_models import make_checkpoint
from vlm_engine import Engine, ModelError, Options, config, scheduler
from vlm_engine.backends.mlx import backend
from vlm_engine.generation.request import prompt_request

pytestmark = pytest.mark.usefixtures("looks_ahead_as_on_gpu")

VISION_FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_vl", "gemma4", "smolvlm"]
SYSTEM = "You watch a gate, and say little."
QUESTIONS = ["Who is at the gate?", "Is it raining on the path to the house?", "Who?"]
TOKENS = 10


class PlainMlxVlm:
    """mlx-vlm, with none of our code."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.model, self.processor = mlx_vlm.load(self.folder)
        if hasattr(self.processor, "image_processor"):
            self.processor.image_processor.do_image_splitting = False

    def steps(self, question, images, system, max_tokens):
        turns = [{"role": "user", "content": question}]
        if system:
            turns.insert(0, {"role": "system", "content": system})
        prompt = mlx_vlm.apply_chat_template(self.processor, self.model.config, turns, num_images=len(images))
        return list(
            mlx_vlm.stream_generate(
                self.model, self.processor, prompt, images, max_tokens=max_tokens, temperature=0
            )
        )

    def tokens(self, question, images=(), system=None):
        last = self.steps(question, list(images), system, TOKENS)[-1]
        return last.token_ids[: -1 if last.finish_reason == "stop" else None]

    def probability_of_yes(self, question, images):
        logprobs = np.array(self.steps(f"{question}\nGive a very brief answer.", images, None, 1)[0].logprobs)
        return softmax(logprobs[self.processor.tokenizer.convert_tokens_to_ids(list("yYnN"))])[:2].sum()


@pytest.fixture(autouse=True)
def _mlx_path(monkeypatch, tmp_path):
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module", params=VISION_FAMILIES)
def plain(request, tmp_path_factory):
    return PlainMlxVlm(make_checkpoint(tmp_path_factory.mktemp(request.param), request.param))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_gives_the_same_tokens(plain, images, count):
    engine = Engine(plain.folder)
    engine.generate("An earlier request must leave no trace.", images[1:], 2)
    result = engine.generate(QUESTIONS[0], images[:count], TOKENS)
    assert engine.backend == "mlx"
    assert result.tokens == plain.tokens(QUESTIONS[0], images[:count])
    assert len(set(result.tokens)) > 3
    assert min(result.prefill_tps, result.decode_tps, result.total_s, result.kv_bytes) > 0


def test_small_chunks_change_nothing(plain, images, monkeypatch):
    monkeypatch.setattr(backend, "CHUNK_TOKENS", 7)
    result = Engine(plain.folder).generate(QUESTIONS[1], images, TOKENS, system=SYSTEM)
    assert result.tokens == plain.tokens(QUESTIONS[1], images, SYSTEM)


def test_a_system_prompt_and_an_image_are_prefilled_once(plain, images):
    engine = Engine(plain.folder)
    asked = [(QUESTIONS[0], images[:1]), (QUESTIONS[0], images[1:]), (QUESTIONS[1], images[:1])]
    first, new_frame, new_question = results = [
        engine.generate(*each, TOKENS, system=SYSTEM) for each in asked
    ]
    assert [result.tokens for result in results] == [plain.tokens(*each, SYSTEM) for each in asked]
    assert first.tokens != new_frame.tokens
    assert first.cached_tokens == 0
    assert len(SYSTEM) < new_frame.cached_tokens < new_question.cached_tokens


def test_a_system_prompt_is_prefilled_once_without_images_too(plain):
    engine = Engine(plain.folder)
    *_, last = results = [engine.generate(each, (), TOKENS, system=SYSTEM) for each in QUESTIONS[:2]]
    assert [result.tokens for result in results] == [plain.tokens(each, (), SYSTEM) for each in QUESTIONS[:2]]
    assert last.cached_tokens > len(SYSTEM)


def test_prompts_with_a_shared_prefix_give_the_same_tokens(plain, images):
    results = Engine(plain.folder).generate_each(QUESTIONS, images[:1], TOKENS)
    assert [result.tokens for result in results] == [plain.tokens(each, images[:1]) for each in QUESTIONS]


def test_choices_are_the_model_s_own_probabilities(plain, images):
    probabilities = [choice.probabilities["yes"] for choice in Engine(plain.folder).choose(QUESTIONS, images)]
    assert probabilities == pytest.approx(
        [plain.probability_of_yes(each, images) for each in QUESTIONS], abs=1e-3
    )
    assert max(probabilities) - min(probabilities) > 0.003


def interleaved(engine, images):
    """Generates two answers that alternate step by step.

    They have different priorities, so share no batch.
    """
    runner = engine._get_runner()
    runs = [runner.generate([prompt_request(QUESTIONS[n], None, TOKENS)], images[: n + 1], n) for n in (0, 1)]

    def work():
        results = {}
        while len(results) < len(runs):
            for run in (each for each in runs if each not in results):
                try:
                    next(run)
                except StopIteration as end:
                    results[run] = end.value[0].tokens
        return [results[run] for run in runs]

    return scheduler.call(work, 0)


def test_interleaved_requests_do_not_affect_each_other(plain, images):
    expected = [plain.tokens(QUESTIONS[n], images[: n + 1]) for n in (0, 1)]
    assert interleaved(Engine(plain.folder), images) == expected


def test_an_unlisted_architecture_does_everything_but_reuse(plain, images, monkeypatch, caplog):
    monkeypatch.setattr(config, "FAMILIES", {})
    engine = Engine(plain.folder)
    assert interleaved(engine, images) == [plain.tokens(QUESTIONS[n], images[: n + 1]) for n in (0, 1)]
    [choice] = engine.choose(QUESTIONS[:1], images)
    assert choice.probabilities["yes"] == pytest.approx(
        plain.probability_of_yes(QUESTIONS[0], images), abs=1e-3
    )
    schema = {"type": "array", "items": {"enum": ["van", "cat", "dog"]}, "minItems": 3, "maxItems": 3}
    result = engine.generate(QUESTIONS[0], images, 40, schema=schema)
    assert result.cached_tokens == 0
    assert "without the prefix cache" in caplog.text
    monkeypatch.undo()
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    assert result.tokens == Engine(plain.folder).generate(QUESTIONS[0], images, 40, schema=schema).tokens


def test_a_text_model_gives_the_same_tokens(tmp_path):
    plain = PlainMlxVlm(make_checkpoint(tmp_path, "llama"))
    results = Engine(plain.folder).generate_each(QUESTIONS, (), TOKENS, system=SYSTEM)
    assert [result.tokens for result in results] == [plain.tokens(each, (), SYSTEM) for each in QUESTIONS]


@pytest.mark.parametrize("drafter", ["qwen3_5_mtp", "qwen3_dflash"])
def test_a_draft_model_changes_no_token(tmp_path, images, monkeypatch, drafter):
    plain = PlainMlxVlm(make_checkpoint(tmp_path / "model", "qwen3_5"))
    engine = Engine(plain.folder, Options(draft_model=str(make_checkpoint(tmp_path / "draft", drafter))))
    assert interleaved(engine, images) == [plain.tokens(QUESTIONS[n], images[: n + 1]) for n in (0, 1)]
    assert engine.generate(QUESTIONS[0], (), TOKENS).tokens == plain.tokens(QUESTIONS[0])
    assert engine._get_runner().model.drafter.network.accept_lens


def test_a_draft_model_for_another_model_is_refused(tmp_path):
    draft = make_checkpoint(tmp_path / "draft", "llama")
    engine = Engine(str(make_checkpoint(tmp_path / "model", "qwen3_5")), Options(draft_model=str(draft)))
    with pytest.raises(ModelError, match="cannot draft for"):
        engine.load()


def test_half_precision_and_quantized_weights_work_as_on_a_gpu(plain, images, half_precision_as_on_gpu):
    engine = Engine(plain.folder, Options(weight_bits=8))
    alone = [engine.choose([each], images[:1])[0].probabilities["yes"] for each in QUESTIONS[::2]]
    together = [choice.probabilities["yes"] for choice in engine.choose(QUESTIONS[::2], images[:1])]
    assert together == pytest.approx(alone, abs=0.05)
    assert engine.generate(QUESTIONS[0], images[:1], 2).tokens


def test_a_gpu_s_weights_are_quantized_once(tmp_path, images, quantizes_as_on_gpu):
    plain = PlainMlxVlm(make_checkpoint(tmp_path / "model", "smolvlm"))
    probabilities, stamps = [], []
    for _ in range(2):
        [choice] = Engine(plain.folder, Options(weight_bits=8)).choose(QUESTIONS[:1], images)
        [file] = (tmp_path / "cache").rglob("weights.safetensors")
        probabilities.append(choice.probabilities["yes"])
        stamps.append(file.stat().st_mtime_ns)
    assert (
        probabilities[0]
        == probabilities[1]
        == pytest.approx(plain.probability_of_yes(QUESTIONS[0], images), abs=0.05)
    )
    assert stamps[0] == stamps[1]
    assert mx.load(str(file))["language_model.layers.0.mlp.up_proj.weight"].dtype == mx.uint32
