"""Chats through the engine: turns, stop strings and tool calls."""

import io
import json
from dataclasses import replace

import pytest

from tests.vlm_engine.generation.steering import steer
from vlm_engine import Chat, Engine, Tool, Turn

DOOR = Tool(
    "door",
    parameters={"properties": {"open": {"$ref": "#/$defs/on"}}, "required": ["open"]}
    | {"$defs": {"on": {"type": "boolean"}}},
)
CALL = '<tool_call>{"name": "door", "arguments": {"open": true}}</tool_call>'


def user_chat(text, max_tokens=12, **more):
    return Chat((Turn("user", text),), max_tokens, **more)


def png(image):
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@pytest.fixture
def engine(checkpoint):
    return Engine(checkpoint("smolvlm"))


def test_an_image_stays_in_its_own_turn(engine, images):
    def scores(first, last):
        turns = (Turn("user", "One.", first), Turn("assistant", "Yes."), Turn("user", "Two.", last))
        result = engine.chat(Chat(turns, 1, top_logprobs=3))
        return result.prompt_tokens, result.scores

    early, late = scores((png(images[0]),), ()), scores((), (png(images[0]),))
    assert (early[0] == late[0], early[1] == late[1]) == (True, False)


def test_text_that_continues_an_assistant_turn_keeps_its_first_space(engine, monkeypatch):
    steer(monkeypatch, " is Paris.")
    assert engine.chat(Chat((Turn("user", "Which?"), Turn("assistant", "It")))).text == " is Paris."


def test_a_stop_string_ends_it_at_once_and_is_never_streamed(engine, monkeypatch):
    steer(monkeypatch, "one two\nthree")
    with engine.stream_chat(user_chat("a", 50, stop=("\n", "two!"))) as stream:
        assert "".join(stream) == stream.result().text == "one two"
    assert (stream.result().finish, len(stream.result().tokens)) == ("stop", len("one two\n"))


@pytest.mark.parametrize(
    ("wanted", "more", "text", "num_calls"),
    [
        ("No <tool> is needed.", {}, "No <tool> is needed.", 0),
        (f"Wait.{CALL}\n{CALL} Done.", {}, "Wait.", 2),
        (CALL * 2, {"max_tool_calls": 1}, "", 1),
        ("<tool_call>rubbish", {}, "", 1),
        ("No.", {"must_call": True}, "", 1),
        (CALL, {"schema": {"enum": [7]}}, "", 1),
        ("No.", {"schema": {"enum": [7]}}, "7", 0),
    ],
)
def test_a_call_is_always_valid_and_never_part_of_the_text(
    engine, monkeypatch, wanted, more, text, num_calls
):
    steer(monkeypatch, wanted)
    with engine.stream_chat(user_chat("a", 150, tools=(DOOR,), **more)) as stream:
        assert "".join(stream) == stream.result().text == text
    calls = [(each.name, [*json.loads(each.arguments)]) for each in stream.result().tool_calls]
    assert calls == [("door", ["open"])] * num_calls


def test_a_call_that_is_cut_short_is_not_given(engine):
    result = engine.chat(replace(user_chat("a", 5), tools=(DOOR,), must_call=True))
    assert (result.tool_calls, result.text, result.finish) == ((), "", "length")
