"""The two settings that apply to a whole process: the cache folder and the CPU kernels.

A program sets them with `configure`. The variables GATEPOST_CACHE and GATEPOST_KERNELS override that.
"""

import os
from pathlib import Path

_cache: Path | None = None
_kernels = "auto"


def configure(*, cache: Path | None = None, kernels: str = "auto") -> None:
    """Sets both. Call it before a model is loaded."""
    global _cache, _kernels
    _cache, _kernels = cache, kernels


def cache_setting() -> Path | None:
    """Returns the chosen cache folder, or None for the default one."""
    variable = os.environ.get("GATEPOST_CACHE")
    return Path(variable).expanduser().absolute() if variable else _cache


def kernels_setting() -> str:
    """Returns "auto", "off", or the name of a variant of the CPU kernels."""
    return os.environ.get("GATEPOST_KERNELS") or _kernels
