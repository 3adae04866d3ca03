"""The CPU path: a model whose layers run in the C kernels."""
