"""Runs any mlx-vlm model on MLX. This is what a Mac uses, and the reference for the CPU path."""
