"""A running process follows the settings file, and earlier releases' model files move into it."""

import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from agent.retention.policy import RetentionLimits
from gatepost.app import App
from gatepost.cli.analysis import temporary_data_folder
from gatepost.errors import CommandError
from gatepost.settings import SettingsStore, load_settings, save_settings
from gatepost.settings.dashboard import settings_problems
from gatepost.settings.file import SettingsFile

RELEASE = next(Path(__file__).parents[1].glob("*/formats/0005"))
"""What release 46b8f4b stored. It wrote a chosen model as its name and a newline."""


@pytest.fixture
def store(data, monkeypatch):
    monkeypatch.delenv("GATEPOST_TIMEZONE")
    monkeypatch.setattr("gatepost.settings.store.SETTLE_S", 0)
    save_settings(data, {"keep_days": "14", "timezone": "Asia/Tokyo"})
    return SettingsStore(load_settings())


def problem_kinds(store):
    return [problem.kind for problem in settings_problems(store)]


def test_changes_from_a_command_and_an_editor_apply(store, data, run):
    assert store.current.keep_days == 14
    assert run("settings", "set", "keep_days", "21", "--json").json["needs_restart"] is False
    assert store.current.retention.quiet_days == 21
    (data / "settings.conf").write_text("timezone = Europe/Lisbon")
    assert (store.current.keep_days, store.current.timezone) == (7, ZoneInfo("Europe/Lisbon"))
    assert problem_kinds(store) == []


def test_a_restarted_child_gets_the_changes_made_since_the_server_started(store, data):
    at_start = load_settings()
    save_settings(data, {"model": "acme/new", "kernels": "off"})
    in_child = SettingsStore(at_start).current
    assert (in_child.model, in_child.kernels) == ("acme/new", at_start.kernels)


def test_the_time_zone_of_an_open_app_follows(store, data):
    app = App(load_settings(), write=True)
    try:
        save_settings(data, {"timezone": "Europe/Lisbon"})
        assert app.agent.zone == ZoneInfo("Europe/Lisbon")
        assert app.agent.health.fresh_report().checked_at.tzinfo == ZoneInfo("Europe/Lisbon")
    finally:
        app.close()


def test_a_setting_that_needs_a_restart_keeps_its_value_and_is_reported(store, run):
    assert run("settings", "set", "broker_url", "redis://127.0.0.1:9", "--json").json["needs_restart"]
    assert (store.current.broker_url, store.state().pending_restart) == (None, ("broker_url",))
    assert problem_kinds(store) == ["settings_need_restart"]
    assert run("settings", "unset", "broker_url").status == 0
    assert problem_kinds(store) == []


def test_an_invalid_file_leaves_the_last_valid_settings_in_force(store, data):
    save_settings(data, {"keep_days": "90"})
    assert store.current.keep_days == 90
    (data / "settings.conf").write_text("min_free = 5GB\nkeep_days = many")
    assert (store.current.keep_days, store.current.min_free) == (90, 2 * 10**9)
    (problem,) = settings_problems(store)
    assert (problem.kind, "line 2: keep_days" in problem.detail) == ("settings_invalid", True)
    store.save({"keep_days": "60"})
    assert (store.current.keep_days, store.current.min_free, problem_kinds(store)) == (60, 5 * 10**9, [])


def test_a_file_that_an_editor_is_still_saving_is_not_read(store, data, monkeypatch):
    assert store.current.keep_days == 14
    path = data / "settings.conf"
    path.unlink()
    steps = ["keep_days = 3", "keep_days = 30"]
    monkeypatch.setattr(
        "gatepost.settings.store.time.sleep", lambda _: steps and path.write_text(steps.pop(0))
    )
    assert store.current.keep_days == 30


