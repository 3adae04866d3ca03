"""The events that a filter selects, checked against the same rules in plain Python."""

import random
from dataclasses import dataclass, replace
from datetime import UTC, datetime, time, timedelta

import pytest
from pydantic import ValidationError
from sqlmodel import delete, select

from agent.db import filters
from agent.db.alert_tables import DestinationRow, ModeChangeRow
from agent.db.cameras import ensure_camera
from agent.db.modes import mode_spans, record_mode
from agent.db.stays import once_per_stay
from agent.db.tables import CrossingRow, EventRow, TrackRow, ZoneVisitRow
from agent.errors import BadInput
from agent.query.calendar import Calendar, WeeklyHours
from agent.query.filter import Filter
from agent.selection import find_peaks, find_sightings, select_events
from agent.times import Span

MONDAY = datetime(2026, 3, 2, tzinfo=UTC)
HOUR = timedelta(hours=1)
NOW = 100
"""In these tests, time is whole hours after `MONDAY`, so that many things begin and end together."""
CALENDAR = Calendar(UTC, opening_hours=(WeeklyHours(hours=(time(9), time(17)), weekdays=(0, 1, 3)),))
MODES = {20: "away", 41: "home", 60: "away", 75: "home"}
CAMERAS, LABELS, ZONES, LINES = ("a", "b", "c"), ("person", "car", "dog"), ("step", "path"), ("gate", "door")
NOT_FROM_TRACKS = {"names", "except_names", "condition", "negate_condition"}
REFUSED = {"plates": "AB1", "sounds": "bark", "actions": "fall"}


@dataclass
class Track:
    label: str
    start: int
    end: int
    visits: list
    crossings: list
    left: float | None = None
    """Where it stands still. If None, it has no path."""


def at(hours):
    return MONDAY + hours * HOUR


def random_track(rng, origin):
    start = origin + rng.randrange(4)
    end = start + rng.randrange(5)
    visits = []
    for zone in ZONES:
        edges = sorted(rng.randint(start, end) for _ in range(2 * rng.randrange(3)))
        visits += [(zone, *pair) for pair in zip(edges[::2], edges[1::2], strict=True)]
    crossings = [
        (rng.choice(LINES), rng.choice(["in", "out"]), rng.randint(start, end))
        for _ in range(rng.randrange(3))
    ]
    return Track(rng.choice(LABELS), start, end, visits, crossings)


def store(session, camera, tracks):
    start, end = min(track.start for track in tracks), max(track.end for track in tracks)
    camera_id = ensure_camera(session, camera).id
    event = EventRow(
        camera_id=camera_id, start_at=at(start), end_at=at(end), description="", described_by="tracks"
    )
    session.add(event)
    session.flush()
    for track in tracks:
        row = TrackRow(
            event_id=event.id,
            label=track.label,
            confidence=1,
            start_at=at(track.start),
            end_at=at(track.end),
            path=[] if track.left is None else [[0, track.left, 0.2, track.left + 0.2, 0.8]] * 2,
        )
        session.add(row)
        session.flush()
        for zone, first, last in track.visits:
            session.add(ZoneVisitRow(track_id=row.id, zone=zone, start_at=at(first), end_at=at(last)))
        for line, direction, hour in track.crossings:
            session.add(CrossingRow(track_id=row.id, line=line, direction=direction, crossed_at=at(hour)))
    return event.id


def set_modes(session, modes):
    session.exec(delete(ModeChangeRow))
    for hour, mode in modes.items():
        record_mode(session, mode, at(hour))


def random_fields(rng):
    def some(names):
        return rng.sample(names, rng.randint(1, 2))

    def period():
        start = rng.randrange(NOW)
        return {"start": at(start), "end": at(start + rng.randint(1, 60))}

    def hours():
        return [time(rng.randrange(24)), time(rng.randrange(24))]

    return {
        "labels": some(LABELS),
        "except_labels": some(LABELS),
        "together": True,
        "cameras": some(CAMERAS),
        "except_cameras": some(CAMERAS),
        "zones": some(ZONES),
        "except_zones": [rng.choice(ZONES)],
        "lines": some(LINES),
        "direction": rng.choice(["in", "out"]),
        "periods": [period(), period()],
        "except_periods": [period()],
        "hours": hours(),
        "weekdays": some(range(5)),
        "also_times": [{"hours": hours()}],
        "except_times": [{"hours": hours(), "weekdays": some(range(5))}],
        "opening": rng.choice(["open", "closed"]),
        "mode": rng.choice(["home", "away"]),
        "dwell_s": 3600 * rng.randint(1, 3),
        "max_dwell_s": 3600 * rng.randint(0, 3),
        "min_count": rng.randint(1, 3),
        "max_count": rng.randint(1, 3),
    }


def random_filter(rng):
    while True:
        fields = {key: value for key, value in random_fields(rng).items() if rng.random() < 0.2}
        if rng.random() < 0.15:
            fields |= {"labels": rng.sample(LABELS, 2), "together": True}
        try:
            return Filter(**fields)
        except ValidationError:
            continue


