"""Schemathesis on every route. GATEPOST_FUZZ_EXAMPLES and GATEPOST_FUZZ_SEED make a longer or another run."""

import copy
import logging
import os
import random
import socket
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, islice
from pprint import pformat

import hypothesis
import pytest
import requests
import schemathesis
from fastapi.openapi.utils import get_openapi
from schemathesis import GenerationMode
from schemathesis.core.control import SkipTest

from gatepost.server.chat import LocalChatService
from gatepost.server.http import serving_http
from gatepost.settings import save_settings
from tests.gatepost.server.chat.conftest import (
    OneModel,
    engine,  # noqa: F401 - Two are fixtures.
)
from tests.support.fake_system import FakeSystem, settings_service
from tests.vlm_engine.conftest import checkpoint  # noqa: F401 - Two are fixtures.
from tests.web.conftest import NOW, PASSWORD, ROUTES
from tests.web.fuzzing.populate import populate
from tests.web.fuzzing.sandbox import PICTURE_HOST, fake_network_calls, sandboxed
from web.app import ROUTERS, create_app
from web.context import Dashboard
from web.middleware.auth import csrf_token
from web.rate_limit import LoginThrottle

NUM_EXAMPLES = int(os.environ.get("GATEPOST_FUZZ_EXAMPLES", 3))
"""For each operation, of those that fit its schema, and as many again of those that do not.

A chat has far more fields than any other request, and gets five times as many.
"""
SEED = int(os.environ.get("GATEPOST_FUZZ_SEED", 0))
PUBLIC_ROUTES = {"POST /api/login", "POST /api/setup"}


class ShortVideoSystem(FakeSystem):
    def live_video(self, key):
        yield b"no browser plays this"


class ShortChatService(LocalChatService):
    def begin(self, model, chat):
        return super().begin(model, replace(chat, max_tokens=min(chat.max_tokens, 2)))


class Admin:
    """Logs in again whenever a request has ended the session, or removed or demoted its user."""

    def __init__(self, agent, port):
        self._agent, self._port, self._secret = agent, port, ""

    def headers(self, label):
        if label == "POST /api/phone/pictures":
            return {"Authorization": f"Bearer {self._agent.cameras.pair_phone('hall').token}"}
        if not ((caller := self._agent.tokens.authenticate(self._secret)) and caller.is_admin):
            users = self._agent.users.all()
            user = next(each for each in users if each.role == "admin")  # The last one cannot go.
            self._agent.users.set_password(user.id, PASSWORD)
            self._secret = self._agent.tokens.open_session(user.id, "A browser").token
        return {"Cookie": f"gatepost_{self._port}={self._secret}", "X-CSRF-Token": csrf_token(self._secret)}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def chats(request, is_v1):
    """The real engine, with a tiny random model."""
    if is_v1:
        (tiny := request.getfixturevalue("engine")).load()
        return ShortChatService(OneModel(tiny))
    return None


@pytest.fixture
def dashboard(agent, chats, listener, tmp_path, monkeypatch):
    fake_network_calls(monkeypatch, tmp_path)
    monkeypatch.setattr("web.api.events.POLL_INTERVAL_S", 0)
    monkeypatch.setattr("web.api.events.count", lambda start: islice(count(start), 2))
    save_settings(agent._ctx.media.data, {"picture_hosts": PICTURE_HOST})
    made = Dashboard(
        agent,
        ShortVideoSystem(agent),
        settings_service(agent),
        f"http://127.0.0.1:{listener.getsockname()[1]}",
        clock=lambda: NOW,
        throttle=LoginThrottle(count(step=60).__next__),
        chats=chats,
    )
    with serving_http(create_app(made), listener):
        yield made
        made.stopping.set()


def with_unlisted_routes(document):
    """`/v1` and the pages, as FastAPI would describe them."""
    unlisted = [copy.copy(r) for each in ROUTERS for r in each.routes if not r.include_in_schema]
    for number, route in enumerate(unlisted):
        route.include_in_schema, route.operation_id = True, f"unlisted_{number}"
        route.methods = route.methods - {"HEAD"}
    more = get_openapi(title="", version="", routes=unlisted)
    schemas = more["components"]["schemas"] | document["components"]["schemas"]
    for methods in document["paths"].values():
        for operation in methods.values():
            del operation["security"]  # Or a made-up token would take the place of the admin's session.
    return document | {"paths": document["paths"] | more["paths"], "components": {"schemas": schemas}}


