"""The question before an event is deleted, in a real browser."""

from datetime import timedelta

from playwright.sync_api import expect

from camera.config import CameraConfig
from camera.recording.segments import segment_paths
from tests.agent.live import T0, write_segment
from tests.support.chromium import flaws, launched, watched_page
from tests.web.conftest import CAMERA, MARKUP, PASSWORD


def test_the_delete_dialog_offers_recordings_and_names_and_reports_what_it_kept(
    program, dashboard, agent, events, admin
):
    red, green, blue = events
    data, camera = agent._ctx.media.data, CameraConfig(name=CAMERA, url="rtsp://127.0.0.1:9/a")
    write_segment(data, (red.start - timedelta(seconds=19)).timestamp() - T0, camera=camera)
    agent.add_name(MARKUP, red.id)
    export = admin.post("/api/exports", json={"ids": [red.id]}).json()["id"]
    with launched(program("chromium")) as browser, watched_page(browser, dashboard.url, width=390) as page:
        page.request.post("/api/login", data={"name": "owner", "password": PASSWORD})
        dialog = page.get_by_role("dialog")

        page.goto(f"/events/{blue.id}")
        page.get_by_role("button", name="Delete").click()
        expect(dialog).to_be_visible()
        expect(dialog.get_by_role("checkbox")).to_have_count(0)
        agent.protect(blue.id, True)
        dialog.get_by_role("button", name="Delete").click()
        expect(page.locator("#toasts")).to_have_text("Nothing was deleted: it is protected.")

        page.goto(f"/events/{red.id}")
        page.get_by_role("button", name="Delete").click()
        dialog.get_by_label("Also erase 20 seconds of continuous recording").check()
        dialog.get_by_label(MARKUP).check()
        assert flaws(page) == []
        dialog.get_by_role("button", name="Delete").click()
        page.wait_for_url(f"{dashboard.url}/")
        assert page.problems == []
    assert [event.id for event in agent.events()] == [blue.id, green.id]
    assert (agent.names(), list(segment_paths(data))) == ([], [])
    assert admin.get(f"/api/exports/{export}").status_code == 404
