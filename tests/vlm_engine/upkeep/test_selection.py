from types import SimpleNamespace

import pytest

from tests.vlm_engine.tiny_models import make_checkpoint
from vlm_engine import DEFAULT_MODEL, Engine, ModelError, Options
from vlm_engine.options import Candidate
from vlm_engine.upkeep import selftest
from vlm_engine.upkeep.selection import first_sound


def candidates(*models):
    return [Candidate(model, Options()) for model in models]


@pytest.mark.parametrize(("family", "asked"), [("smolvlm", "a red circle"), ("llama", "capital of France")])
def test_a_model_that_talks_nonsense_fails_and_is_not_loaded_again(checkpoint, family, asked):
    folder = checkpoint(family)
    with pytest.raises(ModelError, match=f"failed its self-test: .*{asked}"):
        first_sound(candidates(folder, "/absent"))
    again = Engine(folder)
    assert asked in selftest.verdict(again)
    assert again.status.backend is None
    selftest.forget(folder)
    assert selftest.known_verdict(again) is None


def test_a_colour_within_another_word_is_no_second_answer():
    said = iter(["The centered circle is red.", "It is colored blue."])
    engine = SimpleNamespace(
        takes_pictures=True, load=lambda _: None, generate=lambda *_, **__: SimpleNamespace(text=next(said))
    )
    assert selftest._find_fault(engine, 0) is None


def test_a_verdict_lapses_when_the_model_changes(checkpoint):
    engine = Engine(checkpoint("smolvlm"))
    assert selftest.verdict(engine) == selftest.known_verdict(engine)
    checkpoint("smolvlm", seed=1)
    assert selftest.known_verdict(engine) is None


@pytest.mark.real_models
def test_the_next_model_stands_in_and_the_log_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(selftest, "_record", lambda _: None)  # Tested afresh, and nothing noted.
    monkeypatch.setattr(selftest, "note_fault", lambda *_: None)
    broken = str(make_checkpoint(tmp_path, "qwen3_5"))
    assert first_sound(candidates("/absent", broken, DEFAULT_MODEL)).model == DEFAULT_MODEL
    assert caplog.text.count(f"Using {DEFAULT_MODEL} instead") == 2
