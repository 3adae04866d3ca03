"""Loads the native code that the engine runs on, and reports each slower fallback that it has to use."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING

from common.cpu import usable_cores
from metal import libraries
from metal.libraries import KernelsUnavailable
from vlm_engine.process_settings import kernels_setting

if TYPE_CHECKING:
    from metal.cpu.kernels import Kernels


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    name: str
    ok: bool
    detail: str


def diagnose() -> list[Finding]:
    """Checks MLX, the BLAS and the kernels. It loads no model."""
    _, findings = _load_native_code()  # Before anything imports MLX.
    backend = _check_mlx()
    return [backend, *findings, *(_check_metal_kernels() if backend.ok else [])]


def prepare_host() -> Kernels | None:
    """Loads OpenBLAS and the CPU kernels, and returns the kernels, if any. Call it before importing MLX."""
    kernels, findings = _load_native_code()
    for finding in findings:
        if not finding.ok:
            log.warning("%s", finding.detail)
    return kernels


def kernels_in_use() -> tuple[str | None, int]:
    """Returns the CPU kernels that a model would run on, if any, and how many threads they would start."""
    if sys.platform != "linux":
        return None, usable_cores()
    from metal.cpu.kernels import supported_variants, thread_count

    setting = kernels_setting()
    try:
        variants = supported_variants()
    except KernelsUnavailable as error:  # `prepare_host` warns of it.
        log.debug("There are no kernels: %s", error)
        return None, thread_count()
    if setting == "off":
        return None, thread_count()
    return setting if setting in variants else variants[-1], thread_count()


def _load_native_code() -> tuple[Kernels | None, list[Finding]]:
    if sys.platform != "linux":
        return None, []
    try:
        kernels, finding = _load_kernels(kernels_setting())
    except KernelsUnavailable as error:
        kernels, finding = None, Finding("kernels", False, f"Every model is on the slow path: {error}")
    return kernels, [_install_blas(), finding]


def _check_mlx() -> Finding:
    try:
        import mlx.core as mx
    except ImportError as error:
        return Finding("backend", False, f"MLX does not load: {error}")
    name = f"MLX {version('mlx')}"
    if mx.default_device().type == mx.DeviceType.gpu:
        return Finding("backend", True, f"{name} on the GPU")
    if sys.platform == "darwin":
        return Finding("backend", False, f"{name} cannot use Metal, so it runs on the CPU")
    return Finding("backend", True, f"{name} on the CPU")


def _check_metal_kernels() -> list[Finding]:
    import mlx.core as mx

    from metal.codec import KVCodec
    from metal.gpu import dispatch

    if not dispatch.has_metal():
        return []
    try:
        for codec, queries in ((KVCodec(64, 3, 2), 3), (KVCodec(256, 8, 4), 4)):  # Every width, once.
            dispatch.verify_kernels(codec, queries, mx.bfloat16)
    except KernelsUnavailable as error:
        return [Finding("Metal kernels", False, f"TurboQuant will run on plain MLX: {error}")]
    return [Finding("Metal kernels", True, "TurboQuant's agree with plain MLX")]


def _install_blas() -> Finding:
    try:
        return Finding("BLAS", True, libraries.install_blas())
    except KernelsUnavailable as error:
        return Finding("BLAS", False, f"MLX is on its reference BLAS, which is very slow: {error}")


def _load_kernels(setting: str) -> tuple[Kernels, Finding]:
    """Loads the fastest build of the kernels that `setting` allows and this CPU runs."""
    from metal.cpu.kernels import Kernels, supported_variants  # Imports NumPy.

    if setting == "off":
        raise KernelsUnavailable("GATEPOST_KERNELS is off")
    variants = supported_variants()
    notes = []
    if setting in variants:
        variants = (setting,)
    elif setting != "auto":
        notes.append(f"GATEPOST_KERNELS={setting} is ignored: choose auto, off, {', '.join(variants)}")
    for variant in reversed(variants):
        try:
            kernels = Kernels(variant)
        except KernelsUnavailable as error:  # An old compiler may have built only the slower ones.
            notes.append(str(error))
            continue
        if variant == "portable":
            notes.append("this fallback is several times slower than AVX2 or NEON")
        detail = "; ".join([f"{variant} CPU kernels on {kernels.threads} threads", *notes])
        return kernels, Finding("kernels", not notes, detail)
    raise KernelsUnavailable("; ".join(notes))
