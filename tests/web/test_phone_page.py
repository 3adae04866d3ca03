"""The phone's page, under Safari's rule for wake locks, and the certificate that a phone installs."""

import pytest
from playwright.sync_api import expect

from tests.support.chromium import launched, watched_page

# As in WebKit's WakeLock.cpp, but stricter: here a tap lasts only while its handlers run.
SAFARI = """
let wasAuthorized = false;
window.locks = [];
Object.defineProperty(navigator, "wakeLock", { value: { async request() {
  wasAuthorized ||= window.event?.type === "click" && window.event.isTrusted;
  if (!wasAuthorized) throw new DOMException("Permission was denied", "NotAllowedError");
  const lock = { released: false, release() { lock.released = true; } };
  locks.push(lock);
  return lock;
} } });
"""
NUM_HELD = "locks.filter((lock) => !lock.released).length"


@pytest.fixture
def phone(program, dashboard, agent):
    with launched(program("chromium")) as browser, watched_page(browser, dashboard.url, 390) as page:
        page.add_init_script(SAFARI)
        page.goto(f"/phone#{agent.cameras.pair_phone('kitchen').token}")
        yield page


def test_the_wake_lock_is_asked_for_within_a_tap(phone):
    phone.get_by_role("button", name="Start").click()
    expect(phone.locator("#state")).to_have_text("Sending as kitchen.")
    assert phone.evaluate(NUM_HELD) == 1
    phone.evaluate("locks[0].release(); document.dispatchEvent(new Event('visibilitychange'))")
    assert phone.evaluate(NUM_HELD) == 1

    phone.reload()  # It goes on sending, with no tap.
    expect(advice := phone.locator("#may-sleep")).to_contain_text("Tap this page once")
    advice.click()
    expect(advice).to_be_hidden()
    assert phone.evaluate(NUM_HELD) == 1
    phone.get_by_role("button", name="Stop").click()
    assert phone.evaluate(NUM_HELD) == 0


def test_the_certificate_is_offered_only_when_there_is_one(dashboard, anonymous):
    assert anonymous.get("/certificate.crt").status_code == 404
    assert "no certificate to install" in anonymous.get("/certificate").text
    assert "/certificate" not in anonymous.get("/phone").text

    object.__setattr__(dashboard, "ca_pem", b"the authority")
    file = anonymous.get("/certificate.crt")
    assert (file.content, file.headers["content-type"]) == (b"the authority", "application/x-x509-ca-cert")
    assert 'href="/certificate"' in anonymous.get("/phone").text
    assert "Certificate Trust Settings" in anonymous.get("/certificate").text
