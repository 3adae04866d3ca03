"""The pages, as the server makes them."""

import html
import re

import pytest

from agent.alerts.schemas import RuleTestResult
from agent.ask.service import WHAT_CAN_BE_ASKED
from agent.language.parser import parse
from agent.query.reading import Choice, Parsed
from agent.query.rule import Rule
from agent.schemas import CrossingInfo, Track, ZoneVisitInfo
from camera.types import Label
from tests.agent.live import sql
from tests.web.conftest import HEALTHY_STATUS, NOW
from web.formatting import count_labels, describe_places, format_length
from web.pages.rendering import badges


def coats(page):
    return re.findall(r"(\w+) coat", page.partition('id="day-')[2])


def test_an_empty_store_says_what_to_do(admin, viewer):
    assert 'href="/welcome"' in admin.get("/").text
    assert "An admin can add a camera" in viewer.get("/").text
    assert "Nothing found" in admin.get("/?q=cat").text
    assert "No cameras yet" in admin.get("/live").text


def test_events_are_grouped_by_the_sites_days(admin, events):
    shown = re.findall(r"<h2>(Today|Yesterday)|(\w+) coat", admin.get("/").text.partition('id="day-')[2])
    assert ["".join(each) for each in shown] == ["Today", "blue", "green", "Yesterday", "red"]


def test_filters_narrow_the_list_and_blank_ones_do_not(admin, agent, events):
    agent.protect(events[1].id, True)
    queries = (
        "camera=&label=&day=",
        "day=2026-03-02",
        "day=2026-03-03&hour=1",
        "protected=true",
        "label=cat",
    )
    found = [coats(admin.get(f"/?{query}").text) for query in queries]
    assert found == [["blue", "green", "red"], ["red"], [], ["green"], []]


def test_pages_follow_on_with_no_gap_or_repeat(admin, events, monkeypatch):
    monkeypatch.setattr("web.pages.footage.PAGE_SIZE", 2)
    first = admin.get("/").text
    second = admin.get(html.unescape(re.search(r'rel="next" href="([^"]+)"', first)[1])).text
    assert (coats(first), coats(second), 'rel="next"' in second) == (["blue", "green"], ["red"], False)


