"""Each feature, through OpenAI's own client."""

import base64
import io
import json
import math
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import openai
import pytest
from PIL import Image
from pydantic import BaseModel

from agent.inference.requests import Priority
from gatepost.planning.pool import ModelPool
from gatepost.server.chat import shrink_images
from gatepost.settings import load_settings, save_settings
from tests.support.waiting import wait_until
from tests.vlm_engine.generation.steering import steer
from tests.vlm_engine.generation.test_batch import record_batch_sizes
from tests.vlm_engine.generation.test_chat import png
from vlm_engine import Chat, Options, Turn, scheduler
from vlm_engine.backends.prompts import PromptEncoder
from web.middleware.limits import MAX_CONCURRENT, BodyLimit

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"model": "default", "messages": HELLO, "max_tokens": 10**5}


class Visitor(BaseModel):
    who: Literal["courier", "cat"]
    is_wet: bool


class Report(BaseModel):
    visitor: Visitor


@pytest.fixture
def ask(client):
    return partial(
        client.chat.completions.create, model="default", messages=HELLO, max_tokens=12, temperature=0
    )


@pytest.fixture
def never_ends(monkeypatch):
    monkeypatch.setattr(PromptEncoder, "is_end_token", lambda *_: False)


def text_of(completion):
    return completion.choices[0].message.content


