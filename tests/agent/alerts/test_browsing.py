"""Paging through alerts, and what deleting an event does to its alert."""

from datetime import date

import pytest

from agent.browsing.listing import Listing
from agent.db.alert_tables import AlertRow
from agent.db.cameras import find_camera
from agent.query.filter import Filter
from tests.agent.alerts.rig import EDGE, MIDDLE, YARD
from tests.agent.live import at, sql


@pytest.fixture(autouse=True)
def anyone(rig):
    rig.add_rule("tell me if anyone comes")


def test_alerts_are_paged_and_filtered(rig, agent):
    for start_s in (0, 1000):
        rig.add_event(start_s)
        rig.add_event(start_s, camera=YARD)
    agent.alerts.mark([3], "acknowledged")

    def walk(wanted, state=None):
        pages = [agent.browsing.alerts(wanted, state, 1)]
        while pages[-1].next_cursor:
            pages.append(agent.browsing.alerts(wanted, state, 1, pages[-1].next_cursor))
        return [alert.id for page in pages for alert in page.alerts]

    assert walk(Listing()) == [4, 3, 2, 1]
    assert (walk(Listing(), "new"), agent.browsing.count_new_alerts()) == ([4, 2, 1], 3)
    assert (
        walk(Listing(Filter(cameras=["yard"], labels=["person"]))),
        walk(Listing(Filter(labels=["dog"]))),
    ) == ([4, 2], [])


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_an_alert_goes_only_with_the_last_event_of_its_visit(rig, agent, order):
    rig.add_event(0, boxes=(EDGE, MIDDLE))
    rig.add_event(15, boxes=(MIDDLE, EDGE))
    assert {key: alert.id for key, alert in agent.browsing.alerts_of([1, 2]).items()} == {1: 1, 2: 1}
    agent.browsing.delete(order[:1])
    assert [alert.event_ids for alert in rig.alerts] == [[order[1]]]
    agent.browsing.delete(order[1:])
    assert rig.alerts == []
    assert rig.advance() == ["Porch: person"]  # Deleting silences nothing that is on its way.


def test_an_alert_that_was_marked_wrong_outlives_its_event(rig, agent, site):
    rig.add_event(0)
    rig.add_event(1000)
    agent.alerts.mark([1], "wrong")
    porch = agent.browsing.timeline(date(2026, 3, 2)).lanes[0]
    assert [blip.alerted for blip in porch.events] == [False, True]
    agent.browsing.delete([1, 2])
    assert sql(site, "SELECT id, state FROM alerts") == [(1, "wrong")]


def test_an_alert_with_no_event_is_found_by_its_camera_and_time(rig, agent):
    rig.add_event(0, camera=YARD)
    with agent._ctx.database.write() as session:
        yard = find_camera(session, YARD.name).id
        for camera_id in (yard, None):
            session.add(
                AlertRow(kind="camera", camera_id=camera_id, start_at=at(7200), title="", severity="info")
            )

    def ids(**fields):
        return sorted(alert.id for alert in agent.browsing.alerts(Listing(Filter(**fields)), None, 9).alerts)

    assert (ids(), ids(cameras=["yard"]), ids(except_cameras=["yard"])) == ([1, 2, 3], [1, 2], [3])
    assert (ids(periods=[{"start": at(3600)}]), ids(except_labels=["dog"]), ids(min_count=2)) == (
        [2, 3],
        [1],
        [],
    )
