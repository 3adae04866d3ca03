"""Divides the host's memory, and keeps the engine on the model that fits it."""