def showing(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Who?"}]}]


def data_url(encoded):
    return f"data:image/png;base64,{base64.b64encode(encoded).decode()}"


def test_the_model_is_listed_without_its_folder_and_no_other_is_loaded(client, ask):
    assert (
        [model.id for model in client.models.list()] == [client.models.retrieve("smolvlm").id] == ["smolvlm"]
    )
    assert ask(model="smolvlm").model == "smolvlm"
    with pytest.raises(openai.NotFoundError) as raised:
        ask(model="gpt-4o")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_a_stream_adds_up_to_the_whole_answer(client, never_ends):
    asked = {
        "model": "default",
        "messages": HELLO,
        "max_completion_tokens": 200,
        "temperature": 0,
        "logprobs": True,
    }
    whole = client.chat.completions.create(**asked)
    first, *chunks, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    choices = [each.choices[0] for each in chunks]
    assert "".join(each.delta.content or "" for each in choices) == text_of(whole)
    assert [s.bytes for each in choices for s in each.logprobs.content] == [
        s.bytes for s in whole.choices[0].logprobs.content
    ]
    assert (first.choices[0].delta.role, choices[-1].finish_reason, last.choices) == (
        "assistant",
        "length",
        [],
    )
    assert (last.usage.completion_tokens, last.usage.total_tokens) == (200, whole.usage.prompt_tokens + 200)


def test_a_later_turn_reuses_the_earlier_ones_and_their_image(ask, images):
    turns = [{"role": "developer", "content": "Be brief."}, *showing(data_url(png(images[0])))]
    first = ask(messages=turns)
    second = ask(messages=[*turns, first.choices[0].message, {"role": "user", "content": "Why?"}])
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert (
        first.usage.prompt_tokens - 2
        <= second.usage.prompt_tokens_details.cached_tokens
        < second.usage.prompt_tokens
    )


def test_images_are_seen(ask, images):
    answers = [ask(messages=showing(data_url(png(each))), logprobs=True) for each in images]
    assert answers[0].choices[0].logprobs != answers[1].choices[0].logprobs


def test_an_address_is_fetched_only_from_a_listed_host(ask, images, data, tmp_path):
    (tmp_path / "folder").mkdir(), (tmp_path / "a.png").write_bytes(png(images[0]))
    with image_server(tmp_path) as (host, asked):
        with pytest.raises(openai.BadRequestError, match="picture_hosts"):
            ask(messages=showing(f"http://{host}/a.png"))
        assert asked == []
        save_settings(data, {"picture_hosts": host})
        fetched = ask(messages=showing(f"http://{host}/a.png"))
        with pytest.raises(openai.BadRequestError, match="answered 301"):
            ask(messages=showing(f"http://{host}/folder"))
    assert text_of(fetched) == text_of(ask(messages=showing(data_url(png(images[0])))))


@contextmanager
def image_server(folder):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_stop_strings(ask, monkeypatch):
    steer(monkeypatch, "one, two. three")
    for stop, text in ((". ", "one, two"), (["x", ","], "one"), (None, "one, two. three")):
        [choice] = ask(stop=stop, max_tokens=50).choices
        assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_a_seed_repeats_an_answer_and_each_setting_has_its_effect(ask, never_ends):
    warm, greedy = partial(ask, temperature=2, max_tokens=30), text_of(ask(max_tokens=30))
    assert text_of(warm(seed=1)) == text_of(warm(seed=1)) != text_of(warm(seed=-2))
    assert text_of(warm(top_p=0)) == text_of(warm(extra_body={"top_k": 1})) == greedy
    assert len(set(text_of(ask(logit_bias={"70": 100})))) == 1
    assert text_of(ask(max_tokens=200, frequency_penalty=2)) != text_of(ask(max_tokens=200))


def test_logprobs_spell_the_answer_and_rank_the_alternatives(ask, monkeypatch):
    scores = ask(logprobs=True, top_logprobs=5).choices[0].logprobs.content
    for each in scores:
        alternatives = [alternative.logprob for alternative in each.top_logprobs]
        assert (len(alternatives), alternatives[0], alternatives) == (
            5,
            each.logprob,
            sorted(alternatives, reverse=True),
        )
        assert 0 < sum(map(math.exp, alternatives)) <= 1
    steer(monkeypatch, "café")
    assert b"".join(bytes(s.bytes) for s in ask(logprobs=True).choices[0].logprobs.content) == "café".encode()


def test_json_fits_its_schema_even_when_sampled(client, ask, monkeypatch):
    parsed = client.chat.completions.parse(
        model="default", messages=HELLO, response_format=Report, temperature=2
    )
    assert isinstance(parsed.choices[0].message.parsed.visitor, Visitor)
    steer(monkeypatch, '{"a": 1} and more')
    assert json.loads(text_of(ask(response_format={"type": "json_object"}))) == {"a": 1}


def test_tools_are_called_streamed_and_answered(client, ask, monkeypatch):
    tools = [openai.pydantic_function_tool(Report), {"type": "function", "function": {"name": "ring"}}]
    ask = partial(ask, tools=tools, max_tokens=200)
    asked = {"model": "default", "messages": HELLO, "tools": tools[:1], "tool_choice": "required"}
    with client.chat.completions.stream(**asked, parallel_tool_calls=False) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Report)

    message = ask(tool_choice=tools[1]).choices[0].message
    [call] = message.tool_calls
    assert (message.content, call.function.name, call.function.arguments) == (None, "ring", "{}")
    steer(monkeypatch, "It rang.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    assert text_of(ask(messages=[*HELLO, message, result])) == "It rang."
    steer(monkeypatch, '<tool_call>{"name": "ring", "arguments": {}}</tool_call>')
    assert ask(tool_choice="none").choices[0].message.tool_calls is None


def test_errors_have_openais_shape_and_status_even_in_a_stream(client, ask, engine, images):
    engine.options = Options(context_tokens=200)
    good = png(images[0])
    bad_requests = {
        "temperature": {"temperature": 3},
        "n: ": {"n": 2},
        "at least 1": {"messages": []},
        "schema cannot": {
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}
        },
        "not among": {"tool_choice": {"type": "function", "function": {"name": "absent"}}},
        "no tool": {"tool_choice": "required"},
        "logit_bias": {"logit_bias": {"999999": 1}},
        "32 pictures": {"messages": showing(*[data_url(good)] * 33)},
        "8192": {"messages": showing(data_url(png(Image.new("L", (8193, 1)))))},
        "must be a JPEG": {"messages": showing(data_url(png(Image.new("1", (4097, 4097)))))},
        "base64": {"messages": showing("data:image/png;base64,???")},
        "no format": {"messages": showing(data_url(b"text"))},
        "cannot be read": {"messages": showing(data_url(good[:200]))},
        "data URL": {"messages": showing("file:///porch.png")},
        "context of smolvlm is 200": {"messages": [{"role": "user", "content": "a" * 300}]},
    }
    for cause, options in bad_requests.items():
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match=cause) as raised:
                ask(**options, stream=stream)
            assert raised.value.type == "invalid_request_error"
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError) as raised:
        client.with_options(api_key="guessed").models.list()
    assert raised.value.code == "invalid_api_key"


