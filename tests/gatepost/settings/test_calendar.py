"""The settings for the site's location and opening hours."""

from contextlib import closing

import pytest

from agent.query.calendar import Location
from gatepost.app import App
from gatepost.settings import load_settings
from gatepost.settings.location import read_location


@pytest.mark.parametrize(
    "text",
    [
        "-33.8568, 151.2153",
        "-33.8568,151.2153",
        "(\N{MINUS SIGN}33.8568 151.2153)",
        "-33,8568; 151,2153",
        "-33,8568, 151,2153",
        "33.8568° S, 151.2153° E",
        "33°51'24.5\"S 151°12'55.1\"E",
        "33°51\N{PRIME}24.5\N{DOUBLE PRIME}S 151°12\N{PRIME}55.1\N{DOUBLE PRIME}E",
        "https://maps.example/place/@-33.8568,151.2153,17z/data=1",
        "https://maps.example/#map=17/-33.8568/151.2153",
    ],
)
def test_a_location_is_read_as_maps_show_it(text):
    assert read_location(text) == pytest.approx((-33.8568, 151.2153), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("London", "latitude and then the longitude"),
        ("51.5074", "latitude and then the longitude"),
        ("51,5", "latitude and then the longitude"),
        ("151.2, -33.8", "a latitude is at most 90 degrees, not 151.2"),
        ("10, 181", "a longitude is at most 180"),
        ("-33.8 S, 151.2 E", "both a sign and the letter S"),
        ("33°61' S, 151° E", "60 or more minutes"),
    ],
)
def test_a_refused_location_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        read_location(text)


def test_the_calendar_follows_the_settings_with_no_restart(data, run):
    with closing(App(load_settings())) as app:
        assert app.agent.parse_context().calendar.location is None
        assert run("settings", "set", "location", "-33.8568,", "151.2153").status == 0
        assert run("settings", "set", "model", "--jsno").status != 0
        assert app.agent.parse_context().calendar.location == Location(-33.8568, 151.2153)
        assert (
            "Open 09:00 to 17:00, on Sat, Sun." in run("settings", "set", "opening_hours", "sat-sun 9-5").out
        )
        for refused in ("whenever", ","):
            assert "opening_hours: " in run("settings", "set", "opening_hours", refused).err
        assert [str(each) for each in app.agent.parse_context().calendar.opening_hours] == [
            "09:00 to 17:00, on Sat, Sun"
        ]
