"""Compute kernels and their dispatch."""
