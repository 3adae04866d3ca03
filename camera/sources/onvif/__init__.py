"""Finds ONVIF cameras on the network, and asks one for the addresses of its streams."""

from camera.sources.onvif.discovery import EVERY_INTERFACE, MULTICAST, Discovered, discover
from camera.sources.onvif.streams import find_streams

__all__ = ["EVERY_INTERFACE", "MULTICAST", "Discovered", "discover", "find_streams"]
