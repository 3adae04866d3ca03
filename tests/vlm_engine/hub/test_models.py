import pytest

from tests.support.mock_hub import COMMIT
from tests.vlm_engine.hub.conftest import NEEDED, WEIGHTS
from vlm_engine import hub
from vlm_engine.errors import ModelError
from vlm_engine.hub import cache, models
from vlm_engine.hub.models import ModelDiskUsage


def build(name, source):
    return hub.build_once(name, lambda folder: (folder / "built").write_bytes(bytes(700)), source=source)


def built_bytes(folder):
    return 700 + (folder / "seal").stat().st_size


def test_removing_a_model_removes_its_builds_but_not_a_copy_under_another_name(server):
    server.repos["acme/tiny-2"] = NEEDED
    built, kept = build("one", hub.fetch("acme/tiny")), build("two", hub.fetch("acme/tiny-2"))
    assert models.stored_models() == ["acme/tiny", "acme/tiny-2"]
    [checksums] = cache.repo_folder("acme/tiny").glob("*.seal")
    downloaded_bytes = sum(map(len, NEEDED.values())) + len(COMMIT) + checksums.stat().st_size
    assert ModelDiskUsage(downloaded_bytes, built_bytes(built)) == models.remove_model("acme/tiny")
    assert models.disk_usage("acme/tiny") == ModelDiskUsage(0, 0)
    assert (hub.is_cached("acme/tiny"), built.exists()) == (False, False)
    assert (hub.is_cached("acme/tiny-2"), kept.exists()) == (True, True)
    assert models.stored_models() == ["acme/tiny-2"]


def test_an_unfinished_download_is_counted_and_freed(server, tmp_path):
    server.faults[WEIGHTS] = ["cut", 404]
    with pytest.raises(ModelError):
        hub.fetch("acme/tiny")
    assert models.stored_models() == ["acme/tiny"]
    assert models.remove_model("acme/tiny").downloaded_bytes > len(NEEDED[WEIGHTS]) // 4
    assert not list((tmp_path / "downloads").glob("models--*"))


def test_an_owners_folder_is_never_deleted_even_if_it_is_named_like_a_download(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = tmp_path / "acme" / "tiny"
    own.mkdir(parents=True)
    for name, data in NEEDED.items():
        (own / name).write_bytes(data)
    built = build("own", hub.fetch("acme/tiny"))
    assert models.stored_models() == [str(own)]
    assert models.remove_model(str(tmp_path)) == ModelDiskUsage(0, 0)
    assert ModelDiskUsage(0, built_bytes(built)) == models.remove_model("acme/tiny")
    assert not built.exists()
    assert {path.name: path.read_bytes() for path in own.iterdir()} == NEEDED
