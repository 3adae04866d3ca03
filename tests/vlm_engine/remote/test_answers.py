"""What is sent and read back, and how each kind of server is allowed for."""

import json

import pytest

from tests.support.mock_openai import Answer, believes, ending, fails, piece, says, scored, whole
from vlm_engine import ModelError, Question
from vlm_engine.remote.engine import choice_prompt
from vlm_engine.types import Chat, Sampling, Tool, ToolCall, Turn

HI = (Turn("user", "hi"),)
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
PETS = Question("Which?", ("a cat", "a dog", "nothing"))


def test_an_answer_is_collected_however_it_is_split_and_counted_by_the_server(server, engine):
    usage = {"prompt_tokens": 90, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 60}}
    stream = b"".join(says(" Caf", "é", "!", **usage).parts).replace(b"\n", b"\r\n")
    server.script = [Answer([stream[at : at + 7] for at in range(0, len(stream), 7)])]
    written = engine.generate("hi", max_tokens=9, system="Be brief.")
    assert (written.text, written.written_tokens, written.cached_tokens) == ("Café!", 4, 60)
    assert written.prefill_tps == pytest.approx(30 / written.first_token_s)
    assert written.decode_tps == pytest.approx(3 / (written.total_s - written.first_token_s))
    assert server.bodies[0] == {
        "model": "tiny",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
        "max_tokens": 9,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_tool_calls_are_joined_from_their_chunks_and_sent_back(server, engine):
    def call(index, id=None, **function):
        return piece(tool_calls=[{"index": index, "id": id, "function": function}])

    pieces = [
        call(0, "a", name="find", arguments='{"q":'),
        call(1, "b", name="count"),
        call(0, arguments="1}"),
    ]
    server.script = [Answer([*pieces, call(0, "c", name="find", arguments={"q": 2}), *ending("tool_calls")])]
    calls = engine.chat(
        Chat(HI, tools=(Tool("find"), Tool("count")), must_call=True, top_logprobs=1)
    ).tool_calls
    assert calls == (
        ToolCall("find", '{"q":1}', "a"),
        ToolCall("count", "{}", "b"),
        ToolCall("find", '{"q": 2}', "c"),
    )
    assert server.bodies[0]["tool_choice"] == "required" and "logprobs" not in server.bodies[0]
    engine.chat(Chat((*HI, Turn("assistant", tool_calls=calls[:1]), Turn("tool", "3", tool_call_id="a"))))
    _, asked, answered = server.bodies[1]["messages"]
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"] == "a"


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("max_tokens", fails(400, "Use 'max_completion_tokens' instead.", param="max_tokens")),
        ("temperature", fails(400, "Unsupported value: 'temperature' does not support 0 with this model.")),
        ("top_k", fails(400, "Unrecognized request argument supplied: top_k")),
        ("stop", fails(400, "Not supported with this model.", param="stop")),
        ("stream_options", whole({"detail": [{"loc": ["body", "stream_options"]}]}, 422)),
        ("stream", fails(400, "Your organization must be verified to stream this model.", param="stream")),
        ("logprobs", fails(403, "You are not allowed to request logprobs from this model")),
    ],
)
def test_a_refused_field_is_left_out_from_then_on(server, engine, caplog, field, refusal):
    answer = whole({"choices": [{"message": {"content": "One. Two."}, "finish_reason": "length"}]})
    server.script = [lambda body: refusal if field in body else answer]
    chat = Chat(HI, 9, Sampling(top_k=3), (" Two",), top_logprobs=2)
    assert [engine.chat(chat).text for _ in range(2)] == ["One.", "One."]
    assert [field in body for body in server.bodies] == [True, False, False]
    assert server.bodies[-1]["max_completion_tokens" if field == "max_tokens" else "max_tokens"] == 9
    assert engine.state.quirks() == {field} and caplog.text.count(field) == 1


def test_a_guess_that_did_not_help_is_not_remembered(server, engine):
    server.script = [fails(400, "the temperature of the GPU is too high")]
    with pytest.raises(ModelError, match="GPU"):
        engine.generate("hi")
    assert (len(server.bodies), engine.state.quirks()) == (2, set())


