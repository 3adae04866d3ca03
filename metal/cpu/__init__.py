"""CPU kernels: C sources, and their checked Python face."""
