"""Follow-up questions, over the seeded fortnight."""

from datetime import timedelta

import pytest

from agent.errors import StoreError
from tests.agent.live import sql

pytestmark = pytest.mark.only_on("sqlite")  # Other tests make the same queries on both.


def facts(answer):
    return answer.intent, answer.windows, answer.count, answer.event_ids


@pytest.mark.parametrize(
    ("first", "then", "means"),
    [
        ("how many times did the dog go out this week", "and last week?", "how many dogs last week"),
        ("how many people after 6pm this week", "and last week", "how many people after 6pm last week"),
        ("how many people yesterday", "and in the morning?", "how many people yesterday morning"),
        ("how many people on the porch today", "what about cats", "how many cats on the porch today"),
        ("how many people on the porch today", "and the driveway?", "how many people on the driveway today"),
        ("was there a truck today", "yesterday?", "was there a truck yesterday"),
        ("any cars on monday", "how many?", "how many cars on monday"),
        ("any cars on monday", "busiest hour?", "busiest hour for cars on monday"),
        ("was there a cat today", "did it come on sunday", "was there a cat on sunday"),
        ("how many cars today", "compared to yesterday?", "cars today vs yesterday"),
        ("what happened last night", "any cars", "any cars last night"),
        ("what happened last night", "how many dogs ever", "how many dogs"),
        ("was there a dog today", "when", "when did the dog come today"),
        ("how many people on monday", "how many of them after 6pm", "how many people after 6pm on monday"),
        ("what happened on monday", "how many of them were cars", "how many cars on monday"),
        ("how many people last week", "how long did they stay", "how long did people stay last week"),
        ("how many cars on monday", "and the day before", "how many cars on sunday"),
        ("any cats last night", "and the night before", "any cats monday night"),
        ("how many people last night", "and today", "how many people today"),
        ("how many people on the porch today", "and all cameras", "how many people today"),
        ("was the back yard down last week", "for how long", "was the back yard down last week"),
        ("how many customers yesterday", "how many left", "how many people left the shop yesterday"),
        ("did the cat come back last night", "and did the dog come back", "was there a dog last night"),
        ("was the porch down last week", "and the back yard?", "was the back yard down last week"),
        (
            "how many customers saturday vs last saturday",
            "busiest hour?",
            "busiest hour for customers on march 7 and february 28",
        ),
    ],
)
def test_a_follow_up_means_what_the_whole_question_would(week, request, first, then, means):
    agent, thread = week[0], request.node.name
    agent.ask(first, conversation=thread)
    agent.ask("what is the capital of france", conversation=thread)
    expected = agent.ask(means)
    assert expected.window
    assert facts(agent.ask(then, conversation=thread)) == facts(expected)


def test_an_ordinal_picks_from_the_list_that_was_shown(week):
    agent, seen = week
    shown = [each.event_id for each in agent.ask("who was on the porch this week", conversation="a").evidence]
    assert agent.ask("show me the second one", conversation="a").event_ids == [shown[1]]
    assert agent.ask("and the last one", conversation="a").event_ids == [shown[-1]]
    stays = [t.end - t.start for t in seen if t.event_id == shown[-1] and t.label == "person"]
    assert agent.ask("how long did he stay", conversation="a").seconds == sum(stays, timedelta()).seconds
    assert "points to" in agent.ask("the second one", conversation="another").answer
    agent.ask("when did the last truck come", conversation="a")
    assert "had only 1" in agent.ask("the third one", conversation="a").answer


def test_a_conversation_outlives_the_process_but_only_the_newest_turns_are_kept(site, video, monkeypatch):
    with site.open() as agent:
        agent.analyze(video, describe=False)
        agent.ask("how many people today", conversation="home")
    with site.open() as agent:
        assert agent.ask("and yesterday", conversation="home").intent == "count"
        monkeypatch.setattr("agent.db.conversations.MAX_TURNS", 1)
        agent.ask("what happened", conversation="other")
    assert sql(site, "SELECT conversation FROM turns") == [("other",)]
    with site.open(write=False) as reader, pytest.raises(StoreError, match="not open for writing"):
        reader.ask("what happened", conversation="home")
