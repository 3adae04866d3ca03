"""From SQLite to PostgreSQL, and back as a backup."""

import json
import shutil
from contextlib import closing

import pytest

from agent.db.database import DATABASE_NAME, open_postgres
from agent.db.postgres import transfer
from agent.db.tables import Row
from agent.errors import FolderBusy, StoreError
from tests.agent.fakes import FakeSite, add_rule, make_event, make_video
from tests.agent.live import PORCH, LiveRig, sql, visit

pytestmark = pytest.mark.only_on("postgresql")
BACKUP = 5


@pytest.fixture
def old(site, video, monkeypatch):
    """The same folder on SQLite. Its newest event has been deleted."""
    monkeypatch.setattr(transfer, "BATCH_ROWS", 2)
    old = FakeSite(site.data)
    old.script = [
        make_event(2, 7, "person", frames=["red"]),
        make_event(12, 16, "dog"),
        make_event(22, 26, "car"),
    ]
    with old.open() as agent:
        rig = LiveRig(old, agent, PORCH)
        rig.record(0)
        rig.report(visit(6, 10))
        rig.run_retention(60)
        add_rule(agent, "tell me about dogs")
        agent.analyze(video, camera="Café")
        agent.add_name("Rex", 3)
        agent.users.add("Ada", "correct horse", "admin")
        agent.ask("how many dogs came", conversation="one")
        assert agent.browsing.delete([4]).deleted == [4]
    site.now = old.now
    return old


def copy(site, file=None):
    with closing(open_postgres(site.url, site.data)) as server:
        return transfer.copy_to_postgres(file or site.data / DATABASE_NAME, server, lambda _: None)


def all_shown(site):
    with site.open(write=False) as agent:
        lists = agent.events(), agent.alerts.all(), agent.users.all(), agent.names(), agent.rules.all()
        found = agent.search("red"), agent.search("raincoats"), agent.ask("how many dogs came")
        return *lists, *found, agent.storage().used_bytes, agent.storage().faults


def has_tables(site):
    return bool(sql(site, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'"))


def test_the_copy_gives_the_same_results_and_reuses_no_id(site, old, tmp_path):
    before = (site.data / DATABASE_NAME).read_bytes()
    counts = copy(site)
    assert set(counts) == {*Row.metadata.tables, "event_text"} - {"sketches"}
    assert counts == {name: sql(old, f"SELECT count(*) FROM {name}")[0][0] for name in counts}
    assert (site.data / DATABASE_NAME).read_bytes() == before
    assert all_shown(site) == all_shown(old)
    with site.open() as agent:
        assert agent.users.authenticate("Ada", "correct horse")
        assert agent.analyze(make_video(tmp_path / "hall.mp4", shade=99)).events[0].id == 5


def test_a_backup_is_a_sqlite_store_that_can_be_copied_back(site, old, tmp_path, new_database):
    copy(site)
    with site.open() as agent:
        assert not agent.schedules.run_now(BACKUP).failed
    [backup] = (site.data / "backup").iterdir()
    assert backup.stat().st_mode & 0o077 == 0
    with new_database() as url:
        restored = FakeSite(site.data, url=url)
        restored.now = site.now
        copy(restored, backup)
        assert all_shown(restored) == all_shown(site)
    shutil.copy(backup, site.data / DATABASE_NAME)
    assert all_shown(old) == all_shown(site)
    with old.open() as agent:
        assert agent.analyze(make_video(tmp_path / "hall.mp4", shade=99)).events[0].id == 5


def test_a_target_that_is_not_empty_is_refused(site, old):
    site.open().close()
    with pytest.raises(StoreError, match="not empty"):
        copy(site)
    assert sql(site, "SELECT count(*) FROM events") == [(0,)]


def test_copying_is_refused_while_a_writer_is_open(site, old):
    with old.open(), pytest.raises(FolderBusy):
        copy(site)
    assert not has_tables(site)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ("UPDATE tracks SET event_id = 99 WHERE id = 2", "foreign key"),
        ("UPDATE alembic_version SET version_num = '0004'", "older format"),
        ("UPDATE alembic_version SET version_num = '9999'", "newer Gatepost"),
    ],
)
def test_a_source_that_cannot_be_copied_whole_leaves_the_target_empty(site, old, spoil, cause):
    sql(old, spoil)
    with pytest.raises(StoreError, match=cause):
        copy(site)
    assert not has_tables(site)


def test_a_copy_that_differs_by_one_bit_is_not_kept(site, old, monkeypatch):
    load_rows = transfer._copy_rows

    def load_wrongly(connection, table, rows):
        if table.name == "embeddings":
            rows = [(*row[:-1], bytes([row[-1][0] ^ 1]) + row[-1][1:]) for row in rows]
        load_rows(connection, table, rows)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="embeddings differs"):
        patch.setattr(transfer, "_copy_rows", load_wrongly)
        copy(site)
    assert not has_tables(site)
    assert copy(site)["events"] == 3


def test_nul_which_postgresql_cannot_hold_is_replaced(site, old):
    sql(old, "UPDATE events SET description = 'a' || char(0) || 'b' WHERE id = 1")
    sql(old, f"UPDATE recordings SET warnings = '{json.dumps([chr(0)])}'")
    copy(site)
    assert sql(site, "SELECT description FROM events WHERE id = 1") == [("a\N{REPLACEMENT CHARACTER}b",)]
    assert sql(site, "SELECT warnings FROM recordings") == [([chr(0)],)]
