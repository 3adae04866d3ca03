"""Timed runs of the real product. Each exits non-zero when it misses its target."""
