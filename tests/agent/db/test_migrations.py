"""Databases of earlier formats, made from the sample that format 5 stored, open whole on both kinds."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from datetime import UTC, datetime, time, timedelta
from pathlib import Path

import pytest
from sqlalchemy import Column, MetaData, Table, inspect

from agent.db import backend as db_backend
from agent.db.database import DATABASE_NAME, open_postgres
from agent.db.modes import mode_spans
from agent.db.postgres import transfer
from agent.db.sqlite import SqliteBackend
from agent.db.tables import Row
from agent.query.calendar import Period
from agent.query.question import ConversationState, Question
from agent.times import Span, system_clock
from tests.agent.live import sql

SAMPLE = Path(__file__).parents[2] / "gatepost/ops/formats/0005"
MONDAY, DAY = datetime(2026, 3, 2, tzinfo=UTC), timedelta(days=1)
OLD_QUERY = {
    "intent": "compare",
    "subject": {
        "kinds": [{"one": "vehicle", "many": "vehicles", "labels": ["car", "truck"]}],
        "description": "orange van",
        "name": None,
        "role": None,
        "ignored": "",
        "needs_all": False,
    },
    "where": {"cameras": ["yard"], "zones": [], "lines": ["gate"], "direction": "in"},
    "when": {
        "stretches": [
            {"start": "2026-03-02T00:00:00Z", "end": "2026-03-03T00:00:00Z", "is_whole_days": True}
        ],
        "hours": {"start": "P1D", "end": "P1DT5H"},
        "weekdays": [0],
    },
    "event_ids": [],
    "question": "",
    "versus": None,
    "per": "hour",
    "least": 0,
    "how_few": 1,
    "wants_least": False,
    "counts_events": True,
    "wants_export": False,
    "notes": [],
}


@pytest.fixture
def store_old(site, tmp_path, monkeypatch):
    """Returns a function that changes the sample with SQL, and puts it in the site's database."""

    def store_old(*statements):
        with zipfile.ZipFile(SAMPLE / "data.zip") as folder:
            folder.extractall(site.data)
        site.data.chmod(0o700)
        with closing(sqlite3.connect(file := site.data / DATABASE_NAME)) as store, store:
            for statement in statements:
                store.execute(*statement)
            [revision] = store.execute("SELECT version_num FROM alembic_version").fetchone()
        if site.url:
            with monkeypatch.context() as patch:
                patch.setattr(db_backend, "MIGRATIONS", migrations_up_to(revision, tmp_path))
                move_to_postgres(file, site)
        assert sql(site, "SELECT version_num FROM alembic_version") == [(revision,)]

    return store_old


def migrations_up_to(revision, tmp_path):
    older = shutil.copytree(db_backend.MIGRATIONS, tmp_path / "migrations")
    for file in (older / "versions").glob("v*.py"):
        if file.name[1:5] > revision:
            file.unlink()
    return older


def move_to_postgres(file, site):
    with (
        closing(open_postgres(site.url, site.data)) as server,
        closing(SqliteBackend(file)) as source,
        server.creating() as target,
        source.reading() as original,
    ):
        stored, then = inspect(original), MetaData()
        for table in Row.metadata.sorted_tables:
            if stored.has_table(table.name):
                columns = (table.c[each["name"]] for each in stored.get_columns(table.name))
                Table(table.name, then, *(Column(c.name, c.type, primary_key=c.primary_key) for c in columns))
        transfer._copy(original, target, list(then.tables.values()), lambda _: None)
    for each in site.data.glob(f"{DATABASE_NAME}*"):
        each.unlink()


def assert_has_the_sample_events(agent):
    then = json.loads((SAMPLE / "shown.json").read_text())["shown"]["events"]["events"]
    assert [(each.id, each.description, len(each.tracks)) for each in agent.events()[::-1]] == [
        (each["id"], each["description"], len(each["tracks"])) for each in then
    ]


def test_a_store_from_before_there_were_users_opens_whole(site, store_old):
    store_old(["DROP TABLE keys"], ["DROP TABLE users"], ["UPDATE alembic_version SET version_num = '0004'"])
    with site.open() as agent:
        assert_has_the_sample_events(agent)
        assert agent.users.all() == []
        ada = agent.users.add("Ada", "correct horse", "admin")
        assert agent.tokens.authenticate(agent.tokens.open_session(ada.id, "Firefox").token).is_admin


def test_format_5_keeps_its_rules_its_conversations_and_its_mode(site, store_old):
    state = {"query": OLD_QUERY | {"versus": OLD_QUERY}, "listed": [], "focus": [], "is_cut": True}
    add_turn = (
        "INSERT INTO turns (conversation, asked_at, question, answer, memory) VALUES ('c', 0, '', '', ?)"
    )
    store_old(
        [add_turn, [json.dumps(state)]],
        [add_turn, ["damaged"]],
        ["DELETE FROM notes WHERE name = 'preferences'"],
        ["INSERT INTO notes (name, value) VALUES ('preferences', ?)", ['{"mode": "away"}']],
    )
    kept = [
        f"SELECT id, text, CAST(spec AS TEXT) FROM {table} ORDER BY id" for table in ("rules", "schedules")
    ]
    before, began = [sql(site, each) for each in kept], system_clock()
    with site.open() as agent, agent._ctx.database.read() as session:
        assert_has_the_sample_events(agent)
        [away] = mode_spans(session, "away", Span(MONDAY - 999 * DAY, began + DAY))
    assert began <= away.start < away.end == began + DAY
    assert [sql(site, each) for each in kept] == before
    *memories, damaged = (each for (each,) in sql(site, "SELECT memory FROM turns ORDER BY id") if each)
    *sampled, added = map(ConversationState.model_validate_json, memories)
    assert (sampled[-1].question.intent, sampled[-1].question.labels, damaged) == (
        "count",
        ("person",),
        "damaged",
    )
    # The small hours of Monday night are on Tuesday.
    question = Question(
        intent="compare",
        measure="events",
        labels=["car", "truck"],
        condition="Is there an orange van?",
        cameras=["yard"],
        lines=["gate"],
        direction="in",
        periods=[Period(start=MONDAY + DAY, end=MONDAY + 2 * DAY, whole_days=True)],
        hours=(time(0), time(5)),
        weekdays=[1],
    )
    assert added == ConversationState(question=question.changed(versus=question.as_filter()), is_cut=True)


def test_a_schedule_whose_time_had_an_offset_keeps_its_time_of_day(site, store_old):
    spec = json.dumps({"job": "digest", "at": "09:00:00+01:00"})
    store_old(["UPDATE schedules SET spec = ? WHERE id = 1", [spec]])
    with site.open() as agent:
        assert agent.schedules.all()[0].schedule.at == time(9)
