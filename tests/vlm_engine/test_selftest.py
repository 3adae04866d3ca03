from types import SimpleNamespace

import pytest

from tests.support.tiny_models import make_checkpoint
from vlm_engine import DEFAULT_MODEL, Engine, ModelError, Options, selftest
from vlm_engine.config import ModelCandidate
from vlm_engine.selftest import load_first_working


def candidates(*models):
    return [ModelCandidate(model, Options()) for model in models]


@pytest.mark.parametrize(("family", "asked"), [("smolvlm", "a red circle"), ("llama", "capital of France")])
def test_a_model_that_talks_nonsense_fails_and_is_not_loaded_again(checkpoint, family, asked):
    folder = checkpoint(family)
    with pytest.raises(ModelError, match=f"failed its self-test: .*{asked}"):
        load_first_working(candidates(folder, "/absent"))
    again = Engine(folder)
    assert asked in selftest.run_once(again)
    assert again.status.backend is None
    selftest.forget(folder)
    assert selftest.saved_result(again) is None


def test_a_colour_within_another_word_is_no_second_answer():
    answers = iter(["The centered circle is red.", "It is colored blue."])
    engine = SimpleNamespace(
        takes_pictures=True,
        load=lambda _: None,
        generate=lambda *_, **__: SimpleNamespace(text=next(answers)),
    )
    assert selftest._run_test(engine, 0) is None


def test_a_saved_result_expires_when_the_model_changes(checkpoint):
    engine = Engine(checkpoint("smolvlm"))
    assert selftest.run_once(engine) == selftest.saved_result(engine)
    checkpoint("smolvlm", seed=1)
    assert selftest.saved_result(engine) is None


@pytest.mark.real_models
def test_it_falls_back_to_the_next_model_and_logs_that(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(selftest, "_result_path", lambda _: None)  # Always tested, and nothing saved.
    monkeypatch.setattr(selftest, "save_error", lambda *_: None)
    broken = str(make_checkpoint(tmp_path, "qwen3_5"))
    assert load_first_working(candidates("/absent", broken, DEFAULT_MODEL)).model == DEFAULT_MODEL
    assert caplog.text.count(f"Using {DEFAULT_MODEL} instead") == 2
