"""Tests of the MLX and CPU backends."""
