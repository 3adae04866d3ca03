"""Loads models and runs their forward passes. Start at `base.py`, the interface, and `loader.py`.

It imports MLX, so the engine imports it late and calls it from one thread.
"""
