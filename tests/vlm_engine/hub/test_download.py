import errno
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.vlm_engine.hub.conftest import NEEDED, WEIGHTS
from vlm_engine import hub
from vlm_engine.errors import ModelError
from vlm_engine.hub import models
from vlm_engine.hub.cache import DiskReserve
from vlm_engine.retry import PAUSES_S, retry_after_s

QUARTER = len(NEEDED[WEIGHTS]) // 4


def fetched():
    return {path.name: path.read_bytes() for path in hub.fetch("acme/tiny").iterdir()}


def test_only_what_is_needed_is_downloaded_and_only_once(server, capsys):
    assert not hub.is_cached("acme/tiny")
    assert fetched() == NEEDED
    assert "Downloading acme/tiny" in capsys.readouterr().err
    server.requests.clear()
    assert hub.is_cached("acme/tiny")
    assert fetched() == NEEDED
    assert (server.requests, capsys.readouterr().err) == ([], "")


def test_a_cut_or_stalled_download_goes_on_where_it_stopped(server, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    server.faults[WEIGHTS] = ["cut", "stall", "cut"]
    assert fetched() == NEEDED
    assert server.starts[WEIGHTS] == [0, QUARTER, 2 * QUARTER, 3 * QUARTER]
    assert "the connection was cut. Trying again in 1 s" in caplog.text
    assert "nothing came for 1 s" in caplog.text


def test_a_killed_download_goes_on_where_it_stopped(server, capsys):
    server.faults[WEIGHTS] = ["stall"]
    so_far = sum(map(len, NEEDED.values())) - 3 * QUARTER
    with subprocess.Popen(
        [sys.executable, "-c", "import vlm_engine.hub as h; h.fetch('acme/tiny')"]
    ) as child:
        deadline = time.monotonic() + 60
        while models.disk_usage("acme/tiny").downloaded_bytes < so_far and time.monotonic() < deadline:
            time.sleep(0.02)
        child.kill()
    assert not hub.is_cached("acme/tiny")
    assert fetched() == NEEDED
    assert server.starts == {"config.json": [0], "tokenizer.json": [0], WEIGHTS: [0, QUARTER]}
    assert "resuming at 25%" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["listing", WEIGHTS])
def test_a_busy_hub_is_left_alone_for_longer_each_time_or_as_long_as_it_asks(server, pauses, caplog, name):
    limit = {"RateLimit": '"api";r=0;t=55'}
    server.faults[name] = [500, 503, 429, (429, {"Retry-After": "40"}), (429, limit)]
    assert fetched() == NEEDED
    assert pauses == [1, 2, 4, 40, 55]
    assert "(HTTP 429). Trying again in 40 s" in caplog.text


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_it_gives_up_in_the_end_and_half_a_download_is_not_taken_for_a_whole_one(server, pauses, name):
    server.faults[name] = ["cut", *[502] * len(PAUSES_S)]
    with pytest.raises(ModelError, match=r"HTTP 502.*try again later"):
        fetched()
    assert pauses == list(PAUSES_S)
    assert not hub.is_cached("acme/tiny")
    assert fetched() == NEEDED
    assert server.starts[name] == [0, len(NEEDED[name]) // 4]


def test_a_poor_line_is_borne_for_as_long_as_the_download_advances(server, pauses):
    server.faults[WEIGHTS] = ["cut", *["drop"] * 4] * 3
    assert fetched() == NEEDED
    assert pauses == list(PAUSES_S[:5]) * 3


def test_an_hour_is_not_waited(server, pauses):
    server.faults["listing"] = [(429, {"Retry-After": "3600"})]
    with pytest.raises(ModelError, match="try again in 3,600 s"):
        fetched()
    assert pauses == []


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("Mon, 02 Mar 2026 08:01:30 GMT", 90), ("Mon, 02 Mar 2026 07:00:00 GMT", 0), ("soon", 0), ("-5", 0)],
)
def test_retry_after_may_be_a_date_or_nonsense(header, seconds):
    assert retry_after_s(header, datetime(2026, 3, 2, 8, tzinfo=UTC)) == seconds


