"""Loads models and runs their forward passes. It imports MLX, so the engine imports it late and calls it from one thread."""


# MERGED
# Everything that imports MLX. The engine imports it late, and calls it from one thread.


# MERGED
# Joins the experts on disk to mlx-vlm's networks, on both paths.
