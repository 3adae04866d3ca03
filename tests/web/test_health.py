"""The System page, `/health`, the API and the metrics show one report, and a stranger only its status."""

import re

from agent.errors import StoreError
from agent.health.problem import Problem

BEHIND = Problem(component="backlog", kind="jobs_behind", level="warning", summary="Descriptions are behind")


def test_all_is_well(admin, stranger):
    assert "<strong>All is well.</strong>" in admin.get("/system").text
    answer = stranger.get("/health", params={"strict": "true"})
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

    monkeypatch.setattr(agent._site.database, "read", refuse)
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
    agent._site.roster.path.write_text("{")
    page = admin.get("/system")
    assert page.status_code == 200 and 'id="health"' in page.text and "cameras.json is damaged" in page.text
