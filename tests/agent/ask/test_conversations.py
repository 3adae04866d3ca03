"""Follow-up questions, over the seeded fortnight."""

from datetime import timedelta

import pytest

from agent.ask.conversations import conversation_key
from agent.errors import NotFound, StoreError
from agent.query.question import Question
from agent.query.reading import Choice, Parsed
from agent.query.rule import Rule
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


def test_a_conversation_can_be_listed_read_again_and_deleted(week):
    agent, mine = week[0], conversation_key("c", "user 1")
    first = agent.ask("what happened yesterday", conversation=mine)
    second = agent.ask(first.reading.question.changed(cameras=["porch"]), conversation=mine)
    agent.ask("what happened today", conversation=conversation_key("c", "user 10"))
    [listed] = agent.conversations.all("user 1")
    assert (listed.id, listed.title, listed.turns) == ("c", "what happened yesterday", 2)
    turns = agent.conversations.get("c", "user 1").turns
    assert [turn.answer for turn in turns] == [first, second]
    assert "Cameras: porch" in turns[1].question
    assert facts(agent.ask("and today?", conversation=mine)) == facts(
        agent.ask("what happened on the porch today")
    )
    for call in (agent.conversations.get, agent.conversations.delete):
        with pytest.raises(NotFound):
            call("c", "user 2")
    agent.conversations.delete("c", "user 1")
    assert (agent.conversations.all("user 1"), len(agent.conversations.all("user 10"))) == ([], 1)


def test_evidence_pages_go_through_every_event(week):
    conversations, offset, paged = week[0].conversations, 0, []
    answer = week[0].ask(Question(cameras=["porch"]), conversation=conversation_key("pages", "user 3"))
    while offset is not None:
        page = conversations.evidence(answer.turn, "user 3", offset, 100)
        paged, offset = paged + page.evidence, page.next_offset
    assert [each.event_id for each in paged] == answer.event_ids[::-1]
    assert page.total == len(paged) > 200
    with pytest.raises(NotFound):
        conversations.evidence(answer.turn, "user 4")


def test_deleting_an_event_erases_it_from_a_stored_answer(site, agent, video):
    agent.analyze(video, describe=False)
    sql(site, "UPDATE events SET description = 'A secret.' WHERE id = 2")
    assert "A secret." in agent.ask(Question(intent="count"), conversation="c").model_dump_json()
    agent.browsing.delete([2])
    assert "secret" not in repr(sql(site, "SELECT * FROM turns"))
    [turn] = agent.conversations.get("c").turns
    assert (turn.answer.evidence, "was removed" in turn.answer.headline) == ([], True)


@pytest.fixture
def readings(monkeypatch):
    """Sentences, and what each is read as. Each can be read only once."""
    readings = {}
    monkeypatch.setattr("agent.ask.service.understand", lambda text, *_: readings.pop(text))
    return readings


@pytest.mark.parametrize(
    ("reply", "picked"), [("1", "cats"), ("the second one", "cars"), ("The last.", "cars")]
)
def test_an_unclear_answer_names_the_words_and_a_reply_picks_a_choice(agent, readings, reply, picked):
    choices = tuple(Choice(label=f"Read it as {word}", text=f"any {word}") for word in ("cats", "cars"))
    readings["any cas"] = Parsed(
        "unclear", message="That is unclear.", unknown_words=("cas",), choices=choices
    )
    readings[f"any {picked}"] = Parsed("understood", Question(labels=[picked[:-1]]))
    answer = agent.ask("any cas", conversation="c")
    assert ('"cas"' in answer.headline, answer.reading.choices) == (True, choices)
    assert answer.answer.splitlines()[1:3] == ["1. Read it as cats: any cats", "2. Read it as cars: any cars"]
    assert agent.ask(reply, conversation="c").reading.labels == (picked[:-1],)


def test_yes_saves_the_form_that_was_shown_without_reading_the_sentence_again(site, agent, readings):
    rule, text = Rule(labels=["dog"], dwell_s=30), "avísame si el perro se queda"
    readings[text] = Parsed("understood", rule, notes=("A model read that.",), source="model")
    before, proposed = len(agent.rules.all()), agent.ask(text, conversation="c")
    assert (proposed.reading.source, "A model read that." in proposed.answer) == ("model", True)
    assert len(agent.rules.all()) == before
    assert agent.ask("yes", conversation="c").answer.startswith("Saved as rule")
    assert agent.rules.all()[-1].rule == proposed.proposal.rule == rule


def test_a_proposal_lapses(site, agent, readings):
    readings["dogs"] = Parsed("understood", Rule(labels=["dog"]))
    before = agent.rules.all()
    agent.ask("dogs", conversation="c")
    site.now += timedelta(hours=1)
    assert agent.ask("yes", conversation="c").answer.startswith("Nothing was saved")
    assert agent.rules.all() == before
