"""The System page and its API: health, storage and models."""

import re
from datetime import timedelta

import pytest

from agent.context import AppContext
from agent.errors import StoreError
from agent.health.report import Problem
from agent.inference.schemas import ListedModel, ModelListing
from agent.retention.policy import RetentionLimits
from agent.retention.service import RetentionService
from tests.web.conftest import NOW

BEHIND = Problem(component="backlog", kind="jobs_behind", level="warning", summary="Descriptions are behind")


def test_all_is_well(admin, anonymous):
    assert "<strong>All is well.</strong>" in admin.get("/system").text
    answer = anonymous.get("/health", params={"strict": "true"})
    assert (answer.status_code, answer.json()) == (200, {"status": "ok"})


def test_a_camera_that_is_down_shows_everywhere_but_a_stranger_gets_no_detail(camera, viewer, new_client):
    report = viewer.get("/health").json()
    assert report == viewer.get("/api/health").json()
    assert (report["status"], report["problems"][0]["camera"]) == ("error", camera.name)
    line = re.search(r'class="note bad" id="health".*?<strong>(.*?)</strong>', viewer.get("/system").text)[1]
    assert line == report["summary"].replace("<", "&lt;").replace(">", "&gt;")
    assert 'gatepost_problems{level="error"} 1.0' in viewer.get("/metrics").text
    for client in (new_client(), new_client("a wrong token")):
        answers = [client.get("/health"), client.get("/health?strict=true")]
        assert [(each.status_code, each.json()) for each in answers] == [
            (200, {"status": "error"}),
            (503, {"status": "error"}),
        ]


def test_health_answers_while_the_database_is_down(admin, agent, monkeypatch):
    def refuse():
        raise StoreError("the database is down")

    monkeypatch.setattr(agent._ctx.database, "read", refuse)
    answer = admin.get("/health")
    assert (answer.status_code, answer.json()) == (200, {"status": "warning"})
    page = admin.get("/system")
    assert page.status_code == 503 and "run gatepost doctor" in page.text
    assert "the database is down" not in page.text.lower()


def test_every_page_marks_the_system_link_while_there_is_a_problem(viewer, agent):
    for problems, num_marks in (([], 0), ([BEHIND], 2), ([], 0)):
        agent.health.set_check("backlog", problems.copy, is_slow=True)
        agent.health.report()
        assert viewer.get("/live").text.count("there is a problem") == num_marks  # System, and More.


def test_the_system_page_shows_the_report_when_the_rest_cannot_be_read(camera, admin, agent):
    agent._ctx.registry.path.write_text("{")
    page = admin.get("/system")
    assert page.status_code == 200 and 'id="health"' in page.text and "cameras.json is damaged" in page.text


@pytest.fixture
def retention(agent, events):
    """Retention, started after an absence of forty days."""
    site = agent._ctx
    RetentionService(site, lambda: RetentionLimits(min_free_bytes=0)).run()
    later = AppContext(
        site.database, site.media, site.registry, site.get_zone, lambda: NOW + timedelta(days=40)
    )
    (retention := RetentionService(later, lambda: RetentionLimits(min_free_bytes=0))).run()
    return retention


def test_an_admin_sees_what_waits_approves_it_and_sees_it_removed(retention, agent, admin, viewer):
    waiting = viewer.get("/api/storage").json()["waiting"]
    assert "3 events" in waiting["summary"] and waiting["summary"] in viewer.get("/system").text
    assert ["Approve deletion" in each.get("/system").text for each in (admin, viewer)] == [True, False]
    assert viewer.post("/api/storage/approve", json={"id": waiting["id"]}).status_code == 403
    assert admin.post("/api/storage/approve", json={"id": "stale"}).is_client_error
    retention.run()
    assert len(agent.events()) == 3
    assert admin.post("/api/storage/approve", json={"id": waiting["id"]}).status_code == 202
    retention.run()
    page = admin.get("/system").text
    assert (agent.events(), "Removed 3 events" in page, "Approve deletion" in page) == ([], True, False)


def test_an_offered_model_has_its_size_and_a_button(admin, system, monkeypatch):
    facts = {"role": "vision", "in_use": False, "downloaded": False, "note": ""}
    listed = [
        ListedModel(model="maker/too-big", download_bytes=70 * 10**9, **facts),
        ListedModel(model="maker/better", download_bytes=5_900_000_000, offered=True, **facts),
    ]
    monkeypatch.setattr(
        system,
        "models",
        lambda: ModelListing(models=listed, chosen=None, chosen_large=None, overridden=False),
    )
    offers = admin.get("/system").text.partition('id="offered-models"')[2].partition("</ul>")[0]
    assert "A download of 5.9 GB" in offers
    assert """data-body='{"model": "maker/better"}'""" in offers
    assert "too-big" not in offers
