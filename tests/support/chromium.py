"""A real browser, whose pages note whatever should not have happened."""

from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 60_000
FLAGS = [
    # Chromium would otherwise look up its maker's hosts as it starts.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]

expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def launched(path):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def watched_page(browser, url, width=1440, **options):
    """Its `problems` are errors in the console, and requests to any other host."""
    with browser.new_context(base_url=url, viewport={"width": width, "height": 900}, **options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.problems = problems = []
        page.on("console", lambda said: said.type == "error" and problems.append((said.text, said.location)))
        page.on("pageerror", lambda error: problems.append(error))
        own = (f"{url}/", f"blob:{url}/", "data:")
        context.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        yield page


def flaws(page):
    """Axe's serious findings, and whether the page is wider than its window."""
    found = [
        (page.url, each["id"], each["nodes"][0]["html"])
        for each in Axe().run(page).response["violations"]
        if each["impact"] in ("serious", "critical")
    ]
    return found + [(page.url, "too wide")] * page.evaluate(
        "document.documentElement.scrollWidth > innerWidth"
    )


def play_a_little(video):
    """Where it started, once playback has advanced from there."""
    return video.evaluate("""video => new Promise((resolve, reject) => {
        setTimeout(() => reject(new Error("playback did not advance")), 30000);
        const look = ({ played } = video) => {
            for (let n = 0; n < played.length; n++)
                if (played.end(n) - played.start(n) > 0.3) resolve(played.start(n));
        };
        video.addEventListener("timeupdate", () => look());
        look();
    })""")


def click_at(locator, *points):
    """In fractions of its box."""
    box = locator.bounding_box()
    for x, y in points:
        locator.click(position={"x": x * box["width"], "y": y * box["height"]})
