"""Keeps a long-running process on a model that works, and within the memory that is free."""
