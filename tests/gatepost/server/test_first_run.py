"""A new owner's first steps, with a real browser, a real `serve` and a real RTSP camera."""

import json

import av
from playwright.sync_api import expect

from tests.gatepost.server.conftest import PASSWORD
from tests.gatepost.server.waiting import until
from tests.support.chromium import click_at, flaws, launched, play_a_little, watched_page
from tests.support.webhook_server import WebhookServer


def test_from_the_first_run_to_a_paired_phone(program, run, serve, rtsp):
    assert run("rule", "remove", "1").status == 0  # At night, it would alert before this test's rule.
    startup = json.loads(serve().stdout.readline())
    with (
        WebhookServer() as receiver,
        launched(program("chromium")) as browser,
        watched_page(browser, startup["url"]) as page,
        watched_page(browser, startup["url"], width=390) as phone,
    ):
        create_the_admin(page, startup["setup_url"])
        send_a_test_alert(page, receiver)
        add_the_camera(page, rtsp)
        draw_a_zone(page)
        watch_it_live(page)
        get_an_alert_and_play_it(page, receiver)
        scrub_and_export(page)
        ask(page)
        pair(page, phone)
        assert page.problems + phone.problems == []


def press(page, name):
    """Checks the page's accessibility, and then presses a button."""
    page.problems += flaws(page)
    page.get_by_role("button", name=name, exact=True).click()


def go(page, section):
    page.problems += flaws(page)
    page.get_by_role("navigation", name="Sections").get_by_role("link", name=section).click()


def create_the_admin(page, link):
    page.goto(link)
    page.get_by_label("Name").fill("owner")
    page.get_by_label("Password").fill("correct horse")
    press(page, "Create the admin")
    expect(page.locator("h1")).to_have_text("Welcome, owner")


def send_a_test_alert(page, receiver):
    page.get_by_label("Where to send").fill(receiver.url)
    press(page, "Add destination")
    press(page, "Send a test")
    expect(page.get_by_text("The test was sent.")).to_be_visible()
    assert len(receiver.messages) == 1


def add_the_camera(page, rtsp):
    form = page.locator("#new-camera")
    typed = {"Name": "Porch", "Address": rtsp.url("porch"), "user": rtsp.user, "password": PASSWORD}
    for label, text in typed.items():
        form.get_by_label(label).fill(text)
    press(page, "Preview")
    expect(form.locator("img")).not_to_have_js_property("naturalWidth", 0)
    press(page, "Add camera")
    expect(page.locator("#camera-list")).to_contain_text("Watching")


def draw_a_zone(page):
    page.get_by_role("link", name="Zones and settings").click()
    expect(page.locator(".board img")).to_be_visible()
    press(page, "Add a zone")
    click_at(page.locator(".board svg"), (0.2, 0.3), (0.8, 0.3), (0.8, 0.95), (0.2, 0.95), (0.2, 0.3))
    page.locator("#shapes [name=name]").fill("path")
    press(page, "Save the drawing")
    expect(page.get_by_text("It applies from now on.")).to_be_visible()


def watch_it_live(page):
    go(page, "Live")
    play_a_little(page.locator(".stage video"))


def get_an_alert_and_play_it(page, receiver):
    go(page, "Rules")
    page.get_by_label("Say what you want").fill("tell me if a person is on the path")
    press(page, "Check")
    press(page, "Save rule")
    expect(page.get_by_role("switch", name="tell me if a person is on the path")).to_be_checked()
    go(page, "Review")
    alert = page.locator("#inbox .item", has_text="path").filter(has_not_text="Ongoing").first
    alert.locator("a.open").click()
    expect(page.locator("#why")).to_contain_text("path")
    play_a_little(page.locator(".stage video"))
    until(lambda: any(message.pictures for message in receiver.messages[1:]))


def scrub_and_export(page):
    page.get_by_role("link", name="On the timeline").click()
    page.wait_for_url("**/timeline?*")
    play_a_little(page.locator(".stage video"))
    page.get_by_text("Export a range").click()
    with page.expect_download() as started:
        press(page, "Export")
    with av.open(str(started.value.path())) as video:
        assert sum(1 for _ in video.decode(video=0)) > 10


def ask(page):
    go(page, "Ask")
    page.get_by_label("Your question").fill("How many people were on the path in the last hour?")
    press(page, "Ask")
    expect(page.locator(".answer")).to_contain_text("Searched")
    expect(page.locator(".answer .card").first).to_contain_text("Porch")


def pair(page, phone):
    go(page, "Cameras")
    page.get_by_label("Name for the phone's camera").fill("Kitchen")
    press(page, "Pair")
    expect(page.get_by_role("dialog")).to_be_visible()
    phone.goto(page.get_by_label("Or open this link").input_value())
    press(page, "Done")
    press(phone, "Start")
    expect(phone.locator("#state")).to_have_text("Sending as Kitchen.")
    assert phone.request.get("/api/events").status == 401
    go(page, "Live")
    tile = page.locator(".card", has_text="Kitchen")
    expect(tile).to_contain_text("Watching")
    expect(tile.locator("img, video").first).to_be_visible()

    before = len(phone.problems)
    phone.context.set_offline(True)
    expect(phone.locator("#state")).to_contain_text("Trying again")
    phone.context.set_offline(False)
    expect(phone.locator("#state")).to_have_text("Sending as Kitchen.")
    del phone.problems[before:]  # The console logs each request that failed meanwhile.
