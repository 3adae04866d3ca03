"""Divides the host's memory, and chooses and holds the models that fit in it."""