@pytest.mark.parametrize("content", [None, ""])
def test_an_emptied_or_missing_file_resets_nothing_and_is_not_saved_over(store, data, content):
    assert store.current.keep_days == 14
    (path := data / "settings.conf").unlink()
    if content is not None:
        path.write_text(content)
    assert (store.current.keep_days, problem_kinds(store)) == (14, ["settings_invalid"])
    with pytest.raises(CommandError, match="empty or missing"):
        store.save({"log": "info"})
    path.write_text("keep_days = 21")
    assert (store.current.keep_days, problem_kinds(store)) == (21, [])


def test_unsetting_the_last_setting_restores_its_default(store):
    store.save({"keep_days": None, "timezone": None})
    assert (store.current.keep_days, problem_kinds(store)) == (7, [])


def test_a_save_that_stalls_half_way_does_not_shorten_retention(store, data, monkeypatch):
    whole = "keep_days = 90\nkeep_event_days = 365\nmax_storage = 900GB\nmin_free = 1GB"
    limits = RetentionLimits(90, 365, None, 10**9)
    for length in (len(whole), *range(len(whole))):
        (data / "settings.conf").write_text(whole[:length])
        assert store.state().retention == limits
    monkeypatch.setattr("gatepost.settings.store.LOWER_LIMIT_DELAY_S", 0)
    (data / "settings.conf").write_text("keep_days = 3")
    assert store.state().retention == RetentionLimits(3)


@pytest.mark.parametrize(
    "line",
    [
        "keep_days = 14broker_url = redis://:hunter2@mq",
        "model = acme/smallGATEPOST_DATABASE_URL=postgresql://u:hunter2@db/x",
        "cache = ~hunter2/models",
    ],
)
def test_the_health_report_quotes_no_secret_and_no_path(store, data, line):
    (data / "settings.conf").write_text(line)
    (problem,) = settings_problems(store)
    assert ("line 1" in problem.detail, "hunter2" in problem.detail) == (True, False)
    assert str(data) not in problem.detail


def test_a_variable_fixes_a_value_and_a_change_to_it_is_refused(store, data, monkeypatch):
    monkeypatch.setenv("GATEPOST_KEEP_DAYS", "3")
    fixed = SettingsStore(load_settings())
    with pytest.raises(CommandError, match="fixed by the variable GATEPOST_KEEP_DAYS"):
        fixed.save({"min_free": "9GB", "keep_days": "5"})
    save_settings(data, {"keep_days": "5"})
    assert (fixed.current.keep_days, fixed.source("keep_days")) == (3, "environment")
    assert fixed.source("min_free") == "default"


def test_writers_at_the_same_time_lose_no_change(data):
    changes = [{"keep_days": "9"}, {"min_free": "9GB"}, {"memory": "9GB"}, {"kv": "off"}, {"log": "info"}]
    with ThreadPoolExecutor(len(changes)) as threads:
        list(threads.map(lambda change: save_settings(data, change), changes))
    assert load_settings().model_fields_set >= {name for change in changes for name in change}


def test_the_demo_keeps_the_owners_settings_in_its_own_folder(store, data):
    save_settings(data, {"model": "acme/mine", "broker_url": "redis://127.0.0.1:9"})
    with temporary_data_folder(load_settings()) as settings:
        state = SettingsStore(settings).state()
    assert (state.current.model, state.current.timezone) == ("acme/mine", ZoneInfo("Asia/Tokyo"))
    assert (state.current.broker_url, state.pending_restart) == (None, ())


@pytest.fixture
def old_folder(data):
    with zipfile.ZipFile(RELEASE / "data.zip") as archive:
        archive.extractall(data)
    data.chmod(0o700)
    (data / "model.txt").write_bytes(b"acme/small\n")
    (data / "large-model.txt").write_bytes(b"acme/large\n")
    return data


def test_old_model_files_move_into_the_settings_file(old_folder, run):
    before = (old_folder / "settings.conf").read_text()
    listed = run("settings", "list", "--json").json["settings"]
    assert (listed["model"]["value"], listed["large_model"]["source"]) == ("acme/small", "file")
    SettingsFile(old_folder).migrate_model_files()
    after = (old_folder / "settings.conf").read_text()
    assert after == f"{before}model = acme/small\nlarge_model = acme/large\n"
    assert list(old_folder.glob("*model.txt*")) == []