@pytest.mark.parametrize("fault", ["no ranges", "damaged"])
def test_what_does_not_join_up_is_downloaded_afresh(server, fault):
    server.faults[WEIGHTS] = ["cut", fault]
    assert fetched() == NEEDED


def test_weights_that_stay_damaged_are_refused(server):
    server.faults[WEIGHTS] = ["damaged", "damaged"]
    with pytest.raises(ModelError, match="came damaged twice"):
        fetched()
    assert not hub.is_cached("acme/tiny")


def test_callers_at_one_time_share_one_download(server):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: fetched(), range(4))) == [NEEDED] * 4
    assert server.starts[WEIGHTS] == [0]


def test_what_the_disk_cannot_hold_is_refused_before_any_of_it_comes(server, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=QUARTER))
    with pytest.raises(ModelError, match=r"it takes .* and the disk of .*downloads has"):
        fetched()
    assert not server.starts


@pytest.mark.parametrize(
    ("name", "cause"),
    [("acme/other", "no such model"), ("acme/gguf", "no safetensors"), ("a/../b c", "neither a folder")],
)
def test_what_is_no_model_is_refused_at_once(server, pauses, name, cause):
    server.repos["acme/gguf"] = {"config.json": b"{}", "model.gguf": b"weights"}
    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        hub.fetch(name)
    assert (pauses, server.starts, models.stored_models()) == ([], {}, [])


def test_no_network_is_said_at_once(server, pauses, monkeypatch):
    server.faults["listing"] = [200]  # As a hotel's login page would.
    with pytest.raises(ModelError, match="does not seem to be a model hub"):
        fetched()
    server.close()
    with pytest.raises(ModelError, match="cannot be reached"):
        fetched()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        fetched()
    assert pauses == []


def test_a_folder_must_hold_a_whole_model(tmp_path):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    (tmp_path / "model.safetensors.index.json").write_text(index)
    for name, complaint in [
        ("config.json",) * 2,
        ("1.safetensors", "safetensors weights"),
        ("2.safetensors",) * 2,
    ]:
        assert not hub.is_cached(str(tmp_path))
        with pytest.raises(ModelError, match=f"has no {complaint}"):
            hub.fetch(str(tmp_path))
        (tmp_path / name).write_bytes(NEEDED.get(name, NEEDED[WEIGHTS]))
    assert hub.fetch(str(tmp_path)) == tmp_path.resolve()
    with pytest.raises(ModelError, match="does not exist"):
        hub.fetch(str(tmp_path / "absent"))


def test_under_a_stale_index_a_missing_shard_is_still_noticed(tmp_path):
    index = {"weight_map": {"a": "model-00001-of-00004.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model-00002-of-00002.safetensors").write_bytes(NEEDED[WEIGHTS])
    with pytest.raises(ModelError, match="has no model-00001-of-00002"):
        hub.fetch(str(tmp_path))
    (tmp_path / "model-00001-of-00002.safetensors").write_bytes(NEEDED[WEIGHTS])
    assert hub.fetch(str(tmp_path)) == tmp_path.resolve()


def test_a_reserve_counts_only_on_its_own_disk(tmp_path):
    assert DiskReserve((tmp_path / "not" / "yet",), 5).on_disk_of(tmp_path) == 5
    assert DiskReserve((Path("/dev"),), 5).on_disk_of(tmp_path) == 0


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_a_mac_downloads_and_builds_reach_the_disk_before_their_names(server, monkeypatch, is_supported):
    """F_FULLFSYNC is simulated."""
    synced = {"full": set(), "plain": set()}

    def full_sync(descriptor, command):
        assert command == 51
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not supported")
        synced["full"].add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr("vlm_engine.hub.durable.fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=full_sync))
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced["plain"].add(os.fstat(descriptor).st_ino))
    download = hub.fetch("acme/tiny")
    build = hub.build_once("graph", lambda folder: (folder / "graph").write_text("x"))
    written = {path.stat().st_ino for path in (download, *download.iterdir(), build, *build.iterdir())}
    assert written <= synced["full" if is_supported else "plain"]
    assert not synced["plain" if is_supported else "full"]
