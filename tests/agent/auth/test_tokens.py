"""Sessions, API tokens and phones' pairings."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from agent.auth import service
from agent.auth.service import SESSION_IDLE
from agent.errors import BadInput, NotFound
from tests.agent.live import FAST_INTERVALS, NO_MIN_FREE, all_stored

MINUTE = timedelta(minutes=1)


@pytest.fixture
def ada(agent):
    return agent.users.add("Ada", "correct horse", "admin")


def test_each_kind_of_token_gives_its_principal_and_no_secret_is_stored(site, agent, ada):
    made = [
        agent.tokens.open_session(ada.id, "Firefox"),
        agent.tokens.create_api_token("script", "viewer"),
        agent.tokens.pair("Shed"),
    ]
    callers = [agent.tokens.authenticate(key.token) for key in made]
    assert [(each.kind, each.name, each.role, each.user_id) for each in callers] == [
        ("session", "Ada", "admin", ada.id),
        ("token", "script", "viewer", None),
        ("phone", "Shed", None, None),
    ]
    stored = all_stored(site)
    for key in made:
        [listed] = agent.tokens.all(key.kind)
        assert key.token not in listed.model_dump_json()
        assert key.token.encode() not in stored
    for wrong in ("", made[1].token[:-1], "\udcff", service._digest(made[1].token)):
        assert agent.tokens.authenticate(wrong) is None


def test_a_session_expires_when_idle_and_an_api_token_never_does(site, agent, ada):
    used, idle = (agent.tokens.open_session(ada.id, name) for name in ("used", "idle"))
    token = agent.tokens.create_api_token("script", "admin")
    site.now += SESSION_IDLE - MINUTE
    assert agent.tokens.authenticate(used.token)
    site.now += 2 * MINUTE
    assert [bool(agent.tokens.authenticate(key.token)) for key in (used, idle, idle, token)] == [1, 0, 0, 1]
    assert [key.name for key in agent.tokens.all("session")] == ["used"]


def test_the_last_use_of_a_session_survives_a_restart(site):
    with site.open() as agent:
        key = agent.tokens.open_session(agent.users.add("Ada", "correct horse", "admin").id, "Firefox")
        with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS):
            site.now += SESSION_IDLE - MINUTE
            agent.tokens.authenticate(key.token)
    site.now += 2 * MINUTE
    with site.open() as agent:
        assert agent.tokens.authenticate(key.token)


def test_a_login_over_the_limit_ends_the_session_idle_for_longest(site, agent, ada, monkeypatch):
    monkeypatch.setattr(service, "MAX_SESSIONS", 2)
    first = agent.tokens.open_session(ada.id, "first")
    agent.tokens.open_session(ada.id, "second")
    site.now += MINUTE
    agent.tokens.authenticate(first.token)
    agent.tokens.open_session(ada.id, "third")
    assert [key.name for key in agent.tokens.all("session", ada.id)] == ["third", "first"]


def test_a_token_is_revoked_at_once_but_not_as_another_kind_or_by_another_user(agent, ada):
    key = agent.tokens.open_session(ada.id, "Firefox")
    for wrong in (("token", key.id), ("session", key.id, ada.id + 1), ("session", 99)):
        with pytest.raises(NotFound):
            agent.tokens.revoke(*wrong)
    assert agent.tokens.authenticate(key.token)
    agent.tokens.revoke("session", key.id, ada.id)
    agent.tokens.save_last_used()
    assert agent.tokens.authenticate(key.token) is None


def test_the_number_of_tokens_is_bounded(agent, ada, monkeypatch):
    monkeypatch.setattr(service, "MAX_API_TOKENS", 1)
    agent.tokens.open_session(ada.id, "Firefox")
    agent.tokens.create_api_token("one", "viewer")
    with pytest.raises(BadInput, match="at most 1"):
        agent.tokens.create_api_token("two", "viewer")


@pytest.mark.only_on("sqlite")
def test_authentication_works_while_the_database_is_locked(site, agent):
    key = agent.tokens.create_api_token("script", "admin")
    with closing(sqlite3.connect(site.data / "gatepost.db", isolation_level=None)) as intruder:
        intruder.execute("BEGIN EXCLUSIVE")
        assert agent.tokens.authenticate(key.token).is_admin
