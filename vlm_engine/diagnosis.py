"""What the engine will run on in this process, and each fallback that it has to take."""

import logging
import sys
from dataclasses import dataclass

from metal import blas
from metal.libraries import Unavailable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str


def diagnose() -> list[Finding]:
    """Loads no model."""
    if sys.platform != "linux":
        return [_backend()]
    fast_blas = _blas()  # Before anything imports MLX.
    return [_backend(), fast_blas]


def prepare_blas() -> None:
    """Call before importing MLX."""
    if sys.platform == "linux" and not (finding := _blas()).ok:
        log.warning("%s", finding.detail)


def _backend() -> Finding:
    try:
        import mlx.core as mx
    except ImportError as error:
        return Finding("backend", False, f"MLX does not load: {error}")
    if mx.default_device().type == mx.DeviceType.gpu:
        return Finding("backend", True, f"MLX {mx.__version__} on the GPU")
    if sys.platform == "darwin":
        return Finding("backend", False, f"MLX {mx.__version__} cannot use Metal, so it runs on the CPU")
    return Finding("backend", True, f"MLX {mx.__version__} on the CPU")


def _blas() -> Finding:
    try:
        return Finding("BLAS", True, blas.install())
    except Unavailable as error:
        return Finding("BLAS", False, f"MLX is on its reference BLAS, which is very slow: {error}")
