import errno
import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.support.mock_hub import COMMIT, MockHub
from tests.vlm_engine.hub.conftest import NEEDED, WEIGHTS
from vlm_engine import hub
from vlm_engine.errors import DownloadFailed, ModelError, NoDiskSpace
from vlm_engine.hub import cache, download, models
from vlm_engine.hub.cache import DiskReserve
from vlm_engine.hub.download import PAUSES_S
from vlm_engine.retry import retry_after_s

QUARTER = len(NEEDED[WEIGHTS]) // 4


def fetched():
    return {path.name: path.read_bytes() for path in hub.fetch("acme/tiny").iterdir()}


def test_only_the_needed_files_are_downloaded_and_only_once(server, capsys):
    assert not hub.is_cached("acme/tiny")
    assert fetched() == NEEDED
    assert "Downloading acme/tiny" in capsys.readouterr().err
    server.requests.clear()
    assert hub.is_cached("acme/tiny")
    assert fetched() == NEEDED
    assert (server.requests, capsys.readouterr().err) == ([], "")


def test_a_cut_or_stalled_download_resumes(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    server.faults[WEIGHTS] = ["cut", "stall", "cut"]
    assert fetched() == NEEDED
    assert server.starts[WEIGHTS] == [0, QUARTER, 2 * QUARTER, 3 * QUARTER]


def test_a_link_that_breaks_within_a_megabyte_still_advances(server):
    server.repos["acme/tiny"][WEIGHTS] += bytes(2**21)
    server.faults[WEIGHTS] = ["cut"]
    # In a new process, since this one has the mock's chunk size.
    code = "from vlm_engine.hub.download import download; download('acme/tiny')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert server.starts[WEIGHTS] == [0, 2**19]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["killed", "Ctrl-C"])
def test_a_download_that_was_stopped_resumes_in_a_new_process(server, capsys, stop):
    server.faults[WEIGHTS] = ["stall"]
    code = (
        "import signal, huggingface_hub.constants as c, vlm_engine.hub as h, vlm_engine.hub.download;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "c.DOWNLOAD_CHUNK_SIZE = 250; h.fetch('acme/tiny')"
    )
    listing = download.list_files("acme/tiny")
    with subprocess.Popen([sys.executable, "-c", code]) as child:
        deadline = time.monotonic() + 60
        while download.missing_bytes(listing) > 3 * QUARTER and time.monotonic() < deadline:
            time.sleep(0.02)
        child.send_signal(stop)
    assert child.returncode == -stop
    assert not hub.is_cached("acme/tiny")
    assert fetched() == NEEDED
    assert server.starts == {"config.json": [0], "tokenizer.json": [0], WEIGHTS: [0, QUARTER]}
    assert "resuming at 25%" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["shutdown", "Ctrl-C"])
@pytest.mark.parametrize("name", ["listing", WEIGHTS])
def test_a_wait_for_a_busy_hub_can_be_stopped(server, name, stop):
    server.faults[name] = [(429, {"Retry-After": "290"})]
    code = "import logging, vlm_engine.hub as h; logging.basicConfig(); h.fetch('acme/tiny')"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as child:
        assert any("Trying again in 290 s" in line or "Waiting 291" in line for line in child.stderr)
        child.send_signal(stop)
        assert child.wait(60) == -stop
    assert fetched() == NEEDED


