"""Finds and replaces the modules of a network, by their dotted paths."""

from functools import reduce
from typing import Any


def module_at(root: Any, path: str) -> Any:
    return reduce(lambda m, name: m[int(name)] if name.isdigit() else getattr(m, name), path.split("."), root)


def put_at(root: Any, path: str, replacement: object) -> None:
    """What is no `Module` drops out of the network's parameters, so what it replaces is never read."""
    above, _, name = path.rpartition(".")
    parent = module_at(root, above) if above else root
    if isinstance(parent, list):
        parent[int(name)] = replacement
    else:
        setattr(parent, name, replacement)
