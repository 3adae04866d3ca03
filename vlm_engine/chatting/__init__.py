"""Whole conversations: sampling, stop strings, tools, and batching requests as they arrive."""
