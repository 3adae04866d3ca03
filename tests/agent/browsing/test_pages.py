"""Paging through events, and deleting them."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from agent.browsing.listing import Listing
from agent.errors import BadInput, NotFound
from agent.query.filter import Filter
from agent.query.options import with_options
from tests.agent.fakes import make_event
from tests.agent.live import at, visit

ALL = Listing()


def ids(page):
    return [event.id for event in page.events]


def expired(gaps):
    return [(gap.start, gap.end) for gap in gaps if gap.reason == "expired"]


def all_pages(agent, limit, wanted=ALL):
    pages = [agent.browsing.events(wanted, limit)]
    while pages[-1].next_cursor:
        pages.append(agent.browsing.events(wanted, limit, pages[-1].next_cursor))
    assert all(page.events for page in pages)
    return [key for page in pages for key in ids(page)]


@pytest.fixture
def simultaneous(agent, video):
    """Imports two cameras whose events begin at the same times."""
    for camera in "ab":
        agent.analyze(video, camera=camera, describe=False)
    return [6, 3, 5, 2, 4, 1]


def test_pages_of_any_size_skip_and_repeat_nothing_among_simultaneous_events(agent, simultaneous):
    assert [all_pages(agent, limit) for limit in range(1, 8)] == [simultaneous] * 7


def test_a_cursor_survives_the_deletion_of_its_event_and_ignores_newer_ones(agent, video, simultaneous):
    first = agent.browsing.events(ALL, 3)
    agent.browsing.delete([ids(first)[-1], 4])
    agent.analyze(video, camera="c", start=at(3600), describe=False)
    assert ids(agent.browsing.events(ALL, 9, first.next_cursor)) == [2, 1]


@pytest.mark.parametrize(
    "start",
    [datetime(2026, 11, 1, 6, 59, 45, tzinfo=UTC), datetime(2999, 1, 1, tzinfo=UTC)],
    ids=["as the clocks go back", "in the last year that is taken"],
)
def test_pages_and_neighbours_keep_their_order_at_odd_times(site, video, start):
    site.zone = ZoneInfo("America/Chicago")
    with site.open() as agent:
        agent.analyze(video, start=start, describe=False)
        assert all_pages(agent, 1) == [3, 2, 1]
        assert agent.browsing.adjacent_event_ids(agent.event(2)) == (1, 3)


@pytest.mark.parametrize("cursor", ["", "7", "1_1 OR 1", "9" * 18 + "_1", f"-{'9' * 17}_1", "1_" + "9" * 19])
def test_an_invalid_cursor_is_refused(agent, cursor):
    with pytest.raises(BadInput, match="cursor"):
        agent.browsing.events(ALL, 5, cursor)


def test_stepping_from_event_to_event_visits_each_once(agent, simultaneous):
    edged = [None, *simultaneous, None]
    assert [agent.browsing.adjacent_event_ids(agent.event(key)) for key in simultaneous] == list(
        zip(edged[2:], edged, strict=False)
    )


def test_filters_combine_and_hold_from_page_to_page(site, agent, video, simultaneous):
    site.script = [make_event(8, 12, "dog", "dog", "person")]
    agent.analyze(video, camera="c", describe=False)
    agent.protect(2, True)
    assert all_pages(agent, 1, Listing(Filter(cameras=[" A "]))) == [3, 2, 1]
    assert all_pages(agent, 1, Listing(Filter(labels=["dog"]))) == [7]
    assert all_pages(
        agent, 1, Listing(with_options(Filter(), start=at(20), end=at(35)), began_from=at(20))
    ) == [5, 2]
    assert all_pages(agent, 1, Listing(Filter(cameras=["a"]), protected=False)) == [3, 1]
    assert ids(agent.browsing.events(Listing(Filter(cameras=["absent"])), 5)) == []


def test_deleting_keeps_protected_and_ongoing_events_and_the_recording(rig, agent):
    rig.record(0, 20, 40)
    rig.run(0, 60)
    rig.run_retention()
    rig.report(visit(5, 10), visit(25, 30), visit(50, 55, final=False))
    agent.protect(2, True)
    snapshot = agent.snapshot_path(1)
    done = agent.browsing.delete([1, 2, 1, 3, 99])
    assert done.deleted == [1]
    assert done.kept == {
        2: "it is protected",
        3: "it is still going on",
        99: "there is no such event",
    }
    assert (list(agent.browsing.events_by_id([1, 2, 3])), rig.kept()) == ([3, 2], [0, 20, 40])
    assert (snapshot.parent.exists(), expired(agent.gaps())) == (False, [(at(5), at(10))])
    rig.assert_files_match_rows()


def test_a_deleted_event_leaves_no_clip_and_its_time_becomes_a_gap(agent, video):
    agent.analyze(video)
    clip = agent.clip_path(2)
    agent.browsing.delete([2])
    agent.reindex()
    assert (clip.exists(), all_pages(agent, 5)) == (False, [3, 1])
    assert {match.event_id for match in agent.search("raincoat").results} == {1, 3}
    answer = agent.ask("how many people came today")
    assert (answer.count, expired(answer.gaps), agent.gaps()) == (2, [(at(20), at(24))], [])


def test_deleting_warns_of_a_file_that_is_left(agent, video):
    agent.analyze(video, describe=False)
    (clip := agent.clip_path(1)).unlink()
    clip.mkdir()  # This cannot be unlinked, whoever runs the test.
    deletion = agent.browsing.delete([1])
    assert deletion.deleted == [1]
    assert f"may be left on the disk: cannot delete {clip}" in deletion.warnings[0]


def test_a_track_path_is_timed_from_the_start_of_its_event(site, agent, video):
    site.script = [make_event(8, 12, "person", "dog")]
    [event] = agent.analyze(video, describe=False).events
    trails = agent.browsing.track_paths(event.id)
    assert [trail.label for trail in trails] == [track.label for track in event.tracks]
    assert trails[0].points == [(0, 0.1, 0.2, 0.3, 0.8), (3, 0.5, 0.2, 0.7, 0.8)]
    with pytest.raises(NotFound):
        agent.browsing.track_paths(99)
