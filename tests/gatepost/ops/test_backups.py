"""`backup` and `restore`."""

import shutil
import sqlite3
import zipfile
from contextlib import closing
from unittest.mock import Mock

import pytest

from agent.db import backend
from agent.db.backend import FolderLock
from tests.gatepost.fakes import write_video
from tests.gatepost.ops.sample_data import populate, read_views


@pytest.fixture(scope="module")
def populated(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GATEPOST_DATA", str(scratch / "data"))
        patch.setenv("GATEPOST_TIMEZONE", "America/Chicago")
        populate(scratch)
        return scratch / "data", read_views()


@pytest.fixture
def original(populated, data):
    shutil.copytree(populated[0], data)
    return populated[1]


@pytest.fixture
def backup(original, run, tmp_path):
    assert run("backup", tmp_path / "the home's.zip").status == 0
    return tmp_path / "the home's.zip"


@pytest.fixture
def elsewhere(backup, tmp_path, monkeypatch):
    monkeypatch.setenv("GATEPOST_DATA", str(tmp_path / "new machine"))
    return tmp_path / "new machine"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.name.endswith((".lock", "-wal", "-shm"))}


def repacked(backup, changes):
    with zipfile.ZipFile(backup) as old:
        members = {name: old.read(name) for name in old.namelist()} | changes
    with zipfile.ZipFile(backup, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)


def test_a_new_machine_gets_everything_back(original, backup, elsewhere, run, data):
    done = run("restore", backup, "--json")
    assert (done.status, done.err, done.json["replaced"]) == (0, "", None)
    assert read_views() == original
    for name in ("settings.conf", "cameras.json", "engines.json"):
        assert (elsewhere / name).read_bytes() == (data / name).read_bytes()
    assert not any(path.stat().st_mode & 0o077 for path in (backup, elsewhere, *elsewhere.iterdir()))


def test_what_is_there_is_replaced_only_when_asked_and_is_kept(original, backup, run, data, tmp_path):
    run("rule", "add", "tell me about dogs", "--yes"), run("settings", "set", "keep_days", 1)
    run("analyze", write_video(tmp_path / "hall.mp4", "green"))
    before = contents(data)
    refused = run("restore", backup)
    assert (refused.status, "--replace" in refused.err, contents(data)) == (2, True, before)
    replaced = data / run("restore", backup, "--replace", "--json").json["replaced"]
    assert (replaced / "settings.conf").read_bytes() == before[data / "settings.conf"]
    assert run("rule", "list", "--json").json == original["rule list"]
    assert "keep_days" not in (data / "settings.conf").read_text()
    assert run("events", "--json").json["events"][-1]["camera"] == "hall"  # From its files.
    assert run("restore", replaced / "gatepost.db", "--replace").status == 0
    assert "dogs" in run("rule", "list").out


def test_the_nightly_copy_replaces_a_damaged_store_and_nothing_else(original, run, data):
    assert run("schedule", "run", 5).status == 0
    (data / "gatepost.db").write_bytes(b"ruined" * 1000)
    (data / "gatepost.db-wal").write_bytes(b"stale" * 1000)
    assert run("restore", data / "backup" / "gatepost.db", "--replace").status == 0
    assert read_views() == original


def test_a_bare_store_brings_the_rows_that_are_still_in_its_log(original, run, data, tmp_path):
    with closing(sqlite3.connect(data / "gatepost.db")) as store:
        with store:
            store.execute("UPDATE events SET description = 'Only in the log.'")
        for side in ("", "-wal"):
            shutil.copy(data / f"gatepost.db{side}", tmp_path / f"cut off.db{side}")
    assert run("restore", tmp_path / "cut off.db", "--replace").status == 0
    assert {event["description"] for event in run("events", "--json").json["events"]} == {"Only in the log."}


def test_a_new_store_keeps_the_old_store_s_nightly_copy(original, run, data, video):
    assert [run("schedule", "run", 5).status for _ in range(2)] == [0, 0]
    (nightly,) = (data / "backup").iterdir()
    old = nightly.read_bytes()
    (data / "gatepost.db").write_bytes(b"ruined" * 1000)
    assert f"gatepost restore {nightly} --replace" in run("events").err
    for file in data.glob("gatepost.db*"):
        file.unlink()
    assert (run("reindex").status, run("schedule", "run", 5).status) == (0, 0)
    assert sorted(file.read_bytes() == old for file in nightly.parent.iterdir()) == [False, True]


