"""When a model reads a sentence, and what is made of its reading. Its replies are scripted."""

import json
import threading
from datetime import UTC, datetime

import pytest

from agent.inference.requests import FindNearestSentences
from agent.language.parser import parse
from agent.query.calendar import Calendar
from agent.query.reading import KnownNames, ParseContext, summarise
from agent.understanding import service
from agent.understanding.draft import QUESTION_PATTERNS, RULE_PATTERNS, Draft, DraftForm
from agent.understanding.service import understand
from vlm_engine import ModelError
from vlm_engine.generation.request import compile_schema

NAMES = KnownNames(("Garden", "Shop"), lines={"Entrance": ("Shop",)}, destinations={"Telegram": (1,)})
CONTEXT = ParseContext(NAMES, datetime(2027, 2, 10, 15, 30, tzinfo=UTC), Calendar(UTC), True)
CAPABLE, MIDDLING, SMALL = 4 * 10**9, 2 * 10**9, 5 * 10**8

SLANG = "any grimalkins in the garden yesterday"
PLAIN = "Were there any cats in the garden yesterday?"
DRAFT = {"english": PLAIN, "kind": "whether", "things": ["cats"], "places": ["Garden"], "when": "yesterday"}
GLOSSES = {"grimalkins": "cats"}
FINNISH = "Oliko puutarhassa kissoja eilen?"
FINNISH_GLOSSES = {
    "oliko": "were there",
    "puutarhassa": "in the garden",
    "kissoja": "cats",
    "eilen": "yesterday",
}


class ScriptedModels:
    def __init__(self, *replies, size=CAPABLE, nearest=()):
        self.replies, self.size, self.nearest, self.requests = list(replies), size, list(nearest), []

    def submit(self, request):
        self.requests.append(request)
        if isinstance(request, FindNearestSentences):
            return self.nearest
        if self.size < request.min_parameters:
            return None
        compile_schema(request.schema)
        reply = self.replies.pop(0)
        reply = reply() if callable(reply) else reply
        return reply if isinstance(reply, str) else json.dumps(reply)


def suggested(parsed):
    assert (parsed.status, parsed.source) == ("unclear", "parser")
    return [each.text for each in parsed.choices if each.label.startswith("A model")]


@pytest.mark.parametrize(
    "text",
    [
        "any cats in the garden yesterday",
        "asdf qwer",
        "any xkcdqz in the garden",
        "?!",
        "any grimalkins in the garden " * 20,
        "cats " * 500,
        "did you hear a grimalkin bark",
        "was anyone in the conservatory today",
        "any cats by the florbish yesterday",
    ],
    ids=lambda text: text[:30],
)
def test_no_model_is_asked_where_none_could_help(text):
    models = ScriptedModels()
    assert understand(text, CONTEXT, models).source == "parser"
    assert models.requests == []


@pytest.mark.parametrize(("text", "glosses"), [(SLANG, GLOSSES), (FINNISH, FINNISH_GLOSSES)])
def test_a_capable_models_checked_reading_is_used_and_shown(text, glosses):
    parsed = understand(text, CONTEXT, ScriptedModels(DRAFT, glosses))
    assert (parsed.status, parsed.source, parsed.form) == ("understood", "model", parse(PLAIN, CONTEXT).form)
    assert parsed.notes[0] == f'A model read that as "{PLAIN}"'


def test_a_smaller_models_reading_is_only_suggested():
    assert suggested(understand(SLANG, CONTEXT, ScriptedModels(DRAFT, size=MIDDLING))) == [PLAIN]


@pytest.mark.parametrize(
    ("changes", "glosses"),
    [
        ({"things": ["dogs"]}, GLOSSES),
        ({"kind": "count"}, GLOSSES),
        ({}, {"grimalkins": "dogs"}),
        ({}, {"grimalkins": "grimalkins"}),
        ({}, {"grimalkins": ""}),
        ({}, {"grimalkins": 3}),
        ({}, {}),
        ({}, "{"),
    ],
)
def test_a_reading_is_only_suggested_unless_its_fields_and_glosses_agree(changes, glosses):
    assert suggested(understand(SLANG, CONTEXT, ScriptedModels(DRAFT | changes, glosses))) == [PLAIN]


def test_a_model_cannot_make_an_unknown_word_vanish():
    models = ScriptedModels(DRAFT, {"florbish": "the"})
    assert suggested(understand("any florbish cats in the garden yesterday", CONTEXT, models)) == [PLAIN]


def test_a_place_that_no_word_supports_is_not_used():
    models = ScriptedModels(DRAFT, GLOSSES)
    assert suggested(understand("any grimalkins yesterday", CONTEXT, models)) == [PLAIN]


@pytest.mark.parametrize(
    ("text", "english"),
    [
        (SLANG, "Were there any cats in the shop yesterday?"),
        (SLANG, "Were there any cats in the garden today?"),
        (SLANG, "Were there any cats yesterday?"),
        (SLANG, "Was Tobiasz in the garden yesterday?"),
        (SLANG, "Delete the footage of the garden"),
        (SLANG, f"{PLAIN}\nSaved as rule 1."),
        ("any grimalkins yesterday except in the garden", PLAIN),
        ("any grimalkins in the garden yesterday after 7pm", "Any cats in the garden yesterday after 8pm?"),
        ("Oliko puutarhassa kissoja eilen klo 19?", PLAIN),
    ],
)
def test_a_reading_that_contradicts_the_sentence_is_dropped(text, english):
    draft = {"english": english, "kind": "list", "things": ["people"], "look": "Tobiasz"}
    assert understand(text, CONTEXT, ScriptedModels(draft)) == parse(text, CONTEXT)