def test_a_command_that_only_reads_leaves_the_old_model_files(old_folder, run):
    before = {path: path.read_bytes() for path in old_folder.iterdir() if path.is_file()}
    assert run("settings", "list").status == 0
    assert {path: path.read_bytes() for path in old_folder.iterdir() if path.is_file()} == before


def test_an_old_choice_that_a_variable_overrides_is_kept(old_folder, monkeypatch):
    monkeypatch.setenv("GATEPOST_MODEL", "acme/fixed")
    SettingsFile(old_folder).migrate_model_files()
    assert load_settings().model == "acme/fixed"
    monkeypatch.delenv("GATEPOST_MODEL")
    assert load_settings().model == "acme/small"


def test_a_slower_migration_does_not_undo_an_unset(old_folder, monkeypatch):
    slower = SettingsFile(old_folder)
    choices = slower.old_model_choices()
    monkeypatch.setattr(slower, "old_model_choices", lambda: choices)
    save_settings(old_folder, {"model": None})
    slower.migrate_model_files()
    assert load_settings().model is None


def test_an_old_choice_does_not_come_back_after_unset(old_folder, run):
    assert run("settings", "unset", "model").status == 0
    assert (load_settings().model, load_settings().large_model) == (None, "acme/large")


def test_the_model_that_was_in_use_stays_and_the_other_choice_is_kept_aside(old_folder, caplog):
    (old_folder / "settings.conf").write_text("model = acme/in-use\n")
    assert load_settings().model == "acme/in-use"
    SettingsFile(old_folder).migrate_model_files()
    assert load_settings().model == "acme/in-use"
    assert (old_folder / "model.txt.unused").read_text() == "acme/small\n"
    assert "was not in use" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edited_model_file_is_read_as_editors_save_it(old_folder, encoding):
    (old_folder / "model.txt").write_text("maker/small \r\n", encoding)
    assert load_settings().model == "maker/small"


@pytest.mark.parametrize("name", ["it's #1 ", "a\u00a0b \\n", "two\nlines", "caf\udce9"])
def test_a_chosen_folder_with_an_odd_name_stays_chosen(old_folder, tmp_path, name):
    (folder := tmp_path / name).mkdir()
    (old_folder / "model.txt").write_bytes(os.fsencode(folder) + b"\n")
    assert load_settings().model == str(folder)
    SettingsFile(old_folder).migrate_model_files()
    assert load_settings().model == str(folder)


def test_a_full_disk_postpones_the_move_and_loses_no_choice(old_folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("gatepost.settings.file.write_private", full)
    SettingsFile(old_folder).migrate_model_files()
    assert SettingsStore(load_settings()).current.model == "acme/small"
    assert ((old_folder / "model.txt").exists(), "No space left" in caplog.text) == (True, True)


def test_an_old_backups_models_are_restored_and_then_backed_up_as_settings(data, tmp_path, run, monkeypatch):
    (old := tmp_path / "old.zip").write_bytes((RELEASE / "backup.zip").read_bytes())
    with zipfile.ZipFile(old, "a") as archive:
        archive.writestr("model.txt", "acme/small\n")
        archive.writestr("large-model.txt", "acme/large\n")
    save_settings(data, {"model": "acme/replaced"})
    assert run("restore", old, "--replace").status == 0
    assert (load_settings().model, load_settings().large_model) == ("acme/small", "acme/large")
    SettingsFile(data).migrate_model_files()
    assert "model.txt" not in run("backup", tmp_path / "new.zip", "--json").json["parts"]
    monkeypatch.setenv("GATEPOST_DATA", str(tmp_path / "elsewhere"))
    assert run("restore", tmp_path / "new.zip").status == 0
    assert (load_settings().model, load_settings().large_model) == ("acme/small", "acme/large")