def valid_case(document, operation, own, anywhere):
    """What the operation requires, with values that are in the store."""
    described, known = document["paths"][operation.path][operation.method], anywhere | own
    parts = {"path": {}, "query": {}}
    for each in described.get("parameters", []):
        if each.get("required"):
            parts[each["in"]][each["name"]] = known[each["name"]]
    body = {}
    for media_type, content in described.get("requestBody", {}).get("content", {}).items():
        shape = document["components"]["schemas"].get(content["schema"].get("$ref", "").split("/")[-1])
        value = (
            {name: known[name] for name in (*shape.get("required", ()), *own) if name in shape["properties"]}
            if shape
            else own[""]
        )
        body = {"body": value, "media_type": media_type}
    return operation.Case(path_parameters=parts["path"], query=parts["query"], **body)


def generated_cases(operation, known):
    """Some of each one's values are swapped for known ones, so that the others get past the look-ups."""
    cases, chance = [], random.Random(f"{SEED} {operation.label}")
    for mode in GenerationMode:

        @hypothesis.seed(SEED)
        @hypothesis.settings(
            max_examples=NUM_EXAMPLES * (5 if operation.path == "/v1/chat/completions" else 1),
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def gather(case):
            cases.append(case)

        try:
            gather()
        except (hypothesis.errors.Unsatisfiable, SkipTest):
            assert mode is GenerationMode.NEGATIVE  # Nothing can be wrong with a request that takes nothing.
    for case in cases:
        for part in (case.path_parameters, case.query, case.body):
            if hasattr(part, "keys"):
                part.update({name: known[name] for name in part if name in known and chance.random() < 0.6})
    return cases


def destroys(operation):
    return operation.method == "delete" or operation.path.endswith("/delete")


def operations_in(document, labels):
    """Those that read come first and those that delete last, so that each finds its rows."""
    every = (each.ok() for each in schemathesis.openapi.from_dict(document).get_all_operations())
    chosen = [each for each in every if each.label in labels]
    return sorted(chosen, key=lambda each: (destroys(each), each.method != "get"))


@pytest.mark.parametrize("is_v1", [False, True], ids=["api and pages", "v1"])
@pytest.mark.slow
def test_no_request_gets_a_500(agent, dashboard, listener, tmp_path, monkeypatch, caplog, is_v1):
    known, admin = populate(agent, tmp_path), Admin(agent, listener.getsockname()[1])
    labels = {route for route in ROUTES - {"HEAD /health"} if (" /v1/" in route) == is_v1}
    statuses, crashes, refused = defaultdict(Counter), [], {}

    def send(case):
        label, options = case.operation.label, {"base_url": dashboard.url, "allow_redirects": False}
        answer = case.call(session=session, headers=admin.headers(label), timeout=120, **options)
        session.close()  # The server hangs up after a 500.
        statuses[label][answer.status_code] += 1
        # A failure after a stream has begun is only logged.
        errors = [each for each in caplog.records if each.levelno >= logging.ERROR]
        # Apprise logs an address that it refuses, which only pytest hears.
        logged = [repr(each.exc_info or each.msg) for each in errors if not each.name.startswith("apprise")]
        if answer.status_code == 500 or logged:
            crashes.append(f"{label}: {answer.request.url} {answer.request.body!r:.500} {logged}")
        caplog.clear()
        return answer

    with sandboxed(monkeypatch, listener.getsockname(), tmp_path) as sandbox, requests.Session() as session:
        session.trust_env = False
        served = session.get(f"{dashboard.url}/openapi.json", headers=admin.headers(""))
        assert served.ok, (served.text, sandbox.violations)
        document = with_unlisted_routes(served.json())
        for operation in operations_in(document, labels):
            own = known.get(operation.label, {})
            if (answer := send(valid_case(document, operation, own, known[""]))).status_code >= 400:
                refused[operation.label] = answer.text[:200]
            for case in generated_cases(operation, known[""] | own):
                send(case)

    print(f"{len(statuses)} operations answered {dict(sum(statuses.values(), Counter()))}")
    denied = {label for label, seen in statuses.items() if {401, 403, 429} & seen.keys()} - PUBLIC_ROUTES
    refused.pop("POST /api/setup", None)  # There is a user already.
    refused.pop("POST /api/cameras/{camera}/trust", None)  # No certificate has changed.
    refused.pop("POST /api/storage/approve", None)  # No deletion waits.
    refused.pop("POST /api/rules/{rule_id}/reading", None)  # No sentence reads differently now.
    refused.pop("POST /api/schedules/{schedule_id}/reading", None)
    refused.pop("GET /certificate.crt", None)  # It is served without TLS.
    faults = {"trespasses": sandbox.violations, "crashes": crashes, "refused": refused, "shut out": denied}
    assert not any(faults.values()), pformat(faults, width=300)
    assert statuses.keys() == labels
