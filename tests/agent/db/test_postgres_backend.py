"""What is special about PostgreSQL: other writers, restarts, the password, and a wrong set-up."""

import logging
import math
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest
from sqlmodel import func, select

from agent.db.cameras import camera_names, ensure_camera
from agent.db.database import Database
from agent.db.postgres import backend
from agent.db.tables import CameraRow
from agent.errors import StoreError
from camera.config import CameraRegistry
from tests.agent.fakes import FakeSite
from tests.agent.live import FAST_INTERVALS, NO_MIN_FREE, PORCH, at, sql, visit
from tests.support.waiting import wait_until

pytestmark = pytest.mark.only_on("postgresql")


@contextmanager
def stopped(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


def add_camera(database, name):
    with database.write() as session:
        ensure_camera(session, name)


def refusal(folder, url, write=True):
    with pytest.raises(StoreError) as caught:
        Database(folder, write=write, url=url)
    assert "\n" not in str(caught.value)
    assert "xyzzy" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def test_a_reader_creates_nothing_and_a_writer_creates_no_database_file(site):
    with site.open(write=False) as reader:
        assert reader.events() == []
    assert sql(site, "SELECT * FROM pg_tables WHERE schemaname = 'public'") == []
    site.open().close()
    assert [file.name for file in site.data.iterdir()] == ["gatepost.lock"]


def test_writes_are_serialized_so_ids_are_committed_in_order(agent):
    def count_and_add(_):
        with agent._database.write() as session:
            count = session.exec(select(func.count()).select_from(CameraRow)).one()
            return count + 1, ensure_camera(session, f"camera {count}").id

    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(count_and_add, range(80))) == [(n, n) for n in range(1, 81)]


def test_another_data_folder_cannot_write_until_the_first_has_closed(site, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "TAKEOVER_DELAY_S", 3600)
    with site.open():
        assert refusal(tmp_path / "other", site.url).endswith(str(site.data))
    FakeSite(tmp_path / "other", url=site.url).open().close()


def test_a_restart_is_an_error_and_then_the_writer_reconnects(site, agent, postgres):
    add_camera(agent._database, "before")
    with stopped(postgres):
        for work in (agent.camera_names, lambda: add_camera(agent._database, "during")):
            with pytest.raises(StoreError, match="cannot use the PostgreSQL database"):
                work()
    add_camera(agent._database, "later")
    assert agent.camera_names() == ["before", "later"]


def test_a_new_writer_that_connects_first_after_a_restart_does_not_take_over(
    site, postgres, tmp_path, monkeypatch
):
    monkeypatch.setattr(backend, "RECONNECT_INTERVAL_S", 2)
    with site.open() as agent:
        postgres.stop()
        postgres.start()
        assert "another Gatepost is writing" in refusal(tmp_path / "other", site.url)
        add_camera(agent._database, "porch")


def test_a_writer_that_does_not_reconnect_is_replaced_and_cannot_write(site, postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "RECONNECT_INTERVAL_S", 3600)
    monkeypatch.setattr(backend, "TAKEOVER_DELAY_S", 0)
    with site.open() as first:
        postgres.stop()
        postgres.start()
        with FakeSite(tmp_path / "other", url=site.url).open() as second:
            add_camera(second._database, "second")
            with pytest.raises(StoreError, match="another Gatepost is writing"):
                add_camera(first._database, "first")
        sql(site, "UPDATE alembic_version SET version_num = '9999'")
        with pytest.raises(StoreError, match="has changed"):
            add_camera(first._database, "first")
    assert sql(site, "SELECT name FROM cameras") == [("second",)]


def test_a_write_that_a_restart_interrupts_leaves_nothing(agent, postgres):
    with pytest.raises(StoreError), agent._database.write() as session:
        ensure_camera(session, "half")
        postgres.stop()
        postgres.start()
    assert agent.camera_names() == []


def test_a_write_in_progress_finishes_after_close_and_then_releases_the_lock(site):
    database = Database(site.data, write=True, url=site.url)
    with database.write() as session:
        ensure_camera(session, "porch")
        database.close()
    with site.open() as agent:
        assert agent.camera_names() == ["porch"]
    assert not any("store's lock" in thread.name for thread in threading.enumerate())


