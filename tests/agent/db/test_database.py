"""Opening, locking, migrating and backing up the database."""

import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlmodel import delete

from agent.db import backend
from agent.db.database import DATABASE_NAME, Database, OlderFormat, back_up_database, check_store
from agent.db.events import load_event
from agent.db.media_folder import MediaFolder
from agent.db.sqlite import SqliteBackend
from agent.db.tables import EventRow, Row
from agent.errors import FolderBusy, NotFound, StoreError
from tests.agent.fakes import VISITS, FakeSite, make_event
from tests.agent.live import all_stored, lose_database, sql


@pytest.mark.filterwarnings("ignore:Did not recognize type", "ignore:Couldn't determine database type")
def test_the_tables_and_the_migrations_agree(agent):
    def ours(name, kind, _):
        return not (kind == "table" and name.startswith(("event_text", "gatepost_writer")))

    with agent._database.read() as session:
        context = MigrationContext.configure(session.connection(), opts={"include_name": ours})
        assert compare_metadata(context, Row.metadata) == []


@pytest.mark.only_on("sqlite")
def test_sqlite_uses_autoincrement_and_wal(site, agent):
    tables = dict(sql(site, "SELECT name, sql FROM sqlite_master"))
    assert all("AUTOINCREMENT" in tables[name] for name in Row.metadata.tables)
    assert sql(site, "PRAGMA journal_mode") == [("wal",)]


def test_file_names_give_the_revisions_in_order():
    history = ScriptDirectory(str(backend.MIGRATIONS)).walk_revisions()
    assert [script.revision for script in history][::-1] == backend.known_revisions()


def test_a_new_folder_reads_as_empty_and_is_not_created(site):
    with site.open(write=False) as reader:
        assert (reader.events(), reader.camera_names(), reader.search("dog").results) == ([], [], [])
        assert reader.ask("what happened").count is None
        assert reader.backlog().pending == 0
    assert not site.data.exists()
    assert site.models.calls == []


def test_there_is_one_writer_and_any_number_of_readers(site, video):
    with site.open(write=False) as reader, site.open() as writer:
        assert reader.events() == []
        with pytest.raises(FolderBusy):
            site.open()
        with pytest.raises(StoreError, match="not open for writing"):
            reader.analyze(video)
        events = writer.analyze(video).events
        assert reader.events() == events[::-1]
    with pytest.raises(StoreError, match="not open for writing"):
        writer.analyze(video)
    site.open().close()


def test_writers_that_waited_for_a_locked_file_leave_no_descriptors_behind(tmp_path, monkeypatch):
    def write():
        with database.write() as session:
            session.exec(delete(EventRow))

    def descriptors():
        return sum(each.path.endswith(DATABASE_NAME) for each in psutil.Process().open_files())

    monkeypatch.setattr("agent.db.backend.BUSY_TIMEOUT_S", 0.5)
    with (
        closing(Database(tmp_path, write=True)) as database,
        closing(sqlite3.connect(tmp_path / DATABASE_NAME, isolation_level=None)) as other,
    ):
        other.execute("BEGIN EXCLUSIVE")
        before = descriptors()
        with ThreadPoolExecutor(12) as threads:
            waiting = [threads.submit(write) for _ in range(12)]
        assert all("database is locked" in str(each.exception()) for each in waiting)
        other.execute("COMMIT")
        write()
        assert descriptors() <= before + 1


def from_a_newer_version(site):
    sql(site, "UPDATE alembic_version SET version_num = '9999'")


def of_another_program(site):
    sql(site, "DROP TABLE alembic_version")


def not_a_database(site):
    (site.data / DATABASE_NAME).write_text("shopping list\n" * 500)


def truncated(site):
    file = site.data / DATABASE_NAME
    file.write_bytes(file.read_bytes()[:10_000])


def with_a_corrupt_table(site):
    [(page,)] = sql(site, "SELECT rootpage FROM sqlite_master WHERE name = 'events'")
    with (site.data / DATABASE_NAME).open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)


@pytest.mark.parametrize("write", [True, False])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(from_a_newer_version, "newer Gatepost"), (of_another_program, "not a Gatepost database")],
)
def test_an_unusable_store_is_refused_untouched(site, video, spoil, cause, write):
    assert_refused_untouched(site, video, spoil, cause, write)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("write", [True, False])
@pytest.mark.parametrize("spoil", [not_a_database, truncated, with_a_corrupt_table])
def test_a_damaged_file_is_refused_untouched(site, video, spoil, write):
    assert_refused_untouched(site, video, spoil, "damaged", write)


def assert_refused_untouched(site, video, spoil, cause, write):
    def content():
        return all_stored(site) if site.url else (site.data / DATABASE_NAME).read_bytes()

    with site.open() as agent:
        agent.analyze(video)
    spoil(site)
    before = content()
    for _ in range(2):  # The second attempt would fail on any lock that the first left behind.
        with pytest.raises(StoreError, match=cause) as refusal, site.open(write) as agent:
            agent.camera_names() if write else agent.events()
    assert "\n" not in str(refusal.value)
    assert content() == before


