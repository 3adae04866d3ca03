"""Runs requests on a backend: prefill, then decode. Each request is a generator that yields where it may be paused."""


# MERGED
# Turns requests into reads and steps of a backend. Work is a generator, which pauses where it may yield.


# MERGED
# Whole conversations: sampling, stop strings, tools, and batching requests as they arrive.
