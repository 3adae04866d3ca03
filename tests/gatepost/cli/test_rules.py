"""Building and changing rules and schedules from the command line."""

import json

import pytest

from agent.alerts.fields import FIELDS
from agent.query.reading import Choice, Parsed
from agent.query.rule import Rule
from gatepost.cli.form_options import _OPTIONS

DOG = Rule(labels=["dog"])


@pytest.fixture
def readings(monkeypatch):
    """Sentences, and how they are read."""
    known = {
        "perro": Parsed("understood", DOG, source="model"),
        "dog blorp": Parsed(
            "unclear", DOG, "What is blorp?", ("blorp",), (Choice(label="Leave it out", text="dog"),)
        ),
        "dog": Parsed("understood", DOG),
    }
    monkeypatch.setattr("agent.alerts.rules.understand", lambda text, *_, **__: known[text])


def answer(monkeypatch, *replies):
    left = iter(replies)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.prompt", lambda *_, **__: next(left))
    monkeypatch.setattr("typer.confirm", lambda *_, **__: next(left))


def test_every_field_has_an_option():
    assert {each.field for each in _OPTIONS} == set().union(*FIELDS.values()) - {"job", "trigger"}


def test_a_rule_is_built_from_options_and_changed_in_place(run):
    run("notify", "add", "json://127.0.0.1:9/unused", "--name", "Wife")
    options = ("--label", "dog,cat", "--hours", "sunset-6", "--except-time", "sat,sun 20-22", "--to", "wife")
    added = run("rule", "add", *options, "--expires", "2h", "--cooldown", "5m", "--json").json
    assert (added["id"], added["reading"]["source"], added["rule"]["destinations"]) == (4, "form", [1])
    assert added["rule"]["except_times"] == [{"hours": ["20:00:00", "22:00:00"], "weekdays": [5, 6]}]
    assert "rule 4 is the same" in run("rule", "add", "--form", json.dumps(added)).out
    edited = run(
        "rule", "edit", 4, "--label", "car", "--clear", "hours", "--clear", "except-time", "--json"
    ).json
    assert (edited["id"], edited["text"]) == (4, "Car")
    assert edited["rule"] == added["rule"] | {"labels": ["car"], "hours": None, "except_times": []}
    retold = run("rule", "edit", 4, "--text", "tell me about birds", "--yes", "--json").json
    assert (retold["text"], retold["rule"]["labels"], retold["rule"]["cooldown_s"]) == (
        "tell me about birds",
        ["bird"],
        300,
    )
    assert "Saved as schedule 6" in run("rule", "edit", 4, "--kind", "check", "--held-for", "10m").out
    assert "not at both" in run("schedule", "set", 6, "--at", "8").err
    assert "(cannot work; next" in run("schedule", "list").out


def test_a_removed_schedule_is_restored(run):
    run("schedule", "remove", 5)
    assert "Removed: Database backup" in run("schedule", "list").out
    assert run("schedule", "restore", "--json").json["schedules"][-1]["text"] == "Database backup"


def test_a_model_s_reading_is_saved_only_once_it_is_confirmed(run, readings, monkeypatch):
    refused = run("rule", "add", "perro", "--yes")
    assert (refused.status, "Read by: a model" in refused.out) == (2, True)
    assert """--form '{"labels":["dog"]}'""" in refused.err
    answer(monkeypatch, False, True)
    assert [run("rule", "add", "perro", "--yes").status for _ in range(2)] == [1, 0]
    assert [each["text"] for each in run("rule", "list", "--json").json["rules"][3:]] == ["perro"]


def test_an_unclear_sentence_offers_choices(run, readings, monkeypatch):
    tried = run("rule", "try", "dog blorp", "--json")
    document = json.loads(tried.out)
    assert (tried.status, document["rule"], document["reading"]["status"]) == (2, None, "unclear")
    assert "1. Leave it out: dog" in run("rule", "try", "dog blorp").out
    assert run("rule", "add", "dog blorp", "--yes").status == 2
    answer(monkeypatch, 1, True)
    assert "Saved as rule 4: dog" in run("rule", "add", "dog blorp").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("rule", "add"), "Give a sentence"),
        (("rule", "edit", 1), "Say what to change"),
        (("rule", "edit", 99, "--label", "dog"), "no rule 99"),
        (("rule", "edit", 1, "--label", "dragon"), "labels"),
        (("rule", "edit", 1, "--hours", "late"), "--hours"),
        (("rule", "edit", 1, "--days", ""), "--days"),
        (("rule", "edit", 1, "--to", "nobody"), "no destination is named"),
        (("rule", "edit", 1, "--clear", "colour"), "--clear"),
        (("rule", "edit", 1, "--every", "5m"), "has no every"),
        (("rule", "edit", 1, "--form", "[1"), "not JSON"),
        (("rule", "edit", 1, "--form", '{"trigger": []}'), "kind"),
        (("rule", "reading", 1, "new"), "no new reading"),
        (("schedule", "set", 5, "--label", "dog"), "backup cannot use labels"),
        (("notify", "quiet", "00:00-00:00"), "different time"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, cause):
    done = run(*arguments)
    assert (done.status, len(done.errors), cause in done.errors[0]) == (2, 1, True)
