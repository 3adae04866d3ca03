import pytest

from tests.support.mock_hub import running_hub, skip_pauses
from vlm_engine.hub.cache import DiskReserve

WEIGHTS = "model.safetensors"
_HEADER = b'{"w":{"dtype":"U8","shape":[9928],"data_offsets":[0,9928]}}'.ljust(64)
_TENSORS = (len(_HEADER).to_bytes(8, "little") + _HEADER + bytes(range(250)) * 40)[:10_000]
NEEDED = {"config.json": b"{}", "tokenizer.json": b"[1, 2, 3]", WEIGHTS: _TENSORS}
OTHER_FORMATS = {"pytorch_model.bin": b"copy", "onnx/model.onnx": b"copy", "onnx/config.json": b"copy"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("vlm_engine.hub.cache._reserve", DiskReserve())  # An earlier test may have set one.
    return tmp_path / "cache"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with running_hub(tmp_path / "downloads", monkeypatch, chunk_bytes=250) as server:
        server.repos["acme/tiny"] = OTHER_FORMATS | NEEDED
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    return skip_pauses(monkeypatch)
