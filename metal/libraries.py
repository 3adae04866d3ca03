"""Finds the C libraries that setup.py built."""

import ctypes
import importlib.util


class Unavailable(Exception):
    """Native code cannot be used in this process. The message says why."""


def open_library(name: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """They are named like extension modules, so that wheels carry them, but hold no Python."""
    spec = importlib.util.find_spec(f"metal._{name}")
    if spec is None or spec.origin is None:
        raise Unavailable(f"the {name} library was not built; install a C compiler, then reinstall Gatepost")
    try:
        return ctypes.CDLL(spec.origin, mode)
    except OSError as error:
        raise Unavailable(f"the {name} library does not load ({error}); reinstall Gatepost") from error