@pytest.mark.parametrize(
    ("address", "status"),
    [
        ("/events/9", 404),
        ("/events/porch.mp4", 400),
        (f"/events/{2**70}", 400),
        ("/cameras/absent", 404),
        ("/absent", 404),
        ("/?cursor=soon", 400),
        ("/?day=0001-01-01", 400),
        ("/?day=9999-12-31", 400),
        ("/timeline?day=9999-12-31", 400),
        ("/timeline?at=0001-01-01T00:00", 400),
        (f"/?q={'x' * 2001}", 400),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_address_gets_a_page_with_a_way_back(admin, address, status):
    answer = admin.get(address)
    assert (answer.status_code, 'href="/"' in answer.text) == (status, True)
    assert "default-src 'none'" in answer.headers["content-security-policy"]


def test_a_viewer_sees_rules_and_answers_without_an_admins_controls(admin, viewer):
    controls = ("/rules/new", "DELETE /api/rules", 'href="/rules/1"')
    assert [[each in client.get("/rules").text for each in controls] for client in (admin, viewer)] == [
        [True] * 3,
        [False] * 3,
    ]
    body = {"text": "tell me if a car comes", "conversation": "a"}
    assert ["Save it" in client.post("/ask", json=body).text for client in (admin, viewer)] == [True, False]


def test_the_example_questions_are_understood(admin, agent):
    context = agent.parse_context()
    examples = re.findall(r'data-say="([^"]+)"', admin.get("/ask").text) + re.findall(
        r'"([^"]+)"', WHAT_CAN_BE_ASKED
    )
    assert [each for each in examples if parse(each, context, "either").status != "understood"] == []
    assert len(examples) > 6


def test_a_rule_that_ask_proposed_opens_in_the_editor(admin):
    admin.post("/ask", json={"text": "tell me if a car comes", "conversation": "a"})
    link = re.search(r'href="(/rules/new[^"]+)"', admin.get("/ask").text)[1]
    assert '"labels": ["car"]' in admin.get(html.unescape(link)).text


def test_the_editor_offers_choices_for_an_unclear_sentence_and_labels_a_models_reading(admin, monkeypatch):
    choice = Choice(label="Leave out <blorp>", text="tell me if a cat comes")
    readings = {
        "unclear": Parsed("unclear", Rule(), 'I do not know "blorp".', choices=(choice,)),
        "foreign": Parsed("understood", Rule(labels=["cat"]), source="model"),
    }
    monkeypatch.setattr("agent.alerts.rules.understand", lambda text, *_, **__: readings[text])
    page = admin.get("/rules/new?text=unclear").text
    assert 'href="/rules/new?text=tell+me+if+a+cat+comes">Leave out &lt;blorp&gt;' in page
    assert 'id="editor"' not in page
    assert "Read by a model" in admin.get("/rules/new?text=foreign").text


def test_every_event_of_an_answer_can_be_reached(admin, viewer, events, monkeypatch):
    monkeypatch.setattr("web.pages.ask.PAGE_SIZE", 2)
    turn = admin.post("/api/ask", json={"question": {"labels": ["person"]}, "conversation": "a"}).json()[
        "turn"
    ]
    first = admin.get(address := f"/ask/evidence?c=a&turn={turn}").text
    second = admin.get(html.unescape(re.search(r'rel="next" href="([^"]+)"', first)[1])).text
    assert [re.findall(r"(\w+) coat", page) for page in (first, second)] == [["blue", "green"], ["red"]]
    assert viewer.get(address).status_code == 404


def test_a_chart_does_not_show_unwatched_time_as_zero(admin, events):
    question = {"intent": "count", "per": "hour", "periods": [{"start": "2026-03-03T00:00-06:00"}]}
    admin.post("/ask", json={"question": question, "conversation": "a", "chart": True})
    titles = re.findall(r'<li title="([^"]+)"', admin.get("/ask?c=a").text)
    assert titles[0].endswith(", partly watched")
    assert {title.rpartition(": ")[2] for title in titles[1:]} == {"Not watched"}


def test_the_rules_page_marks_a_removed_camera_and_restores_a_schedule(admin, agent, camera):
    agent.rules.add(Rule(cameras=[camera.name]))
    agent.cameras.remove(camera.name)
    agent.schedules.remove(agent.schedules.all()[-1].id)
    page = admin.get("/rules").text
    assert ("Not working" in page, "removed: Database backup" in page) == (True, True)


@pytest.mark.parametrize(
    ("certainty", "mark"), [("unconfirmed", "Not confirmed"), ("doubted", "The model doubts it")]
)
def test_an_uncertain_alert_is_not_shown_as_fact(admin, agent, events, certainty, mark):
    addresses = ("/", "/alerts", f"/events/{events[0].id}")
    assert not any(mark in admin.get(address).text for address in addresses)
    sql(agent._ctx.media, f"UPDATE alerts SET certainty = '{certainty}'")
    assert all(mark in admin.get(address).text for address in addresses)


def test_a_trial_tells_not_checked_from_unsure(admin, agent, events, monkeypatch):
    unsure, failed, _ = ids = [event.id for event in events]
    verdicts, unchecked = {unsure: None, failed: None}, {failed: "The model is down."}
    result = RuleTestResult(days=7, event_ids=ids, verdicts=verdicts, unchecked=unchecked, absences=[])
    monkeypatch.setattr(agent.rules, "test", lambda *_: result)
    page = admin.post("/rules/trial", json={"rule": {"condition": "Is there a hat?"}}).text
    assert re.findall(r'<p class="small">([^<]+)', page) == [
        "The model is unsure.",
        "Not checked. The model is down.",
        "Not checked.",
    ]


def test_static_files_allow_no_path_traversal(anonymous):
    assert anonymous.get("/static/%2e%2e/app.py").status_code == 404


def test_a_crash_shows_no_internals(admin, agent, monkeypatch):
    monkeypatch.setattr(agent.browsing, "count_new_alerts", lambda: 1 / 0)
    answer = admin.get("/")
    assert (answer.status_code, "gatepost doctor" in answer.text) == (500, True)
    assert "ZeroDivision" not in answer.text


def test_the_system_page_renders_while_the_engine_is_down(admin, system):
    assert "900 hits and 100 misses" in admin.get("/system").text
    system.is_engine_up = False
    assert "The engine is restarting." in admin.get("/system").text


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({}, ["Watching"]),
        ({"decoding": "keyframes"}, ["Watching", "Keyframes only"]),
        ({"recording": False}, ["Watching", "Not recording"]),
        ({"recording": False, "decoding": None}, ["Watching a folder"]),
        ({"state": "frozen"}, ["Frozen"]),
        ({"state": "covered"}, ["Covered"]),
        ({"state": "offline", "recording": False}, ["Offline", "Not recording"]),
    ],
)
def test_badges_say_what_is_wrong(changes, shown):
    assert [badge.text for badge in badges(HEALTHY_STATUS.model_copy(update=changes))] == shown


def test_places_give_the_longest_visit_and_count_crossings():
    def track(dwells_s, *directions):
        zones = [ZoneVisitInfo(zone="porch", start=NOW, end=NOW, dwell_seconds=each) for each in dwells_s]
        crossings = [CrossingInfo(line="gate", at=NOW, direction=each) for each in directions]
        return Track(label="person", start=NOW, end=NOW, zones=zones, crossings=crossings)

    tracks = [track([5, 7], "out", "in"), track([9], "in")]
    assert describe_places(tracks) == ["porch, 12 s", "gate: 2 in, 1 out"]


def test_label_counts_and_lengths_are_formatted():
    assert count_labels([Label.DOG, Label.PERSON, Label.PERSON]) == ["2 people", "dog"]
    assert [format_length(s) for s in (0.2, 59.7, 3725)] == ["1 s", "1 min", "1 h 2 min"]


@pytest.mark.parametrize("rare", [1, 1000])
def test_a_label_finds_the_same_whether_it_is_rare_or_common(admin, events, monkeypatch, rare):
    monkeypatch.setattr("agent.db.filters.FEW_TRACKS", rare)
    assert coats(admin.get("/?label=person&day=2026-03-03").text) == ["blue", "green"]
    assert admin.get("/api/alerts?label=person").json()["alerts"]


@pytest.mark.parametrize("days", [1, 7, 14, 28])
def test_charts_are_drawn_for_any_period(admin, events, days):
    assert admin.get(f"/digests?days={days}").text.count("<li title=") == 24 + days
