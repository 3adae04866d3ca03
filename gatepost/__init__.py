"""The command line, and the wiring that joins every other package."""
