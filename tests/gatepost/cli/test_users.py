"""`gatepost user` and `gatepost token`, with no `serve` running."""

import io
from contextlib import closing
from types import SimpleNamespace

import pytest

from gatepost.app import App
from gatepost.settings import load_settings


@pytest.fixture
def user(run, monkeypatch):
    def user(*command, stdin=b"correct horse\n"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return run("user", *command)

    return user


@pytest.fixture
def agent(run):
    with closing(App(load_settings())) as reader:
        yield reader.agent


def test_empty_lists_say_how_to_make_the_first(run):
    assert run("user", "list", "--json").json == {"users": []}
    assert ("serve" in run("user", "list").out, "token create" in run("token", "list").out) == (True, True)


def test_users_are_added_reset_and_removed_except_the_last_admin(user, agent):
    assert user("add", "Ada", "--json").json == {"id": 1, "name": "Ada", "role": "admin"}
    user("add", "[red]Bob", "--role", "viewer")
    assert user("list").out.splitlines() == ["[red]Bob (viewer)", "Ada (admin)"]
    assert user("reset", "ADA", stdin=" battery stäple \r\nmore".encode()).status == 0
    tried = ("correct horse", " battery stäple ")
    assert [bool(agent.users.authenticate("Ada", password)) for password in tried] == [False, True]
    assert [user("remove", name).status for name in ("Ada", "[red]bob")] == [2, 0]
    assert [each["name"] for each in user("list", "--json").json["users"]] == ["Ada"]


@pytest.mark.parametrize(
    ("command", "stdin", "cause"),
    [
        (("add", "Ada"), b"", "empty"),
        (("add", "Ada"), b"hunter2\n", "from 8"),
        (("add", "Ada"), b"hunter2" * 10_000, "1,024"),
        (("add", "Ada"), b"hunter2 \xff\n", "UTF-8"),
        (("add", "Ada", "--role", "viewer"), b"hunter2 xyzzy\n", "must be an admin"),
        (("reset", "Ada"), b"hunter2 xyzzy\n", "no user is named Ada"),
        (("remove", "Ada"), b"", "no user is named Ada"),
    ],
    ids=range(7),
)
def test_bad_input_gets_one_line_that_does_not_repeat_the_password(user, command, stdin, cause):
    done = user(*command, stdin=stdin)
    assert (done.status, done.err.count("\n"), cause in done.err) == (2, 1, True)
    assert ("hunter2" in done.err, user("list", "--json").json) == (False, {"users": []})


def test_at_a_terminal_the_password_is_typed_twice(run, monkeypatch):
    typed = iter(["correct horse", "correct house", "correct horse", "correct horse"])
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("getpass.getpass", lambda _: next(typed))
    assert "differ" in run("user", "add", "Ada").err
    assert run("user", "add", "Ada").status == 0


def test_a_token_is_shown_once_and_works_until_it_is_revoked(run, agent):
    plain = run("token", "create", "script").out.strip()
    made = run("token", "create", "wall", "--role", "viewer", "--json").json
    assert [agent.tokens.authenticate(secret).role for secret in (plain, made["token"])] == [
        "admin",
        "viewer",
    ]
    listed = run("token", "list").out + run("token", "list", "--json").out
    assert ("2. wall (viewer), unused" in listed, plain in listed) == (True, False)
    left = run("token", "revoke", made["id"], "--json").json["tokens"]
    assert ([each["name"] for each in left], agent.tokens.authenticate(made["token"])) == (["script"], None)
    assert [run("token", "revoke", key).status for key in (made["id"], 2**70)] == [2, 2]
