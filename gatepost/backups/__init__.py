"""Backs up a data folder to one file, and restores it."""
