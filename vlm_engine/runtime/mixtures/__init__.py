"""Joins the experts on disk to mlx-vlm's networks, on both paths."""
