"""The CPU backend, which runs a model in the C kernels of `metal.cpu`."""