@pytest.mark.parametrize(
    ("first", "quirks"),
    [
        ([fails(400, "json_schema is not supported")], {"json_schema"}),
        ([fails(400, "response_format is not supported")] * 2, {"json_schema", "response_format"}),
        ([says("Three, I think.")], {"json_schema"}),
        ([fails(400, "Invalid schema for response_format 'answer'")], set()),
    ],
)
def test_a_schema_that_is_refused_or_ignored_goes_into_the_prompt(server, engine, first, quirks):
    server.script = [*first, says('Here:\n```json\n{"n": 3}\n```')]
    assert engine.generate("How many?", schema=SCHEMA).text == '{"n": 3}'
    assert server.bodies[0]["response_format"]["json_schema"]["schema"] == SCHEMA
    assert json.dumps(SCHEMA) in server.bodies[-1]["messages"][0]["content"]
    assert engine.state.quirks() == quirks


def test_prose_in_place_of_json_is_a_failure(server, engine):
    with pytest.raises(ModelError, match="asked for JSON"):
        engine.generate("How many?", schema=SCHEMA)


THOUGHTS = [
    Answer([piece(reasoning_content="Hmm"), *ending("length")]),
    Answer([piece(reasoning="Hmm"), *ending("length")]),
    says("<thi", "nk>Hmm", finish="length"),
    Answer(ending("length", completion_tokens=32, completion_tokens_details={"reasoning_tokens": 32})),
    fails(400, "Could not finish the message because max_tokens or model output limit was reached."),
]


@pytest.mark.parametrize("thought", THOUGHTS)
def test_a_model_that_spends_its_tokens_reasoning_is_asked_not_to(server, engine, thought):
    server.script = [lambda body: says("Red.") if body.get("reasoning_effort") == "none" else thought]
    assert [engine.generate("hi", max_tokens=32).text for _ in range(2)] == ["Red.", "Red."]
    assert [body["max_tokens"] for body in server.bodies] == [32, 32, 32]


def test_one_that_must_think_gets_the_least_effort_and_more_tokens(server, engine):
    def answer(body):
        if body.get("reasoning_effort") == "none":
            return fails(400, "Supported values are: 'low', 'medium' and 'high'.", param="reasoning_effort")
        return says("<think>Blue?</think>\n\nRed.") if body["max_tokens"] > 1000 else THOUGHTS[0]

    server.script = [answer]
    assert engine.generate("hi", max_tokens=32).text == "Red."
    assert server.bodies[-1]["reasoning_effort"] == "low"
    server.script = [THOUGHTS[0]]
    with pytest.raises(ModelError, match="all its tokens on thinking"):
        engine.generate("hi")


@pytest.mark.parametrize("question", [Question("Is it?"), PETS])
def test_a_question_is_worded_as_for_the_built_in_engine(question):
    from vlm_engine.generation.sampling import question_prompt

    assert choice_prompt(question) == question_prompt(question, None).text


@pytest.mark.parametrize(
    ("pieces", "yes"),
    [
        ([scored({" Yes": 0.5, "yes": 0.1, "No": 0.2, "The": 0.1})], 0.75),
        ([scored({"**": 1}), scored({"No": 0.9, "Yes": 0.1})], 0.1),
        ([scored({each: 1}) for each in ("<think>", "No", "</", "think>")] + [scored({"Yes": 0.8})], 0.8),
        ([scored({"No": 0.9, "Not": 0.001})], 0.001 / 0.901),
    ],
)
def test_probabilities_are_read_at_the_answers_first_word(server, engine, pieces, yes):
    server.script = [Answer([*pieces, *ending()])]
    [choice] = engine.choose(["Is it?"])
    assert choice.is_graded and choice.probabilities["yes"] == pytest.approx(yes)


@pytest.mark.parametrize(
    ("question", "text", "answer"),
    [
        ("Is it?", "**Yes**, it is.", "yes"),
        ("Is it?", "No.", "no"),
        (PETS, "Answer: B. a dog", "a dog"),
        (PETS, "A dog.", "a dog"),
        (PETS, "C", "nothing"),
    ],
)
def test_without_logprobs_the_text_decides_and_that_is_logged(server, engine, caplog, question, text, answer):
    server.script = [says(text)]
    [choice] = engine.choose([question])
    assert (choice.answer, choice.is_graded) == (answer, False)
    assert "no logprobs" in caplog.text


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Is it?", says("Nobody could say.")),
        ("Is it?", says("No image was attached.")),
        ("Is it?", says("no slots available")),
        ("Is it?", Answer([scored({"No": 0.98, "Yes": 0.01}), piece(content=" image came."), *ending()])),
        ("Is it?", believes(Banana=0.98, No=0.01, Yes=0.0001)),
        (PETS, says("A man is waving.")),
    ],
)
def test_nonsense_is_never_taken_for_an_answer(server, engine, question, answer):
    server.script = [answer]
    with pytest.raises(ModelError, match="none of the answers"):
        engine.choose([question])
