"""Questions about one event, charts, progress, and viewers who may not add rules."""

import pytest

from agent.ask.service import AskOptions
from tests.agent.fakes import make_event

pytestmark = pytest.mark.only_on("sqlite")  # Other tests make the same queries on both.

VIEWER, CHART = AskOptions(may_add_rules=False), AskOptions(wants_chart=True)
RULE, SCHEDULE = "tell me if anyone comes", "every day at 8am send me a summary"


def saved_rules(agent):
    return agent.rules.all(), agent.schedules.all()


@pytest.fixture
def coats(site, agent, video):
    site.script = [
        make_event(8, 12, "person", frames=["red"], crop="red"),
        make_event(20, 28, "person", "person", frames=["blue"], crop="blue"),
    ]
    agent.analyze(video, describe=False)


def test_a_question_is_about_its_event_unless_it_names_another(agent, coats):
    second = AskOptions(about=2)
    answer = agent.ask("How many people were there?", options=second)
    assert (answer.count, answer.event_ids) == (2, [2])
    assert agent.ask("how many people were in #1", options=second).event_ids == [1]
    assert "no event 99" in agent.ask("how many people", options=AskOptions(about=99)).answer


def test_progress_reports_the_window_and_each_image_and_can_cancel(site, agent, coats):
    steps = []
    answer = agent.ask("was there a person in red today", options=AskOptions(on_progress=steps.append))
    assert (answer.event_ids, {step.window == answer.window for step in steps}) == ([1], {True})
    assert [step.looks for step in steps] == list(range(site.models.count("choose") + 1))

    def cancel(step):
        if step.looks:
            raise KeyboardInterrupt

    site.models.calls.clear()
    with pytest.raises(KeyboardInterrupt):
        agent.ask("was there a person in blue today", options=AskOptions(on_progress=cancel))
    assert site.models.count("choose") == 0


@pytest.mark.parametrize("order", [RULE, SCHEDULE])
def test_a_viewer_can_neither_request_a_rule_nor_confirm_an_admin_s(agent, order):
    before = saved_rules(agent)
    assert "Only an admin" in agent.ask(order, conversation="a", options=VIEWER).answer
    agent.ask("yes", conversation="a", options=VIEWER)
    assert agent.ask(order, conversation="a").intent == "propose"
    agent.ask("yes", conversation="a", options=VIEWER)
    assert saved_rules(agent) == before


@pytest.mark.parametrize("options", [VIEWER, AskOptions(about=1)], ids=["a viewer's", "about an event"])
def test_a_yes_saves_no_rule_that_was_not_proposed(agent, coats, options):
    before = saved_rules(agent)
    agent.ask(RULE, conversation="a", options=options)
    agent.ask("yes", conversation="a")
    assert saved_rules(agent) == before


@pytest.mark.parametrize(
    ("question", "bars"),
    [
        ("how many people yesterday", 24),
        ("how many people on march 8", 23),
        ("how many cars last week", 7),
        ("how many dogs this week", 3),
    ],
)
def test_a_chart_has_a_bar_for_each_hour_or_day_and_adds_up_to_the_count(week, question, bars):
    plain, charted = week[0].ask(question), week[0].ask(question, options=CHART)
    assert (plain.figures, plain.answer) == ([], charted.answer)
    assert len({figure.label for figure in charted.figures}) == len(charted.figures) == bars
    assert sum(figure.count for figure in charted.figures) == plain.count > 0