def test_the_token_is_sent_only_to_the_hub_itself(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_example")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    with closing(MockHub()) as other:
        other.repos = server.repos
        server.next_page_url = server.redirect_url = other.url
        assert fetched() == NEEDED
    for host, token in [(server, "Bearer hf_example"), (other, None)]:
        sent = [{name.lower(): value for name, value in each.items()} for each in host.request_headers]
        assert {headers.get("authorization") for headers in sent} == {token}


def test_a_listing_with_no_end_is_refused(server, monkeypatch):
    monkeypatch.setattr(download, "_MAX_PAGES", 1)
    with pytest.raises(DownloadFailed, match="the listing has no end"):
        fetched()


@pytest.mark.parametrize("room_bytes", [QUARTER + 1, 4 * QUARTER - 1], ids=["early", "in the last write"])
def test_a_disk_that_fills_up_is_reported_and_what_arrived_is_kept(server, monkeypatch, room_bytes):
    class OnSmallDisk(io.FileIO):
        def write(self, data):
            if self.tell() == room_bytes:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[: room_bytes - self.tell()])

    def open_file(path, mode="r", *args, open_normally=Path.open, **kwargs):
        return OnSmallDisk(path, mode) if mode == "ab" else open_normally(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        with pytest.raises(NoDiskSpace, match="No space left"):
            fetched()
    assert fetched() == NEEDED
    assert server.starts[WEIGHTS][-1] == room_bytes


def test_progress_is_printed_as_lines_in_a_log(server, capsys, monkeypatch):
    monkeypatch.setattr(download, "_PROGRESS_INTERVAL_S", 0)
    fetched()
    lines = capsys.readouterr().err.splitlines()
    assert "Downloading acme/tiny: 50%" in lines
    assert lines[-1] == "Downloading acme/tiny: 100%"


def test_progress_is_one_bar_in_a_terminal(server, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    fetched()
    heading, bar = terminal.getvalue().strip().split("\n")
    assert heading.startswith("Downloading acme/tiny") and "100%|" in bar


def test_the_hub_is_sent_no_telemetry(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)  # As if it had been imported first.
    monkeypatch.setattr("huggingface_hub.utils._headers.is_torch_available", lambda: True)
    fetched()
    assert all("acme/tiny" in path for path in server.requests)
    for headers in server.request_headers:
        sent = {name.lower(): value for name, value in headers.items()}
        assert "torch" not in sent["user-agent"] and "agent/" not in sent["user-agent"]
        assert not [name for name in sent if name.startswith("x-hf")]


def test_a_download_by_version_0_1_is_found_and_still_checked(server):
    folder = cache.repo_folder("acme/tiny")
    (snapshot := folder / "snapshots" / COMMIT).mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(COMMIT)
    entries = {}
    for name, data in NEEDED.items():
        (snapshot / name).write_bytes(data)
        entries[name] = [len(data), zlib.crc32(data), (snapshot / name).stat().st_mtime_ns, True]
    body = json.dumps(entries).encode()
    (folder / f"gatepost-{COMMIT}.seal").write_bytes(b"%08x %s" % (zlib.crc32(body), body))
    (snapshot / "tokenizer.json").write_bytes(b"[1, 2, 4]")
    assert hub.find_damage("acme/tiny") == "tokenizer.json does not match its checksum"
    (snapshot / "tokenizer.json").write_bytes(NEEDED["tokenizer.json"])
    assert (fetched(), server.requests) == (NEEDED, [])


def test_a_partial_download_by_version_0_1_resumes(server):
    name = hashlib.sha256(hashlib.sha256(NEEDED[WEIGHTS]).hexdigest().encode()).hexdigest()
    (blobs := cache.repo_folder("acme/tiny") / "blobs").mkdir(parents=True)
    (blobs / f"{name}.incomplete").write_bytes(NEEDED[WEIGHTS][:QUARTER])
    assert (fetched(), server.starts[WEIGHTS]) == (NEEDED, [QUARTER])


def test_pauses_for_a_busy_hub_grow_or_are_as_long_as_it_asks(server, pauses, caplog):
    limit = {"RateLimit": '"api";r=0;t=55'}
    server.faults["listing"] = [500, 503, 429, (429, {"Retry-After": "40"}), (429, limit)]
    server.faults[WEIGHTS] = [500, 429, 502, (503, {"Retry-After": "40"})]  # The library retries the 429.
    assert fetched() == NEEDED
    assert pauses == [1, 2, 4, 40, 55, 1, 2, 40]
    assert "(HTTP 429). Trying again in 40 s" in caplog.text


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_it_gives_up_at_last_and_a_partial_download_does_not_count(server, pauses, name):
    server.faults[name] = [502] * (len(PAUSES_S) + 1)
    with pytest.raises(DownloadFailed, match=r"HTTP 502.*try again later"):
        fetched()
    assert pauses == list(PAUSES_S)
    assert not hub.is_cached("acme/tiny")
    assert fetched() == NEEDED
    assert server.starts["config.json"] == [0]


@pytest.mark.parametrize(("fault", "cause"), [("drop", "connection was cut"), ("login page", "wrong size")])
def test_a_download_that_keeps_failing_says_why_and_can_be_repeated(server, fault, cause):
    server.faults["tokenizer.json"] = [fault] * 100
    with pytest.raises(DownloadFailed, match=f"{cause}; try again later"):
        fetched()
    server.faults.clear()
    assert fetched() == NEEDED


def test_a_poor_connection_is_retried_while_the_download_advances(server, pauses):
    server.faults[WEIGHTS] = ["cut", *["drop"] * 30] * 3
    assert fetched() == NEEDED
    assert len(pauses) > len(PAUSES_S)
    assert sorted(set(server.starts[WEIGHTS])) == [0, QUARTER, 2 * QUARTER, 3 * QUARTER]


def test_it_does_not_wait_an_hour_for_the_hub(server, pauses):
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
def test_a_resumed_file_that_does_not_match_is_downloaded_again(server, fault):
    server.faults[WEIGHTS] = ["cut", fault]
    assert fetched() == NEEDED


def test_weights_that_stay_damaged_are_refused(server):
    server.faults[WEIGHTS] = ["damaged", "damaged"]
    with pytest.raises(ModelError, match="arrived damaged twice"):
        fetched()
    assert not hub.is_cached("acme/tiny")


def test_concurrent_callers_share_one_download(server):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: fetched(), range(4))) == [NEEDED] * 4
    assert server.starts[WEIGHTS] == [0]


def test_a_model_too_large_for_the_disk_is_refused_before_downloading(server, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=QUARTER))
    with pytest.raises(ModelError, match=r"it takes .* and the disk of .*downloads has"):
        fetched()
    assert not server.starts


@pytest.mark.parametrize(
    ("name", "cause"),
    [("acme/other", "no such model"), ("acme/gguf", "no safetensors"), ("a/../b c", "neither a folder")],
)
def test_a_repository_without_a_model_is_refused_at_once(server, pauses, name, cause):
    server.repos["acme/gguf"] = {"config.json": b"{}", "model.gguf": b"weights"}
    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        hub.fetch(name)
    assert (pauses, server.starts, models.stored_models()) == ([], {}, [])


def test_a_file_beyond_the_library_s_limit_is_refused_at_once(server, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", QUARTER)
    with pytest.raises(ModelError, match="too large to download"):
        fetched()
    assert not server.starts


def test_no_network_is_reported_at_once(server, pauses, monkeypatch):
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


def test_a_folder_must_hold_a_complete_model(tmp_path):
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


def test_downloads_and_builds_are_flushed_to_the_disk(server, monkeypatch):
    synced = set()
    monkeypatch.setattr("common.files.fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    folder = hub.fetch("acme/tiny")
    build = hub.build_once("graph", lambda folder: (folder / "graph").write_text("x"))
    assert {path.stat().st_ino for path in (folder, *folder.iterdir(), build, *build.iterdir())} <= synced
