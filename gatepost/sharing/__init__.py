"""Shares the model that is in memory with other programs."""
