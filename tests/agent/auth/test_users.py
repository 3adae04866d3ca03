"""Users and their passwords."""

import pytest

from agent.auth import service
from agent.errors import BadInput, NotFound
from tests.agent.live import all_stored, sql

PASSWORD = "correct horse"


@pytest.fixture
def ada(agent):
    return agent.users.add("Ada", PASSWORD, "admin")


def test_a_password_is_stored_only_as_a_salted_argon2id_hash(site, agent, ada):
    agent.users.add("Bob", PASSWORD, "viewer")
    hashes = {stored for (stored,) in sql(site, "SELECT password_hash FROM users")}
    assert [stored.startswith("$argon2id$") for stored in hashes] == [True, True]
    assert PASSWORD.encode() not in all_stored(site)


def test_only_the_right_password_logs_in_however_the_name_is_spelt(agent, ada):
    assert agent.users.authenticate(" ADA ", PASSWORD) == ada
    for wrong in ("", PASSWORD.upper(), PASSWORD + " ", "\udcff\0", "x" * 10**6):
        assert agent.users.authenticate("Ada", wrong) is None
    assert agent.users.authenticate("\udcff\0' OR 1=1", PASSWORD) is None


def test_the_dummy_hash_and_a_damaged_hash_match_nothing():
    assert not service.verify_password("nobody's password", None)
    assert not service.verify_password(PASSWORD, "not a hash")


def test_an_accent_matches_however_the_keyboard_composed_it():
    assert service.verify_password("cafe\u0301 au lait", service.hash_password("caf\u00e9 au lait"))


def test_the_longest_password_counts_to_its_last_character():
    stored = service.hash_password(longest := "x" * service.MAX_PASSWORD_CHARS)
    tried = (longest, longest[1:], longest + "x")
    assert [service.verify_password(each, stored) for each in tried] == [True, False, False]


@pytest.mark.parametrize(
    ("name", "password", "cause"),
    [
        ("Bob", "7 chars", "from 8"),
        ("Bob", "x" * 1025, "1,024"),
        (" ", PASSWORD, "empty"),
        ("Bob\nAda", PASSWORD, "control character"),
        ("aDA ", PASSWORD, "already"),
    ],
    ids=["short", "long", "nameless", "line break", "taken"],
)
def test_a_bad_name_or_password_adds_no_user(agent, ada, name, password, cause):
    with pytest.raises(BadInput, match=cause):
        agent.users.add(name, password, "viewer")
    assert agent.users.all() == [ada]


def test_the_first_user_is_added_once_and_must_be_an_admin(agent):
    with pytest.raises(BadInput, match="first user must be an admin"):
        agent.users.add("Bob", PASSWORD, "viewer")
    agent.users.add("Ada", PASSWORD, "admin", only_if_first=True)
    with pytest.raises(BadInput, match="set up already"):
        agent.users.add("Eve", PASSWORD, "admin", only_if_first=True)


def test_the_number_of_users_is_bounded(agent, ada, monkeypatch):
    monkeypatch.setattr(service, "MAX_USERS", 1)
    with pytest.raises(BadInput, match="at most 1"):
        agent.users.add("Bob", PASSWORD, "viewer")


def test_the_last_admin_can_be_neither_removed_nor_demoted(agent, ada):
    bob = agent.users.add("Bob", PASSWORD, "viewer")
    for leave in (agent.users.remove, lambda key: agent.users.set_role(key, "viewer")):
        with pytest.raises(BadInput, match="only admin"):
            leave(ada.id)
    bob = agent.users.set_role(bob.id, "admin")
    agent.users.remove(ada.id)
    assert agent.users.all() == [bob]


def test_a_new_password_ends_every_other_session_of_that_user_alone(agent, ada):
    bob = agent.users.add("Bob", PASSWORD, "viewer")
    keys = [agent.tokens.open_session(user.id, "Firefox") for user in (ada, ada, bob)]
    keys.append(agent.tokens.create_api_token("script", "admin"))

    def admitted():
        return [bool(agent.tokens.authenticate(key.token)) for key in keys]

    agent.users.set_password(ada.id, "battery staple", keep_session_id=keys[0].id)
    assert admitted() == [True, False, True, True]
    assert (agent.users.authenticate("Ada", PASSWORD), agent.users.authenticate("Ada", "battery staple")) == (
        None,
        ada,
    )
    agent.users.set_password(ada.id, PASSWORD)
    assert admitted() == [False, False, True, True]


def test_an_open_session_follows_a_change_of_role_and_the_removal_of_its_user(agent, ada):
    bob = agent.users.add("Bob", PASSWORD, "admin")
    secret = agent.tokens.open_session(bob.id, "Firefox").token
    assert agent.tokens.authenticate(secret).is_admin
    agent.users.set_role(bob.id, "viewer")
    assert not agent.tokens.authenticate(secret).is_admin
    agent.users.remove(bob.id)
    assert agent.tokens.authenticate(secret) is None


def test_an_absent_user_is_not_found(agent, ada):
    with pytest.raises(NotFound):
        agent.users.remove(99)
    with pytest.raises(NotFound, match="there are: Ada"):
        agent.users.named("Bob")
