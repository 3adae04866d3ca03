"""The System page's storage section, and its API."""

from datetime import timedelta

import pytest

from agent.retention.policy import Retention
from agent.retention.upkeep import Upkeep
from agent.site import Site
from tests.web.conftest import NOW


@pytest.fixture
def upkeep(agent, events):
    """Retention, started after an absence of forty days."""
    site = agent._site
    Upkeep(site, Retention(min_free_bytes=0)).run()
    later = Site(site.database, site.media, site.roster, site.zone, lambda: NOW + timedelta(days=40))
    (upkeep := Upkeep(later, Retention(min_free_bytes=0))).run()
    return upkeep


def test_an_admin_sees_what_waits_approves_it_and_sees_it_removed(upkeep, agent, admin, viewer):
    waiting = viewer.get("/api/storage").json()["waiting"]
    assert "3 events" in waiting["summary"] and waiting["summary"] in viewer.get("/system").text
    assert ["Approve deletion" in each.get("/system").text for each in (admin, viewer)] == [True, False]
    assert viewer.post("/api/storage/approve", json={"id": waiting["id"]}).status_code == 403
    assert admin.post("/api/storage/approve", json={"id": "stale"}).is_client_error
    upkeep.run()
    assert len(agent.events()) == 3
    assert admin.post("/api/storage/approve", json={"id": waiting["id"]}).status_code == 202
    upkeep.run()
    page = admin.get("/system").text
    assert (agent.events(), "Removed 3 events" in page, "Approve deletion" in page) == ([], True, False)