def is_in_weekly(times, hour):
    for each in times:
        first, last = (clock.hour for clock in each.hours or (time(), time()))
        since = (hour - first) % 24
        if since < ((last - first) % 24 or 24) and (hour - since) // 24 % 7 in (each.weekdays or range(7)):
            return True
    return False


def selected_hours(form, last):
    def is_in(periods, hour):
        return any(each.start <= at(hour) < each.end for each in periods)

    return {
        hour
        for hour in range(last)
        if (not form.periods or is_in(form.periods, hour))
        and not is_in(form.except_periods, hour)
        and (not form.weekly_times or is_in_weekly(form.weekly_times, hour))
        and not is_in_weekly(form.except_times, hour)
        and form.opening in (None, "open" if is_in_weekly(CALENDAR.opening_hours, hour) else "closed")
        and form.mode in (None, [None, *(mode for since, mode in MODES.items() if since <= hour)][-1])
    }


def expected_peak(form, hours, camera, tracks):
    """Returns the most matching objects at once, or None if the event does not match."""

    def is_seen(start, end):
        return not hours.isdisjoint(range(start, end + 1))

    def matches(track):
        visits = [(start, end) for zone, start, end in track.visits if zone in form.zones]
        stay_s = 3600 * (sum(end - start for start, end in visits) if form.zones else track.end - track.start)
        crossed = (
            hour in hours
            for line, way, hour in track.crossings
            if line in form.lines and form.direction in (None, way)
        )
        return (
            track.label in (form.labels or LABELS)
            and track.label not in form.except_labels
            and is_seen(track.start, track.end)
            and (not form.zones or any(is_seen(*visit) for visit in visits))
            and not any(zone in form.except_zones for zone, *_ in track.visits)
            and (not form.lines or any(crossed))
            and form.dwell_s <= stay_s <= (stay_s if form.max_dwell_s is None else form.max_dwell_s)
        )

    is_about_tracks = form.selected_labels or form.zones or form.except_zones or form.lines
    if not (
        is_about_tracks or form.dwell_s or form.max_dwell_s is not None or form.min_count or form.max_count
    ):
        is_in_time = is_seen(min(track.start for track in tracks), max(track.end for track in tracks))
        return 0 if is_in_time and form.has_camera(camera) else None
    found = [track for track in tracks if matches(track)]
    if not (found and form.has_camera(camera)):
        return None
    if form.together and set(form.labels) - set(form.except_labels) - {track.label for track in found}:
        return None
    places = [
        [visit[1:] for track in found for visit in track.visits if visit[0] == zone] for zone in form.zones
    ]
    places = places or [[(track.start, track.end) for track in found]]
    peak = max(1, *(sum(start <= hour < end for start, end in place) for place in places for hour in hours))
    return peak if (form.min_count or 1) <= peak <= (form.max_count or peak) else None


def test_the_random_filters_use_every_field():
    refused = {*REFUSED, *(f"except_{name}" for name in REFUSED)}
    assert {*random_fields(random.Random(0)), *NOT_FROM_TRACKS, *refused} == set(Filter.model_fields)


def test_sql_selects_what_plain_python_does(agent, monkeypatch):
    monkeypatch.setattr(filters, "MAX_LISTED_IDS", 3)
    monkeypatch.setattr(filters, "FEW_TRACKS", 10)
    rng, events, num_matching = random.Random(20), {}, 0
    with agent._ctx.database.write() as session:
        set_modes(session, MODES)
        for camera in CAMERAS:
            for origin in range(0, NOW + 10, 8):
                tracks = [random_track(rng, origin) for _ in range(rng.randint(1, 7))]
                events[store(session, camera, tracks)] = camera, tracks
    with agent._ctx.database.read() as session:
        for _ in range(80):
            form = random_filter(rng)
            one = rng.choice(list(events))
            for now, last, chosen in ((at(NOW), NOW, ()), (None, 2 * NOW, ()), (at(0), 2 * NOW, (one,))):
                hours = selected_hours(form, last)
                peaks = {key: expected_peak(form, hours, *events[key]) for key in chosen or events}
                expected = {key: peak for key, peak in peaks.items() if peak is not None}
                found = select_events(session, form, now, CALENDAR, event_ids=chosen).filter
                assert {each.event_id for each in find_sightings(session, found)} == set(expected), form
                if now is None:
                    assert set(session.exec(select(EventRow.id).where(*found.events(session)))) == set(
                        expected
                    )
            if expected.get(one):
                assert find_peaks(session, found)[one].count == expected[one], form
                num_matching += 1
    assert num_matching > 5


@pytest.mark.only_on("sqlite")
def test_a_peak_says_when_it_began_and_tracks_that_touch_are_not_together(agent):
    tracks = [Track("person", start, end, [], []) for start, end in ((0, 2), (2, 6), (4, 5))]
    with agent._ctx.database.write() as session:
        key = store(session, "a", tracks)
        found = select_events(session, Filter(), at(NOW), CALENDAR).filter
        peaks = [
            find_peaks(session, each)[key] for each in (found, replace(found, spans=(Span(at(1), at(4)),)))
        ]
    assert [(peak.count, peak.at) for peak in peaks] == [(2, at(4)), (1, at(1))]


