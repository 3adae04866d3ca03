"""Finds or makes the video that `gatepost demo` analyses."""
