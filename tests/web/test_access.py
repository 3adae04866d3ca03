"""Who gets in. The lists here are the policy, so a new route is closed until one of them names it."""

import re
from datetime import timedelta

import pytest

from tests.support.waiting import wait_until
from tests.web.conftest import PASSWORD, ROUTES
from web.rate_limit import MAX_FAILURES, LoginThrottle

PUBLIC = {
    *(
        "GET /health",
        "HEAD /health",
        "GET /certificate",
        "GET /certificate.crt",
        "GET /setup",
        "GET /login",
        "GET /phone",
        "POST /api/setup",
        "POST /api/login",
    ),
    *("GET /manifest.webmanifest", "GET /worker.js", "GET /icons/{side}.png"),
}
FOR_PHONES = {"POST /api/phone/pictures"}
VIEWERS_MAY_SEND = {
    *("POST /ask", "POST /api/ask", "POST /api/ask/stream", "POST /api/exports"),
    *("POST /v1/chat/completions", "DELETE /api/conversations/{conversation}"),
    *("POST /api/logout", "PUT /api/me/password", "DELETE /api/sessions/{session_id}"),
}
VIEWERS_MAY_NOT_READ = {
    *("GET /welcome", "GET /cameras", "GET /cameras/{camera}", "GET /notifications", "GET /users"),
    *("GET /api/cameras/{camera}", "GET /api/notifications", "GET /api/users", "GET /api/tokens"),
    *("GET /api/models", "GET /api/models/downloads", "GET /engines", "GET /api/engines"),
    *("GET /rules/new", "GET /rules/{rule_id}", "GET /schedules/{schedule_id}"),
    *("GET /api/cameras/{camera}/certificates", "GET /settings", "GET /api/settings"),
}


def walk(client, routes):
    """Each route's status, or where it sends the caller."""
    outcomes = {}
    for route in routes:
        method, path = re.sub(r"\{\w+}", "192", route).split()
        with client.stream(method, path, json=None if method == "GET" else {}) as answer:
            outcomes[route] = answer.headers.get("location", "").partition("?")[0] or answer.status_code
    return outcomes


def test_every_route_refuses_strangers_and_viewers_change_nothing(agent, anonymous, viewer, new_client):
    assert PUBLIC | FOR_PHONES | VIEWERS_MAY_SEND | VIEWERS_MAY_NOT_READ < ROUTES
    for client in (anonymous, new_client("gp_guessed")):
        assert {r for r, outcome in walk(client, ROUTES).items() if outcome not in (401, "/login")} == PUBLIC

    changes = {route for route in ROUTES - PUBLIC if not route.startswith("GET ")}
    closed = (changes - VIEWERS_MAY_SEND) | VIEWERS_MAY_NOT_READ
    for client in (viewer, new_client(agent.tokens.create_api_token("script", "viewer").token)):
        outcomes = walk(client, sorted(ROUTES, key="POST /api/logout".__eq__))
        assert {route for route, outcome in outcomes.items() if outcome in (401, 403, "/login")} == closed
        assert 500 not in outcomes.values()

    phone = new_client(agent.cameras.pair_phone("kitchen").token)
    assert {r for r, outcome in walk(phone, ROUTES - PUBLIC).items() if outcome != 403} == FOR_PHONES


def test_only_the_printed_link_creates_the_first_admin_and_only_once(dashboard, anonymous, new_client):
    login, code = {"name": "owner", "password": PASSWORD}, dashboard.setup_code.text
    assert code not in anonymous.get("/", follow_redirects=True).text
    assert anonymous.post("/api/setup", json=login | {"code": ""}).status_code == 403
    assert anonymous.post("/api/setup", json=login | {"code": code, "password": "short"}).status_code == 400
    assert anonymous.post("/api/setup", json=login | {"code": code}).status_code == 200
    assert anonymous.get("/api/me").json()["role"] == "admin"
    assert new_client().post("/api/setup", json=login | {"name": "late", "code": code}).status_code == 403


def test_the_cookie_is_hidden_from_scripts_and_is_no_token(admin, anonymous, new_client):
    login = {"name": "owner", "password": PASSWORD}
    answer = anonymous.post("/api/login", json=login)
    session, browser = (set(cookie.split("; ")) for cookie in answer.headers.get_list("set-cookie"))
    assert {"HttpOnly", "SameSite=lax"} <= session
    assert {"HttpOnly", "SameSite=strict", "Path=/api/login"} <= browser
    assert {new_client(secret).get("/api/me").status_code for secret in answer.cookies.values()} == {401}