def test_live_events_wait_for_the_server_to_return(site, agent, postgres, caplog):
    caplog.set_level(logging.DEBUG)
    CameraRegistry(site.data).put(PORCH)
    with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS) as buffer:
        with stopped(postgres):
            buffer.add(visit(0, 6))
            buffer.add(visit(10, 16))
            wait_until(lambda: "Storing events is held up" in caplog.text)
        wait_until(lambda: [event.end for event in agent.events()] == [at(16), at(6)])
    assert all(agent.snapshot_path(event.id).is_file() for event in agent.events())
    assert not any(words in caplog.text for words in ("xyzzy", "lacks pictures"))


def test_an_event_with_a_value_that_the_server_refuses_blocks_no_other(rig, agent):
    report = visit(10, 20)
    [track] = report.event.tracks
    odd = replace(track, path=(replace(track.path[0], at_s=math.inf),))
    rig.report(replace(report, event=replace(report.event, tracks=(odd,))), visit(30, 35))
    assert [event.start for event in agent.events()] == [at(30)]


def test_a_write_to_a_locked_table_times_out(site, monkeypatch):
    monkeypatch.setattr("agent.db.backend.BUSY_TIMEOUT_S", 0.2)
    with site.open() as agent, psycopg.connect(site.url) as other:
        other.execute("LOCK cameras IN EXCLUSIVE MODE")
        with pytest.raises(StoreError, match="lock timeout"):
            add_camera(agent._database, "porch")
        with agent._database.read() as session:
            assert camera_names(session) == {}


@pytest.mark.parametrize("write", [True, False])
def test_the_database_of_another_program_is_refused_untouched(site, write):
    sql(site, "CREATE TABLE alembic_version AS SELECT '0001' AS version_num")
    assert "not a Gatepost database" in refusal(site.data, site.url, write)
    assert sql(site, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("alembic_version",)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [("", "CREATE EXTENSION vector"), ("TEMPLATE template0 ENCODING 'LATIN1'", "ENCODING 'UTF8'")],
)
def test_an_unsuitable_database_is_refused_with_the_remedy(postgres, tmp_path, options, cause):
    assert cause in refusal(tmp_path, postgres.create(options))


def test_the_extension_is_created_if_the_user_is_a_superuser(postgres, tmp_path):
    url = postgres.create("").replace("owner", "admin").replace("postgresql:", "postgresql+psycopg:")
    with closing(Database(tmp_path, write=True, url=url)) as database:
        assert database.exists()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://owner:xyzzy@{server}/store", "must begin with postgresql://"),
        ("password=xyzzy", "must begin with postgresql://"),
        ("postgresql://owner:a@xyzzy@{server}/store", "percent-encoded"),
        ("postgresql://owner:1/xyzzy@{server}/store", "percent-encoded"),
        ("postgresql://owner:%xyzzy@{server}/store", "percent-encoded"),
        ("postgresql://owner:xyzzy", "percent-encoded"),
        ("postgresql://owner:xyzzy@{server}/store?colour=red", "percent-encoded"),
        ("postgresql://owner:xyzzy@{server}/postgres", "password authentication failed"),
        ("postgres://{server}/postgres?user=owner&password=xyzzy", "password authentication failed"),
    ],
)
def test_a_bad_url_gets_one_line_without_the_password(postgres, tmp_path, url, cause):
    assert cause in refusal(tmp_path, url.format(server=f"127.0.0.1:{postgres.port}"))


def test_a_missing_driver_names_the_extra(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "[cluster]" in refusal(site.data, site.url)


@pytest.mark.slow
def test_sqlite_does_not_import_the_postgresql_code(tmp_path, video):
    script = f"""
import pathlib, sys
from tests.agent.fakes import FakeSite
with FakeSite(pathlib.Path({str(tmp_path / "data")!r})).open() as agent:
    agent.analyze(pathlib.Path({str(video)!r}))
    assert agent.search("person").results
assert not [name for name in sys.modules if name.startswith(("psycopg", "agent.db.postgres"))]
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3]).returncode == 0
