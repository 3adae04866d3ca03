"""The owner's settings, from GATEPOST_* variables and from a file in the data folder."""

from gatepost.settings.fields import ENV_PREFIX, MIN_SIZE_BYTES, Settings, WorkerSettings, host_zone
from gatepost.settings.store import load_settings

__all__ = ["ENV_PREFIX", "MIN_SIZE_BYTES", "Settings", "WorkerSettings", "host_zone", "load_settings"]