@pytest.fixture
def next_migration(tmp_path, monkeypatch):
    def add(*statements):
        folder = shutil.copytree(backend.MIGRATIONS, tmp_path / "migrations")
        head = (
            f"from alembic import op\nrevision = '9000'\ndown_revision = '{backend.known_revisions()[-1]}'\n"
        )
        body = "".join(f"    op.execute({statement!r})\n" for statement in statements)
        (folder / "versions" / "v9000_next.py").write_text(f"{head}def upgrade():\n{body}")
        monkeypatch.setattr(backend, "MIGRATIONS", folder)

    return add


def test_an_older_store_is_migrated_only_under_the_lock(site, video, next_migration):
    with site.open() as old:
        old.analyze(video)
        next_migration("CREATE TABLE zones (id INTEGER)")
        with pytest.raises(FolderBusy):
            site.open(write=False)
    with site.open(write=False) as reader, site.open():
        assert len(reader.events()) == len(VISITS)
    assert sql(site, "SELECT * FROM zones") == []


def test_a_store_is_backed_up_in_its_own_format_before_it_is_migrated(
    site, video, next_migration, monkeypatch
):
    with site.open() as old:
        events, revision = old.analyze(video).events, backend.known_revisions()[-1]
        found = old.search("red")
    with monkeypatch.context() as patch:
        patch.setattr(backend, "MIGRATIONS", backend.MIGRATIONS)
        next_migration("DELETE FROM tracks", "ALTER TABLE cameras RENAME COLUMN name TO title")
        with (
            monkeypatch.context() as full,
            pytest.raises(StoreError, match="not migrated until it is backed up"),
        ):
            full.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
            site.open()
        assert sql(site, "SELECT version_num FROM alembic_version") == [(revision,)]
        site.open().close()
        assert sql(site, "SELECT * FROM tracks") == []
    for file in site.data.glob(f"{DATABASE_NAME}*"):
        file.unlink()
    (site.data / "backup" / f"format-{revision}.db").rename(site.data / DATABASE_NAME)
    with FakeSite(site.data).open() as older_version:
        assert (older_version.events()[::-1], older_version.search("red").results) == (events, found.results)


def test_a_failed_migration_changes_nothing(site, next_migration):
    site.open().close()
    listing = "SELECT tablename FROM pg_tables ORDER BY 1" if site.url else "SELECT * FROM sqlite_master"
    before = sql(site, listing)
    next_migration("CREATE TABLE zones (id INTEGER)", "DROP TABLE absent")
    with pytest.raises(StoreError, match="absent"):
        site.open()
    assert sql(site, listing) == before


@pytest.mark.parametrize("write", [True, False])
def test_a_file_is_refused_as_the_data_folder(site, write):
    site.data.write_text("")
    with pytest.raises(StoreError, match="not a folder"):
        site.open(write)


@pytest.mark.parametrize("shared", [False, True])
def test_what_is_stored_is_private(site, video, shared, caplog):
    site.data.mkdir()
    site.data.chmod(0o755)
    if shared:
        (site.data / "notes").touch(0o600)
    with site.open() as agent:
        agent.analyze(video)
        assert not any(entry.stat().st_mode & 0o077 for entry in site.data.iterdir())
    assert stat.S_IMODE(site.data.stat().st_mode) == (0o755 if shared else 0o700)
    assert ("Other users" in caplog.text) == shared


def test_a_data_folder_can_have_any_name_and_be_moved(tmp_path, video):
    with FakeSite(tmp_path / "50% of 'my' data?#ü").open() as agent:
        event = agent.analyze(video).events[0]
    (tmp_path / "50% of 'my' data?#ü").rename(tmp_path / "moved")
    with FakeSite(tmp_path / "moved").open(write=False) as agent:
        assert agent.clip_path(event.id).is_relative_to(tmp_path / "moved")


def test_ids_are_not_reused_and_rows_are_deleted_with_their_event(site, video):
    with site.open() as agent:
        last_id = agent.analyze(video, camera="a").events[-1].id
    with closing(Database(site.data, write=True, url=site.url)) as database, database.write() as session:
        session.exec(delete(EventRow))
    assert not any(
        sql(site, f"SELECT * FROM {name}") for name in ("tracks", "pictures", "embeddings", "jobs")
    )
    with site.open() as agent:
        assert agent.analyze(video, camera="b").events[0].id > last_id


def test_losing_the_database_deletes_no_file(site, video):
    with site.open() as agent:
        agent.analyze(video)
    before = {file: file.read_bytes() for file in (site.data / "media").rglob("*.*")}
    lose_database(site)
    site.script = [make_event(8, 12, "dog", frames=["red"])]
    with site.open() as agent:
        assert len(agent.analyze(video).events) == 1
    assert before
    assert {file: file.read_bytes() for file in before} == before


