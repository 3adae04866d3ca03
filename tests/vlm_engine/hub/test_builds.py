import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from vlm_engine import hub
from vlm_engine.errors import ModelError


def test_many_callers_build_once(cache):
    builds = []
    together = threading.Barrier(6)

    def build(folder):
        builds.append(folder)
        (folder / "result").write_bytes(bytes(1_000_000))

    def ask(_):
        together.wait()
        return (hub.build_once("thing", build) / "result").stat().st_size

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(ask, range(6))) == {1_000_000}
    assert len(builds) == 1
    assert builds[0].is_relative_to(cache)


def test_a_new_key_replaces_the_old_build(cache):
    for key in ("old", "new"):
        hub.build_once("thing", lambda folder, key=key: (folder / f"{key}.built").touch(), key)
    assert [path.name for path in cache.rglob("*.built")] == ["new.built"]


def test_a_killed_build_is_done_again(cache):
    killed = (
        "import os, vlm_engine.hub as h; h.build_once('thing', lambda f: ((f / 'half').touch(), os._exit(9)))"
    )
    assert subprocess.run([sys.executable, "-c", killed], check=False).returncode == 9
    folder = hub.build_once("thing", lambda folder: (folder / "whole").touch())
    assert {path.name for path in folder.iterdir()} == {"whole", "seal"}
    assert not list(cache.rglob("half"))


def test_a_cache_that_cannot_be_written_is_named(cache):
    cache.touch()
    with pytest.raises(ModelError, match=f"Cannot build thing in {cache}"):
        hub.build_once("thing", lambda folder: None)
