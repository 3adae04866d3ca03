import sys

import pytest

from metal.cpu.kernels import Kernels, supported_variants
from vlm_engine.diagnosis import prepare_host

prepare_host()  # Before any test module imports MLX.


@pytest.fixture(params=supported_variants() if sys.platform == "linux" else [])
def kernels(request):
    """Each build of the kernels that this host can run."""
    return Kernels(request.param)
