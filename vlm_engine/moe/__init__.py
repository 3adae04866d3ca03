"""Keeps a mixture's experts on disk, and has in memory those that its routers ask for. It imports no MLX."""
