"""Everything that imports MLX. The engine imports it late, and calls it from one thread."""
