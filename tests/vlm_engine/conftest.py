import gc
import sys

import numpy as np
import pytest
from PIL import Image

from metal.cpu.kernels import supported_variants
from vlm_engine.diagnosis import prepare_host

prepare_host()  # Before any test module imports MLX.


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """Hides older objects from the full collection that each load of a model runs."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """Makes a tiny random model, and keeps what is built from it out of the user's cache."""
    from tests.support.tiny_models import make_checkpoint

    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GATEPOST_KERNELS", raising=False)
    return lambda family, **options: str(make_checkpoint(tmp_path / family, family, **options))


@pytest.fixture
def images():
    rng = np.random.default_rng(0)
    blotches = [Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)) for _ in range(2)]
    return [blotches[0].resize((130, 100)), blotches[1].resize((70, 128))]


@pytest.fixture(params=supported_variants() if sys.platform == "linux" else [])
def variant(request):
    """The name of each build of the CPU kernels that this host can run."""
    return request.param


@pytest.fixture
def quantizes_as_on_gpu(monkeypatch):
    """Makes the MLX backend quantize weights, which it otherwise does only on a GPU."""
    for module in ("loader", "mlx.network"):
        monkeypatch.setattr(f"vlm_engine.backends.{module}.is_on_gpu", lambda: True)


@pytest.fixture
def half_precision_as_on_gpu(quantizes_as_on_gpu, monkeypatch):
    """Also leaves weights in half precision, where on a CPU they become fp32."""
    from vlm_engine.backends.mlx import network

    monkeypatch.setattr("vlm_engine.backends.loader.load_weights", network._evaluate_one_by_one)


@pytest.fixture
def looks_ahead_as_on_gpu(monkeypatch):
    """Makes the MLX backend start each greedy step early, which it otherwise does only on a GPU."""
    monkeypatch.setattr("vlm_engine.backends.mlx.backend.is_on_gpu", lambda: True)


@pytest.fixture
def never_ends(monkeypatch):
    """Makes models ignore their end token."""
    monkeypatch.setattr("vlm_engine.backends.prompts.PromptEncoder.is_end_token", lambda *_: False)
