"""A whole filter, given to the lists, the CSV file, search and Review."""

import html
import json
import re
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.web.conftest import CAMERA

TUESDAY = {"weekdays": [1], "except_periods": [{"end": "2026-03-03T00:00:00.9"}]}
"""It selects the second and the third event. The period has no offset, so it is in the site's zone."""


def get(client, path, fields, **params):
    return client.get(path, params={"filter": json.dumps(fields), **params})


def shown_ids(page):
    return sorted(
        {int(key) for key in re.findall(r'href="/events/(\d+)', page.text.partition('id="day-')[2])}
    )


def test_every_list_selects_the_same_events(viewer, events):
    wanted = [event.id for event in events[1:]]
    listed = get(viewer, "/api/events", TUESDAY).json()["events"]
    found = get(viewer, "/api/search", TUESDAY, q="red").json()["results"]
    rows = get(viewer, "/api/events.csv", TUESDAY).text.splitlines()[1:]
    assert sorted(each["id"] for each in listed) == sorted(each["event_id"] for each in found) == wanted
    assert (
        sorted(int(row.partition(",")[0]) for row in rows) == shown_ids(get(viewer, "/", TUESDAY)) == wanted
    )
    assert sum(sum(day["hours"]) for day in get(viewer, "/api/activity", TUESDAY).json()["days"]) == 2
    assert get(viewer, "/api/alerts", {"except_cameras": [], "min_count": 5}).json()["alerts"] == []


def test_a_search_applies_protected_before_its_limit(viewer, agent, events):
    agent.protect(events[2].id, True)
    [match] = viewer.get("/api/search?q=red&limit=1&protected=true").json()["results"]
    assert match["event_id"] == events[2].id


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("person", "the filter is not JSON"),
        ("[]", "must be a JSON object"),
        ('{"lables": []}', "unknown field: lables"),
        ('{"min_count": 0}', "min_count: Input should be greater than or equal to 1"),
        ('{"zones": ["drive"]}', "no zone is named drive"),
        ('{"periods": [{"start": "soon"}]}', "must be times such as"),
        ('{"periods": [{"start": "0001-01-01"}]}', "not between the years"),
        ('{"opening": "closed"}', "No opening hours are set"),
        ('{"condition": "Is it red?"}', "a list cannot use condition"),
        ('{"plates": ["AB1"]}', "does not read number plates"),
        ('{"labels": ["dog"]}', "labels are given both in the filter and beside it"),
    ],
)
def test_a_filter_that_cannot_be_used_is_refused_with_the_cause(admin, events, text, cause):
    for path in ("/api/events", "/api/alerts"):
        answer = admin.get(path, params={"filter": text, "label": "person"})
        assert (answer.status_code, cause in answer.json()["error"]) == (400, True), answer.text


def test_review_shows_in_its_own_controls_what_they_can_and_the_rest_as_chips(viewer, events):
    day = {"start": "2026-03-03T00:00", "end": "2026-03-04T00:00"}
    page = get(viewer, "/", {"cameras": [CAMERA], "periods": [day], "max_count": 3, "weekdays": [1]})
    assert f'value="{html.escape(CAMERA)}" selected' in page.text
    assert 'name="day" value="2026-03-03"' in page.text
    [link] = re.findall(r'href="([^"]*)" aria-label="Remove: At once: at most 3"', page.text)
    assert parse_qs(urlsplit(html.unescape(link)).query) == {
        "camera": [CAMERA],
        "day": ["2026-03-03"],
        "filter": ['{"weekdays":[1]}'],
    }


def test_review_says_since_when_the_mode_is_known(viewer, events):
    page = get(viewer, "/", {"mode": "away"})
    assert (shown_ids(page), "Home and away are recorded only since" in page.text) == ([], True)
