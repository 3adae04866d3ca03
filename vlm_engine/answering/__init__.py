"""Turns requests into reads and steps of a backend. Work is a generator, which pauses where it may yield."""
