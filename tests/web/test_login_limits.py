"""Whose failed logins are counted together, directly and behind a reverse proxy."""

from itertools import count

import pytest
from starlette.testclient import TestClient

from agent.auth.service import KnownClients
from tests.support.fake_system import settings_service
from tests.web.conftest import PASSWORD
from web.app import create_app
from web.context import Dashboard
from web.rate_limit import MAX_FAILURES, MAX_FAILURES_BY_PROXY, LoginThrottle

LOOPBACK, OTHER_MACHINE = "127.0.0.1", "192.0.2.10"
STRANGER, OWNER = "203.0.113.5", "198.51.100.7"


@pytest.fixture
def connect(agent, system):
    """Gives a browser whose requests seem to come from an address. They use no network."""
    agent.users.add("owner", PASSWORD, "admin")
    agent.users.add("guest", PASSWORD, "viewer")
    app = create_app(
        Dashboard(
            agent, system, settings_service(agent), "http://localhost", throttle=LoginThrottle(lambda: 0.0)
        )
    )
    return lambda address: TestClient(app, base_url="http://192.0.2.1:8420", client=(address, 50000))


def log_in(client, forwarded=None, password=PASSWORD, name="owner", header="X-Forwarded-For"):
    headers = {header: forwarded} if forwarded else {}
    return client.post("/api/login", json={"name": name, "password": password}, headers=headers).status_code


def guesses_allowed(client, forwarded=lambda _: None, **options):
    return next(n for n in count() if n > 100 or log_in(client, forwarded(n), "wrong", **options) == 429)


@pytest.mark.parametrize(
    ("proxy", "header", "stranger", "owner"),
    [
        (LOOPBACK, "X-Forwarded-For", f"10.0.0.{{}}, {STRANGER}", OWNER),
        (LOOPBACK, "X-Forwarded-For", f"{STRANGER}:5{{}}, 127.0.0.1", f"{OWNER}:5, 127.0.0.1"),
        ("::ffff:127.0.0.1", "X-Real-IP", "2001:db8::{}", "2001:db8:0:1::1"),
        ("::1", "Forwarded", 'for=10.0.0.1, proto=https;for="[2001:db8::{}]:80"', f"for={OWNER}"),
        ("192.0.2.1", "X-Forwarded-For", STRANGER, OWNER),
    ],
)
def test_behind_a_local_proxy_only_the_guessing_client_is_blocked(connect, proxy, header, stranger, owner):
    assert guesses_allowed(connect(proxy), stranger.format, header=header) == MAX_FAILURES
    assert log_in(connect(proxy), owner, header=header) == 200


def test_a_direct_client_gains_nothing_by_forging_the_header_even_as_a_viewer(connect):
    assert log_in(connect(OTHER_MACHINE), OWNER, name="guest") == 200
    assert guesses_allowed(connect(OTHER_MACHINE), "10.0.0.{}".format) == MAX_FAILURES


def test_an_invalid_forwarded_address_counts_against_the_proxy(connect):
    assert guesses_allowed(connect(LOOPBACK), f"{OWNER}, nobody{{}}".format) == MAX_FAILURES
    assert log_in(connect(LOOPBACK), OWNER) == 200


def test_a_remote_proxy_stays_trusted_once_an_admin_has_used_it(connect, agent):
    assert log_in(connect(OTHER_MACHINE), OWNER) == 200
    assert guesses_allowed(connect(OTHER_MACHINE), lambda _: STRANGER) == MAX_FAILURES
    assert log_in(connect(OTHER_MACHINE), OWNER) == 200
    token = {"Authorization": f"Bearer {agent.tokens.create_api_token('script', 'admin').token}"}
    connect("192.0.2.11").get("/api/me", headers=token)
    connect("192.0.2.12").get("/api/me", headers=token | {"X-Forwarded-For": OWNER})
    assert KnownClients(agent._ctx).proxies() == (OTHER_MACHINE, "192.0.2.12")


def test_forging_through_a_trusted_proxy_is_bounded_and_spares_a_known_browser(connect):
    assert log_in(browser := connect(LOOPBACK), OWNER) == 200
    assert guesses_allowed(connect(LOOPBACK), "10.0.0.{}".format) == MAX_FAILURES_BY_PROXY
    assert log_in(browser, OWNER) == 200


def test_a_known_browser_has_its_own_limit_for_its_own_user_and_password(connect, agent):
    owners, guests, forged = (connect(OTHER_MACHINE) for _ in range(3))
    assert (log_in(owners), log_in(guests, name="guest")) == (200, 200)
    assert guesses_allowed(connect(OTHER_MACHINE)) == MAX_FAILURES
    forged.cookies.set("gatepost_8420_browser", "0.0")
    assert (log_in(owners), log_in(guests), log_in(forged)) == (200, 429, 429)
    agent.users.set_password(agent.users.named("owner").id, "another password")
    assert log_in(owners) == 429
    assert guesses_allowed(guests, name="guest") == MAX_FAILURES
