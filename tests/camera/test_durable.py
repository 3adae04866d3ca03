"""Syncing asks for the strongest guarantee that the system offers. F_FULLFSYNC is simulated."""

import errno
import fcntl
import os

import pytest

from camera.durable import sync_to_disk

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
    sync_to_disk(7)
    assert calls == [(7, F_FULLFSYNC)]


def test_a_file_system_without_full_sync_gets_fsync(calls, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", fail_with(errno.ENOTSUP))
    sync_to_disk(7)
    assert calls == [(7, "fsync")]


def test_a_failed_write_is_not_hidden_by_a_second_try(calls, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", fail_with(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        sync_to_disk(7)
    assert calls == []


def test_linux_uses_fsync(calls, monkeypatch):
    monkeypatch.delattr(fcntl, "F_FULLFSYNC")
    sync_to_disk(7)
    assert calls == [(7, "fsync")]
