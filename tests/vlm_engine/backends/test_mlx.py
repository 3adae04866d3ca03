"""The contract of the MLX path: for each family, whatever is reused, it says what plain mlx-vlm says."""

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from scipy.special import softmax

from tests.support.tiny_models import make_checkpoint
from vlm_engine import Engine, ModelError, Options, config, scheduler
from vlm_engine.backends.mlx import backend, network

SEEING = ["qwen3_5", "qwen3_5_moe", "qwen3_vl", "gemma4", "smolvlm"]
SYSTEM = "You watch a gate, and say little."
QUESTIONS = ["Who is at the gate?", "Is it raining on the path to the house?", "Who?"]
TOKENS = 10


class Plain:
    """mlx-vlm, with none of our code."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.model, self.processor = mlx_vlm.load(self.folder)
        if hasattr(self.processor, "image_processor"):
            self.processor.image_processor.do_image_splitting = False

    def steps(self, question, images, system, max_tokens):
        turns = [{"role": "system", "content": system}] * bool(system) + [
            {"role": "user", "content": question}
        ]
        prompt = mlx_vlm.apply_chat_template(self.processor, self.model.config, turns, num_images=len(images))
        return list(
            mlx_vlm.stream_generate(
                self.model, self.processor, prompt, images, max_tokens=max_tokens, temperature=0
            )
        )

    def tokens(self, question, images=(), system=None):
        last = self.steps(question, list(images), system, TOKENS)[-1]
        return last.token_ids[: -1 if last.finish_reason == "stop" else None]

    def belief_in_yes(self, question, images):
        logprobs = np.array(self.steps(f"{question}\nGive a very brief answer.", images, None, 1)[0].logprobs)
        return softmax(logprobs[self.processor.tokenizer.convert_tokens_to_ids(list("yYnN"))])[:2].sum()


@pytest.fixture(autouse=True)
def _mlx_path(monkeypatch, tmp_path):
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module", params=SEEING)
def plain(request, tmp_path_factory):
    return Plain(make_checkpoint(tmp_path_factory.mktemp(request.param), request.param))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_says_the_same(plain, pictures, count):
    engine = Engine(plain.folder)
    engine.generate("An earlier request must leave no trace.", pictures[1:], 2)
    result = engine.generate(QUESTIONS[0], pictures[:count], TOKENS)
    assert engine.backend == "mlx"
    assert result.tokens == plain.tokens(QUESTIONS[0], pictures[:count])
    assert len(set(result.tokens)) > 3
    assert min(result.prefill_tps, result.decode_tps, result.total_s, result.kv_bytes) > 0


def test_small_chunks_change_nothing(plain, pictures, monkeypatch):
    monkeypatch.setattr(backend, "CHUNK_TOKENS", 7)
    result = Engine(plain.folder).generate(QUESTIONS[1], pictures, TOKENS, system=SYSTEM)
    assert result.tokens == plain.tokens(QUESTIONS[1], pictures, SYSTEM)


def test_a_system_prompt_is_read_once_and_so_is_a_picture(plain, pictures):
    engine = Engine(plain.folder)
    asked = [(QUESTIONS[0], pictures[:1]), (QUESTIONS[0], pictures[1:]), (QUESTIONS[1], pictures[:1])]
    first, new_frame, new_question = results = [
        engine.generate(*each, TOKENS, system=SYSTEM) for each in asked
    ]
    assert [result.tokens for result in results] == [plain.tokens(*each, SYSTEM) for each in asked]
    assert first.tokens != new_frame.tokens
    assert first.cached_tokens == 0
    assert len(SYSTEM) < new_frame.cached_tokens < new_question.cached_tokens


def test_a_system_prompt_is_read_once_before_text_too(plain):
    engine = Engine(plain.folder)
    *_, last = results = [engine.generate(each, (), TOKENS, system=SYSTEM) for each in QUESTIONS[:2]]
    assert [result.tokens for result in results] == [plain.tokens(each, (), SYSTEM) for each in QUESTIONS[:2]]
    assert last.cached_tokens > len(SYSTEM)


def test_branches_say_what_each_would_alone(plain, pictures):
    results = Engine(plain.folder).generate_each(QUESTIONS, pictures[:1], TOKENS)
    assert [result.tokens for result in results] == [plain.tokens(each, pictures[:1]) for each in QUESTIONS]


def test_choices_are_the_model_s_own_odds(plain, pictures):
    beliefs = [choice.probabilities["yes"] for choice in Engine(plain.folder).choose(QUESTIONS, pictures)]
    assert beliefs == pytest.approx([plain.belief_in_yes(each, pictures) for each in QUESTIONS], abs=1e-3)
    assert max(beliefs) - min(beliefs) > 0.003


def interleaved(engine, pictures):
    """Two answers, each of which takes a step whenever the other has."""
    answerer = engine._get_runner()
    runs = [answerer.generate(QUESTIONS[n], None, pictures[: n + 1], TOKENS, None, None) for n in (0, 1)]

    def work():
        results = {}
        while len(results) < len(runs):
            for run in (each for each in runs if each not in results):
                try:
                    next(run)
                except StopIteration as end:
                    results[run] = end.value.tokens
        return [results[run] for run in runs]

    return scheduler.call(work, 0)


def test_requests_that_take_turns_do_not_mix(plain, pictures):
    expected = [plain.tokens(QUESTIONS[n], pictures[: n + 1]) for n in (0, 1)]
    assert interleaved(Engine(plain.folder), pictures) == expected


def test_an_unlisted_architecture_does_everything_but_reuse(plain, pictures, monkeypatch, caplog):
    monkeypatch.setattr(config, "FAMILIES", {})
    engine = Engine(plain.folder)
    assert interleaved(engine, pictures) == [plain.tokens(QUESTIONS[n], pictures[: n + 1]) for n in (0, 1)]
    [choice] = engine.choose(QUESTIONS[:1], pictures)
    assert choice.probabilities["yes"] == pytest.approx(plain.belief_in_yes(QUESTIONS[0], pictures), abs=1e-3)
    schema = {"type": "array", "items": {"enum": ["van", "cat", "dog"]}, "minItems": 3, "maxItems": 3}
    written = engine.generate(QUESTIONS[0], pictures, 40, schema=schema)
    assert written.cached_tokens == 0
    assert "reads every prompt afresh" in caplog.text
    monkeypatch.undo()
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    assert written.tokens == Engine(plain.folder).generate(QUESTIONS[0], pictures, 40, schema=schema).tokens


def test_a_text_model_says_the_same(tmp_path):
    plain = Plain(make_checkpoint(tmp_path, "llama"))
    results = Engine(plain.folder).generate_each(QUESTIONS, (), TOKENS, system=SYSTEM)
    assert [result.tokens for result in results] == [plain.tokens(each, (), SYSTEM) for each in QUESTIONS]


@pytest.mark.parametrize("drafter", ["qwen3_5_mtp", "qwen3_dflash"])
def test_a_draft_model_changes_no_token(tmp_path, pictures, monkeypatch, drafter):
    plain = Plain(make_checkpoint(tmp_path / "model", "qwen3_5"))
    engine = Engine(plain.folder, Options(draft_model=str(make_checkpoint(tmp_path / "draft", drafter))))
    assert interleaved(engine, pictures) == [plain.tokens(QUESTIONS[n], pictures[: n + 1]) for n in (0, 1)]
    assert engine.generate(QUESTIONS[0], (), TOKENS).tokens == plain.tokens(QUESTIONS[0])
    assert engine._get_runner().model.drafter.draft.accept_lens


def test_a_draft_model_for_another_model_is_refused(tmp_path):
    draft = make_checkpoint(tmp_path / "draft", "llama")
    engine = Engine(str(make_checkpoint(tmp_path / "model", "qwen3_5")), Options(draft_model=str(draft)))
    with pytest.raises(ModelError, match="cannot draft for"):
        engine.load()


def test_half_precision_and_narrow_weights_work_as_on_a_gpu(plain, pictures, monkeypatch):
    monkeypatch.setattr(network, "load_weights", network._evaluate_singly)
    monkeypatch.setattr(network, "has_fast_quantized_matmul", lambda: True)
    engine = Engine(plain.folder, Options(weight_bits=8))
    alone = [engine.choose([each], pictures[:1])[0].probabilities["yes"] for each in QUESTIONS[::2]]
    together = [choice.probabilities["yes"] for choice in engine.choose(QUESTIONS[::2], pictures[:1])]
    assert together == pytest.approx(alone, abs=0.05)
    assert engine.generate(QUESTIONS[0], pictures[:1], 2).tokens


def test_a_gpu_s_weights_are_quantized_once(tmp_path, pictures, monkeypatch):
    monkeypatch.setattr(network, "has_fast_quantized_matmul", lambda: True)
    plain = Plain(make_checkpoint(tmp_path / "model", "smolvlm"))
    beliefs, stamps = [], []
    for _ in range(2):
        [choice] = Engine(plain.folder, Options(weight_bits=8)).choose(QUESTIONS[:1], pictures)
        [file] = (tmp_path / "cache").rglob("weights.safetensors")
        beliefs.append(choice.probabilities["yes"])
        stamps.append(file.stat().st_mtime_ns)
    assert beliefs[0] == beliefs[1] == pytest.approx(plain.belief_in_yes(QUESTIONS[0], pictures), abs=0.05)
    assert stamps[0] == stamps[1]
    assert mx.load(str(file))["language_model.layers.0.mlp.up_proj.weight"].dtype == mx.uint32
