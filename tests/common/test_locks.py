"""Locks between processes."""

import subprocess
import sys

import pytest

from common.locks import file_lock, is_locked

HOLDER = """
import sys
from pathlib import Path
from common.locks import file_lock
with file_lock(Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_a_lock_is_refused_while_it_is_held_and_free_once_its_holder_is_killed(tmp_path):
    path = tmp_path / "a.lock"
    assert not is_locked(path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, path], **pipes) as holder:
        holder.stdout.readline()
        assert is_locked(path)
        with pytest.raises(TimeoutError):
            file_lock(path).acquire(blocking=False)
        holder.kill()
    assert not is_locked(path)
    with file_lock(path).acquire(blocking=False):
        assert is_locked(path)
    assert path.stat().st_mode & 0o777 == 0o600
