"""A killed process's draft is removed by the next run, and nothing else ever is."""

import signal
import stat
import subprocess
import sys
from pathlib import Path

from common.drafts import LOCK_NAME, PREFIX, draft_folder, remove_dead_drafts

KILLED = """
import os, pathlib, signal, sys
from common.drafts import draft_folder
with draft_folder(pathlib.Path(sys.argv[1]), linked_from=pathlib.Path(sys.argv[2])) as folder:
    (folder / "inner").mkdir()
    (folder / "inner" / "secret").write_text("hunter2")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_dead_draft_is_found_from_the_data_folder_wherever_the_next_run_writes(tmp_path):
    for name in ("first", "second", "data"):
        (tmp_path / name).mkdir()
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path / "first", tmp_path / "data"], check=False
    )
    assert (killed.returncode, len(list(tmp_path.glob("first/*/inner/secret")))) == (-signal.SIGKILL, 1)
    with draft_folder(tmp_path / "second", linked_from=tmp_path / "data") as folder:
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert list(tmp_path.glob("*/*")) == []


def test_a_draft_that_is_in_use_stays(tmp_path):
    (tmp_path / "data").mkdir()
    with draft_folder(tmp_path, linked_from=tmp_path / "data") as folder:
        (folder / "video").write_text("half")
        with draft_folder(tmp_path, linked_from=tmp_path / "data"):
            assert (folder / "video").exists()
        assert [path.resolve() for path in (tmp_path / "data").iterdir()] == [folder]


def test_nothing_that_only_looks_like_a_draft_is_removed(tmp_path):
    names = [PREFIX + digit * 32 for digit in "0123"]
    for folder in (f"{PREFIX}mine", names[0], "photos"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "keep").write_text("mine")
    for folder in (f"{PREFIX}mine", "photos"):
        (tmp_path / folder / LOCK_NAME).touch()
    (tmp_path / names[1]).write_text("a file")
    (tmp_path / names[2]).symlink_to(tmp_path / "photos")
    before = sorted(tmp_path.rglob("*"))
    (tmp_path / names[3]).mkdir()  # A kill came before its lock file.
    remove_dead_drafts(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_draft_that_is_just_being_made_stays_and_causes_no_warning(tmp_path, monkeypatch, caplog):
    (folder := tmp_path / (PREFIX + "0" * 32)).mkdir()
    rmdir = Path.rmdir
    monkeypatch.setattr(Path, "rmdir", lambda path: (folder / LOCK_NAME).touch() or rmdir(path))
    remove_dead_drafts(tmp_path)
    assert ((folder / LOCK_NAME).exists(), caplog.text) == (True, "")
