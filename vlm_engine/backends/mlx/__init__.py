"""The backends that run mlx-vlm models on MLX.

A Mac uses them, and the CPU backend is tested against them.
"""
