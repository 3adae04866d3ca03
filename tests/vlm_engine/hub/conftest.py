from types import SimpleNamespace

import pytest

from tests.support.mock_hub import running_hub
from vlm_engine.hub import cache as space
from vlm_engine.hub import download

WEIGHTS = "model.safetensors"
_HEADER = b'{"w":{"dtype":"U8","shape":[9928],"data_offsets":[0,9928]}}'.ljust(64)
_TENSORS = (len(_HEADER).to_bytes(8, "little") + _HEADER + bytes(range(250)) * 40)[:10_000]
NEEDED = {"config.json": b"{}", "tokenizer.json": b"[1, 2, 3]", WEIGHTS: _TENSORS}
TWINS = {"pytorch_model.bin": b"twin", "onnx/model.onnx": b"twin", "onnx/config.json": b"twin"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(space, "_reserve", space.DiskReserve())  # An earlier test's command may have set one.
    return tmp_path / "cache"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with running_hub(tmp_path / "downloads", monkeypatch) as server:
        server.repos["acme/tiny"] = TWINS | NEEDED
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits between tries, which are noted and not waited."""
    pauses = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=pauses.append))
    return pauses
