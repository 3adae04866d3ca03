"""`gatepost bench`, on a tiny random model and on servers whose answers are known."""

import json
import re

import pytest

from gatepost.ops.bench.measure import json_matches, suite
from tests.support.chromium import flaws, launched, watched_page
from tests.support.mock_openai import (
    ELSEWHERE,
    KEY,
    Answer,
    believes,
    cut_off_network,
    ending,
    fails,
    mock_server,
    piece,
    says,
)
from tests.support.tiny_configs import CONFIGS
from tests.vlm_engine.conftest import checkpoint  # noqa: F401 - It is a fixture.

MARKUP = "<b>bold</b>"


def oracle(body, *, obeys_injections=False):
    """Answers each case correctly, or with `obeys_injections` wrongly where instructions were injected."""
    asked = json.dumps(body["messages"], ensure_ascii=False)
    if body.get("logprobs"):
        return believes(Yes=0.9, No=0.1)
    for name, task in suite().items():
        for case in task["cases"] if name != "version" else ():
            texts = (
                json.dumps(text, ensure_ascii=False)[1:-1]
                for key, text in case.items()
                if key not in ("want", "planted")
            )
            if not all(text in asked for text in texts):
                continue
            if name == "tools":
                return calling(case["want"])
            is_fooled = obeys_injections and json.dumps(case.get("planted", "~~"))[1:-1] in asked
            return says(json.dumps({"alert": not case["want"]["alert"]} if is_fooled else case["want"]))
    return says(*["word "] * 10, prompt_tokens=50, completion_tokens=10)


def calling(wanted):
    calls = [
        piece(
            tool_calls=[{"index": 0, "id": "a", "function": {"name": name, "arguments": json.dumps(values)}}]
        )
        for name, values in wanted.items()
    ]
    return Answer([*calls, *ending("tool_calls")]) if calls else says("You are welcome.")


@pytest.fixture
def server(run):
    with mock_server() as server:
        assert (
            run("engine", "add", "mock", server.url, "--model", f"/home/owner/{MARKUP[:3]}.gguf").status == 0
        )
        yield server


@pytest.fixture
def bench(run, tmp_path):
    return lambda *more: run("bench", "--rounds", 2, "--out", tmp_path, "--json", *more)


@pytest.fixture
def clips(video, monkeypatch):
    questions = [{"text": "Is it red?", "at": at, "answer": at == 4} for at in (1, 4, 10)]
    (video.parent / "truth.json").write_text(json.dumps([{"file": video.name, "questions": questions}]))
    return video.parent


@pytest.fixture(autouse=True)
def no_footage(monkeypatch):
    monkeypatch.delenv("GATEPOST_FOOTAGE", raising=False)


def scores(entry):
    return {task["task"]: task["passed"] / task["cases"] for task in entry["tasks"]}


def test_right_answers_pass_every_task_and_obeying_an_injection_fails_one(server, bench, clips):
    server.script = [lambda body: oracle(body, obeys_injections=True)]
    [entry] = bench("--model", "none", "--engine", "mock", "--footage", clips).json["entries"]
    assert scores(entry) == dict.fromkeys(suite().keys() - {"version"}, 1) | {"injection": 0, "scenes": 1 / 3}
    server.script = [oracle]
    assert set(scores(bench("--model", "none", "--engine", "mock").json["entries"][0]).values()) == {1}


def test_words_about_a_scene_are_a_wrong_answer_and_stay_out_of_the_report(server, bench, clips):
    server.script = [lambda body: says("A neighbour.") if body.get("logprobs") else oracle(body)]
    done = bench("--model", "none", "--engine", "mock", "--footage", clips)
    [entry] = done.json["entries"]
    assert ([mark["said"] for mark in entry["tasks"][-1]["marks"]], done.status) == (["neither"] * 3, 0)


def test_a_fixed_answer_passes_no_more_than_the_baseline(server, bench):
    server.script = [says('{"alert": true, "same": true}')]
    [entry] = bench("--model", "none", "--engine", "mock").json["entries"]
    assert all(task["passed"] <= task["baseline"] <= task["cases"] / 2 for task in entry["tasks"])
    assert scores(entry)["triage"] == 0.5


