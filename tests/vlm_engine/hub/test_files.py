"""Downloads that are damaged on disk."""

import hashlib
import os

import pytest
from huggingface_hub import constants

from tests.support.file_damage import delete, flip_bit, flip_bit_silently, flip_header_bit, truncate
from tests.support.mock_hub import COMMIT
from tests.vlm_engine.hub.conftest import NEEDED, WEIGHTS
from vlm_engine import hub
from vlm_engine.errors import ModelError
from vlm_engine.hub import cache, files

REPO = "acme/tiny"
DAMAGE_CASES = [
    *((name, damage) for name in NEEDED for damage in (truncate, flip_bit)),
    (WEIGHTS, flip_header_bit),
    ("config.json", flip_bit_silently),
    ("tokenizer.json", delete),
]


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """The names of the files that are read for their checksums. The weights count as large."""
    names, checksum = [], files._checksum
    monkeypatch.setattr(files, "SMALL_BYTES", 100)
    monkeypatch.setattr(files, "_checksum", lambda file: names.append(file.name) or checksum(file))
    return names


def fetched():
    return {path.name: path.read_bytes() for path in hub.fetch(REPO).iterdir()}


@pytest.fixture
def library_download(server):
    """The model as huggingface_hub's own download leaves it: links to blobs, and no checksums of ours."""
    folder = cache.repo_folder(REPO)
    for part in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (folder / part).mkdir(parents=True)
    (folder / "refs/main").write_text(COMMIT)
    for name, data in NEEDED.items():
        blob = (hashlib.sha256 if name == WEIGHTS else hashlib.sha1)(data).hexdigest()
        (folder / "blobs" / blob).write_bytes(data)
        (folder / "snapshots" / COMMIT / name).symlink_to(f"../../blobs/{blob}")
    return folder / "snapshots" / COMMIT


@pytest.mark.parametrize(("name", "damage"), DAMAGE_CASES)
def test_a_damaged_file_is_refused_offline_and_only_it_is_downloaded_again(server, monkeypatch, name, damage):
    damage(hub.fetch(REPO) / name)
    server.starts.clear()
    assert not hub.is_cached(REPO)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelError, match=f"{REPO} is damaged: {name} .*gatepost models pull {REPO}$"):
            fetched()
    assert fetched() == NEEDED
    assert (server.starts, hub.find_damage(REPO, is_thorough=True)) == ({name: [0]}, None)


def test_an_interrupted_repair_leaves_the_model_refused(server):
    flip_bit(hub.fetch(REPO) / "tokenizer.json")
    server.faults["tokenizer.json"] = [404]
    with pytest.raises(ModelError, match="is damaged"):
        fetched()
    assert not hub.is_cached(REPO)
    assert fetched() == NEEDED


def test_a_large_file_is_read_again_only_when_its_time_changes(server, reads):
    file = hub.fetch(REPO) / WEIGHTS
    server.requests.clear()
    reads.clear()
    hub.fetch(REPO)
    assert WEIGHTS not in reads
    os.utime(file, (1, 1))  # As after a copy to another disk.
    for _ in range(2):
        hub.fetch(REPO)
    assert (reads.count(WEIGHTS), server.requests) == (1, [])


def test_what_a_thorough_check_finds_is_remembered(server, reads):
    flip_bit_silently(hub.fetch(REPO) / WEIGHTS)
    assert hub.is_cached(REPO)
    assert hub.find_damage(REPO, is_thorough=True) == f"{WEIGHTS} does not match its checksum"
    reads.clear()
    assert (hub.is_cached(REPO), WEIGHTS in reads) == (False, False)
    assert fetched() == NEEDED


@pytest.mark.parametrize("damage", [truncate, flip_bit, delete])
def test_damaged_checksums_blame_no_file_and_are_recorded_again(server, damage):
    folder = hub.fetch(REPO)
    damage(next(cache.repo_folder(REPO).glob("*.seal")))
    assert hub.is_cached(REPO)
    flip_bit(folder / WEIGHTS)
    assert not hub.is_cached(REPO)


def test_another_program_s_download_is_read_once(server, library_download, reads):
    assert fetched() == fetched() == NEEDED
    assert (reads.count(WEIGHTS), server.requests) == (1, [])


@pytest.mark.parametrize(
    ("name", "damage"), [(WEIGHTS, flip_bit), (WEIGHTS, truncate), ("tokenizer.json", truncate)]
)
def test_another_program_s_damaged_download_is_repaired(library_download, name, damage):
    damage(library_download / name)
    assert name in hub.find_damage(REPO)
    assert fetched() == NEEDED


def test_a_damaged_file_that_the_hub_lacks_is_forgotten(server):
    stray = hub.fetch(REPO) / "notes.json"
    stray.write_text("[]")
    assert hub.is_cached(REPO)
    stray.unlink()
    assert fetched() == NEEDED
    assert hub.is_cached(REPO)
