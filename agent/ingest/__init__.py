"""Turns video into stored events: from live cameras, files, watched folders and uploads."""
