"""A day's timeline, activity by the hour, and what there is to play."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from agent.browsing.listing import Listing
from agent.errors import BadInput, NotFound
from agent.query.filter import Filter
from tests.agent.live import T0, at, visit, write_segment

DAY = date(2026, 3, 2)
MIDNIGHT_S = 16 * 3600


def seconds(span):
    return span.start.timestamp() - T0, span.end.timestamp() - T0


@pytest.fixture
def chicago(site):
    site.zone, site.now = ZoneInfo("America/Chicago"), datetime(2027, 1, 1, tzinfo=UTC)
    with site.open() as agent:
        yield agent


@pytest.mark.parametrize(
    ("midnight", "hours"),
    [(datetime(2026, 3, 8, 6, tzinfo=UTC), 23), (datetime(2026, 11, 1, 5, tzinfo=UTC), 25)],
)
def test_a_day_on_which_the_clocks_change_runs_from_midnight_to_midnight(chicago, video, midnight, hours):
    day, length = midnight.date(), timedelta(hours=hours)
    chicago.analyze(video, start=midnight + length - timedelta(seconds=15), describe=False)
    found, following = (chicago.browsing.timeline(day + timedelta(days=n)) for n in (0, 1))
    assert (found.start.astimezone(UTC), found.end.astimezone(UTC)) == (midnight, midnight + length)
    assert [[blip.event_id for blip in each.lanes[0].events] for each in (found, following)] == [[1], [2, 3]]
    counts = chicago.browsing.activity(Listing(), following.day, 2)
    assert (counts[0].hours, counts[1].hours) == ([0] * 23 + [1], [2] + [0] * 23)


def test_the_hour_that_comes_twice_counts_both_times(chicago, video):
    for hour, camera in ((6, "a"), (7, "b")):
        chicago.analyze(video, camera=camera, start=datetime(2026, 11, 1, hour, 30, tzinfo=UTC))
    [day] = chicago.browsing.activity(Listing(), date(2026, 11, 1), 1)
    assert day.hours == [0, 6] + [0] * 22


def test_a_lane_joins_its_footage_and_shows_its_events_and_gaps(rig, agent):
    rig.record(0, 20, 100)
    rig.run(0, 40)
    rig.run(42, 98, sight=None, is_online=False, received_until_s=T0 + 40)
    rig.run(100, 120)
    rig.report(visit(5, 10))
    rig.run_retention(200)
    [lane] = agent.browsing.timeline(DAY).lanes
    assert [seconds(span) for span in lane.footage] == [(0, 40), (100, 120)]
    assert [seconds(blip) for blip in lane.events] == [(5, 10)]
    assert [gap.reason for gap in lane.gaps if gap.start <= at(70) <= gap.end] == ["offline"]
    [lane] = agent.browsing.timeline(DAY + timedelta(days=1)).lanes
    assert (lane.footage, lane.events, lane.gaps) == ([], [], [])


def test_an_event_across_midnight_shows_on_both_days(rig, agent):
    rig.record(MIDNIGHT_S - 10)
    rig.report(visit(MIDNIGHT_S - 5, MIDNIGHT_S + 5))
    rig.run_retention(MIDNIGHT_S + 100)
    lanes = [agent.browsing.timeline(DAY + timedelta(days=n)).lanes[0] for n in (0, 1)]
    assert [len(lane.events) for lane in lanes] == [1, 1]
    assert [seconds(span) for lane in lanes for span in lane.footage] == [
        (MIDNIGHT_S - 10, MIDNIGHT_S),
        (MIDNIGHT_S, MIDNIGHT_S + 10),
    ]


def test_an_imported_camera_has_a_lane_only_on_its_own_days(agent, video):
    agent.analyze(video, describe=False)
    assert [len(agent.browsing.timeline(DAY - timedelta(days=n)).lanes) for n in (0, 1)] == [1, 0]


@pytest.mark.parametrize("day", [date.min, date.max])
def test_a_day_out_of_range_is_refused(agent, day):
    with pytest.raises(BadInput, match="between the years"):
        agent.browsing.timeline(day)
    with pytest.raises(BadInput, match="between the years"):
        agent.browsing.activity(Listing(), day, 7)


def test_an_unwatched_hour_is_not_shown_as_quiet(rig, agent):
    rig.run(3590, 3610)
    rig.report(visit(3592, 3596))
    before, day = agent.browsing.activity(Listing(), DAY, 2)
    assert (day.hours[8:10], set(range(24)) - set(day.unwatched)) == ([1, 0], {8, 9})
    assert (before.day, len(before.unwatched)) == (date(2026, 3, 1), 24)
    [dogs] = agent.browsing.activity(Listing(Filter(labels=["dog"])), DAY, 1)
    assert (sum(dogs.hours), dogs.unwatched) == (0, day.unwatched)
    assert len(agent.browsing.activity(Listing(Filter(cameras=["absent"])), DAY, 1)[0].unwatched) == 24


def test_playback_starts_at_a_keyframe_stops_at_a_gap_and_then_skips_it(rig, agent, site):
    rig.record(0, 20, 50, 500)
    rig.run_retention(1000)
    played = [seconds(agent.browsing.playable("porch", at(at_s))) for at_s in (6, 40, 70)]
    assert played == [(4, 40), (50, 70), (500, 520)]
    with pytest.raises(NotFound, match="no footage after"):
        agent.browsing.playable("porch", at(520))
    write_segment(site.data, 530)
    assert seconds(agent.browsing.playable("porch", at(520))) == (530, 550)


def test_an_imported_video_is_played_by_its_events_clips(agent, video):
    events = agent.analyze(video, camera="a", describe=False).events
    found = agent.browsing.playable("a", at(14))
    assert (found.event_id, found.start) == (events[1].id, events[1].clip.start)
    for camera, at_s in (("a", 40), ("absent", 0)):
        with pytest.raises(NotFound):
            agent.browsing.playable(camera, at(at_s))
