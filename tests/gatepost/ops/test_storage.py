"""`storage`, and what a restore does to retention."""

import shutil
from datetime import timedelta
from pathlib import Path
from zipfile import ZipFile

import pytest

from agent.retention.policy import RetentionLimits
from agent.retention.service import RetentionService
from agent.times import system_clock
from gatepost.ops import backup
from gatepost.settings import load_settings
from tests.agent.fakes import FakeSite
from tests.agent.live import PORCH, LiveRig, visit


def one_round(data, days=0):
    """Start retention that many days from now, and count the events that it leaves."""
    site = FakeSite(data)
    site.now = system_clock() + timedelta(days=days)
    with site.open() as agent:
        RetentionService(agent._ctx, lambda: RetentionLimits(min_free_bytes=0)).run()
        return len(agent.events())


@pytest.fixture
def old_event(data):
    site = FakeSite(data)
    site.now = system_clock() - timedelta(days=40)
    with site.open() as agent:
        rig = LiveRig(site, agent, PORCH)
        rig.run_retention()
        rig.report(visit(6, 10))
        rig.run_retention()


def test_a_waiting_deletion_is_shown_approved_and_listed(old_event, data, run):
    assert "no deletion is waiting" in run("storage", "approve").err
    assert one_round(data) == 1
    assert "stopped or asleep for 40 days" in run("storage", "status").out
    waiting = run("storage", "status", "--json").json["waiting"]
    assert (waiting["events"], run("storage", "approve", "--id", "another").status) == (1, 2)
    assert run("storage", "approve", "--id", waiting["id"], "--json").json["approved"]
    assert one_round(data) == 0
    [removal] = run("storage", "removals", "--json").json["removals"]
    assert (removal["reason"], removal["events"]) == ("age", 1)
    assert "Removed 1 event" in run("storage", "removals").out


def test_a_restored_event_is_kept_for_its_days_from_the_restore(old_event, data, run, tmp_path):
    run("backup", tmp_path / "old.zip")
    shutil.rmtree(data)
    assert run("restore", tmp_path / "old.zip").status == 0
    for days in (0, 29):
        assert (one_round(data, days), run("storage", "status", "--json").json["waiting"]) == (1, None)
    one_round(data, 31)
    assert (run("storage", "approve").status, one_round(data, 31)) == (0, 0)


def test_a_backup_with_an_ambiguous_number_restores_as_it_was_read_then(data, run, tmp_path):
    run("settings", "set", "keep_days", 2)
    run("backup", tmp_path / "new.zip")
    with ZipFile(tmp_path / "new.zip") as new, ZipFile(tmp_path / "old.zip", "w") as old:
        old.comment = new.comment
        for name in new.namelist():
            then = b"max_storage = 1.500 GB\nkeep_event_days = 90.000\n"
            old.writestr(name, then if name == "settings.conf" else new.read(name))
    shutil.rmtree(data)
    done = run("restore", tmp_path / "old.zip")
    assert (done.status, "settings set max_storage 1500GB" in " ".join(done.err.split())) == (0, True)
    assert (load_settings().max_storage, load_settings().keep_event_days) == (1_500_000_000, 90)


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("settings", "days"), [("keep_days = 90\nkeep_event_days = 365", (90, 365)), ("", (7, 30))]
)
def test_a_restore_that_is_killed_at_any_move_never_shortens_retention(
    old_event, data, run, tmp_path, monkeypatch, settings, days
):
    def or_die(move):
        def moved(*arguments):
            if next(moves_left, None) is None:
                raise Killed
            return move(*arguments)

        return moved

    run("settings", "set", "keep_days", 2)
    run("backup", tmp_path / "then.zip")
    (data / "settings.conf").write_text(settings)
    if not settings:
        (data / "settings.conf").unlink()
    shutil.copytree(data, tmp_path / "before")
    for num_moves in range(20):
        shutil.rmtree(data)
        shutil.copytree(tmp_path / "before", data)
        moves_left = iter(range(num_moves))
        with monkeypatch.context() as patch:
            patch.setattr(backup.os, "sync", lambda: None)
            swap = backup._swap

            def swap_until_killed(*arguments, swap=swap):
                with monkeypatch.context() as inside:
                    inside.setattr(shutil, "move", or_die(shutil.move))
                    inside.setattr(Path, "replace", or_die(Path.replace))
                    return swap(*arguments)

            patch.setattr(backup, "_swap", swap_until_killed)
            try:
                backup.restore_backup(load_settings(), tmp_path / "then.zip", replace=True)
                break
            except Killed:
                patch.setattr(backup, "_swap", swap)
                backup.restore_backup(load_settings(), tmp_path / "then.zip", replace=True)
        assert (load_settings().keep_days, load_settings().keep_event_days) == days
    assert 3 < num_moves < 19
