"""The dashboard in a real browser."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.web.test_live import WELL

MARKUP = '<img src=x onerror="document.title=1"> <b>bold</b>'


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        # Chromium would otherwise look up its maker's hosts as it starts.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program("chromium"), args=[only_loopback])


@pytest.fixture
def page(browser, url, events):
    with browser.new_context(base_url=url, viewport={"width": 390, "height": 800}) as context:
        page = context.new_page()
        page.problems = []
        page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
        page.on("pageerror", lambda error: page.problems.append(error))
        yield page


def play_a_little(page):
    """Where the clip starts, once playback has advanced from there."""
    return page.locator("video").evaluate("""video => new Promise((resolve, reject) => {
        setTimeout(() => reject(new Error("playback did not advance")), 20000);
        video.addEventListener("timeupdate", () => {
            const played = video.played;
            if (played.length && played.end(0) - played.start(0) > 0.3) resolve(played.start(0));
        });
    })""")


def test_a_clip_plays_from_its_event_by_keyboard(page, events):
    page.goto("/")
    still = page.get_by_role("link", name="Play the clip").first
    expect(still.locator("img")).to_have_js_property("naturalWidth", 160)
    still.press("Enter")
    lead_in_s = (events[-1].start - events[-1].clip.start).total_seconds()
    assert lead_in_s > 1
    assert play_a_little(page) == pytest.approx(lead_in_s, abs=0.3)
    expect(page.locator("video")).to_be_focused()
    assert page.problems == []


def test_search_finds_an_event_and_plays_the_matching_moment(page, agent, events):
    page.goto("/")
    page.get_by_role("searchbox").fill("green")
    page.keyboard.press("Enter")
    expect(page.locator(".card").first).to_contain_text("green coat")
    page.locator(".still").first.click()
    moment = agent.search("green").results[0].at
    assert play_a_little(page) == pytest.approx((moment - events[1].clip.start).total_seconds(), abs=0.3)
    assert page.problems == []


def test_markup_shows_as_text_and_fits_a_phone(page, agent, events, monkeypatch):
    hostile = events[0].model_copy(update={"description": MARKUP + "w" * 200})
    monkeypatch.setattr(agent, "events", lambda **_: [hostile])
    page.goto("/")
    expect(page.locator(".description")).to_contain_text(MARKUP)
    expect(page.locator(".camera")).to_have_text("<b>porch</b>")
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)
    page.goto(f'/search?q=">{MARKUP}')
    expect(page.get_by_role("searchbox")).to_have_value(f'">{MARKUP}')
    expect(page.locator("b")).to_have_count(0)
    assert page.problems == []


def test_a_lost_clip_says_so(page, agent, events):
    agent.clip_path(events[-1].id).unlink()
    page.goto("/")
    page.locator(".still").first.click()
    expect(page.get_by_role("alert")).to_contain_text("missing")


def test_the_live_page_follows_pictures_and_health(page, agent, events, previews, monkeypatch):
    cameras = []
    monkeypatch.setattr(agent, "camera_status", lambda: cameras)
    page.goto("/live")
    expect(page.locator("main")).to_contain_text("No cameras yet")
    cameras.append(WELL)
    expect(page.locator(".card")).to_contain_text("Watching", timeout=30_000)
    previews["porch"] = agent.snapshot_path(events[0].id).read_bytes()
    cameras[0] = WELL.model_copy(update={"state": "offline", "faults": [MARKUP]})
    expect(page.locator(".card img")).to_have_js_property("naturalWidth", 160, timeout=30_000)
    expect(page.locator(".card")).to_contain_text(MARKUP, timeout=30_000)
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)


def test_a_span_plays_and_downloads(page, agent, events, monkeypatch):
    clip = agent.clip_path(events[0].id)
    monkeypatch.setattr(agent, "camera_status", lambda: [WELL])
    monkeypatch.setattr(agent, "is_recorded", lambda *_: True)
    monkeypatch.setattr(agent, "span_path", lambda *_: clip)
    page.goto("/footage")
    page.get_by_label("From").fill("2026-03-03T09:30:05")
    page.get_by_role("button", name="Play").click()
    assert play_a_little(page) == pytest.approx(0, abs=0.3)
    with page.expect_download() as started:
        page.get_by_role("link", name="Download").click()
    assert started.value.suggested_filename == "porch 2026-03-03 09.30.05.mp4"
    assert started.value.path().read_bytes() == clip.read_bytes()
