"""Other engines, through the API and in a browser."""

import pytest
from playwright.sync_api import expect

from tests.support.chromium import flaws, launched, watched_page
from tests.support.mock_openai import ELSEWHERE, KEY, cut_off_network, fails, mock_server
from tests.web.conftest import MARKUP, PASSWORD

FAR = {"name": "far", "url": ELSEWHERE, "model": "big", "key": KEY}


def test_a_viewer_is_told_on_every_page_what_leaves_the_machine(admin, viewer, monkeypatch):
    cut_off_network(monkeypatch)
    assert admin.post("/api/engines", json=FAR).status_code == 201
    assert admin.put("/api/engines/tasks/describe", json={"engine": "far"}).status_code == 400
    assert "models.invalid" not in viewer.get("/").text
    admin.put("/api/engines/tasks/ask", json={"engine": "far"})
    assert "Text, but no picture, leaves this machine for models.invalid" in viewer.get("/ask").text
    admin.patch("/api/engines/far", json={"send_pictures": True})
    for page in ("/", "/live", "/system"):
        assert "Camera pictures and text leave this machine for models.invalid" in viewer.get(page).text
    admin.delete("/api/engines/far")
    assert "models.invalid" not in viewer.get("/").text


def test_a_key_is_never_returned_and_no_variable_can_be_named(admin):
    with mock_server() as server:
        server.script, near = [fails(404, KEY)], FAR | {"url": server.url}
        answers = [
            admin.post("/api/engines", json=near),
            admin.post("/api/engines/test", json={"name": "far"}),
            admin.get("/api/engines"),
            admin.get("/engines"),
            admin.post("/api/engines", json=near | {"key": f"{KEY} x"}),
            admin.post("/api/engines", json=near | {"key_variable": "HOME"}),
        ]
    assert [each.status_code for each in answers] == [201, 200, 200, 200, 400, 400]
    assert server.keys == [f"Bearer {KEY}"] and not any(KEY in each.text for each in answers)


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1440, "light")])
def test_an_engine_is_added_tried_and_given_a_task(program, dashboard, agent, monkeypatch, width, scheme):
    cut_off_network(monkeypatch)
    agent.users.add("owner", PASSWORD, "admin")
    with (
        launched(program("chromium")) as browser,
        watched_page(browser, dashboard.url, width, color_scheme=scheme) as page,
    ):
        page.request.post("/api/login", data={"name": "owner", "password": PASSWORD})
        page.goto("/engines")
        for name, value in (FAR | {"model": MARKUP, "daily_cap": "50"}).items():
            page.locator(f"#new-engine [name={name}]").fill(value)
        page.get_by_label("Let pictures leave").check()
        page.get_by_role("button", name="Add engine").click()
        page.get_by_role("button", name="Test far").click()
        expect(page.locator("#toasts")).to_contain_text("cannot be reached")
        expect(page.locator("#engine-far")).to_contain_text("1 of 50")
        page.get_by_label("Engine to check").select_option("far")
        page.get_by_role("button", name="Save check").click()
        expect(page.locator("#outflow-1")).to_contain_text("Camera pictures")
        expect(page.get_by_label("Engine to check")).to_have_value("far")
        expect(page.locator("b, img[src=x]")).to_have_count(0)
        assert (flaws(page), page.problems) == ([], [])
    assert agent.engines.get("far").tasks == ["check"]
