"""Loads the C libraries that setup.py built, and gives MLX a fast BLAS."""

import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path


class KernelsUnavailable(Exception):
    """Native code cannot be used in this process. The message says why."""


def open_library(name: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Loads a C library. Each is named like an extension module, so that wheels include it."""
    spec = importlib.util.find_spec(f"metal._{name}")
    if spec is None or spec.origin is None:
        raise KernelsUnavailable(
            f"the {name} library was not built; install a C compiler, then reinstall Gatepost"
        )
    try:
        return ctypes.CDLL(spec.origin, mode)
    except OSError as error:
        raise KernelsUnavailable(f"the {name} library does not load ({error}); reinstall Gatepost") from error


@functools.cache
def install_blas() -> str:
    """Makes MLX use OpenBLAS in place of the reference BLAS in its Linux wheel, and returns its description.

    Call it before importing MLX, which binds its symbols at import.
    """
    forwarder, openblas = open_library("blas"), _open_openblas()
    if "mlx.core" in sys.modules:
        raise KernelsUnavailable("mlx was imported before the engine; call Engine.load() before importing it")
    forwarder.gp_forward_sgemm_to(openblas.scipy_cblas_sgemm)
    open_library("blas", ctypes.RTLD_GLOBAL)  # Only now that it has somewhere to forward to.
    openblas.scipy_openblas_get_config.restype = ctypes.c_char_p
    return " ".join(openblas.scipy_openblas_get_config().decode().split())


def _open_openblas() -> ctypes.CDLL:
    # Importing the package would load it globally, where it would displace SciPy's own copy.
    spec = importlib.util.find_spec("scipy_openblas32")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    path = next(folder.glob("lib/libscipy_openblas*.so"), None) if folder else None
    if path is None:
        raise KernelsUnavailable("the scipy-openblas32 package is not installed")
    # By default its threads spin long after each call, on the cores that the next kernel needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsUnavailable(f"OpenBLAS does not load ({error})") from error
