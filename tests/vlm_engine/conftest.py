import sys

import numpy as np
import pytest
from PIL import Image

from metal.cpu.kernels import supported_variants
from vlm_engine.diagnosis import prepare_host

prepare_host()  # Before any test module imports MLX.


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """Makes a tiny random model, and keeps what is built from it out of the user's cache."""
    from tests.support.tiny_models import make_checkpoint

    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GATEPOST_KERNELS", raising=False)
    return lambda family, **options: str(make_checkpoint(tmp_path / family, family, **options))


@pytest.fixture
def pictures():
    rng = np.random.default_rng(0)
    blotches = [Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)) for _ in range(2)]
    return [blotches[0].resize((130, 100)), blotches[1].resize((70, 128))]


@pytest.fixture(params=supported_variants() if sys.platform == "linux" else [])
def variant(request):
    """The name of each build of the CPU kernels that this host can run."""
    return request.param
