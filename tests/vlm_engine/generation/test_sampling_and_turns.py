"""Sampling, stop strings and turns, which need no model."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_engine import BadRequest, Chat, Sampling, Tool, ToolCall, Turn
from vlm_engine.generation.detokenizer import StopChecker
from vlm_engine.generation.request import chat_request
from vlm_engine.generation.sampling import Sampler, score_token

LOGITS = np.log(np.array([0.5, 0.3, 0.15, 0.05], np.float32))


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"temperature": 1e-300}, [1, 0, 0, 0]),
        ({"top_p": 0.79}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 3}, [0.526, 0.316, 0.158, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"logit_bias": {0: -100}}, [0, 0.6, 0.3, 0.1]),
    ],
)
def test_tokens_come_as_often_as_the_settings_say(settings, shares):
    sample = Sampler(Sampling(**{"temperature": 1, "seed": 0} | settings))
    counts = Counter(sample(LOGITS) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(shares, abs=0.025)
    assert all(counts[token] == 0 for token, share in enumerate(shares) if not share)


def test_the_presence_penalty_applies_once_and_the_frequency_penalty_each_time():
    def run(**penalty):
        sample = Sampler(Sampling(**penalty))
        return [sample(LOGITS) for _ in range(5)]

    assert run(presence_penalty=0.6) == [0, 1, 0, 0, 0]
    assert run(frequency_penalty=0.6) == [0, 1, 0, 1, 0]


def test_scores_are_log_probabilities_with_the_most_likely_first():
    found = score_token(LOGITS + 7, 3, 2, lambda token: bytes([token]))
    assert np.exp([found.logprob, *(each.logprob for each in found.top_logprobs)]) == pytest.approx(
        [0.05, 0.5, 0.3]
    )


@given(st.lists(st.text("ab\n", max_size=3)), st.lists(st.text("ab\n", min_size=2, max_size=2), max_size=3))
def test_a_text_stops_at_the_same_place_however_it_is_cut(pieces, stops):
    checker, text = StopChecker(stops), "".join(pieces)
    end = min((text.find(each) for each in stops if each in text), default=len(text))
    assert "".join(map(checker.add, pieces)) + checker.finish() == text[:end]


def test_any_order_of_turns_becomes_one_system_prompt_and_strict_turns():
    turns = (
        *(Turn("system", "Be brief."), Turn("user", "a"), Turn("user", "b"), Turn("system", "Be kind.")),
        Turn("assistant", tool_calls=(ToolCall("open", '{"door": 1}', "x"),)),
        *(Turn("tool", "opened", tool_call_id="x"), Turn("assistant", "It is")),
    )
    message = chat_request(Chat(turns, tools=(Tool("open"),)))[0].prompt
    assert message.system.startswith("Be brief.\n\nBe kind.\n\nYou have these tools")
    asked, called = (each.text for each in message.history)
    assert (asked, message.text, message.answer_prefix) == ("a\n\nb", "The result of open: opened", "It is")
    assert json.loads(called[len("<tool_call>") : -len("</tool_call>")])["arguments"] == {"door": 1}


@pytest.mark.parametrize(
    "chat",
    [
        Chat(()),
        Chat((Turn("user", "a"),), must_call=True),
        Chat((Turn("user", "a"),), schema={"type": "colour"}),
        Chat((Turn("user", "a", (b"%!PS-Adobe-3.0 EPSF-3.0",)),)),
        Chat((Turn("assistant", "a", (b"",)),)),
    ],
)
def test_a_bad_chat_is_refused_with_no_model(chat):
    with pytest.raises(BadRequest):
        chat_request(chat)


def test_a_chain_of_references_is_refused_before_it_overflows_the_stack():
    chain = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2000)}
    with pytest.raises(BadRequest, match="references"):
        chat_request(Chat((Turn("user", "a"),), schema={"$ref": "#/$defs/0", "$defs": chain | {"2000": {}}}))


def test_a_tool_may_have_keywords_that_cannot_be_enforced():
    takes = {
        "tags": {"type": "array", "uniqueItems": True},
        "file": {"type": "string", "format": "path"},
        "size": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    }
    assert chat_request(Chat((Turn("user", "a"),), tools=(Tool("save", parameters={"properties": takes}),)))[
        0
    ].tool_grammar
