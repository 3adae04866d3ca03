"""Answers from a store: a porch watched for 40 s from 08:00, and a yard for 40 s from 09:00."""

from datetime import timedelta

import pytest

from agent.ask.handlers import HANDLERS
from agent.errors import BadInput
from agent.query.question import Intent
from tests.agent.fakes import START, FakeSite, make_event, make_video

HOUR = timedelta(hours=1)


@pytest.fixture(scope="module")
def url(new_database):
    with new_database() as url:
        yield url


@pytest.fixture(scope="module")
def agent(tmp_path_factory, url):
    folder = tmp_path_factory.mktemp("ask")
    site = FakeSite(folder / "data", url=url)
    with site.open() as writer:
        writer.analyze(make_video(folder / "porch.mp4"), start=START)
        site.script = [make_event(2, 9, "car", "truck", "person"), make_event(20, 30, "animal")]
        writer.analyze(make_video(folder / "yard.mp4", shade=99), start=START + HOUR, describe=False)
    with site.open(write=False) as reader:
        yield reader


@pytest.mark.parametrize(
    ("text", "count", "event_ids"),
    [
        ("what happened", 5, [1, 2, 3, 4, 5]),
        ("how many people came", 5, [1, 2, 3, 4]),
        ("how many people on the porch today", 4, [1, 2, 3]),
        ("how many cars", 1, [4]),
        ("how many vehicles", 2, [4]),
        ("how many cars and animals", 2, [4, 5]),
        ("how many events in the yard", 2, [4, 5]),
        ("how many people in the last 3 hours", 1, [4]),
        ("was there a dog", 0, []),
    ],
)
def test_counts_and_citations(agent, text, count, event_ids):
    answer = agent.ask(text)
    assert (answer.count, answer.event_ids) == (count, event_ids)


def test_events_are_dated_where_a_weekday_could_be_either_of_two(agent):
    assert "#2 Mon 2 Mar 2026 08:00:20, porch" in agent.ask("what happened in the last 3 weeks").answer


def test_an_answer_states_its_window_and_what_it_counts(agent):
    answer = agent.ask("how many people came to the porch")
    assert answer.answer == (
        "4 people at porch, in 3 events.\nEvents: #1, #2, #3.\n"
        "Anyone who left and came back is counted again.\n"
        "Searched porch from Mon 2 Mar 2026 08:00 to 08:00:40 UTC."
    )
    assert (answer.window.start, answer.window.end, answer.gaps) == (START, START + timedelta(seconds=40), [])


def test_what_happened_lists_the_events(agent):
    assert (
        "#2 Mon 08:00:20, porch: Two people were seen over 3 seconds. A person in"
        in agent.ask("what happened").answer
    )


def test_yes_and_no(agent):
    assert agent.ask("did anyone come").answer.startswith("Yes, 5 people")
    assert agent.ask("was there a dog on the porch").headline == "No, no dogs at porch."
    assert "easily confused: 1 unidentified animal" in agent.ask("was there a dog in the yard").answer


def test_unwatched_time_is_named(agent):
    answer = agent.ask("was there a bus on the porch today")
    assert answer.headline == "No, no buses at porch today, in what was watched."
    assert answer.answer.endswith(
        "Not watched: porch, for most of that time. Only 40 s of video was analysed."
    )
    assert "Not watched: porch from Mon 2 Mar 2026 00:00 to 08:00 UTC" in answer.gap_details[0]
    assert [(gap.camera, gap.start, gap.end) for gap in answer.gaps] == [
        ("porch", START - 8 * HOUR, START),
        ("porch", START + timedelta(seconds=40), START + 4 * HOUR),
    ]


@pytest.mark.parametrize("text", ["what happened today", "did anyone come today", "how many cars today"])
def test_it_never_says_nothing_happened_of_unwatched_time(agent, text):
    answer = agent.ask(text, now=START + 24 * HOUR)
    assert answer.answer.startswith("I cannot say: there is no analysed footage today.")
    assert [(gap.camera, gap.start, gap.end) for gap in answer.gaps] == [
        (camera, answer.window.start, answer.window.end) for camera in ("porch", "yard")
    ]


def test_an_event_with_many_tracks_hides_no_earlier_event(site, video, monkeypatch):
    monkeypatch.setattr("agent.ask.matches.MAX_CITED", 2)
    site.script = [make_event(2, 5, "person"), make_event(10, 15, *["person"] * 20)]
    with site.open() as writer:
        writer.analyze(video, describe=False)
        assert writer.ask("how many people").event_ids == [1, 2]


def test_a_long_list_is_cut_but_its_count_is_not(agent, monkeypatch):
    monkeypatch.setattr("agent.ask.matches.MAX_CITED", 2)
    answer = agent.ask("how many events")
    assert (answer.count, answer.event_ids) == (5, [4, 5])
    assert "The latest 2 events" in answer.answer


@pytest.mark.parametrize("text", ["", "why " * 501])
def test_an_empty_or_overlong_question_is_refused(agent, text):
    with pytest.raises(BadInput):
        agent.ask(text)


def test_every_kind_of_question_has_a_handler():
    assert set(HANDLERS) == set(Intent)


@pytest.mark.parametrize("text", ["what happened today", "how many people came today", "why did he come"])
def test_the_text_is_the_headline_the_events_the_details_and_the_gaps(agent, text):
    answer = agent.ask(text)
    prose = [line for line in answer.answer.splitlines() if not line.startswith(("Events:", "#"))]
    assert prose == [answer.headline, *answer.details, *filter(None, [answer.gap_summary])]
    assert bool(answer.gap_summary) == bool(answer.gaps) == (answer.reading.status == "understood")
