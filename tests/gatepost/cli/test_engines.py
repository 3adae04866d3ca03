"""`gatepost engine`, and the other commands with an engine in use."""

import io
import json

import pytest

from gatepost.planning.inventory import needed_models
from gatepost.remotes import engine_registry, open_remote
from gatepost.settings import load_settings
from tests.support.mock_openai import ELSEWHERE, KEY, believes, cut_off_network, fails, mock_server, says
from vlm_engine.graphs import detr, siglip


@pytest.fixture
def server(run, monkeypatch):
    with mock_server() as server:
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{KEY}\n"))
        assert run("engine", "add", "near", server.url, "--model", "tiny", "--ask-key").status == 0
        yield server


def notes(run):
    checks = run("doctor", "--json").json["checks"]
    return " ".join(
        c["detail"] for c in checks if c["name"].startswith(("engine ", "models")) and c["status"] == "note"
    )


def test_events_are_described_by_the_chosen_engine(run, server, video):
    server.script = [says("The person is wearing a yellow hat.")]
    assert run("engine", "use", "near", "describe", "--json").json["tasks"]["ask"]["engine"] == "local"
    assert "yellow hat" in run("analyze", video, "--json").json["events"][0]["description"]
    assert set(server.keys) == {f"Bearer {KEY}"}
    assert run("engine", "list", "--json").json["engines"][0]["requests_today"] == len(server.bodies)


def test_a_fallback_shows_everywhere_and_the_key_nowhere(run, server, video, data, monkeypatch):
    monkeypatch.setenv("GATEPOST_LOG", "debug")
    server.script = [fails(404, f"nothing for {KEY}", {"X-Echo": KEY})]
    run("engine", "use", "near")
    analysis = run("analyze", video)
    assert "red coat" in analysis.out and "Engine near failed" in analysis.err
    assert "nothing for [key]" in notes(run)
    outcomes = [
        run("engine", *words, *how) for words in (["list"], ["test", "near"]) for how in ([], ["--json"])
    ]
    assert [each.status for each in outcomes] == [0, 0, 1, 1]
    assert KEY not in repr([analysis, outcomes])
    assert [p.name for p in data.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()] == [
        "engines.json"
    ]


def test_a_dead_engine_with_no_fallback_does_not_silence_an_alert(run, server, video):
    server.script = [fails(404)]
    run("engine", "use", "near", "--no-fallback")
    assert run("rule", "add", "tell me if someone is carrying a ladder", "--yes").status == 0
    noon = "2026-03-02T12:00"  # At night, the first rule would alert without any model.
    assert "Sending an alert unconfirmed" in run("analyze", video, "--start", noon).err
    assert "unconfirmed" in json.dumps(run("alert", "list", "--json").json)


def test_the_test_finds_quirks_and_a_model_that_cannot_see(run, server):
    server.script = [says("Hello"), says("Yes."), says('{"colour": "green"}'), says("I see no picture.")]
    trial = run("engine", "test", "near", "--json")
    assert (trial.status, [step["ok"] for step in trial.json["steps"]]) == (1, [True, True, True, False])
    assert "no logprobs" in notes(run)
    server.script = [says("Hello"), believes(Yes=0.9), says('{"colour": "green"}'), says("Red.")]
    assert (run("engine", "test", "near").status, notes(run)) == (0, "")


def test_a_key_can_stay_in_a_variable(run, server, data, monkeypatch):
    monkeypatch.delenv("NEAR_KEY", raising=False)
    run("engine", "add", "near", server.url, "--model", "tiny", "--key-env", "NEAR_KEY")
    assert "NEAR_KEY, which is not set" in notes(run)
    monkeypatch.setenv("NEAR_KEY", "another-secret")
    open_remote(load_settings(), "near").generate("hi")
    assert server.keys == ["Bearer another-secret"] and "secret" not in (data / "engines.json").read_text()


def test_no_local_vlm_is_needed_once_nothing_falls_back_to_it(run, server):
    run("engine", "use", "near", "--no-fallback")
    assert needed_models(load_settings()) == [siglip.MODEL, detr.MODEL]
    run("engine", "use", "near", "check")
    assert len(needed_models(load_settings())) == 3
    assert (
        run("engine", "remove", "near").status == 0
        and engine_registry(load_settings()).config().engines == {}
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("add", "local", ELSEWHERE, "--model", "m"), "name"),
        (("add", "b", f"{ELSEWHERE}?key={KEY}", "--model", "m"), "a login or a query"),
        (("add", "b", ELSEWHERE, "--model", " "), "model's name"),
        (("add", "b", ELSEWHERE, "--model", "m", "--key-env", KEY), "not its value"),
        (("add", "b", ELSEWHERE, "--model", "m", "--ask-key"), "No key"),
        (("use", "far"), "may not see pictures"),
        (("use", "far", "sing"), "not a task"),
        (("use", "nobody"), "there are: far"),
        (("test", "nobody"), "no engine"),
        (("remove", "nobody"), "no engine"),
    ],
)
def test_bad_input_gets_one_line(run, monkeypatch, arguments, cause):
    sent = cut_off_network(monkeypatch)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    run("engine", "add", "far", ELSEWHERE, "--model", "m")
    outcome = run("engine", *arguments)
    assert (outcome.status, len(outcome.errors), sent) == (2, 1, [])
    assert cause in outcome.err and KEY not in outcome.err