@pytest.mark.parametrize(
    "headers",
    [
        {"X-CSRF-Token": ""},
        {"X-CSRF-Token": "0" * 64},
        {"Origin": "http://site.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_site_cannot_use_a_session(agent, admin, headers):
    assert admin.patch("/api/preferences", json={"mode": "away"}, headers=headers).status_code == 403
    assert agent.alerts.preferences().mode == "home"
    assert admin.patch("/api/preferences", json={"mode": "away"}).json()["mode"] == "away"


def test_only_known_host_names_are_served(agent, anonymous):
    def statuses(*hosts):
        return {anonymous.get("/health", headers={"Host": system}).status_code for system in hosts}

    assert statuses("localhost:9000", "127.0.0.1", "[::1]:80", "192.0.2.7", "Gate.Example") == {200}
    assert statuses("site.example", "localhost.example", "127.0.0.1.example", "[", "home.example") == {400}
    agent.alerts.update_preferences(link="https://home.example")
    assert statuses("home.example") == {200}


def test_the_login_limit_blocks_even_the_right_password(admin, anonymous):
    guess = {"name": "owner", "password": "wrong"}
    assert {anonymous.post("/api/login", json=guess).status_code for _ in range(MAX_FAILURES)} == {401}
    answer = anonymous.post("/api/login", json=guess | {"password": PASSWORD})
    assert (answer.status_code, 0 < int(answer.headers["retry-after"]) <= 61) == (429, True)


def test_failures_count_by_network_and_for_a_minute():
    now_s = [0.0]
    throttle = LoginThrottle(lambda: now_s[0])

    def is_let_in(address):
        try:
            with throttle.attempt(address):
                raise PermissionError
        except Exception as error:  # noqa: BLE001
            return isinstance(error, PermissionError)

    assert [is_let_in(f"2001:db8::{n}") for n in range(11)] == [True] * 10 + [False]
    assert is_let_in("2001:db8:0:1::1")
    now_s[0] += timedelta(minutes=1).total_seconds()
    assert is_let_in("2001:db8::1")


@pytest.mark.parametrize(
    "back", ["//site.example", "/\\site.example", "https://site.example", "javascript:1"]
)
def test_a_login_leads_to_no_other_site(admin, anonymous, back):
    assert 'data-then="/"' in anonymous.get("/login", params={"next": back}).text


def test_a_link_leads_back_after_the_login(admin, anonymous):
    assert 'data-then="/events/3?a=1"' in anonymous.get("/events/3?a=1", follow_redirects=True).text


def test_a_viewer_ends_only_their_own_sessions(admin, viewer, log_in):
    second = log_in("guest")
    [owners] = [
        each["id"] for each in admin.get("/api/sessions").json()["sessions"] if each["user"] == "owner"
    ]
    assert [each["user"] for each in viewer.get("/api/sessions").json()["sessions"]] == ["guest"] * 2
    assert viewer.delete(f"/api/sessions/{owners}").status_code == 404
    change = {"current": "wrong", "password": "another one"}
    assert viewer.put("/api/me/password", json=change).status_code == 400
    viewer.put("/api/me/password", json=change | {"current": PASSWORD})
    assert [client.get("/api/me").status_code for client in (admin, viewer, second)] == [200, 200, 401]


def test_revoking_a_token_ends_its_open_streams(admin, new_client, system, camera, monkeypatch):
    monkeypatch.setattr("web.api.common.RECHECK_S", 0)
    made = admin.post("/api/tokens", json={"name": "wall screen"}).json()
    with new_client(made["token"]).stream("GET", f"/api/cameras/{camera.key}/video") as video:
        pieces = video.iter_bytes()
        assert next(pieces)
        admin.delete(f"/api/tokens/{made['id']}")
        assert sum(1 for _ in zip(range(200), pieces, strict=False)) < 200
    wait_until(lambda: system.num_videos == 0)


def test_no_stored_secret_is_returned(agent, admin, camera, events):
    admin.post("/api/notifications", json={"url": "json://me:hunter2@127.0.0.1:9/hunter2?token=hunter2"})
    admin.put("/api/notifications/mqtt", json={"url": "mqtt://me:hunter2@127.0.0.1:9"})
    token = agent.tokens.create_api_token("script", "admin").token
    assert agent.destinations.all()
    streams = {"GET /api/updates", "GET /api/cameras/{camera}/video"}
    paths = [route[4:].replace("{camera}", camera.key) for route in ROUTES - streams if route[:4] == "GET "]
    shown = {path: admin.get(re.sub(r"\{\w+}", "1", path)).text for path in paths}
    shown["refusal"] = admin.post("/api/cameras", json={"name": 1, "url": "", "password": ["hunter2"]}).text
    assert "127.0.0.1:9" in shown[f"/cameras/{camera.key}"]
    assert [path for path, text in shown.items() if re.search(f"hunter2|{token}|\\$argon2", text)] == []