def test_a_stored_event_loads_unchanged(site, agent, video):
    site.script = [make_event(10, 16, "person", "dog", frames=["red", "blue"], crop="green")]
    [event] = agent.analyze(video).events
    with agent._database.read() as session:
        loaded = load_event(session, MediaFolder(site.data), event.id)
    assert loaded == make_event(0, 6, "person", "dog", frames=["red", "blue"], crop="green")


def test_simultaneous_events_are_listed_in_a_fixed_order(agent, video):
    agent.analyze(video, camera="a")
    agent.analyze(video, camera="b")
    assert [event.id for event in agent.events()] == [6, 3, 5, 2, 4, 1]
    assert [event.id for event in agent.events(limit=2)] == [6, 3]
    assert [event.id for event in agent.events(camera=" B ")] == [6, 5, 4]
    assert agent.events(camera="c") == []


@pytest.mark.parametrize("event_id", [0, 99, 2**70])
def test_an_absent_event_is_not_found(agent, event_id):
    for lookup in (agent.event, agent.snapshot_path, agent.clip_path):
        with pytest.raises(NotFound):
            lookup(event_id)


def bare_copy(site, video, tmp_path):
    """Returns a folder that holds a copy of a database without WAL files, like the nightly backup."""
    with site.open() as agent:
        agent.analyze(video, describe=False)
        back_up_database(agent._database.backend, tmp_path / "copy" / DATABASE_NAME)
    return tmp_path / "copy"


def leave_hot_journal(file):
    """Leaves the files as a kill does, once a transaction has begun to overwrite the database."""
    with closing(sqlite3.connect(file, isolation_level=None)) as writer:
        for statement in ("PRAGMA cache_size=1", "BEGIN", "DELETE FROM events", "DROP TABLE embeddings"):
            writer.execute(statement)
        left = {path: path.read_bytes() for path in file.parent.glob(f"{file.name}*")}
    for path, content in left.items():
        path.write_bytes(content)
    with (
        closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as reader,
        pytest.raises(sqlite3.OperationalError, match="readonly"),
    ):
        reader.execute("SELECT * FROM events")


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("opener", ["reader", "writer", "check", "backup"])
def test_a_killed_transaction_in_a_backup_is_rolled_back_by_the_next_connection(
    site, video, tmp_path, opener
):
    folder = bare_copy(site, video, tmp_path)
    leave_hot_journal(folder / DATABASE_NAME)
    if opener == "check":
        check_store(folder, None)
    elif opener == "backup":
        back_up_database(SqliteBackend(folder / DATABASE_NAME), tmp_path / "again" / DATABASE_NAME)
        folder = tmp_path / "again"
    with FakeSite(folder).open(write=opener == "writer") as agent:
        assert len(agent.events()) == len(VISITS)


@pytest.mark.only_on("sqlite")
def test_a_new_backup_removes_the_journal_of_the_one_that_it_replaces(site, video, tmp_path):
    file = bare_copy(site, video, tmp_path) / DATABASE_NAME
    leave_hot_journal(file)
    back_up_database(SqliteBackend(site.data / DATABASE_NAME), file)
    assert list(file.parent.iterdir()) == [file]


def test_checking_an_older_store_changes_nothing(site, video, next_migration):
    check_store(site.data, site.url)
    assert not site.data.exists()
    with site.open() as agent:
        agent.analyze(video, describe=False)
    check_store(site.data, site.url)
    next_migration("CREATE TABLE zones (id INTEGER)")
    before = sorted(site.data.rglob("*")), all_stored(site)
    with pytest.raises(OlderFormat, match="will back it up and migrate it to format 9000"):
        check_store(site.data, site.url)
    assert (sorted(site.data.rglob("*")), all_stored(site)) == before


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("left", [("-wal", "-shm"), ("-wal",)])
def test_checking_reads_the_log_of_a_killed_writer_and_leaves_it_as_it_is(
    site, tmp_path, next_migration, left
):
    (folder := tmp_path / "killed").mkdir()
    with site.open():
        check_store(site.data, None)
        for name in (DATABASE_NAME + side for side in ("", *left)):
            shutil.copy(site.data / name, folder)
    next_migration("CREATE TABLE zones (id INTEGER)")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(OlderFormat):  # Its tables are only in the log so far.
        check_store(folder, None)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_every_connection_that_writes_flushes_the_drives_cache(tmp_path, monkeypatch):
    site = FakeSite(tmp_path / "data")  # The `site` fixture turns syncing off.
    settings = []

    class Watched(sqlite3.Connection):
        def __init__(self, name, *arguments, **options):
            super().__init__(name, *arguments, **options)
            self.is_writer = "mode=ro" not in str(name) and name != ":memory:"

        def close(self):
            if self.is_writer:
                names = ("fullfsync", "checkpoint_fullfsync", "synchronous", "secure_delete")
                settings.append(tuple(self.execute(f"PRAGMA {name}").fetchone()[0] for name in names))
            super().close()

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    with site.open() as agent:
        agent.users.add("owner", "correct horse", "admin")
        back_up_database(agent._database.backend, tmp_path / "copy.db")
    assert (len(settings) >= 4, set(settings)) == (True, {(1, 1, 2, 1)})
