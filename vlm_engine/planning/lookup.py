"""Finds the shape of any model, without downloading its weights."""

from dataclasses import replace

from vlm_engine import hub
from vlm_engine.hub.fetching import is_folder_name, naming_damage
from vlm_engine.hub.tensors import shards_of
from vlm_engine.planning import catalogue
from vlm_engine.planning.catalogue import Entry
from vlm_engine.planning.checkpoint import read_shape
from vlm_engine.planning.configs import shape_of_config
from vlm_engine.planning.shape import UnknownShape


def full_name(name: str) -> str:
    """A model in the catalogue may be named without its owner."""
    listed = None if is_folder_name(name) else catalogue.find(name)
    return listed.model if listed else name


def look_up(name: str) -> Entry:
    """From its files if they are here, or else from the catalogue, or else from its config on the hub."""
    name = full_name(name)
    listed = catalogue.find(name)
    if is_folder_name(name) or hub.is_cached(name):
        shape = read_shape(hub.fetch(name))
        return replace(listed, shape=shape) if listed and listed.model == name else Entry(name, shape)
    return listed or _from_hub(name)


def weight_bytes(name: str) -> int:
    """For a drafter, whose config is of another kind."""
    if is_folder_name(name) or hub.is_cached(name):
        return sum(file.stat().st_size for file in shards_of(hub.fetch(name)))
    from vlm_engine.hub import remote  # Slow to import.

    with naming_damage(name):
        return remote.list_files(name).weight_bytes


def _from_hub(name: str) -> Entry:
    from vlm_engine.hub import remote  # Slow to import.

    with naming_damage(name):
        listing = remote.list_files(name)
    config = remote.read_config(listing)
    try:
        return Entry(name, shape_of_config(config, listing.weight_bytes))
    except (ValueError, TypeError, AttributeError) as error:
        raise UnknownShape(f"Cannot read the shape of model {name}: {error}") from error
