"""The pages, as the server makes them."""

import html
import re

import pytest

from agent.schemas import CrossingInfo, Track, ZoneVisitInfo
from camera.types import Label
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
