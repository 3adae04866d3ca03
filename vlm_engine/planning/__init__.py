"""Fits a model to a host and a byte budget, without loading it."""
