"""The owner's settings, from GATEPOST_* variables and from a file in the data folder."""

from gatepost.settings.loading import load_settings
from gatepost.settings.values import LEAST_SIZE, PREFIX, Settings, WorkerSettings, host_zone

__all__ = ["LEAST_SIZE", "PREFIX", "Settings", "WorkerSettings", "host_zone", "load_settings"]
