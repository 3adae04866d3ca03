"""The Live and Footage pages, and what a live event adds to its card."""

from datetime import UTC, datetime, timedelta

import pytest

from agent.results import CameraStatus, Crossing, Stay, Track
from camera.live.config import CameraConfig
from camera.live.roster import Roster
from tests.web.conftest import NOW, ZONE
from web.live import tile
from web.wording import name_places

WELL = CameraStatus(
    name="porch", online=True, state="watching", recording=True, decoding="all", last_seen=NOW, faults=[]
)


@pytest.mark.parametrize(
    ("changes", "badges"),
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
def test_badges_say_what_is_wrong(changes, badges):
    assert [badge.text for badge in tile(WELL.model_copy(update=changes), ZONE).badges] == badges


def test_a_camera_is_shown_as_text_and_without_its_password(client, agent, previews, tmp_path):
    name = '<b>a&b/"c"</b>'
    Roster(tmp_path / "data").put(CameraConfig(name=name, url="rtsp://127.0.0.1/a", password="hunter2"))
    pages = client.get("/live").text + client.get("/footage", params={"camera": name}).text
    assert ("&lt;b&gt;a&amp;b" in pages, "<b>" in pages, "hunter2" in pages) == (True, False, False)
    assert "Nothing to play" in pages
    assert client.get("/live/picture", params={"camera": name}).status_code == 404
    previews[name] = b"picture"
    assert client.get("/live/picture", params={"camera": name}).content == b"picture"


@pytest.mark.parametrize(
    "query",
    [
        "minutes=0",
        "minutes=61",
        "minutes=nan",
        "start=noon",
        "start=0001-01-01T00:00",
        "start=9999-12-31T23:59",
    ],
)
def test_a_span_that_cannot_be_is_refused(client, query):
    assert client.get(f"/footage?camera=porch&{query}").status_code == 400


def test_a_span_is_in_the_sites_zone_and_stops_short_of_the_present(client, agent, monkeypatch, tmp_path):
    Roster(tmp_path / "data").put(CameraConfig(name="porch", url="rtsp://127.0.0.1/a"))
    asked = []
    monkeypatch.setattr(agent, "is_recorded", lambda _, *span: asked.append(span))
    client.get("/footage?camera=porch&start=2026-03-03T11:58&minutes=10")
    assert asked == [(datetime(2026, 3, 3, 17, 58, tzinfo=UTC), NOW - timedelta(seconds=2))]


def test_places_give_the_longest_visit_and_count_crossings():
    def track(dwells_s, *directions):
        zones = [Stay(zone="porch", start=NOW, end=NOW, dwell_seconds=each) for each in dwells_s]
        crossings = [Crossing(line="gate", at=NOW, direction=each) for each in directions]
        return Track(label="person", start=NOW, end=NOW, zones=zones, crossings=crossings)

    tracks = [track([5, 7], "out", "in"), track([9], "in")]
    assert name_places(tracks) == ["porch, 12 s", "gate: 2 in, 1 out"]
