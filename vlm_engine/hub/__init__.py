"""Downloads models, checks them, and caches what is built from them."""

import os

from vlm_engine.hub.cache import build_once, cache_folder
from vlm_engine.hub.models import (
    fetch,
    find,
    find_damage,
    is_cached,
    is_downloaded,
    repair_advice,
    was_downloaded_since,
)

__all__ = [
    "build_once",
    "cache_folder",
    "fetch",
    "find",
    "find_damage",
    "is_cached",
    "is_downloaded",
    "repair_advice",
    "was_downloaded_since",
]

# Set on import, so that it also applies to libraries that import huggingface_hub themselves.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
