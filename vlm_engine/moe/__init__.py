"""Expert streaming: keeps a mixture's experts on disk, and caches those in use. It imports no MLX."""
