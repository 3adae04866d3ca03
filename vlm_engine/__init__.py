"""A vision-language runtime on MLX."""