def test_a_stay_that_is_split_over_events_is_measured_whole_and_counted_once(agent):
    def part(start, end, left, label="person", zone="step"):
        return Track(label, start, end, [(zone, start, end)], [], left)

    def tracks(event_ids=(), **fields):
        found = select_events(session, Filter(**fields), at(NOW), CALENDAR, event_ids=event_ids).filter
        chosen = select(TrackRow.id).where(*found.tracks()).order_by(TrackRow.id)
        once = once_per_stay(session, found, Span(at(0), at(NOW)))
        return session.exec(chosen).all(), len(session.exec(chosen.where(*once)).all())

    with agent._ctx.database.write() as session:
        store(session, "a", [part(0, 1, 0.1), part(0, 1, 0.4), part(0, 1, 0.7)])
        store(session, "a", [part(1, 2, 0.4, "car"), part(1, 2, 0.12, zone="path")])
        last = store(session, "a", [part(2, 3, 0.1)])
        store(session, "b", [part(3, 4, 0.1)])
        assert tracks(dwell_s=3 * 3600) == ([1, 5, 6], 1)
        assert tracks([last], dwell_s=3 * 3600) == ([6], 1)
        assert tracks(dwell_s=3 * 3600 + 1) == tracks(zones=["step"], dwell_s=3 * 3600) == ([], 0)
        assert tracks(zones=["step"], dwell_s=2 * 3600) == ([1, 6], 1)
        assert tracks(max_dwell_s=3600) == ([2, 3, 4, 7], 4)
        assert tracks(labels=["person"]) == ([1, 2, 3, 5, 6, 7], 4)
        assert tracks(zones=["path"]) == ([5], 1)


@pytest.mark.only_on("sqlite")
def test_the_mode_before_the_first_record_is_unknown_unless_it_is_assumed(agent):
    window, home = Span(at(0), at(50)), Filter(mode="home")
    with agent._ctx.database.write() as session:
        set_modes(session, MODES)
        plain = select_events(session, home, None, CALENDAR, window=window)
        assumed = select_events(session, home, None, CALENDAR, window=window, unknown_mode="home")
    assert (plain.spans, plain.unknown_mode) == ((Span(at(41), at(50)),), (Span(at(0), at(20)),))
    assert (assumed.spans, assumed.unknown_mode) == ((Span(at(0), at(20)), Span(at(41), at(50))), ())


@pytest.mark.only_on("sqlite")
def test_changing_the_mode_records_it(site, agent):
    for hour, changes in (
        (1, {"mode": "away"}),
        (2, {"mode": "away"}),
        (3, {"link": None}),
        (4, {"mode": "home"}),
    ):
        site.now = at(hour)
        agent.alerts.update_preferences(**changes)
    with agent._ctx.database.read() as session:
        assert mode_spans(session, "away", Span(at(0), at(9))) == [Span(at(1), at(4))]


@pytest.mark.only_on("sqlite")
def test_a_change_of_mode_after_the_clock_was_set_back_overrides_later_times(agent):
    with agent._ctx.database.write() as session:
        set_modes(session, {10: "home", 30: "away", 20: "home", 21: "home", 40: "away"})
        assert mode_spans(session, "away", Span(at(0), at(50))) == [Span(at(40), at(50))]


@pytest.mark.only_on("sqlite")
def test_a_file_whose_time_is_a_guess_is_never_away(agent, site, video):
    agent.analyze(video, camera="dated", describe=False)
    agent.analyze(video.rename(video.with_name("copy.mp4")), camera="guessed", describe=False)
    with agent._ctx.database.write() as session:
        set_modes(session, {-100_000: "away"})
        away = select_events(session, Filter(mode="away"), None, CALENDAR)
        assert {away.cameras[each.camera_id] for each in find_sightings(session, away.filter)} == {"dated"}


@pytest.mark.only_on("sqlite")
def test_what_nothing_recognises_is_refused(agent):
    with agent._ctx.database.read() as session:
        for name, value in REFUSED.items():
            for field in (name, f"except_{name}"):
                with pytest.raises(BadInput, match="Gatepost"):
                    select_events(session, Filter(**{field: [value]}), None, CALENDAR)


@pytest.mark.only_on("sqlite")
def test_a_destination_is_known_by_its_name_and_its_service(agent):
    addresses = [("tgram://123/…", "Family"), ("mailtos://example.com/…", None), ("tgram://456/…", None)]
    with agent._ctx.database.write() as session:
        session.add_all(
            DestinationRow(url="", shown_url=url, least_severity="info", name=name) for url, name in addresses
        )
    assert agent.parse_context().names.destinations == {"Family": (1,), "Telegram": (1, 3), "Email": (2,)}
