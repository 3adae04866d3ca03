"""Where models come from, and where what is built from them is kept."""

import os

from vlm_engine.hub.builds import build_once, cache_folder
from vlm_engine.hub.fetching import fetch, find, is_cached

__all__ = ["build_once", "cache_folder", "fetch", "find", "is_cached"]

# Set on import, so that it also binds libraries that load the hub's client themselves.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
