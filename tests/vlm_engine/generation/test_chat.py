"""Chats through the engine, on tiny models of each kind."""

import io
import json
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.vlm_engine.generation.steering import steer
from vlm_engine import Chat, Engine, ModelError, Options, Sampling, Tool, Turn, scheduler
from vlm_engine.backends.cpu.backend import _CpuBatch
from vlm_engine.backends.prompts import PromptEncoder
from vlm_engine.generation.batch import BatchScheduler
from vlm_engine.generation.sequence import ChatSequence

DOOR = Tool(
    "door",
    parameters={"properties": {"open": {"$ref": "#/$defs/on"}}, "required": ["open"]}
    | {"$defs": {"on": {"type": "boolean"}}},
)
CALL = '<tool_call>{"name": "door", "arguments": {"open": true}}</tool_call>'


def saying(text, max_tokens=12, **more):
    return Chat((Turn("user", text),), max_tokens, **more)


def png(image):
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@pytest.fixture
def engine(checkpoint):
    return Engine(checkpoint("smolvlm"))


@pytest.fixture
def never_ends(monkeypatch):
    monkeypatch.setattr(PromptEncoder, "is_end_token", lambda *_: False)


@pytest.fixture
def widths(monkeypatch):
    return note_widths(monkeypatch)


def note_widths(monkeypatch):
    """How many rows each step of a batch had."""
    seen, advance = [], BatchScheduler._advance

    def note(crowd):
        seen.append(sum(row.token is not None for row in crowd._rows))
        advance(crowd)

    monkeypatch.setattr(BatchScheduler, "_advance", note)
    return seen


@contextmanager
def held(engine):
    """What is asked meanwhile waits, and then arrives together."""
    engine.load()
    gate = threading.Event()
    scheduler.submit((gate.wait() and None for _ in range(1)), -1)
    try:
        yield
    finally:
        gate.set()


@pytest.mark.parametrize(
    ("family", "kernels", "kv"),
    [
        ("smolvlm", "auto", "off"),
        ("smolvlm", "off", "k8v8"),
        ("qwen3_5", "off", "off"),
        ("gemma4", "off", "off"),
        ("granitemoe", "auto", "off"),
    ],
)
def test_chats_that_join_and_leave_a_batch_say_what_each_says_alone(
    checkpoint, monkeypatch, never_ends, widths, pictures, family, kernels, kv
):
    model = checkpoint(family)
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    engine = Engine(model, Options(kv=kv, prefix_cache_bytes=0))
    shown = (png(pictures[0]),) * engine.takes_pictures
    turns = (Turn("user", "Who?", shown), Turn("assistant", "A cat."), Turn("user", "And here?", shown))
    chats = [Chat(turns, 14), saying("a", 4), saying("The gate " * 5, 9, sampling=Sampling(1, seed=3))]
    alone = [engine.chat(each).tokens for each in chats]
    assert set(widths) == {1}
    with held(engine):
        streams = [engine.stream_chat(each) for each in chats]
    assert [each.result().tokens for each in streams] == alone
    assert {2, 3} <= set(widths)
    assert alone[1] == engine.generate("a", (), 4).tokens


def test_a_picture_stays_in_the_turn_that_showed_it(engine, pictures):
    def scores(first, last):
        turns = (Turn("user", "One.", first), Turn("assistant", "Yes."), Turn("user", "Two.", last))
        written = engine.chat(Chat(turns, 1, top_logprobs=3))
        return written.prompt_tokens, written.scores

    early, late = scores((png(pictures[0]),), ()), scores((), (png(pictures[0]),))
    assert (early[0] == late[0], early[1] == late[1]) == (True, False)


def test_a_row_that_fails_or_is_cancelled_inside_a_step_takes_no_other_with_it(
    engine, never_ends, monkeypatch
):
    alone, take, advance = engine.chat(saying("a", 20)).tokens, ChatSequence.take, _CpuBatch.advance

    def failing(reply, logits):
        if reply._chat.max_tokens == 99 and len(reply._transcript.tokens) == 3:
            raise ModelError("broken")
        return take(reply, logits)

    def giving_way(batch, tokens):
        if scheduler._stepping[-1] is cancelled._job:
            cancelled.cancel()
        scheduler.preemption_point()  # As streamed experts do.
        return advance(batch, tokens)

    monkeypatch.setattr(ChatSequence, "take", failing), monkeypatch.setattr(_CpuBatch, "advance", giving_way)
    with held(engine):
        failed, cancelled, kept = (engine.stream_chat(saying("a", most)) for most in (99, 98, 20))
    assert kept.result().tokens == alone
    for stream, cause in ((failed, "broken"), (cancelled, "cancelled")):
        with pytest.raises(ModelError, match=cause):
            stream.result()


def test_what_goes_on_from_the_assistants_words_keeps_its_space(engine, monkeypatch):
    steer(monkeypatch, " is Paris.")
    assert engine.chat(Chat((Turn("user", "Which?"), Turn("assistant", "It")))).text == " is Paris."


def test_chats_wait_rather_than_outgrow_one_context(checkpoint, never_ends, widths):
    engine = Engine(checkpoint("smolvlm"), Options(context_tokens=150))
    with held(engine):
        streams = [engine.stream_chat(saying("a", 40)) for _ in range(5)]
    assert [len(each.result().tokens) for each in streams] == [40] * 5
    assert max(widths) == 150 // (40 + streams[0].result().prompt_tokens) > 1


def test_an_urgent_request_waits_for_no_step_of_the_batch(engine, never_ends, widths):
    with held(engine):
        streams = [engine.stream_chat(saying("a", 30), priority=50) for _ in range(4)]
        urgent = engine.stream("b", (), 20, priority=10)
        steps_before = []
        urgent._job.future.add_done_callback(lambda _: steps_before.append(len(widths)))
    assert ([len(each.result().tokens) for each in streams], steps_before) == ([30] * 4, [0])


def test_a_stop_string_ends_it_at_once_and_is_never_streamed(engine, monkeypatch):
    steer(monkeypatch, "one two\nthree")
    with engine.stream_chat(saying("a", 50, stop=("\n", "two!"))) as stream:
        assert "".join(stream) == stream.result().text == "one two"
    assert (stream.result().finish, len(stream.result().tokens)) == ("stop", len("one two\n"))


@pytest.mark.parametrize(
    ("wanted", "more", "text", "num_calls"),
    [
        ("No <tool> is needed.", {}, "No <tool> is needed.", 0),
        (f"Wait.{CALL}\n{CALL} Done.", {}, "Wait.", 2),
        (CALL * 2, {"most_calls": 1}, "", 1),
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
    with engine.stream_chat(saying("a", 150, tools=(DOOR,), **more)) as stream:
        assert "".join(stream) == stream.result().text == text
    calls = [(each.name, [*json.loads(each.arguments)]) for each in stream.result().tool_calls]
    assert calls == [("door", ["open"])] * num_calls


def test_a_call_that_is_cut_short_is_not_given(engine):
    written = engine.chat(replace(saying("a", 5), tools=(DOOR,), must_call=True))
    assert (written.tool_calls, written.text, written.finish) == ((), "", "length")