def test_a_failure_in_the_middle_of_a_stream_is_raised(client, engine, never_ends):
    chunks = client.chat.completions.create(**ENDLESS, stream=True)
    engine.cancel_all()
    with pytest.raises(openai.APIError, match="cancelled"):
        list(chunks)


def test_a_stream_whose_token_is_revoked_ends_with_an_error(client, never_ends, monkeypatch):
    chunks = client.chat.completions.create(**ENDLESS, stream=True)
    (
        monkeypatch.setattr("agent.auth.service.TokenService.authenticate", lambda *_: None),
        monkeypatch.setattr("web.api.common.RECHECK_S", 0),
    )
    with pytest.raises(openai.APIError, match="revoked"):
        list(chunks)


def test_a_body_counts_against_the_others_until_its_answer_ends(client, ask, never_ends, monkeypatch):
    monkeypatch.setattr("web.middleware.auth.JSON_LIMIT", BodyLimit("JSON request", 10**6, 10**6))
    padded = {"extra_body": {"ignored": "x" * 600_000}}
    with client.chat.completions.create(**ENDLESS, **padded, stream=True):
        with pytest.raises(openai.RateLimitError, match="1 MB in all"):
            ask(**padded)
        assert ask().usage.completion_tokens == 12
    assert client.with_options(max_retries=3).chat.completions.create(**ENDLESS | {"max_tokens": 1}, **padded)


def test_a_photograph_of_the_largest_size_is_shrunk_first(ask):
    Image.new("L", (8192, 8192)).save(photograph := io.BytesIO(), "JPEG")
    assert Image.open(
        io.BytesIO(shrink_images(Chat((Turn("user", "", (photograph.getvalue(),)),))).images[0])
    ).size == (2048, 2048)
    assert ask(messages=showing(data_url(photograph.getvalue()))).usage.completion_tokens


def test_a_change_of_model_cancels_a_running_chat(client, engine, never_ends):
    planned = ModelPool(load_settings())
    planned.current = engine
    chunks = client.chat.completions.create(**ENDLESS, stream=True)
    planned.model_names()
    with pytest.raises(openai.APIError, match="cancelled"):
        list(chunks)


def test_a_closed_connection_cancels_its_work(client, never_ends):
    with client.chat.completions.create(**ENDLESS, stream=True):
        assert scheduler.num_jobs() == 1
    wait_until(lambda: scheduler.num_jobs() == 0)
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(**ENDLESS, timeout=1)
    wait_until(lambda: scheduler.num_jobs() == 0)


def test_a_full_batch_refuses_more_and_delays_no_alert(client, ask, engine, never_ends, monkeypatch):
    batch_sizes = record_batch_sizes(monkeypatch)
    monkeypatch.setitem(MAX_CONCURRENT, "chat completions", 3)
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(client.chat.completions.create(**ENDLESS, stream=True))
        wait_until(lambda: 3 in batch_sizes)
        with pytest.raises(openai.RateLimitError) as raised:
            ask()
        assert raised.value.response.headers["retry-after"]
        for priority in Priority:
            written = engine.stream("Who?", (), 20, priority=priority)
            assert (written.wait(60), scheduler.num_jobs()) == (True, 3)
