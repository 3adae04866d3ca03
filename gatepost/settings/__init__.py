"""The owner's settings, from GATEPOST_* variables and from a file in the data folder."""

from gatepost.settings.fields import ENV_PREFIX, MIN_SIZE_BYTES, Settings, WorkerSettings, host_zone
from gatepost.settings.store import SettingsStore, configure_engine, load_settings, save_settings

__all__ = [
    "ENV_PREFIX",
    "MIN_SIZE_BYTES",
    "Settings",
    "SettingsStore",
    "WorkerSettings",
    "configure_engine",
    "host_zone",
    "load_settings",
    "save_settings",
]
