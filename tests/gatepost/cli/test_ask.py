"""`ask`, `search`, `look` and `name`, from the command line."""

import pytest
from PIL import Image


@pytest.fixture
def analysed(run, video):
    run("analyze", video, "--start", "2026-03-02T08:00", "--no-describe")


def test_a_conversation_goes_on_from_one_command_to_the_next(run, analysed):
    def ask(text):
        return run("ask", text, "--conversation", "mine", "--now", "2026-03-03T09:00", "--json").json

    assert ask("how many people today")["count"] == 0
    assert ask("and yesterday?")["count"] == 2
    assert ask("was the second one in blue")["answer"].startswith("Yes.")


def test_a_form_is_asked_and_its_conversation_is_listed_shown_and_removed(run, analysed):
    answer = run("ask", "--form", '{"intent": "count", "labels": ["person"]}', "-c", "mine", "--json").json
    assert (answer["count"], answer["reading"]["source"]) == (2, "form")
    assert run("conversation", "list").out.startswith("mine: Question: how many; What: person")
    assert answer["headline"] in run("conversation", "show", "mine").out
    assert run("conversation", "remove", "mine", "--json").json == {"conversations": []}
    early = '{"intent": "count", "labels": ["person"], "periods": [{"end": "2000-01-01T08:00"}]}'
    assert run("ask", "--form", early, "--json").json["parts"][-1]["text"].endswith("08:00")


def test_the_gaps_take_one_line_unless_asked_for(run, analysed):
    question = ("ask", "how many people yesterday", "--now", "2026-03-03T09:00")
    assert run(*question).out.count("Not watched") == 1
    assert "Not watched: porch from Mon 2 Mar 2026 00:00 to 08:00" in run(*question, "--gaps").out


def test_things_are_named_listed_and_forgotten(run, analysed):
    assert run("name", "add", "the courier", "--event", 1).out == "the courier: person, from #1\n"
    assert run("name", "list", "--json").json["names"][0]["event_ids"] == [1]
    assert run("ask", "did the courier come", "--json").json["event_ids"] == [1]
    assert run("name", "remove", "the courier", "--json").json == {"names": []}


def test_search_takes_a_picture_an_event_and_filters(run, analysed, tmp_path):
    def ids(*arguments):
        return [each["event_id"] for each in run("search", *arguments, "--json").json["results"]]

    Image.new("RGB", (40, 40), "blue").save(tmp_path / "blue.png")
    assert (ids("--image", tmp_path / "blue.png"), ids("--like", 2)) == ([2, 1], [1])
    assert ids("red", "--start", "2026-03-02T08:00:08", "--label", "person", "--camera", "porch") == [2]


def test_look_answers_for_one_moment_and_makes_no_store(run, video, data):
    red, blue = (run("look", video, "Is the wall red?", "--at", at, "--json").json for at in (4, 10))
    assert (red["answer"], blue["answer"], data.exists()) == (True, False, False)
    assert red["probability"] > 0.9 > 0.1 > blue["probability"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("look", "VIDEO", "Is it red?", "--at", 99), "ends before 99 s"),
        (("look", "VIDEO", "Is it red?", "--at", "nan"), "--at"),
        (("look", "VIDEO", "What is it?"), "a yes or a no"),
        (("look", "absent.mp4", "Is it red?"), "absent.mp4"),
        (("ask",), "TEXT, or --form"),
        (("ask", "--form", "{"), "the question is not JSON"),
        (("ask", "--form", '{"per": "year"}'), "in the question, per"),
        (("ask", "--form", '{"cameras": ["attic"]}'), "no camera is named attic"),
        (("conversation", "show", "x"), "no conversation x"),
        (("search",), "Give one of"),
        (("search", "red", "--like", 1), "Give one of"),
        (("search", "--like", 99), "no event 99"),
        (("search", "red", "--camera", "attic"), "attic"),
        (("search", "red on feb 30"), "no such date"),
        (("name", "add", "x", "--event", 1, "--track", 2), "no track 2"),
        (("name", "remove", "x"), "nothing is named"),
    ],
)
def test_bad_input_gets_one_line(run, analysed, video, arguments, cause):
    done = run(*(video if each == "VIDEO" else each for each in arguments))
    assert (done.status, len(done.errors), cause in done.errors[0]) == (2, 1, True)
