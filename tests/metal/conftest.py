import sys

import numpy as np
import pytest

from metal.cpu.kernels import Kernels, supported_variants
from tests.metal.emulated import EmulatedKernels
from vlm_engine.diagnosis import prepare_host

prepare_host()  # Before any test module imports MLX.


NATIVE = supported_variants() if sys.platform == "linux" else ()
EMULATED = (pytest.param("emulated neon", marks=pytest.mark.slow),) if NATIVE and "neon" not in NATIVE else ()


@pytest.fixture(scope="session", params=NATIVE + EMULATED)
def kernels(request, tmp_path_factory):
    """Each build of the kernels that this host can run, by itself or under qemu."""
    if request.param in NATIVE:
        return Kernels(request.param)
    program = request.getfixturevalue("program")  # As a parameter, it would mark the native builds slow too.
    tools = program("aarch64-linux-gnu-gcc"), program("qemu-aarch64")
    return EmulatedKernels(tmp_path_factory.mktemp("neon"), *tools)


@pytest.fixture(params=NATIVE)
def native_kernels(request):
    return Kernels(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
