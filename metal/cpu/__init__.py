"""CPU kernels: the C sources, and Python wrappers that check their arguments."""