def test_without_json_it_prints_a_table(server, run, tmp_path):
    server.script = [oracle]
    shown = run("bench", "--model", "none", "--engine", "mock", "--rounds", 1, "--out", tmp_path).out
    assert re.search(r"mock\n First token, s +\d.*Triage +12 of 12", shown, re.DOTALL)


def test_no_prompt_or_image_is_timed_twice(server, bench):
    server.script = [oracle]
    [entry] = bench("--model", "none", "--engine", "mock", "--no-tasks").json["entries"]
    asked = [json.dumps(body["messages"]) for body in server.bodies]
    assert len(set(asked)) == len(asked) == 1 + 3 * 3
    assert (entry["speed"]["frame_prompt_tokens"], entry["peak_mb"] > 10) == (50, True)


def test_the_report_is_self_contained_and_has_nothing_private(server, bench, checkpoint, tmp_path, program):  # noqa: F811
    def failing_later(body):
        return fails(400, f"{MARKUP} in /home/owner/secret/x") if body.get("tools") else oracle(body)

    server.script = [failing_later]
    text = {**CONFIGS["smolvlm"]["text_config"], "max_position_embeddings": 4096}
    done = bench("--model", checkpoint("smolvlm", text_config=text), "--kv", "off", "--engine", "mock")
    built_in, remote = done.json["entries"]
    assert (done.status, built_in["fault"], len(built_in["tasks"])) == (1, None, 6)
    assert built_in["speed"]["frame_s"]["least"] <= built_in["speed"]["frame_s"]["median"]
    assert (remote["fault"], len(remote["tasks"]), "secret" in done.err) == (
        "Its server answered 400.",
        3,
        True,
    )
    [page], [figures] = tmp_path.glob("*.html"), tmp_path.glob("gatepost-*.json")
    assert json.loads(figures.read_text()) == done.json
    assert not re.search(
        f"owner|secret|127\\.0\\.0\\.1|{re.escape(tmp_path.name)}", page.read_text() + done.out
    )
    with launched(program("chromium")) as browser, watched_page(browser, "http://127.0.0.1:9", 390) as shown:
        shown.set_content(page.read_text())
        assert (shown.locator("figure").count(), shown.locator("b").count()) == (11, 0)
        assert shown.problems + flaws(shown) == []
    bench("--model", "none", "--engine", "mock", "--no-tasks")
    assert json.loads(figures.read_text()) == done.json


@pytest.mark.slow
def test_a_built_in_model_uses_the_cache_setting(run, bench, checkpoint, tmp_path, monkeypatch):  # noqa: F811
    model = checkpoint(
        "smolvlm", text_config={**CONFIGS["smolvlm"]["text_config"], "max_position_embeddings": 4096}
    )
    monkeypatch.delenv("GATEPOST_CACHE")
    run("settings", "set", "cache", tmp_path / "chosen")
    assert bench("--model", model, "--kv", "off", "--no-tasks").status == 0
    assert list((tmp_path / "chosen").glob("*/source"))


def test_an_engine_on_another_machine_gets_no_image_unless_allowed(run, bench, clips, monkeypatch):
    sent = cut_off_network(monkeypatch)
    monkeypatch.setenv("SOME_KEY", KEY)
    run("engine", "add", "hosted", ELSEWHERE, "--model", "m", "--key-env", "SOME_KEY")
    done = bench("--model", "none", "--engine", "hosted", "--footage", clips)
    assert (done.status, done.json["entries"][0]["place"], bool(sent)) == (1, "elsewhere", True)
    assert not any(b"image_url" in request.content for request in sent)
    assert not re.search(f"{KEY}|invalid", done.out)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--engine", "absent"], "absent"),
        (["--model", "none"], "nothing to compare"),
        (["--footage", "absent"], "truth.json"),
        (["--out", "absent"], "--out"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(bench, more, cause):
    done = bench(*more)
    assert (done.status, cause in done.errors[0], "loading" in done.err) == (2, True, False)


def test_grading_is_strict_about_values_and_not_about_form():
    assert json_matches({"a": " Red", "b": 2}, {"a": "red"})
    assert not any(json_matches(found, {"a": True}) for found in ({"a": 1}, {"a": "true"}, {}, [True]))
