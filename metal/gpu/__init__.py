"""Metal kernels, and the code that launches them."""
