"""Files are replaced whole, and synced as strongly as the system allows. F_FULLFSYNC is simulated."""

import errno
import fcntl
import os

import pytest

from common import files
from common.files import atomic_write, fsync, write_private

F_FULLFSYNC = 51


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: made.append((descriptor, command)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: made.append((descriptor, "fsync")))
    return made


def fail_with(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_a_mac_empties_the_drives_cache(calls):
    fsync(7)
    assert calls == [(7, F_FULLFSYNC)]


def test_a_file_system_without_full_sync_gets_fsync(calls, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", fail_with(errno.ENOTSUP))
    fsync(7)
    assert calls == [(7, "fsync")]


def test_a_failed_write_is_not_hidden_by_a_second_try(calls, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", fail_with(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        fsync(7)
    assert calls == []


def test_linux_uses_fsync(calls, monkeypatch):
    monkeypatch.delattr(fcntl, "F_FULLFSYNC")
    fsync(7)
    assert calls == [(7, "fsync")]


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    write_private(target := tmp_path / "file", b"old")
    with pytest.raises(OSError, match="No space"), atomic_write(target) as draft:
        draft.write_bytes(b"half of the n")
        fail_with(errno.ENOSPC)()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {target: b"old"}
    assert target.stat().st_mode & 0o777 == 0o600


def test_the_content_is_synced_before_it_gets_its_name_and_the_folder_after(tmp_path, monkeypatch):
    target, synced = tmp_path / "file", []
    monkeypatch.setattr(files, "fsync", lambda file: synced.append((os.fstat(file).st_ino, target.exists())))
    write_private(target, b"new")
    assert synced == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
