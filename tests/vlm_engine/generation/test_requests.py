"""Streams, schemas, choices and priorities, through the engine."""

import json
import weakref
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tests.support.tiny_configs import CONFIGS
from vlm_engine import Cancelled, Engine, ModelError, Options, Question, scheduler
from vlm_engine.backends.cpu import smolvlm
from vlm_engine.backends.mlx.backend import MlxBackend
from vlm_engine.backends.prompts import PromptEncoder
from vlm_engine.generation import prefill

QUESTION = "Who is at the gate?"
SCHEMA = {
    "type": "object",
    "properties": {
        "who": {"enum": ["courier", "cat"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["who", "count"],
    "additionalProperties": False,
}


@pytest.fixture
def engine(checkpoint):
    return Engine(checkpoint("smolvlm"))


def test_a_stream_gives_the_answer_in_pieces(engine, images):
    with engine.stream(QUESTION, images, 20) as stream:
        pieces = list(stream)
    assert len(pieces) > 3
    assert "".join(pieces) == stream.result().text == engine.generate(QUESTION, images, 20).text
    assert stream.result().finish == "length"


def endless(checkpoint):
    text = {**CONFIGS["smolvlm"]["text_config"], "max_position_embeddings": 10**6}
    return Engine(checkpoint("smolvlm", text_config=text, eos_token_id=10**6))


def test_an_urgent_request_passes_a_long_answer_which_can_then_be_cancelled(checkpoint, images, monkeypatch):
    engine = endless(checkpoint)
    expected = engine.generate(QUESTION, images, 5).tokens
    monkeypatch.setattr(PromptEncoder, "is_end_token", lambda *_: False)
    stream = engine.stream("Go on.", (), 10**6, priority=30)
    pieces = iter(stream)
    next(pieces)
    assert engine.generate(QUESTION, images, 5, priority=10).tokens == expected
    assert engine.idle_s == 0
    pieces.close()
    with pytest.raises(Cancelled):
        stream.result()
    assert scheduler.num_jobs() == 0


def test_a_stream_raises_what_went_wrong(engine):
    with pytest.raises(ModelError, match="leaves no room"):
        list(engine.stream("a" * 1000))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5"])
def test_even_a_random_model_keeps_to_a_schema(checkpoint, images, family):
    result = Engine(checkpoint(family)).generate(QUESTION, images, schema=SCHEMA)
    found = json.loads(result.text)
    assert (list(found), result.finish) == (["who", "count"], "stop")
    assert found["who"] in ("courier", "cat") and found["count"] in range(10)


def test_json_that_is_cut_short_says_so(engine):
    assert engine.generate(QUESTION, (), 5, schema=SCHEMA).finish == "length"


@pytest.mark.parametrize(
    "schema",
    [{"type": "van"}, {"$ref": "#/absent"}, {"type": "integer", "minimum": 2, "maximum": 1}, {"enum": {1}}],
)
def test_a_schema_that_cannot_be_met_is_refused(engine, schema):
    with pytest.raises(ModelError, match="The schema cannot be used"):
        engine.generate(QUESTION, schema=schema)


def test_many_questions_encode_the_images_once(engine, images, monkeypatch):
    encodings, embed = [], smolvlm._VisionEncoder.embed
    monkeypatch.setattr(smolvlm._VisionEncoder, "embed", lambda *both: encodings.append(1) or embed(*both))
    questions = [Question(f"Is it {n}?", ("van", "cat", "dog") if n % 2 else ()) for n in range(40)]
    choices = engine.choose(questions, images)
    assert len(encodings) == 1
    for n in (0, 17, 39):
        [alone] = Engine(engine.model).choose([questions[n]], images)
        assert choices[n].probabilities == pytest.approx(alone.probabilities, abs=2e-3)
        assert list(alone.probabilities) == list(questions[n].options or ("yes", "no"))
        assert alone.probability == max(alone.probabilities.values())
        assert sum(alone.probabilities.values()) == pytest.approx(1)
        assert 0 < alone.coverage < 1
    assert engine.choose([], images) == engine.generate_each([], images) == []


def test_forks_that_copy_their_prefix_go_a_few_at_a_time(checkpoint, images, monkeypatch):
    engine, sizes, batch = (
        Engine(checkpoint("qwen3_vl"), Options(prefix_cache_bytes=0)),
        [],
        MlxBackend.batch,
    )
    one = engine.generate(QUESTION, images, 1).kv_bytes
    monkeypatch.setattr(prefill, "_MIN_FORK_BUDGET_BYTES", 3 * one)
    monkeypatch.setattr(MlxBackend, "batch", lambda path, rows: sizes.append(len(rows)) or batch(path, rows))
    assert len(engine.choose([f"{n}?" for n in range(7)], images)) == 7
    assert sizes == [3, 3, 1]


def test_a_template_with_the_image_last_still_gets_each_answer(checkpoint, images):
    settings = Path(checkpoint("smolvlm"), "tokenizer_config.json")
    settings.write_text(settings.read_text().replace("in message.content", "in message.content | reverse"))
    engine, questions = Engine(str(settings.parent)), [QUESTION, "Why?"]
    together = engine.generate_each(questions, images, 6)
    assert [a.tokens for a in together] == [engine.generate(q, images, 6).tokens for q in questions]


def test_answers_in_a_batch_may_end_at_different_times(checkpoint):
    questions, folder = [QUESTION, "Why?", "When did it rain?"], Path(checkpoint("smolvlm"))
    end = Engine(str(folder)).generate(questions[1], (), 12).tokens[3]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    engine = Engine(str(folder))
    together = engine.generate_each(questions, (), 12)
    assert [a.tokens for a in together] == [engine.generate(q, (), 12).tokens for q in questions]
    assert len({len(answer.tokens) for answer in together}) > 1


@pytest.mark.parametrize(
    "question",
    [Question(" "), Question("Who?", ["me"]), Question("Who?", ["me", "me"]), Question("Who?", ["a", ""])],
)
def test_a_bad_question_is_refused_before_loading(question):
    with pytest.raises(ModelError, match="A question"):
        Engine("/absent").choose([question])


def test_options_limit_the_context_and_the_image_size(checkpoint, images):
    folder = checkpoint("qwen3_5")
    small = Engine(folder, Options(picture_side=64, context_tokens=60))
    whole = Engine(folder).generate(QUESTION, images[:1], 1).prompt_tokens
    result = small.generate(QUESTION, images[:1], 100)
    assert result.prompt_tokens < whole
    assert result.prompt_tokens + len(result.tokens) == 60
    with pytest.raises(ModelError, match="leaves no room"):
        small.choose(["Who?", "a" * 60])


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5"])
def test_it_frees_its_memory_and_still_answers(checkpoint, images, family):
    engine = Engine(checkpoint(family))
    expected = engine.generate(QUESTION, images, 4).tokens
    assert engine.status.prefix_cache_bytes > 0
    engine.drop_caches()
    assert engine.status.prefix_cache_bytes == 0
    backend = weakref.ref(engine._get_runner().model.backend)
    with pytest.raises(ModelError) as raised:
        engine.generate("a" * 1000)
    engine.unload()
    assert raised.value.__traceback__
    assert (backend(), engine.status.backend, engine.idle_s) == (None, None, None)
    assert engine.generate(QUESTION, images, 4).tokens == expected


@pytest.mark.real_models
def test_the_default_model_answers_closed_questions_and_fills_a_schema():
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).rectangle((100, 50, 300, 250), "green")
    engine, colours = Engine(), ["red", "green", "blue"]
    asked = ["Is there a green shape?", "Is there a horse?", Question("What colour is the square?", colours)]
    choices = engine.choose(asked, [image])
    assert [choice.answer for choice in choices] == ["yes", "no", "green"]
    assert min(choice.coverage for choice in choices) > 0.8
    schema = {**SCHEMA, "properties": {"colour": {"enum": colours}}, "required": ["colour"]}
    result = engine.generate("What colour is the square? Answer in JSON.", [image], schema=schema)
    assert json.loads(result.text) == {"colour": "green"}
    assert result.cached_tokens > 64