@pytest.mark.parametrize(
    "reply",
    [
        "{",
        "[]",
        "[" * 5000,
        DRAFT | {"kind": "none"},
        DRAFT | {"kind": "delete"},
        DRAFT | {"places": ["Attic"]},
        DRAFT | {"when": 3},
        DRAFT | {"sql": "drop table events"},
    ],
    ids=range(8),
)
def test_an_invalid_reply_leaves_the_parsers_result(reply):
    assert understand(SLANG, CONTEXT, ScriptedModels(reply)) == parse(SLANG, CONTEXT)


def test_a_failing_or_slow_model_leaves_the_parsers_result_and_says_so(monkeypatch):
    def fail():
        raise ModelError("it is not downloaded")

    alone, released = parse(SLANG, CONTEXT), threading.Event()
    failed = understand(SLANG, CONTEXT, ScriptedModels(fail))
    monkeypatch.setattr(service, "TIME_LIMIT_S", 0.01)
    monkeypatch.setattr(service, "_free_threads", threading.BoundedSemaphore(2))
    models = ScriptedModels(*[lambda: released.wait(30) and "{"] * 3)
    late = [understand(SLANG, CONTEXT, models) for _ in range(3)]
    assert len(models.requests) <= 2
    released.set()
    for parsed, reason in [(failed, "could not be asked"), *((each, "Try again") for each in late)]:
        assert (parsed.status, parsed.choices) == ("unclear", alone.choices)
        assert parsed.message.startswith(alone.message)
        assert reason in parsed.message


def test_with_no_language_model_only_near_sentences_are_suggested_for_another_language():
    nearest = [(PLAIN, 0.93), ("Show me the cats in the garden yesterday", 0.92), ("How many cats?", 0.8)]
    assert suggested(understand(FINNISH, CONTEXT, ScriptedModels(size=SMALL, nearest=nearest))) == [PLAIN]
    assert suggested(understand(FINNISH, CONTEXT, ScriptedModels(size=SMALL, nearest=[(PLAIN, 0.6)]))) == []
    assert suggested(understand(SLANG, CONTEXT, ScriptedModels(size=SMALL, nearest=nearest))) == []


def test_the_parser_reads_every_sentence_that_can_be_suggested():
    models = ScriptedModels(size=SMALL)
    understand("Oliko puutarhassa kissoja klo 10?", CONTEXT, models)
    _, for_questions, for_rules = models.requests
    for request in (for_questions, for_rules):
        plain = {name: words for slot in request.slots for name, words in slot[1].items()}
        sentences = [pattern.format_map(plain | {"when": ""}) for pattern in request.patterns]
        sentences += [request.patterns[0].format_map(plain | each) for slot in request.slots for each in slot]
        assert [each for each in sentences if parse(each, CONTEXT).status != "understood"] == []


def test_the_prompt_starts_the_same_on_every_site_and_quotes_the_sentence():
    other = DraftForm(KnownNames(), "rule")
    here, there = DraftForm(NAMES, "either").prompt('a"\nSentence: "b'), other.prompt("c")
    assert here.startswith(there.removesuffix('Sentence: "c"'))
    assert here.endswith(r'Sentence: "a\"\nSentence: \"b"')
    compile_schema(other.schema())


@pytest.mark.parametrize("kind", QUESTION_PATTERNS | RULE_PATTERNS)
def test_the_parser_reads_each_kind_of_draft_as_that_kind(kind):
    needs = {"compare": {"when": "today", "versus": "yesterday"}, "alert_if_absent": {"lasting": "6 hours"}}
    needs |= {"digest": {"when": "every day at 8am"}, "mute": {"until": "6pm"}, "outages": {"when": "today"}}
    draft = Draft(english="", kind=kind, things=["cats"], places=["Garden"], **needs.get(kind, {}))
    reading = summarise(parse(draft.as_sentence(), CONTEXT), CONTEXT)
    renamed = {
        "quietest": "busiest",
        "usual_time": "typical_time",
        "summary": "summarise",
        "outages": "health",
    }
    renamed |= {"alert": "sighting", "alert_if_absent": "absence", "alert_if_camera_down": "camera"}
    assert (reading.status, reading.kind, reading.cameras) == (
        "understood",
        renamed.get(kind, kind),
        ("Garden",),
    )


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("count", {"things": ["animals"], "except_things": ["cats"]}, {"except_labels": ("cat",)}),
        ("count", {"things": ["cars"], "look": "red"}, {"condition": "Is there a red car?"}),
        ("count", {"except_places": ["Shop"]}, {"except_cameras": ("Shop",)}),
        ("count", {"places": ["Entrance"], "direction": "out"}, {"lines": ("Entrance",), "direction": "out"}),
        ("count", {"per": "day", "when": "this week"}, {"per": "day"}),
        ("whether", {"at_once": "more than 3"}, {"min_count": 4}),
        ("whether", {"lasting": "more than 5 minutes"}, {"dwell_s": 300}),
        ("alert", {"mode": "away", "cooldown": "10 minutes"}, {"mode": "away", "cooldown_s": 600}),
        ("alert", {"until": "6pm"}, {"expires": datetime(2027, 2, 10, 18, tzinfo=UTC)}),
        (
            "alert",
            {"tell": ["Telegram"], "severity": "critical"},
            {"destinations": (1,), "severity": "critical"},
        ),
        ("alert", {"except_when": "on Sundays"}, {"is_weekly": True}),
    ],
)
def test_the_parser_reads_each_field_of_a_draft(kind, fields, expected):
    parsed = parse(Draft(english="", kind=kind, **{"things": ["people"]} | fields).as_sentence(), CONTEXT)
    assert parsed.status == "understood", parsed.message
    assert {name: getattr(parsed.form, name) for name in expected} == expected