def test_a_restore_never_shortens_retention(original, run, tmp_path):
    for setting in (("keep_days", 2), ("keep_event_days", 90), ("max_storage", "50GB")):
        run("settings", "set", *setting)
    run("backup", tmp_path / "then.zip")
    run("settings", "set", "keep_days", 60), run("settings", "unset", "max_storage")
    run("settings", "set", "keep_event_days", 70)
    assert "keep_days and max_storage" in run("restore", tmp_path / "then.zip", "--replace").err
    now = {name: each["value"] for name, each in run("settings", "list", "--json").json["settings"].items()}
    assert (now["keep_days"], now["keep_event_days"], now["max_storage"]) == (60, 90, None)


def test_images_restored_after_the_store_are_kept(original, run, data, tmp_path):
    run("backup", tmp_path / "bare.zip", "--no-pictures")
    (data / "media/events").rename(tmp_path / "events")
    assert "put media/ in place" in run("restore", tmp_path / "bare.zip", "--replace").err
    (tmp_path / "events").rename(data / "media/events")
    assert (run("reindex").status, read_views()) == (0, original)


def cut_short(backup, data):
    backup.write_bytes(backup.read_bytes()[:-200])


def with_a_flipped_bit(backup, data):
    content = bytearray(backup.read_bytes())
    content[content.rindex(b"JFIF") + 100] ^= 1
    backup.write_bytes(content)


def from_a_newer_version(backup, data):
    repacked(
        backup, {"gatepost-backup.json": '{"format": 2, "version": "9", "made_at": "2030-01-01T00:00Z"}'}
    )


def with_a_newer_store(backup, data):
    copy = shutil.copy(data / "gatepost.db", backup.with_suffix(".db"))
    with closing(sqlite3.connect(copy)) as store, store:
        store.execute("UPDATE alembic_version SET version_num = '9999'")
    repacked(backup, {"gatepost.db": copy.read_bytes()})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_short, "damaged"),
        (with_a_flipped_bit, "damaged"),
        (from_a_newer_version, "newer Gatepost"),
        (with_a_newer_store, "newer Gatepost"),
        (lambda backup, _: backup.write_text("shopping"), "not a Gatepost backup"),
        (lambda backup, _: backup.unlink(), "cannot read"),
        (lambda backup, _: repacked(backup, {"gatepost.db": b""}), "empty"),
        (lambda backup, _: repacked(backup, {"settings.conf": "memory = 6"}), "settings.conf, line 1"),
        (lambda backup, _: repacked(backup, {"media/events/../../x": "x"}), "not part of"),
    ],
)
def test_a_bad_backup_changes_nothing(backup, run, data, damage, cause):
    damage(backup, data)
    before = contents(data)
    done = run("restore", backup, "--replace")
    assert (done.status, len(done.errors), contents(data)) == (2, 1, before)
    assert cause in done.err


@pytest.mark.slow
def test_a_backup_needs_no_lock_but_a_restore_does(backup, run, data, spawn):
    lock = FolderLock(data)
    assert run("backup", backup, "--overwrite", "--no-pictures", "--json").json["event_files"] == 0
    assert "stop that first" in run("restore", backup, "--replace").err
    lock.release()
    spawn("serve", "--port", 0, "--json").stdout.readline()
    assert run("backup", backup.parent).status == 0
    assert "already running" in run("restore", backup, "--replace").err


def test_a_backup_leaves_an_older_store_as_it_is(original, run, data, tmp_path, monkeypatch):
    before, revisions = contents(data), backend.known_revisions()
    monkeypatch.setattr(backend, "known_revisions", lambda: [*revisions, "9000"])
    assert (run("backup", tmp_path).status, contents(data)) == (0, before)


def test_a_backup_overwrites_nothing_unasked(backup, run, data, tmp_path, monkeypatch):
    assert "--overwrite" in run("backup", backup).err
    assert "part of the data folder" in run("backup", data / "gatepost.db", "--overwrite").err
    monkeypatch.setenv("GATEPOST_DATA", str(tmp_path / "empty"))
    assert "nothing to back up" in run("backup", tmp_path).err


def test_a_store_goes_to_postgresql_and_back(
    original, backup, elsewhere, run, postgres, tmp_path, monkeypatch
):
    url = postgres.create("TEMPLATE with_vectors")
    run("settings", "set", "database_url", url)
    with monkeypatch.context() as patch:
        patch.setattr("gatepost.ops.backup._add_event_files", Mock(side_effect=OSError("unplugged")))
        assert "unplugged" in run("restore", backup).err
    assert run("restore", backup).status == 0
    assert (read_views(), (elsewhere / "gatepost.db").exists()) == (original, False)
    assert "not empty" in run("restore", backup, "--replace").err
    assert run("backup", backup, "--overwrite").status == 0
    monkeypatch.setenv("GATEPOST_DATA", str(tmp_path / "trial"))
    assert run("restore", backup).status == 0
    postgres.drop(url)
    assert read_views() == original
